/* The filters of numbers, lists and dicts. */
#include <math.h>

#include "chat/jinja/builtin.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"

static const kq_arguments no_arguments;

static kq_value length(kq_run *run, const kq_call *call) {
    return kq_integer((int64_t)kq_value_length(run, call->self));
}

static kq_value or_default(kq_run *run, const kq_call *call) {
    (void)run;
    const bool lacking = kq_value_true(call->given[1]) ? !kq_value_true(call->self) : call->self.kind == KQ_UNDEFINED;
    return !lacking ? call->self : call->given[0].kind == KQ_ABSENT ? kq_word("") : call->given[0];
}

static kq_value to_json(kq_run *run, const kq_call *call) {
    const kq_value indent = call->given[1], separators = call->given[2];
    kq_print_style style = {true,
                            kq_value_true(call->given[0]),
                            kq_value_true(call->given[3]),
                            NULL,
                            kq_marked_of(kq_is_given(indent) ? "," : ", "),
                            kq_marked_of(": ")};
    kq_marked margin, out = kq_marked_of("");
    if (kq_is_given(indent)) {
        margin = indent.kind == KQ_STRING ? indent.text : kq_operate(run, kq_word(" "), kq_marked_of("*"), indent).text;
        style.indent = &margin;
    }
    if (kq_is_given(separators)) {
        style.after_item = kq_value_text(run, kq_item_of(run, separators, kq_integer(0)));
        style.after_key = kq_value_text(run, kq_item_of(run, separators, kq_integer(1)));
    }
    kq_value_print(run, &out, call->self, &style);
    return kq_text(out);
}

static kq_value to_number(kq_run *run, const kq_call *call) {
    const kq_value self = call->self;
    const bool whole = call->variant == KQ_INTEGER;
    if (self.kind == KQ_UNDEFINED) kq_value_refuse(run, self, "");
    if (whole && kq_is_whole(self)) return kq_integer(self.integer);
    double real = kq_is_number(self) ? kq_number(self) : 0;
    const bool valid =
        kq_is_number(self) ||
        (self.kind == KQ_STRING && kq_read_real(kq_marked_strip(run, self.text, KQ_BOTH_SIDES, NULL), &real));
    if (!valid || (whole && !isfinite(real)))
        return call->given[0].kind != KQ_ABSENT ? call->given[0] : whole ? kq_integer(0) : kq_real(0);
    if (whole && fabs(real) > 0x1p53) kq_run_fail(run, KQ_ERROR_UNSUPPORTED, "int past 2^53 is not supported");
    return whole ? kq_integer((int64_t)real) : kq_real(real);
}

static kq_value absolute(kq_run *run, const kq_call *call) {
    const int sign = kq_value_compare(run, call->self, kq_integer(0)) < 0 ? -1 : 1;
    return kq_operate(run, call->self, kq_marked_of("*"), kq_integer(sign));
}

static kq_value to_list(kq_run *run, const kq_call *call) {
    return (kq_value){KQ_LIST, .values = kq_value_items(run, call->self)};
}

static kq_value items_of(kq_run *run, const kq_call *call) {
    if (call->self.kind == KQ_UNDEFINED) return kq_collection(run, KQ_LIST, KQ_GENERATOR);
    return kq_value_pairs(run, call->self, KQ_GENERATOR);
}

static kq_value sequence_of(kq_run *run, const kq_call *call) {
    return call->self.kind == KQ_STRING ? call->self : to_list(run, call);
}

static kq_value item_at(kq_run *run, const kq_call *call) {
    return kq_item_of(run, sequence_of(run, call), kq_integer(call->variant));
}

static kq_value reversed(kq_run *run, const kq_call *call) {
    kq_value result =
        kq_slice_of(run, sequence_of(run, call), (kq_value){KQ_NONE}, (kq_value){KQ_NONE}, kq_integer(-1));
    if (result.kind == KQ_LIST && call->self.flavour != KQ_GENERATOR) result.flavour = KQ_GENERATOR;
    return result;
}

/* Follows a path such as "function.name", if there is one. A fallback stands in for each step that is undefined. */
static kq_value attribute_or(kq_run *run, kq_value item, kq_value path, kq_value fallback) {
    if (path.kind != KQ_STRING) return kq_is_given(path) ? kq_item_of(run, item, path) : item;
    for (size_t start = 0, end; start <= path.text.size; start = end + 1) {
        end = kq_marked_find(run, path.text, start, kq_marked_of("."));
        end = KQ_MIN(end, path.text.size);
        const kq_marked part = kq_marked_part(path.text, start, end);
        const bool digit = part.size == 1 && part.data[0] >= '0' && part.data[0] <= '9';
        kq_run_spend(run, 1);
        item = kq_item_of(run, item, digit ? kq_integer(part.data[0] - '0') : kq_text(part));
        if (item.kind == KQ_UNDEFINED && kq_is_given(fallback)) item = fallback;
    }
    return item;
}

static kq_value attribute_at(kq_run *run, kq_value item, kq_value path) {
    return attribute_or(run, item, path, (kq_value){KQ_ABSENT});
}

/* What each item is compared or joined by. */
static kq_values keys_of(kq_run *run, const kq_values *items, kq_value path, bool case_sensitive) {
    kq_values keys = {0};
    for (size_t i = 0; i < items->count; i++) {
        kq_value key = attribute_at(run, items->items[i], path);
        if (key.kind == KQ_STRING && !case_sensitive)
            key = kq_apply_filter(run, kq_marked_of("lower"), key, &no_arguments);
        kq_values_push(run, &keys, key);
    }
    return keys;
}

static kq_value join(kq_run *run, const kq_call *call) {
    const kq_values parts = keys_of(run, kq_value_items(run, call->self), call->given[1], true);
    const bool separated = call->given[0].kind != KQ_ABSENT;
    return kq_text(kq_join(run, &parts, separated ? kq_value_string(run, call->given[0]) : kq_marked_of("")));
}

static kq_value sum(kq_run *run, const kq_call *call) {
    const kq_values terms = keys_of(run, kq_value_items(run, call->self), call->given[0], true);
    kq_value total = kq_is_given(call->given[1]) ? call->given[1] : kq_integer(0);
    for (size_t i = 0; i < terms.count; i++) total = kq_operate(run, total, kq_marked_of("+"), terms.items[i]);
    return total;
}

static kq_value sorted_by(kq_run *run, kq_value items, kq_value path, kq_value case_sensitive, bool reverse) {
    const kq_value sorted = kq_collection(run, KQ_LIST, KQ_PLAIN);
    *sorted.values = *kq_value_items(run, items);
    const kq_values keys = keys_of(run, sorted.values, path, kq_value_true(case_sensitive));
    kq_values_sort(run, sorted.values, &keys, reverse);
    return sorted;
}

static kq_value sort(kq_run *run, const kq_call *call) {
    return sorted_by(run, call->self, call->given[2], call->given[1], kq_value_true(call->given[0]));
}

static kq_value sort_dict(kq_run *run, const kq_call *call) {
    const kq_value column = kq_integer(kq_value_equal(run, call->given[1], kq_word("value")));
    return sorted_by(run, kq_value_pairs(run, call->self, KQ_PLAIN), column, call->given[0],
                     kq_value_true(call->given[2]));
}

static kq_value extreme(kq_run *run, const kq_call *call) {
    return kq_item_of(run, sorted_by(run, call->self, call->given[1], call->given[0], call->variant), kq_integer(0));
}

static kq_value unique(kq_run *run, const kq_call *call) {
    const kq_values *items = kq_value_items(run, call->self);
    kq_values keys = keys_of(run, items, call->given[1], kq_value_true(call->given[0]));
    const kq_value kept = kq_collection(run, KQ_LIST, KQ_GENERATOR), earlier = {KQ_LIST, .values = &keys};
    for (keys.count = 0; keys.count < items->count; keys.count++)
        if (!kq_value_contains(run, earlier, keys.items[keys.count]))
            kq_values_push(run, kept.values, items->items[keys.count]);
    return kept;
}

/* Takes the first positional argument off; KQ_ABSENT if there is none. */
static kq_value shift(kq_arguments *arguments) {
    if (!arguments->positional.count) return (kq_value){KQ_ABSENT};
    arguments->positional.count--;
    return *arguments->positional.items++;
}

/* Jinja's lazy filters take any false value for an empty list. */
static kq_values lazy_items(kq_run *run, kq_value value) {
    return kq_value_true(value) ? *kq_value_items(run, value) : (kq_values){0};
}

static kq_value map(kq_run *run, const kq_call *call) {
    kq_arguments rest = *call->all;
    const kq_value filter = shift(&rest), path = kq_values_get(run, &rest.named, kq_word("attribute"));
    const kq_value fallback = kq_values_get(run, &rest.named, kq_word("default"));
    const kq_value mapped = kq_collection(run, KQ_LIST, KQ_GENERATOR);
    const kq_values items = lazy_items(run, call->self);
    for (size_t i = 0; i < items.count; i++) {
        const kq_value item = filter.kind == KQ_ABSENT && path.kind != KQ_ABSENT
                                  ? attribute_or(run, items.items[i], path, fallback)
                                  : kq_apply_filter(run, kq_value_text(run, filter), items.items[i], &rest);
        kq_values_push(run, mapped.values, item);
    }
    return mapped;
}

enum { KEEPS_PASSING = 1, BY_ATTRIBUTE = 2 };

static kq_value choose(kq_run *run, const kq_call *call) {
    kq_arguments rest = *call->all;
    const kq_value path = call->variant & BY_ATTRIBUTE ? shift(&rest) : (kq_value){KQ_ABSENT}, test = shift(&rest);
    const kq_value chosen = kq_collection(run, KQ_LIST, KQ_GENERATOR);
    const kq_values items = lazy_items(run, call->self);
    kq_run_spend(run, items.count);
    for (size_t i = 0; i < items.count; i++) {
        kq_value verdict = attribute_at(run, items.items[i], path);
        if (test.kind != KQ_ABSENT) verdict = kq_apply_test(run, kq_value_text(run, test), verdict, &rest);
        if (kq_value_true(verdict) == (call->variant & KEEPS_PASSING))
            kq_values_push(run, chosen.values, items.items[i]);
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
