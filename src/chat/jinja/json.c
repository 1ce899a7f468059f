#include "chat/jinja/json.h"

#include "base/json.h"

static kq_value foreign_text(kq_run *run, const char *data, size_t size) {
    char *copy = kq_run_allocate(run, 2 * size);
    memcpy(copy, data, size);
    memset(copy + size, true, size);
    return kq_text((kq_marked){copy, (const bool *)copy + size, size});
}

static kq_value from_json(kq_run *run, const json_t *json);

static kq_value from_collection(kq_run *run, const json_t *json) {
    const kq_value collection = kq_collection(run, json_is_array(json) ? KQ_LIST : KQ_DICT, KQ_PLAIN);
    const char *key;
    const json_t *item;
    kq_run_enter(run);
    for (size_t i = 0; i < json_array_size(json); i++)
        kq_values_push(run, collection.values, from_json(run, json_array_get(json, i)));
    json_object_foreach((json_t *)json, key, item) {
        kq_values_push(run, collection.values, foreign_text(run, key, strlen(key)));
        kq_values_push(run, collection.values, from_json(run, item));
    }
    kq_run_leave(run);
    return collection;
}

static kq_value from_json(kq_run *run, const json_t *json) {
    if (json_is_string(json)) return foreign_text(run, json_string_value(json), json_string_length(json));
    if (json_is_integer(json)) return kq_integer(json_integer_value(json));
    if (json_is_real(json)) return kq_real(json_real_value(json));
    if (json_is_boolean(json)) return kq_boolean(json_is_true(json));
    return json_is_null(json) ? (kq_value){KQ_NONE} : from_collection(run, json);
}

kq_value kq_value_parse_json(kq_run *run, kq_marked text, json_error_t *error) {
    if (kq_json_parse(text.data, text.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &run->held, error) != KQ_OK)
        kq_run_fail(run, KQ_ERROR_MEMORY, "out of host memory");
    json_t *json = run->held;
    const kq_value value = json ? from_json(run, json) : (kq_value){KQ_ABSENT};
    json_decref(json);
    run->held = NULL;
    return value;
}
