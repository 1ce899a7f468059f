#include "chat/jinja/value.h"

void kq_values_push(kq_run *run, kq_values *values, kq_value value) {
    kq_run_spend(run, 1);
    if (values->count == values->room) {
        values->room = KQ_MAX(2, 2 * values->room);
        kq_value *items = kq_run_allocate(run, values->room * sizeof *items);
        if (values->count) memcpy(items, values->items, values->count * sizeof *items);
        values->items = items;
    }
    values->items[values->count++] = value;
}

static kq_value *find(kq_run *run, const kq_values *mapping, kq_value key) {
    kq_run_spend(run, mapping->count / 16);
    for (size_t i = 0; i < mapping->count; i += 2)
        if (kq_value_equal(run, mapping->items[i], key)) return &mapping->items[i + 1];
    return NULL;
}

kq_value kq_values_get(kq_run *run, const kq_values *mapping, kq_value key) {
    const kq_value *found = find(run, mapping, key);
    return found ? *found : (kq_value){KQ_ABSENT};
}

void kq_values_set(kq_run *run, kq_values *mapping, kq_value key, kq_value value) {
    kq_value *found = find(run, mapping, key);
    if (found) {
        *found = value;
        return;
    }
    kq_values_push(run, mapping, key);
    kq_values_push(run, mapping, value);
}

void kq_value_refuse(kq_run *run, kq_value value, const char *wanted) {
    static const char *const names[] = {"nothing", "undefined", "none",      "a boolean", "an integer",
                                        "a float", "a string",  "a list",    "a dict",    "a namespace",
                                        "a loop",  "a macro",   "a function"};
    if (value.kind == KQ_UNDEFINED) kq_run_raise(run, "'%.*s' is undefined", KQ_SHOWN(value.text));
    kq_run_raise(run, "expected %s, and got %s", wanted, names[value.kind]);
}

kq_marked kq_value_text(kq_run *run, kq_value value) {
    if (value.kind != KQ_STRING) kq_value_refuse(run, value, "a string");
    return value.text;
}

int64_t kq_value_whole(kq_run *run, kq_value value) {
    if (!kq_is_whole(value)) kq_value_refuse(run, value, "an integer");
    return value.integer;
}

bool kq_value_true(kq_value value) {
    if (kq_is_number(value)) return kq_number(value) != 0;
    if (value.kind == KQ_STRING) return value.text.size;
    if (value.kind == KQ_LIST || value.kind == KQ_DICT) return value.values->count || value.flavour == KQ_GENERATOR;
    return value.kind > KQ_NONE;
}

static bool same_contents(kq_run *run, kq_value a, kq_value b) {
    const kq_value *items = a.values->items;
    bool same = a.flavour == b.flavour && a.values->count == b.values->count;
    kq_run_enter(run);
    for (size_t i = 0; same && i < a.values->count; i += a.kind == KQ_DICT ? 2 : 1) {
        kq_run_spend(run, 1);
        same = a.kind == KQ_DICT ? kq_value_equal(run, items[i + 1], kq_values_get(run, b.values, items[i]))
                                 : kq_value_equal(run, items[i], b.values->items[i]);
    }
    kq_run_leave(run);
    return same;
}

bool kq_value_equal(kq_run *run, kq_value a, kq_value b) {
    if (kq_is_whole(a) && kq_is_whole(b)) return a.integer == b.integer;
    if (kq_is_number(a) && kq_is_number(b)) return kq_number(a) == kq_number(b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case KQ_STRING: kq_run_scan(run, KQ_MIN(a.text.size, b.text.size)); return kq_marked_equal(a.text, b.text);
    case KQ_LIST:
    case KQ_DICT: return same_contents(run, a, b);
    case KQ_NAMESPACE:
    case KQ_LOOP: return a.values == b.values;
    case KQ_MACRO: return a.macro == b.macro;
    case KQ_BUILTIN: return a.builtin == b.builtin;
    default: return true;
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int kq_value_compare(kq_run *run, kq_value a, kq_value b) {
    if (kq_is_whole(a) && kq_is_whole(b)) return ORDER(a.integer, b.integer);
    if (kq_is_number(a) && kq_is_number(b)) return ORDER(kq_number(a), kq_number(b));
    if (a.kind == KQ_STRING) {
        const size_t common = KQ_MIN(a.text.size, kq_value_text(run, b).size);
        kq_run_scan(run, common);
        const int order = memcmp(a.text.data, b.text.data, common);
        return order ? ORDER(order, 0) : ORDER(a.text.size, b.text.size);
    }
    if (a.kind != KQ_LIST || b.kind != KQ_LIST)
        kq_value_refuse(run, kq_is_number(a) || a.kind == KQ_LIST ? b : a, "values that can be ordered");
    size_t i = 0;
    const size_t common = KQ_MIN(a.values->count, b.values->count);
    while (i < common && kq_value_equal(run, a.values->items[i], b.values->items[i])) i++;
    kq_run_spend(run, i);
    if (i == common) return ORDER(a.values->count, b.values->count);
    kq_run_enter(run);
    const int order = kq_value_compare(run, a.values->items[i], b.values->items[i]);
    kq_run_leave(run);
    return order;
}

bool kq_value_contains(kq_run *run, kq_value whole, kq_value part) {
    if (whole.kind == KQ_STRING) return kq_marked_find(run, whole.text, 0, kq_value_text(run, part)) != SIZE_MAX;
    if (whole.kind == KQ_DICT) return find(run, whole.values, part);
    const kq_values *values = kq_value_items(run, whole);
    for (size_t i = 0; i < values->count; i++) {
        kq_run_spend(run, 1);
        if (kq_value_equal(run, values->items[i], part)) return true;
    }
    return false;
}

size_t kq_value_length(kq_run *run, kq_value value) {
    if (value.kind == KQ_STRING) return kq_marked_length(run, value.text);
    return value.kind == KQ_DICT ? value.values->count / 2 : kq_value_items(run, value)->count;
}

kq_values *kq_value_items(kq_run *run, kq_value value) {
    if (value.kind == KQ_LIST) return value.values;
    kq_values *items = kq_run_allocate(run, sizeof *items);
    if (value.kind == KQ_DICT) {
        for (size_t i = 0; i < value.values->count; i += 2) kq_values_push(run, items, value.values->items[i]);
    } else if (value.kind == KQ_STRING) {
        for (size_t start = 0, end = 0; start < value.text.size; start = end) {
            kq_marked_next(value.text, &end);
            kq_values_push(run, items, kq_text(kq_marked_part(value.text, start, end)));
        }
    } else if (value.kind != KQ_UNDEFINED) {
        kq_value_refuse(run, value, "a list, a dict or a string");
    }
    return items;
}

kq_value kq_value_pairs(kq_run *run, kq_value dict, kq_flavour flavour) {
    if (dict.kind != KQ_DICT) kq_value_refuse(run, dict, "a dict");
    const kq_value pairs = kq_collection(run, KQ_LIST, flavour);
    for (size_t i = 0; i < dict.values->count; i += 2) {
        const kq_value pair = kq_collection(run, KQ_LIST, KQ_TUPLE);
        *pair.values = (kq_values){dict.values->items + i, 2, 2};
        kq_values_push(run, pairs.values, pair);
    }
    return pairs;
}

/* A merge sort of indices: a comparison may jump out, which qsort does not allow. */
void kq_values_sort(kq_run *run, kq_values *items, const kq_values *keys, bool reverse) {
    const size_t count = items->count;
    size_t *from = kq_run_allocate(run, 2 * count * sizeof *from), *to = from + count;
    for (size_t i = 0; i < count; i++) from[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        kq_run_spend(run, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            const size_t middle = KQ_MIN(start + width, count), end = KQ_MIN(middle + width, count);
            for (size_t i = start, left = start, right = middle; i < end; i++) {
                bool takes_right = left == middle;
                if (!takes_right && right < end)
                    takes_right =
                        kq_value_compare(run, keys->items[from[left]], keys->items[from[right]]) == (reverse ? -1 : 1);
                to[i] = from[takes_right ? right++ : left++];
            }
        }
        memcpy(from, to, count * sizeof *from);
    }
    kq_values sorted = {0};
    for (size_t i = 0; i < count; i++) kq_values_push(run, &sorted, items->items[from[i]]);
    *items = sorted;
}
