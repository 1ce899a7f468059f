/* The methods of dicts. transformers' sandbox allows none that changes one. */
#include "chat/jinja/builtin.h"

static kq_object dict_get(kq_sandbox *box, const kq_call *call) {
    const kq_object found = kq_objects_get(box, call->self.values, call->given[0]);
    return found.kind != KQ_ABSENT ? found : kq_is_given(call->given[1]) ? call->given[1] : (kq_object){KQ_NONE};
}

static kq_object dict_items(kq_sandbox *box, const kq_call *call) { return kq_object_pairs(box, call->self, KQ_VIEW); }

static kq_object dict_column(kq_sandbox *box, const kq_call *call) {
    const kq_object column = kq_collection(box, KQ_LIST, KQ_VIEW);
    for (size_t i = (size_t)call->variant; i < call->self.values->count; i += 2)
        kq_objects_push(box, column.values, call->self.values->items[i]);
    return column;
}

const kq_builtin kq_dict_methods[] = {
    {"get", dict_get, 0, {"key", "default"}},
    {"items", dict_items},
    {"keys", dict_column, 0},
    {"values", dict_column, 1},
    {0},
};
