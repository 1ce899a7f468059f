/* The tests that follow `is`. Comparisons are tests too. */
#include "chat/jinja/builtin.h"
#include "chat/jinja/operators.h"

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
    const int order = kq_object_compare(box, call->self, call->given[0]);
    return kq_boolean(call->variant & (order < 0 ? LESS : order ? MORE : SAME));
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
