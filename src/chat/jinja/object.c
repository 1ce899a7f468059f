#include "chat/jinja/object.h"

void kq_objects_push(kq_sandbox *box, kq_objects *values, kq_object value) {
    kq_sandbox_spend(box, 1);
    if (values->count == values->room) {
        values->room = KQ_MAX(2, 2 * values->room);
        kq_object *items = kq_sandbox_allocate(box, values->room * sizeof *items);
        if (values->count) memcpy(items, values->items, values->count * sizeof *items);
        values->items = items;
    }
    values->items[values->count++] = value;
}

static kq_object *find(kq_sandbox *box, const kq_objects *mapping, kq_object key) {
    kq_sandbox_spend(box, mapping->count / 16);
    for (size_t i = 0; i < mapping->count; i += 2)
        if (kq_object_equal(box, mapping->items[i], key)) return &mapping->items[i + 1];
    return NULL;
}

kq_object kq_objects_get(kq_sandbox *box, const kq_objects *mapping, kq_object key) {
    const kq_object *found = find(box, mapping, key);
    return found ? *found : (kq_object){KQ_ABSENT};
}

void kq_objects_set(kq_sandbox *box, kq_objects *mapping, kq_object key, kq_object value) {
    kq_object *found = find(box, mapping, key);
    if (found) {
        *found = value;
        return;
    }
    kq_objects_push(box, mapping, key);
    kq_objects_push(box, mapping, value);
}

void kq_object_refuse(kq_sandbox *box, kq_object value, const char *wanted) {
    static const char *const names[] = {"nothing", "undefined", "none",      "a boolean", "an integer",
                                        "a float", "a string",  "a list",    "a dict",    "a namespace",
                                        "a loop",  "a macro",   "a function"};
    if (value.kind == KQ_UNDEFINED) kq_sandbox_raise(box, "'%.*s' is undefined", KQ_SHOWN(value.text));
    kq_sandbox_raise(box, "expected %s, and got %s", wanted, names[value.kind]);
}

kq_marked kq_object_text(kq_sandbox *box, kq_object value) {
    if (value.kind != KQ_STRING) kq_object_refuse(box, value, "a string");
    return value.text;
}

int64_t kq_object_whole(kq_sandbox *box, kq_object value) {
    if (!kq_is_whole(value)) kq_object_refuse(box, value, "an integer");
    return value.integer;
}

bool kq_object_true(kq_object value) {
    if (kq_is_number(value)) return kq_number(value) != 0;
    if (value.kind == KQ_STRING) return value.text.size;
    if (value.kind == KQ_LIST || value.kind == KQ_DICT) return value.values->count || value.flavour == KQ_GENERATOR;
    return value.kind > KQ_NONE;
}

static bool same_contents(kq_sandbox *box, kq_object a, kq_object b) {
    const kq_object *items = a.values->items;
    bool same = a.flavour == b.flavour && a.values->count == b.values->count;
    kq_sandbox_enter(box);
    for (size_t i = 0; same && i < a.values->count; i += a.kind == KQ_DICT ? 2 : 1) {
        kq_sandbox_spend(box, 1);
        same = a.kind == KQ_DICT ? kq_object_equal(box, items[i + 1], kq_objects_get(box, b.values, items[i]))
                                 : kq_object_equal(box, items[i], b.values->items[i]);
    }
    kq_sandbox_leave(box);
    return same;
}

bool kq_object_equal(kq_sandbox *box, kq_object a, kq_object b) {
    if (kq_is_whole(a) && kq_is_whole(b)) return a.integer == b.integer;
    if (kq_is_number(a) && kq_is_number(b)) return kq_number(a) == kq_number(b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case KQ_STRING: kq_sandbox_scan(box, KQ_MIN(a.text.size, b.text.size)); return kq_marked_equal(a.text, b.text);
    case KQ_LIST:
    case KQ_DICT: return same_contents(box, a, b);
    case KQ_NAMESPACE:
    case KQ_LOOP: return a.values == b.values;
    case KQ_MACRO: return a.macro == b.macro;
    case KQ_BUILTIN: return a.builtin == b.builtin;
    default: return true;
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int kq_object_compare(kq_sandbox *box, kq_object a, kq_object b) {
    if (kq_is_whole(a) && kq_is_whole(b)) return ORDER(a.integer, b.integer);
    if (kq_is_number(a) && kq_is_number(b)) return ORDER(kq_number(a), kq_number(b));
    if (a.kind == KQ_STRING) {
        const size_t common = KQ_MIN(a.text.size, kq_object_text(box, b).size);
        kq_sandbox_scan(box, common);
        const int order = memcmp(a.text.data, b.text.data, common);
        return order ? ORDER(order, 0) : ORDER(a.text.size, b.text.size);
    }
    if (a.kind != KQ_LIST || b.kind != KQ_LIST)
        kq_object_refuse(box, kq_is_number(a) || a.kind == KQ_LIST ? b : a, "values that can be ordered");
    size_t i = 0;
    const size_t common = KQ_MIN(a.values->count, b.values->count);
    while (i < common && kq_object_equal(box, a.values->items[i], b.values->items[i])) i++;
    kq_sandbox_spend(box, i);
    if (i == common) return ORDER(a.values->count, b.values->count);
    kq_sandbox_enter(box);
    const int order = kq_object_compare(box, a.values->items[i], b.values->items[i]);
    kq_sandbox_leave(box);
    return order;
}

bool kq_object_contains(kq_sandbox *box, kq_object whole, kq_object part) {
    if (whole.kind == KQ_STRING) return kq_marked_find(box, whole.text, 0, kq_object_text(box, part)) != SIZE_MAX;
    if (whole.kind == KQ_DICT) return find(box, whole.values, part);
    const kq_objects *values = kq_object_items(box, whole);
    for (size_t i = 0; i < values->count; i++) {
        kq_sandbox_spend(box, 1);
        if (kq_object_equal(box, values->items[i], part)) return true;
    }
    return false;
}

size_t kq_object_length(kq_sandbox *box, kq_object value) {
    if (value.kind == KQ_STRING) return kq_marked_length(box, value.text);
    return value.kind == KQ_DICT ? value.values->count / 2 : kq_object_items(box, value)->count;
}

kq_objects *kq_object_items(kq_sandbox *box, kq_object value) {
    if (value.kind == KQ_LIST) return value.values;
    kq_objects *items = kq_sandbox_allocate(box, sizeof *items);
    if (value.kind == KQ_DICT) {
        for (size_t i = 0; i < value.values->count; i += 2) kq_objects_push(box, items, value.values->items[i]);
    } else if (value.kind == KQ_STRING) {
        for (size_t start = 0, end = 0; start < value.text.size; start = end) {
            kq_marked_next(value.text, &end);
            kq_objects_push(box, items, kq_text(kq_marked_part(value.text, start, end)));
        }
    } else if (value.kind != KQ_UNDEFINED) {
        kq_object_refuse(box, value, "a list, a dict or a string");
    }
    return items;
}

kq_object kq_object_pairs(kq_sandbox *box, kq_object dict, kq_flavour flavour) {
    if (dict.kind != KQ_DICT) kq_object_refuse(box, dict, "a dict");
    const kq_object pairs = kq_collection(box, KQ_LIST, flavour);
    for (size_t i = 0; i < dict.values->count; i += 2) {
        const kq_object pair = kq_collection(box, KQ_LIST, KQ_TUPLE);
        *pair.values = (kq_objects){dict.values->items + i, 2, 2};
        kq_objects_push(box, pairs.values, pair);
    }
    return pairs;
}

/* A merge sort of indices: a comparison may jump out, which qsort does not allow. */
void kq_objects_sort(kq_sandbox *box, kq_objects *items, const kq_objects *keys, bool reverse) {
    const size_t count = items->count;
    size_t *from = kq_sandbox_allocate(box, 2 * count * sizeof *from), *to = from + count;
    for (size_t i = 0; i < count; i++) from[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        kq_sandbox_spend(box, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            const size_t middle = KQ_MIN(start + width, count), end = KQ_MIN(middle + width, count);
            for (size_t i = start, left = start, right = middle; i < end; i++) {
                bool takes_right = left == middle;
                if (!takes_right && right < end)
                    takes_right =
                        kq_object_compare(box, keys->items[from[left]], keys->items[from[right]]) == (reverse ? -1 : 1);
                to[i] = from[takes_right ? right++ : left++];
            }
        }
        memcpy(from, to, count * sizeof *from);
    }
    kq_objects sorted = {0};
    for (size_t i = 0; i < count; i++) kq_objects_push(box, &sorted, items->items[from[i]]);
    *items = sorted;
}
