#include "chat/jinja/builtin.h"

#include "chat/jinja/print.h"

const kq_builtin *kq_builtin_find(const kq_builtin *table, kq_marked name) {
    for (; table->name && name.size; table++)
        if (table->name[0] == name.data[0] && kq_marked_is(name, table->name)) return table;
    return NULL;
}

kq_object kq_builtin_call(kq_sandbox *box, const kq_builtin *builtin, kq_object self, const kq_arguments *arguments) {
    kq_call call = {self, .all = arguments, .variant = builtin->variant};
    const bool takes_anything = builtin->parameters[0] && builtin->parameters[0][0] == '*';
    size_t used = 0;
    for (size_t i = 0; i < KQ_MAX_PARAMETERS && builtin->parameters[i]; i++) {
        call.given[i] = i < arguments->positional.count
                            ? arguments->positional.items[i]
                            : kq_objects_get(box, &arguments->named, kq_word(builtin->parameters[i]));
        used += call.given[i].kind != KQ_ABSENT;
    }
    if (!takes_anything && used != arguments->positional.count + arguments->named.count / 2)
        kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "'%s' with these arguments is not supported", builtin->name);
    kq_sandbox_enter(box);
    const kq_object result = builtin->function(box, &call);
    kq_sandbox_leave(box);
    return result;
}

kq_object kq_apply_filter(kq_sandbox *box, kq_marked name, kq_object subject, const kq_arguments *arguments) {
    const kq_builtin *filter = kq_builtin_find(kq_string_filters, name);
    if (filter && subject.kind != KQ_STRING) subject = kq_text(kq_object_string(box, subject));
    if (!filter) filter = kq_builtin_find(kq_filters, name);
    if (!filter) kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "the filter '%.*s' is not supported", KQ_SHOWN(name));
    return kq_builtin_call(box, filter, subject, arguments);
}

kq_object kq_apply_test(kq_sandbox *box, kq_marked name, kq_object subject, const kq_arguments *arguments) {
    const kq_builtin *test = kq_builtin_find(kq_tests, name);
    if (!test) kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "the test '%.*s' is not supported", KQ_SHOWN(name));
    return kq_builtin_call(box, test, subject, arguments);
}
