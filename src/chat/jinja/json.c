#include "chat/jinja/json.h"

#include "base/json.h"

static kq_object foreign_text(kq_sandbox *box, const char *data, size_t size) {
    char *copy = kq_sandbox_allocate(box, 2 * size);
    memcpy(copy, data, size);
    memset(copy + size, true, size);
    return kq_text((kq_marked){copy, (const bool *)copy + size, size});
}

static kq_object from_json(kq_sandbox *box, const json_t *json);

static kq_object from_collection(kq_sandbox *box, const json_t *json) {
    const kq_object collection = kq_collection(box, json_is_array(json) ? KQ_LIST : KQ_DICT, KQ_PLAIN);
    const char *key;
    const json_t *item;
    kq_sandbox_enter(box);
    for (size_t i = 0; i < json_array_size(json); i++)
        kq_objects_push(box, collection.values, from_json(box, json_array_get(json, i)));
    json_object_foreach((json_t *)json, key, item) {
        kq_objects_push(box, collection.values, foreign_text(box, key, strlen(key)));
        kq_objects_push(box, collection.values, from_json(box, item));
    }
    kq_sandbox_leave(box);
    return collection;
}

static kq_object from_json(kq_sandbox *box, const json_t *json) {
    if (json_is_string(json)) return foreign_text(box, json_string_value(json), json_string_length(json));
    if (json_is_integer(json)) return kq_integer(json_integer_value(json));
    if (json_is_real(json)) return kq_real(json_real_value(json));
    if (json_is_boolean(json)) return kq_boolean(json_is_true(json));
    return json_is_null(json) ? (kq_object){KQ_NONE} : from_collection(box, json);
}

kq_object kq_object_parse_json(kq_sandbox *box, kq_marked text, json_error_t *error) {
    if (kq_json_parse(text.data, text.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &box->held, error) != KQ_OK)
        kq_sandbox_fail(box, KQ_ERROR_MEMORY, "out of host memory");
    json_t *json = box->held;
    const kq_object value = json ? from_json(box, json) : (kq_object){KQ_ABSENT};
    json_decref(json);
    box->held = NULL;
    return value;
}
