#include "chat/jinja/operators.h"

#include <math.h>

#include "chat/jinja/builtin.h"
#include "chat/jinja/print.h"

/* Operators by one letter: themselves, and these two. */
enum { FLOOR_DIVIDE = 'f', POWER = 'p' };

static int64_t on_integers(kq_run *run, int64_t a, int operation, int64_t b) {
    int64_t result = 1;
    bool overflows = false;
    if (operation == '+') {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (operation == '-') {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (operation == '*') {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (operation == POWER) {
        kq_run_spend(run, (size_t)b);
        while (b-- && !overflows) overflows = __builtin_mul_overflow(result, a, &result);
    } else if (!(overflows = a == INT64_MIN && b == -1)) {
        const bool rounds_down = a % b && (a < 0) != (b < 0);
        result = operation == '%' ? a % b + (rounds_down ? b : 0) : a / b - rounds_down;
    }
    if (overflows) kq_run_fail(run, KQ_ERROR_UNSUPPORTED, "integers past 64 bits are not supported");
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

static kq_value on_numbers(kq_run *run, kq_value a, int operation, kq_value b) {
    if (!kq_is_number(a) || !kq_is_number(b)) kq_value_refuse(run, kq_is_number(a) ? b : a, "a number");
    if (strchr("/f%", operation) && kq_number(b) == 0) kq_run_raise(run, "division by zero");
    if (kq_is_whole(a) && kq_is_whole(b) && operation != '/' && (operation != POWER || b.integer >= 0))
        return kq_integer(on_integers(run, a.integer, operation, b.integer));
    return kq_real(on_reals(kq_number(a), operation, kq_number(b)));
}

static bool is_sequence(kq_value value) { return value.kind == KQ_STRING || value.kind == KQ_LIST; }

static kq_value empty_like(kq_run *run, kq_value sequence) {
    return sequence.kind == KQ_STRING ? kq_word("") : kq_collection(run, KQ_LIST, sequence.flavour);
}

static void extend(kq_run *run, kq_value *sequence, kq_value more) {
    if (more.kind != sequence->kind) kq_value_refuse(run, more, sequence->kind == KQ_LIST ? "a list" : "a string");
    kq_run_spend(run, 1);
    if (more.kind == KQ_STRING) kq_marked_append(run, &sequence->text, more.text);
    else
        for (size_t i = 0; i < more.values->count; i++) kq_values_push(run, sequence->values, more.values->items[i]);
}

static kq_value repeated(kq_run *run, kq_value sequence, int64_t times) {
    kq_value result = empty_like(run, sequence);
    for (; times > 0; times--) extend(run, &result, sequence);
    return result;
}

static kq_value joined(kq_run *run, kq_value a, kq_value b) {
    if (a.kind == KQ_LIST) {
        a = repeated(run, a, 1);
    } else if (b.kind == KQ_STRING && (a.flavour == KQ_MARKUP || b.flavour == KQ_MARKUP)) {
        a = kq_value_escape(run, a);
        b = kq_value_escape(run, b);
    }
    extend(run, &a, b);
    return a;
}

kq_value kq_operate(kq_run *run, kq_value left, kq_marked symbol, kq_value right) {
    const int operation = symbol.size == 1 ? symbol.data[0] : symbol.data[0] == '/' ? FLOOR_DIVIDE : POWER;
    if (operation == '~') return joined(run, kq_text(kq_value_string(run, left)), kq_text(kq_value_string(run, right)));
    if (operation == '+' && is_sequence(left)) return joined(run, left, right);
    if (operation == '*' && is_sequence(left)) return repeated(run, left, kq_value_whole(run, right));
    if (operation == '*' && is_sequence(right)) return repeated(run, right, kq_value_whole(run, left));
    if (operation == '%' && left.kind == KQ_STRING)
        kq_run_fail(run, KQ_ERROR_UNSUPPORTED, "formatting with %% is not supported");
    return on_numbers(run, left, operation, right);
}

static kq_value loop_attribute(kq_value loop, kq_marked name) {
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
    return (kq_value){KQ_ABSENT};
}

static kq_value own_attribute(kq_run *run, kq_value subject, kq_value name) {
    if (name.kind != KQ_STRING) return (kq_value){KQ_ABSENT};
    if (subject.kind == KQ_LOOP) return loop_attribute(subject, name.text);
    if (subject.kind == KQ_NAMESPACE) return kq_values_get(run, subject.values, name);
    const kq_builtin *method = subject.kind == KQ_STRING ? kq_builtin_find(kq_string_methods, name.text)
                               : subject.kind == KQ_DICT ? kq_builtin_find(kq_dict_methods, name.text)
                                                         : NULL;
    if (!method) return (kq_value){KQ_ABSENT};
    kq_value *self = kq_run_allocate(run, sizeof *self);
    *self = subject;
    return (kq_value){KQ_BUILTIN, .builtin = method, .self = self};
}

static kq_value characters(kq_run *run, kq_marked text, int64_t first, int64_t count) {
    text = kq_marked_part(text, kq_marked_offset(run, text, (size_t)first), text.size);
    return kq_text(kq_marked_part(text, 0, kq_marked_offset(run, text, (size_t)count)));
}

static kq_value own_item(kq_run *run, kq_value subject, kq_value key) {
    if (subject.kind == KQ_DICT) return kq_values_get(run, subject.values, key);
    if (!is_sequence(subject) || !kq_is_whole(key)) return (kq_value){KQ_ABSENT};
    const int64_t length = (int64_t)kq_value_length(run, subject), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length) return (kq_value){KQ_ABSENT};
    return subject.kind == KQ_LIST ? subject.values->items[index] : characters(run, subject.text, index, 1);
}

typedef kq_value lookup(kq_run *run, kq_value subject, kq_value key);

static kq_value look_up(kq_run *run, kq_value subject, kq_value key, lookup *first, lookup *second) {
    if (subject.kind == KQ_UNDEFINED) kq_value_refuse(run, subject, "");
    kq_value found = first(run, subject, key);
    if (found.kind == KQ_ABSENT) found = second(run, subject, key);
    return found.kind != KQ_ABSENT ? found : kq_undefined(key.kind == KQ_STRING ? key.text : kq_marked_of("an item"));
}

kq_value kq_attribute_of(kq_run *run, kq_value subject, kq_value name) {
    return look_up(run, subject, name, own_attribute, own_item);
}

kq_value kq_item_of(kq_run *run, kq_value subject, kq_value key) {
    return look_up(run, subject, key, own_item, own_attribute);
}

static int64_t slice_bound(kq_run *run, kq_value bound, int64_t length, bool backward, bool is_start) {
    const int64_t lowest = backward ? -1 : 0, highest = lowest + length;
    if (!kq_is_given(bound)) return backward == is_start ? highest : lowest;
    const int64_t index = kq_value_whole(run, bound);
    return index < 0 ? KQ_MAX(index + length, lowest) : KQ_MIN(index, highest);
}

kq_value kq_slice_of(kq_run *run, kq_value subject, kq_value start, kq_value stop, kq_value step) {
    if (!is_sequence(subject)) kq_value_refuse(run, subject, "a list or a string");
    const int64_t length = (int64_t)kq_value_length(run, subject);
    int64_t stride = kq_is_given(step) ? kq_value_whole(run, step) : 1;
    if (!stride) kq_run_raise(run, "a slice's step is zero");
    stride = KQ_MAX(KQ_MIN(stride, length + 1), -length - 1);
    const int64_t first = slice_bound(run, start, length, stride < 0, true);
    const int64_t end = slice_bound(run, stop, length, stride < 0, false);
    if (subject.kind == KQ_STRING && stride == 1) return characters(run, subject.text, first, KQ_MAX(end - first, 0));

    const kq_values *items = kq_value_items(run, subject);
    const kq_value slice = kq_collection(run, KQ_LIST, subject.flavour);
    if (stride == 1 && end > first) { /* lists never change, so they can share items */
        *slice.values = (kq_values){items->items + first, (size_t)(end - first), (size_t)(end - first)};
        return slice;
    }
    for (int64_t i = first; stride < 0 ? i > end : i < end; i += stride)
        kq_values_push(run, slice.values, items->items[i]);
    return subject.kind == KQ_LIST ? slice : kq_text(kq_join(run, slice.values, kq_marked_of("")));
}
