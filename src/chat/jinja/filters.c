/* The filters of numbers, lists and dicts. */
#include <math.h>

#include "chat/jinja/builtin.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"

static const kq_arguments no_arguments;

static kq_object length(kq_sandbox *box, const kq_call *call) {
    return kq_integer((int64_t)kq_object_length(box, call->self));
}

static kq_object or_default(kq_sandbox *box, const kq_call *call) {
    (void)box;
    const bool lacking = kq_object_true(call->given[1]) ? !kq_object_true(call->self) : call->self.kind == KQ_UNDEFINED;
    return !lacking ? call->self : call->given[0].kind == KQ_ABSENT ? kq_word("") : call->given[0];
}

static kq_object to_json(kq_sandbox *box, const kq_call *call) {
    const kq_object indent = call->given[1], separators = call->given[2];
    kq_print_style style = {.json = true,
                            .ascii = kq_object_true(call->given[0]),
                            .sort_keys = kq_object_true(call->given[3]),
                            .after_item = kq_marked_of(kq_is_given(indent) ? "," : ", "),
                            .after_key = kq_marked_of(": ")};
    kq_marked margin, out = kq_marked_of("");
    if (kq_is_given(indent)) {
        margin = indent.kind == KQ_STRING ? indent.text : kq_operate(box, kq_word(" "), kq_marked_of("*"), indent).text;
        style.indent = &margin;
    }
    if (kq_is_given(separators)) {
        style.after_item = kq_object_text(box, kq_item_of(box, separators, kq_integer(0)));
        style.after_key = kq_object_text(box, kq_item_of(box, separators, kq_integer(1)));
    }
    kq_object_print(box, &out, call->self, &style);
    return kq_text(out);
}

static kq_object to_number(kq_sandbox *box, const kq_call *call) {
    const kq_object self = call->self;
    const bool whole = call->variant == KQ_INTEGER;
    if (self.kind == KQ_UNDEFINED) kq_object_refuse(box, self, "");
    if (whole && kq_is_whole(self)) return kq_integer(self.integer);
    double real = kq_is_number(self) ? kq_number(self) : 0;
    const bool valid =
        kq_is_number(self) ||
        (self.kind == KQ_STRING && kq_read_real(kq_marked_strip(box, self.text, KQ_BOTH_SIDES, NULL), &real));
    if (!valid || (whole && !isfinite(real)))
        return call->given[0].kind != KQ_ABSENT ? call->given[0] : whole ? kq_integer(0) : kq_real(0);
    if (whole && fabs(real) > 0x1p53) kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "int past 2^53 is not supported");
    return whole ? kq_integer((int64_t)real) : kq_real(real);
}

static kq_object absolute(kq_sandbox *box, const kq_call *call) {
    const int sign = kq_object_compare(box, call->self, kq_integer(0)) < 0 ? -1 : 1;
    return kq_operate(box, call->self, kq_marked_of("*"), kq_integer(sign));
}

static kq_object to_list(kq_sandbox *box, const kq_call *call) {
    return (kq_object){KQ_LIST, .values = kq_object_items(box, call->self)};
}

static kq_object items_of(kq_sandbox *box, const kq_call *call) {
    if (call->self.kind == KQ_UNDEFINED) return kq_collection(box, KQ_LIST, KQ_GENERATOR);
    return kq_object_pairs(box, call->self, KQ_GENERATOR);
}

static kq_object sequence_of(kq_sandbox *box, const kq_call *call) {
    return call->self.kind == KQ_STRING ? call->self : to_list(box, call);
}

static kq_object item_at(kq_sandbox *box, const kq_call *call) {
    return kq_item_of(box, sequence_of(box, call), kq_integer(call->variant));
}

static kq_object reversed(kq_sandbox *box, const kq_call *call) {
    kq_object result =
        kq_slice_of(box, sequence_of(box, call), (kq_object){KQ_NONE}, (kq_object){KQ_NONE}, kq_integer(-1));
    if (result.kind == KQ_LIST && call->self.flavour != KQ_GENERATOR) result.flavour = KQ_GENERATOR;
    return result;
}

/* Follows a path such as "function.name", if there is one. A fallback stands in for each step that is undefined. */
static kq_object attribute_or(kq_sandbox *box, kq_object item, kq_object path, kq_object fallback) {
    if (path.kind != KQ_STRING) return kq_is_given(path) ? kq_item_of(box, item, path) : item;
    for (size_t start = 0, end; start <= path.text.size; start = end + 1) {
        end = kq_marked_find(box, path.text, start, kq_marked_of("."));
        end = KQ_MIN(end, path.text.size);
        const kq_marked part = kq_marked_part(path.text, start, end);
        const bool digit = part.size == 1 && part.data[0] >= '0' && part.data[0] <= '9';
        kq_sandbox_spend(box, 1);
        item = kq_item_of(box, item, digit ? kq_integer(part.data[0] - '0') : kq_text(part));
        if (item.kind == KQ_UNDEFINED && kq_is_given(fallback)) item = fallback;
    }
    return item;
}

static kq_object attribute_at(kq_sandbox *box, kq_object item, kq_object path) {
    return attribute_or(box, item, path, (kq_object){KQ_ABSENT});
}

/* What each item is compared or joined by. */
static kq_objects keys_of(kq_sandbox *box, const kq_objects *items, kq_object path, bool case_sensitive) {
    kq_objects keys = {0};
    for (size_t i = 0; i < items->count; i++) {
        kq_object key = attribute_at(box, items->items[i], path);
        if (key.kind == KQ_STRING && !case_sensitive)
            key = kq_apply_filter(box, kq_marked_of("lower"), key, &no_arguments);
        kq_objects_push(box, &keys, key);
    }
    return keys;
}

static kq_object join(kq_sandbox *box, const kq_call *call) {
    const kq_objects parts = keys_of(box, kq_object_items(box, call->self), call->given[1], true);
    const bool separated = call->given[0].kind != KQ_ABSENT;
    return kq_text(kq_join(box, &parts, separated ? kq_object_string(box, call->given[0]) : kq_marked_of("")));
}

static kq_object sum(kq_sandbox *box, const kq_call *call) {
    const kq_objects terms = keys_of(box, kq_object_items(box, call->self), call->given[0], true);
    kq_object total = kq_is_given(call->given[1]) ? call->given[1] : kq_integer(0);
    for (size_t i = 0; i < terms.count; i++) total = kq_operate(box, total, kq_marked_of("+"), terms.items[i]);
    return total;
}

static kq_object sorted_by(kq_sandbox *box, kq_object items, kq_object path, kq_object case_sensitive, bool reverse) {
    const kq_object sorted = kq_collection(box, KQ_LIST, KQ_PLAIN);
    *sorted.values = *kq_object_items(box, items);
    const kq_objects keys = keys_of(box, sorted.values, path, kq_object_true(case_sensitive));
    kq_objects_sort(box, sorted.values, &keys, reverse);
    return sorted;
}

static kq_object sort(kq_sandbox *box, const kq_call *call) {
    return sorted_by(box, call->self, call->given[2], call->given[1], kq_object_true(call->given[0]));
}

static kq_object sort_dict(kq_sandbox *box, const kq_call *call) {
    const kq_object column = kq_integer(kq_object_equal(box, call->given[1], kq_word("value")));
    return sorted_by(box, kq_object_pairs(box, call->self, KQ_PLAIN), column, call->given[0],
                     kq_object_true(call->given[2]));
}

static kq_object extreme(kq_sandbox *box, const kq_call *call) {
    return kq_item_of(box, sorted_by(box, call->self, call->given[1], call->given[0], call->variant), kq_integer(0));
}

static kq_object unique(kq_sandbox *box, const kq_call *call) {
    const kq_objects *items = kq_object_items(box, call->self);
    kq_objects keys = keys_of(box, items, call->given[1], kq_object_true(call->given[0]));
    const kq_object kept = kq_collection(box, KQ_LIST, KQ_GENERATOR), earlier = {KQ_LIST, .values = &keys};
    for (keys.count = 0; keys.count < items->count; keys.count++)
        if (!kq_object_contains(box, earlier, keys.items[keys.count]))
            kq_objects_push(box, kept.values, items->items[keys.count]);
    return kept;
}

/* Takes the first positional argument off; KQ_ABSENT if there is none. */
static kq_object shift(kq_arguments *arguments) {
    if (!arguments->positional.count) return (kq_object){KQ_ABSENT};
    arguments->positional.count--;
    return *arguments->positional.items++;
}

/* Jinja's lazy filters take any false value for an empty list. */
static kq_objects lazy_items(kq_sandbox *box, kq_object value) {
    return kq_object_true(value) ? *kq_object_items(box, value) : (kq_objects){0};
}

static kq_object map(kq_sandbox *box, const kq_call *call) {
    kq_arguments rest = *call->all;
    const kq_object filter = shift(&rest), path = kq_objects_get(box, &rest.named, kq_word("attribute"));
    const kq_object fallback = kq_objects_get(box, &rest.named, kq_word("default"));
    const kq_object mapped = kq_collection(box, KQ_LIST, KQ_GENERATOR);
    const kq_objects items = lazy_items(box, call->self);
    for (size_t i = 0; i < items.count; i++) {
        const kq_object item = filter.kind == KQ_ABSENT && path.kind != KQ_ABSENT
                                   ? attribute_or(box, items.items[i], path, fallback)
                                   : kq_apply_filter(box, kq_object_text(box, filter), items.items[i], &rest);
        kq_objects_push(box, mapped.values, item);
    }
    return mapped;
}

enum { KEEPS_PASSING = 1, BY_ATTRIBUTE = 2 };

static kq_object choose(kq_sandbox *box, const kq_call *call) {
    kq_arguments rest = *call->all;
    const kq_object path = call->variant & BY_ATTRIBUTE ? shift(&rest) : (kq_object){KQ_ABSENT}, test = shift(&rest);
    const kq_object chosen = kq_collection(box, KQ_LIST, KQ_GENERATOR);
    const kq_objects items = lazy_items(box, call->self);
    kq_sandbox_spend(box, items.count);
    for (size_t i = 0; i < items.count; i++) {
        kq_object verdict = attribute_at(box, items.items[i], path);
        if (test.kind != KQ_ABSENT) verdict = kq_apply_test(box, kq_object_text(box, test), verdict, &rest);
        if (kq_object_true(verdict) == (call->variant & KEEPS_PASSING))
            kq_objects_push(box, chosen.values, items.items[i]);
    }
    return chosen;
}

const kq_builtin kq_filters[] = {
    {"length", length},
    {"count", length},
    {"default", or_default, 0, {"default_value", "boolean"}},
    {"d", or_default, 0, {"default_value", "boolean"}},
    {"tojson", to_json, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"int", to_number, KQ_INTEGER, {"default"}},
    {"float", to_number, KQ_REAL, {"default"}},
    {"abs", absolute},
    {"list", to_list},
    {"items", items_of},
    {"first", item_at, 0},
    {"last", item_at, -1},
    {"reverse", reversed},
    {"join", join, 0, {"d", "attribute"}},
    {"sum", sum, 0, {"attribute", "start"}},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", sort_dict, 0, {"case_sensitive", "by", "reverse"}},
    {"min", extreme, false, {"case_sensitive", "attribute"}},
    {"max", extreme, true, {"case_sensitive", "attribute"}},
    {"unique", unique, 0, {"case_sensitive", "attribute"}},
    {"map", map, 0, {"*"}},
    {"select", choose, KEEPS_PASSING, {"*"}},
    {"reject", choose, 0, {"*"}},
    {"selectattr", choose, BY_ATTRIBUTE | KEEPS_PASSING, {"*"}},
    {"rejectattr", choose, BY_ATTRIBUTE, {"*"}},
    {0},
};
