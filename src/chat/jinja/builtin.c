/* Calling builtins; and the tests, the methods of dicts and the global functions. */
#include "chat/jinja/builtin.h"

#include <time.h>

#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"
#include "text/unicode.h"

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

/* ---- Tests ---- */

#define ANY(kind) (1 << (kind))
#define SEQUENCES (ANY(KQ_UNDEFINED) | ANY(KQ_STRING) | ANY(KQ_LIST) | ANY(KQ_DICT))

enum { LESS = 1, SAME = 2, MORE = 4 };

static kq_object has_kind(kq_sandbox *box, const kq_call *call) {
    (void)box;
    return kq_boolean(call->variant & ANY(call->self.kind));
}

static kq_object is_truth(kq_sandbox *box, const kq_call *call) {
    (void)box;
    return kq_boolean(call->self.kind == KQ_BOOLEAN && call->self.integer == call->variant);
}

static kq_object equals(kq_sandbox *box, const kq_call *call) {
    return kq_boolean(kq_object_equal(box, call->self, call->given[0]) == call->variant);
}

static kq_object is_same(kq_sandbox *box, const kq_call *call) {
    const kq_object a = call->self, b = call->given[0];
    if (a.kind != b.kind) return kq_boolean(false);
    return kq_boolean(a.kind == KQ_LIST || a.kind == KQ_DICT ? a.values == b.values : kq_object_equal(box, a, b));
}

static kq_object is_ordered(kq_sandbox *box, const kq_call *call) {
    return kq_boolean(call->variant >> (kq_object_compare(box, call->self, call->given[0]) + 1) & 1);
}

static kq_object is_in(kq_sandbox *box, const kq_call *call) {
    return kq_boolean(kq_object_contains(box, call->given[0], call->self));
}

static kq_object has_remainder(kq_sandbox *box, const kq_call *call) {
    const kq_object divisor = call->given[0].kind == KQ_ABSENT ? kq_integer(2) : call->given[0];
    return kq_boolean(kq_number(kq_operate(box, call->self, kq_marked_of("%"), divisor)) == call->variant);
}

const kq_builtin kq_tests[] = {
    {"==", equals, true, {"b"}},
    {"!=", equals, false, {"b"}},
    {"<", is_ordered, LESS, {"b"}},
    {"<=", is_ordered, LESS | SAME, {"b"}},
    {">", is_ordered, MORE, {"b"}},
    {">=", is_ordered, MORE | SAME, {"b"}},
    {"in", is_in, 0, {"seq"}},
    {"defined", has_kind, ~ANY(KQ_UNDEFINED)},
    {"undefined", has_kind, ANY(KQ_UNDEFINED)},
    {"none", has_kind, ANY(KQ_NONE)},
    {"boolean", has_kind, ANY(KQ_BOOLEAN)},
    {"integer", has_kind, ANY(KQ_INTEGER)},
    {"float", has_kind, ANY(KQ_REAL)},
    {"number", has_kind, ANY(KQ_BOOLEAN) | ANY(KQ_INTEGER) | ANY(KQ_REAL)},
    {"string", has_kind, ANY(KQ_STRING)},
    {"mapping", has_kind, ANY(KQ_DICT)},
    {"sequence", has_kind, SEQUENCES},
    {"iterable", has_kind, SEQUENCES | ANY(KQ_LOOP)},
    {"callable", has_kind, ANY(KQ_UNDEFINED) | ANY(KQ_LOOP) | ANY(KQ_MACRO) | ANY(KQ_BUILTIN)},
    {"true", is_truth, true},
    {"false", is_truth, false},
    {"sameas", is_same, 0, {"other"}},
    {"eq", equals, true, {"b"}},
    {"equalto", equals, true, {"b"}},
    {"ne", equals, false, {"b"}},
    {"lt", is_ordered, LESS, {"b"}},
    {"le", is_ordered, LESS | SAME, {"b"}},
    {"gt", is_ordered, MORE, {"b"}},
    {"ge", is_ordered, MORE | SAME, {"b"}},
    {"even", has_remainder, 0},
    {"odd", has_remainder, 1},
    {"divisibleby", has_remainder, 0, {"num"}},
    {0},
};

/* ---- Methods of dicts. transformers' sandbox allows none that changes one. ---- */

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

/* ---- Global functions ---- */

static kq_object make_mapping(kq_sandbox *box, const kq_call *call) {
    const kq_object mapping = kq_collection(box, (kq_object_kind)call->variant, KQ_PLAIN), base = call->given[0];
    if (call->all->positional.count) {
        const kq_objects *pairs =
            kq_object_items(box, base.kind == KQ_DICT ? kq_object_pairs(box, base, KQ_PLAIN) : base);
        for (size_t i = 0; i < pairs->count; i++) {
            const kq_objects *pair = kq_object_items(box, pairs->items[i]);
            if (pair->count != 2) kq_object_refuse(box, pairs->items[i], "a key and a value");
            kq_objects_set(box, mapping.values, pair->items[0], pair->items[1]);
        }
    }
    const kq_objects *named = &call->all->named;
    for (size_t i = 0; i < named->count; i += 2)
        kq_objects_set(box, mapping.values, named->items[i], named->items[i + 1]);
    return mapping;
}

static kq_object make_range(kq_sandbox *box, const kq_call *call) {
    enum { SANDBOX_LIMIT = 100000 };
    const bool has_start = call->given[1].kind != KQ_ABSENT;
    const int64_t stop = kq_object_whole(box, call->given[has_start]);
    const int64_t step = call->given[2].kind == KQ_ABSENT ? 1 : kq_object_whole(box, call->given[2]);
    const kq_object range = kq_collection(box, KQ_LIST, KQ_VIEW);
    if (!step) kq_sandbox_raise(box, "a range's step is zero");
    for (int64_t i = has_start ? kq_object_whole(box, call->given[0]) : 0; step > 0 ? i < stop : i > stop;) {
        if (range.values->count == SANDBOX_LIMIT) kq_sandbox_raise(box, "a range is longer than %d", SANDBOX_LIMIT);
        kq_objects_push(box, range.values, kq_integer(i));
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return range;
}

static kq_object raise_exception(kq_sandbox *box, const kq_call *call) {
    const kq_marked message = kq_object_string(box, call->given[0]);
    kq_sandbox_raise(box, "%.*s", KQ_SHOWN(message));
}

static kq_object strftime_now(kq_sandbox *box, const kq_call *call) {
    const kq_marked given = kq_object_text(box, call->given[0]);
    char format[128] = "", date[256];
    if (given.size >= sizeof format) kq_sandbox_raise(box, "a date format is longer than %zu bytes", sizeof format - 1);
    memcpy(format, given.data, given.size);
    struct tm now;
    const size_t size = localtime_r(&(time_t){time(NULL)}, &now) ? strftime(date, sizeof date, format, &now) : 0;
    if (kq_utf8_check((kq_string){date, size}) != KQ_OK) kq_sandbox_raise(box, "this locale's dates are not UTF-8");
    kq_marked text = kq_marked_of("");
    kq_sandbox_spend(box, 100);
    kq_marked_append_bytes(box, &text, date, size, true);
    return kq_text(text);
}

const kq_builtin kq_globals[] = {
    {"namespace", make_mapping, KQ_NAMESPACE, {"*"}},    {"dict", make_mapping, KQ_DICT, {"*"}},
    {"range", make_range, 0, {"start", "stop", "step"}}, {"raise_exception", raise_exception, 0, {"message"}},
    {"strftime_now", strftime_now, 0, {"format"}},       {0},
};
