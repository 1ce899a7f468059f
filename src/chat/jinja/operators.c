#include "chat/jinja/operators.h"

#include <math.h>

#include "chat/jinja/builtin.h"
#include "chat/jinja/print.h"

/* Operators by one letter: themselves, and these two. */
enum { FLOOR_DIVIDE = 'f', POWER = 'p' };

static int64_t on_integers(kq_sandbox *box, int64_t a, int operation, int64_t b) {
    int64_t result = 1;
    bool overflows = false;
    if (operation == '+') {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (operation == '-') {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (operation == '*') {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (operation == POWER) {
        kq_sandbox_spend(box, (size_t)b);
        while (b-- && !overflows) overflows = __builtin_mul_overflow(result, a, &result);
    } else if (!(overflows = a == INT64_MIN && b == -1)) {
        const bool rounds_down = a % b && (a < 0) != (b < 0);
        result = operation == '%' ? a % b + (rounds_down ? b : 0) : a / b - rounds_down;
    }
    if (overflows) kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "integers past 64 bits are not supported");
    return result;
}

static double on_reals(double a, int operation, double b) {
    switch (operation) {
    case '+': return a + b;
    case '-': return a - b;
    case '*': return a * b;
    case '/': return a / b;
    case POWER: return pow(a, b);
    default: break;
    }
    double rest = fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return operation == '%' ? copysign(rest, b) : round((a - rest) / b);
}

static kq_object on_numbers(kq_sandbox *box, kq_object a, int operation, kq_object b) {
    if (!kq_is_number(a) || !kq_is_number(b)) kq_object_refuse(box, kq_is_number(a) ? b : a, "a number");
    if ((operation == '/' || operation == FLOOR_DIVIDE || operation == '%') && kq_number(b) == 0)
        kq_sandbox_raise(box, "division by zero");
    if (kq_is_whole(a) && kq_is_whole(b) && operation != '/' && (operation != POWER || b.integer >= 0))
        return kq_integer(on_integers(box, a.integer, operation, b.integer));
    return kq_real(on_reals(kq_number(a), operation, kq_number(b)));
}

static bool is_sequence(kq_object value) { return value.kind == KQ_STRING || value.kind == KQ_LIST; }

static kq_object empty_like(kq_sandbox *box, kq_object sequence) {
    return sequence.kind == KQ_STRING ? kq_word("") : kq_collection(box, KQ_LIST, sequence.flavour);
}

static void extend(kq_sandbox *box, kq_object *sequence, kq_object more) {
    if (more.kind != sequence->kind) kq_object_refuse(box, more, sequence->kind == KQ_LIST ? "a list" : "a string");
    kq_sandbox_spend(box, 1);
    if (more.kind == KQ_STRING) kq_marked_append(box, &sequence->text, more.text);
    else
        for (size_t i = 0; i < more.values->count; i++) kq_objects_push(box, sequence->values, more.values->items[i]);
}

static kq_object repeated(kq_sandbox *box, kq_object sequence, int64_t times) {
    kq_object result = empty_like(box, sequence);
    for (; times > 0; times--) extend(box, &result, sequence);
    return result;
}

static kq_object joined(kq_sandbox *box, kq_object a, kq_object b) {
    if (a.kind == KQ_LIST) {
        a = repeated(box, a, 1);
    } else if (b.kind == KQ_STRING && (a.flavour == KQ_MARKUP || b.flavour == KQ_MARKUP)) {
        a = kq_object_escape(box, a);
        b = kq_object_escape(box, b);
    }
    extend(box, &a, b);
    return a;
}

kq_object kq_operate(kq_sandbox *box, kq_object left, kq_marked symbol, kq_object right) {
    const int operation = symbol.size == 1 ? symbol.data[0] : symbol.data[0] == '/' ? FLOOR_DIVIDE : POWER;
    if (operation == '~')
        return joined(box, kq_text(kq_object_string(box, left)), kq_text(kq_object_string(box, right)));
    if (operation == '+' && is_sequence(left)) return joined(box, left, right);
    if (operation == '*' && is_sequence(left)) return repeated(box, left, kq_object_whole(box, right));
    if (operation == '*' && is_sequence(right)) return repeated(box, right, kq_object_whole(box, left));
    if (operation == '%' && left.kind == KQ_STRING)
        kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "formatting with %% is not supported");
    return on_numbers(box, left, operation, right);
}

static kq_object loop_attribute(kq_object loop, kq_marked name) {
    const int64_t index = (int64_t)loop.index, length = (int64_t)loop.values->count;
    if (kq_marked_is(name, "index0")) return kq_integer(index);
    if (kq_marked_is(name, "index")) return kq_integer(index + 1);
    if (kq_marked_is(name, "first")) return kq_boolean(index == 0);
    if (kq_marked_is(name, "last")) return kq_boolean(index == length - 1);
    if (kq_marked_is(name, "length")) return kq_integer(length);
    if (kq_marked_is(name, "revindex")) return kq_integer(length - index);
    if (kq_marked_is(name, "revindex0")) return kq_integer(length - index - 1);
    if (kq_marked_is(name, "depth")) return kq_integer(1);
    if (kq_marked_is(name, "depth0")) return kq_integer(0);
    if (kq_marked_is(name, "previtem") && index > 0) return loop.values->items[index - 1];
    if (kq_marked_is(name, "nextitem") && index < length - 1) return loop.values->items[index + 1];
    return (kq_object){KQ_ABSENT};
}

static kq_object own_attribute(kq_sandbox *box, kq_object subject, kq_object name) {
    if (name.kind != KQ_STRING) return (kq_object){KQ_ABSENT};
    if (subject.kind == KQ_LOOP) return loop_attribute(subject, name.text);
    if (subject.kind == KQ_NAMESPACE) return kq_objects_get(box, subject.values, name);
    const kq_builtin *method = subject.kind == KQ_STRING ? kq_builtin_find(kq_string_methods, name.text)
                               : subject.kind == KQ_DICT ? kq_builtin_find(kq_dict_methods, name.text)
                                                         : NULL;
    if (!method) return (kq_object){KQ_ABSENT};
    kq_object *self = kq_sandbox_allocate(box, sizeof *self);
    *self = subject;
    return (kq_object){KQ_BUILTIN, .builtin = method, .self = self};
}

static kq_object characters(kq_sandbox *box, kq_marked text, int64_t first, int64_t count) {
    text = kq_marked_part(text, kq_marked_offset(box, text, (size_t)first), text.size);
    return kq_text(kq_marked_part(text, 0, kq_marked_offset(box, text, (size_t)count)));
}

static kq_object own_item(kq_sandbox *box, kq_object subject, kq_object key) {
    if (subject.kind == KQ_DICT) return kq_objects_get(box, subject.values, key);
    if (!is_sequence(subject) || !kq_is_whole(key)) return (kq_object){KQ_ABSENT};
    const int64_t length = (int64_t)kq_object_length(box, subject),
                  index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length) return (kq_object){KQ_ABSENT};
    return subject.kind == KQ_LIST ? subject.values->items[index] : characters(box, subject.text, index, 1);
}

typedef kq_object lookup(kq_sandbox *box, kq_object subject, kq_object key);

static kq_object look_up(kq_sandbox *box, kq_object subject, kq_object key, lookup *first, lookup *second) {
    if (subject.kind == KQ_UNDEFINED) kq_object_refuse(box, subject, "");
    kq_object found = first(box, subject, key);
    if (found.kind == KQ_ABSENT) found = second(box, subject, key);
    return found.kind != KQ_ABSENT ? found : kq_undefined(key.kind == KQ_STRING ? key.text : kq_marked_of("an item"));
}

kq_object kq_attribute_of(kq_sandbox *box, kq_object subject, kq_object name) {
    return look_up(box, subject, name, own_attribute, own_item);
}

kq_object kq_item_of(kq_sandbox *box, kq_object subject, kq_object key) {
    return look_up(box, subject, key, own_item, own_attribute);
}

static int64_t slice_bound(kq_sandbox *box, kq_object bound, int64_t length, bool backward, bool is_start) {
    const int64_t lowest = backward ? -1 : 0, highest = lowest + length;
    if (!kq_is_given(bound)) return backward == is_start ? highest : lowest;
    const int64_t index = kq_object_whole(box, bound);
    return index < 0 ? KQ_MAX(index + length, lowest) : KQ_MIN(index, highest);
}

kq_object kq_slice_of(kq_sandbox *box, kq_object subject, kq_object start, kq_object stop, kq_object step) {
    if (!is_sequence(subject)) kq_object_refuse(box, subject, "a list or a string");
    const int64_t length = (int64_t)kq_object_length(box, subject);
    int64_t stride = kq_is_given(step) ? kq_object_whole(box, step) : 1;
    if (!stride) kq_sandbox_raise(box, "a slice's step is zero");
    stride = KQ_MAX(KQ_MIN(stride, length + 1), -length - 1);
    const int64_t first = slice_bound(box, start, length, stride < 0, true);
    const int64_t end = slice_bound(box, stop, length, stride < 0, false);
    if (subject.kind == KQ_STRING && stride == 1) return characters(box, subject.text, first, KQ_MAX(end - first, 0));

    const kq_objects *items = kq_object_items(box, subject);
    const kq_object slice = kq_collection(box, KQ_LIST, subject.flavour);
    if (stride == 1 && end > first) { /* lists never change, so they can share items */
        *slice.values = (kq_objects){items->items + first, (size_t)(end - first), (size_t)(end - first)};
        return slice;
    }
    for (int64_t i = first; stride < 0 ? i > end : i < end; i += stride)
        kq_objects_push(box, slice.values, items->items[i]);
    return subject.kind == KQ_LIST ? slice : kq_text(kq_join(box, slice.values, kq_marked_of("")));
}
