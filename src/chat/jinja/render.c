/* Walks the syntax tree. */
#include "chat/jinja/builtin.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"
#include "chat/jinja/syntax.h"

/* Loops, macros and captured blocks each have one; `if` has none. */
typedef struct kq_scope {
    kq_values variables;
    const struct kq_scope *outer;
} kq_scope;

typedef enum { GO_ON, BREAK, CONTINUE } flow;

static kq_value evaluate(kq_run *run, kq_scope *scope, const kq_node *node);
static flow execute(kq_run *run, kq_scope *scope, const kq_node *statements, kq_marked *out);

/* In the run's memory, since a macro may outlive the block that defined it. */
static kq_scope *inner_scope(kq_run *run, const kq_scope *outer) {
    kq_scope *scope = kq_run_allocate(run, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static kq_value variable(kq_run *run, const kq_scope *scope, kq_value name) {
    for (; scope; scope = scope->outer) {
        const kq_value found = kq_values_get(run, &scope->variables, name);
        if (found.kind != KQ_ABSENT) return found;
    }
    const kq_builtin *global = kq_builtin_find(kq_globals, name.text);
    return global ? (kq_value){KQ_BUILTIN, .builtin = global} : kq_undefined(name.text);
}

static kq_value capture(kq_run *run, kq_scope *scope, const kq_node *body) {
    kq_marked text = kq_marked_of("");
    execute(run, scope, body, &text);
    return kq_text(text);
}

static kq_value call_macro(kq_run *run, kq_value macro, const kq_arguments *arguments) {
    kq_scope *scope = inner_scope(run, macro.scope);
    size_t index = 0, used = 0;
    for (const kq_node *parameter = macro.macro->items; parameter; parameter = parameter->next, index++) {
        kq_value value = index < arguments->positional.count ? arguments->positional.items[index]
                                                             : kq_values_get(run, &arguments->named, parameter->value);
        if (value.kind != KQ_ABSENT) used++;
        else
            value = parameter->subject ? evaluate(run, scope, parameter->subject) : kq_undefined(parameter->value.text);
        kq_values_set(run, &scope->variables, parameter->value, value);
    }
    if (used != arguments->positional.count + arguments->named.count / 2)
        kq_run_raise(run, "the macro '%.*s' does not take these arguments", KQ_SHOWN(macro.macro->value.text));
    return capture(run, scope, macro.macro->body);
}

static kq_arguments evaluate_items(kq_run *run, kq_scope *scope, const kq_node *items) {
    kq_arguments arguments = {0};
    for (const kq_node *item = items; item; item = item->next) {
        if (item->kind != KQ_NODE_NAMED) kq_values_push(run, &arguments.positional, evaluate(run, scope, item));
        else kq_values_set(run, &arguments.named, item->value, evaluate(run, scope, item->subject));
    }
    return arguments;
}

static kq_value build_collection(kq_run *run, kq_value shape, kq_values items) {
    const kq_value collection = kq_collection(run, shape.kind, shape.flavour);
    if (shape.kind == KQ_LIST) *collection.values = items;
    else
        for (size_t i = 0; i < items.count; i += 2)
            kq_values_set(run, collection.values, items.items[i], items.items[i + 1]);
    return collection;
}

static kq_value call(kq_run *run, kq_value function, const kq_arguments *arguments) {
    if (function.kind == KQ_MACRO) return call_macro(run, function, arguments);
    if (function.kind == KQ_UNDEFINED)
        kq_run_fail(run, KQ_ERROR_UNSUPPORTED, "'%.*s' is undefined, or not supported", KQ_SHOWN(function.text));
    if (function.kind != KQ_BUILTIN) kq_value_refuse(run, function, "a function");
    return kq_builtin_call(run, function.builtin, function.self ? *function.self : (kq_value){KQ_ABSENT}, arguments);
}

/* For the nodes that have items. */
static kq_value apply(kq_run *run, kq_scope *scope, const kq_node *node, kq_value subject) {
    const kq_node *only = node->kind == KQ_NODE_TEST && node->items && !node->items->next ? node->items : NULL;
    kq_value operand; /* comparisons are frequent, and need no memory */
    kq_arguments arguments = {{&operand, 1, 1}};
    if (only && only->kind != KQ_NODE_NAMED) operand = evaluate(run, scope, only);
    else arguments = evaluate_items(run, scope, node->items);
    run->line = node->line;
    switch (node->kind) {
    case KQ_NODE_COLLECTION: return build_collection(run, node->value, arguments.positional);
    case KQ_NODE_FILTER: return kq_apply_filter(run, node->value.text, subject, &arguments);
    case KQ_NODE_TEST: return kq_apply_test(run, node->value.text, subject, &arguments);
    default: return call(run, subject, &arguments);
    }
}

static kq_value filter_block(kq_run *run, kq_scope *scope, const kq_node *filters, kq_value block) {
    if (!filters) return block;
    kq_run_enter(run);
    const kq_value filtered = apply(run, scope, filters, filter_block(run, scope, filters->subject, block));
    kq_run_leave(run);
    return filtered;
}

static kq_value slice(kq_run *run, kq_scope *scope, kq_value subject, const kq_node *bounds) {
    const kq_value start = evaluate(run, scope, bounds), stop = evaluate(run, scope, bounds->next);
    return kq_slice_of(run, subject, start, stop, evaluate(run, scope, bounds->next->next));
}

static kq_value evaluate_node(kq_run *run, kq_scope *scope, const kq_node *node) {
    if (node->kind == KQ_NODE_CONDITIONAL) {
        const kq_node *chosen = kq_value_true(evaluate(run, scope, node->condition)) ? node->subject : node->otherwise;
        return chosen ? evaluate(run, scope, chosen) : kq_undefined(kq_marked_of("an if without else"));
    }
    const kq_value subject = node->subject ? evaluate(run, scope, node->subject) : (kq_value){KQ_ABSENT};
    run->line = node->line;
    switch (node->kind) {
    case KQ_NODE_LITERAL: return node->value;
    case KQ_NODE_VARIABLE: return variable(run, scope, node->value);
    case KQ_NODE_ATTRIBUTE: return kq_attribute_of(run, subject, node->value);
    case KQ_NODE_ITEM: return kq_item_of(run, subject, evaluate(run, scope, node->operand));
    case KQ_NODE_SLICE: return slice(run, scope, subject, node->items);
    case KQ_NODE_NOT: return kq_boolean(!kq_value_true(subject));
    case KQ_NODE_AND: return kq_value_true(subject) ? evaluate(run, scope, node->operand) : subject;
    case KQ_NODE_OR: return kq_value_true(subject) ? subject : evaluate(run, scope, node->operand);
    case KQ_NODE_OPERATOR: return kq_operate(run, subject, node->value.text, evaluate(run, scope, node->operand));
    case KQ_NODE_CAPTURE:
        return filter_block(run, scope, node->operand, capture(run, inner_scope(run, scope), node->body));
    default: return apply(run, scope, node, subject);
    }
}

static kq_value evaluate(kq_run *run, kq_scope *scope, const kq_node *node) {
    kq_run_enter(run);
    const kq_value value = evaluate_node(run, scope, node);
    kq_run_leave(run);
    return value;
}

static void assign(kq_run *run, kq_scope *scope, const kq_node *target, kq_value value) {
    if (target->kind == KQ_NODE_VARIABLE) {
        kq_values_set(run, &scope->variables, target->value, value);
    } else if (target->kind == KQ_NODE_ATTRIBUTE) {
        const kq_value owner = evaluate(run, scope, target->subject);
        if (owner.kind != KQ_NAMESPACE) kq_value_refuse(run, owner, "a namespace");
        kq_values_set(run, owner.values, target->value, value);
    } else {
        const kq_values *parts = kq_value_items(run, value);
        size_t i = 0;
        for (target = target->items; target && i < parts->count; target = target->next)
            assign(run, scope, target, parts->items[i++]);
        if (target || i < parts->count) kq_run_raise(run, "the names do not match the %zu values", parts->count);
    }
}

static flow execute_for(kq_run *run, kq_scope *outer, const kq_node *node, kq_marked *out) {
    kq_scope *scope = inner_scope(run, outer);
    kq_values *items = kq_value_items(run, evaluate(run, outer, node->subject));
    if (node->condition) {
        const kq_values all = *items;
        items = kq_run_allocate(run, sizeof *items);
        for (size_t i = 0; i < all.count; i++) {
            assign(run, scope, node->operand, all.items[i]);
            if (kq_value_true(evaluate(run, scope, node->condition))) kq_values_push(run, items, all.items[i]);
        }
    }
    bool completed_a_pass = false;
    for (size_t i = 0; i < items->count; i++) {
        scope->variables.count = 0; /* no pass sees what another set */
        kq_values_set(run, &scope->variables, kq_word("loop"), (kq_value){KQ_LOOP, .values = items, .index = i});
        assign(run, scope, node->operand, items->items[i]);
        const flow next = execute(run, scope, node->body, out);
        if (next == BREAK) break;
        completed_a_pass |= next == GO_ON;
    }
    scope->variables.count = 0;
    return completed_a_pass ? GO_ON : execute(run, scope, node->otherwise, out);
}

static flow execute_one(kq_run *run, kq_scope *scope, const kq_node *node, kq_marked *out) {
    switch (node->kind) {
    case KQ_NODE_IF:
        return execute(run, scope, kq_value_true(evaluate(run, scope, node->condition)) ? node->body : node->otherwise,
                       out);
    case KQ_NODE_FOR: return execute_for(run, scope, node, out);
    case KQ_NODE_BREAK: return BREAK;
    case KQ_NODE_CONTINUE: return CONTINUE;
    case KQ_NODE_SET: assign(run, scope, node->operand, evaluate(run, scope, node->subject)); break;
    case KQ_NODE_MACRO:
        kq_values_set(run, &scope->variables, node->value, (kq_value){KQ_MACRO, .macro = node, .scope = scope});
        break;
    default: kq_marked_append(run, out, kq_value_string(run, evaluate(run, scope, node->subject)));
    }
    return GO_ON;
}

static flow execute(kq_run *run, kq_scope *scope, const kq_node *statements, kq_marked *out) {
    flow next = GO_ON;
    kq_run_enter(run);
    for (const kq_node *node = statements; node && next == GO_ON; node = node->next) {
        kq_run_spend(run, 1);
        next = execute_one(run, scope, node, out);
    }
    kq_run_leave(run);
    return next;
}

kq_marked kq_jinja_render(kq_run *run, const kq_node *statements, const kq_values *variables) {
    const kq_scope given = {*variables};
    return capture(run, inner_scope(run, &given), statements).text;
}
