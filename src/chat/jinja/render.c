/* Walks the syntax tree. */
#include "chat/jinja/builtin.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"
#include "chat/jinja/syntax.h"

/* Loops, macros and captured blocks each have one; `if` has none. */
typedef struct kq_scope {
    kq_objects variables;
    const struct kq_scope *outer;
} kq_scope;

typedef enum { GO_ON, BREAK, CONTINUE } flow;

static kq_object evaluate(kq_sandbox *box, kq_scope *scope, const kq_node *node);
static flow execute(kq_sandbox *box, kq_scope *scope, const kq_node *statements, kq_marked *out);

/* In the sandbox's memory, since a macro may outlive the block that defined it. */
static kq_scope *inner_scope(kq_sandbox *box, const kq_scope *outer) {
    kq_scope *scope = kq_sandbox_allocate(box, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static kq_object variable(kq_sandbox *box, const kq_scope *scope, kq_object name) {
    for (; scope; scope = scope->outer) {
        const kq_object found = kq_objects_get(box, &scope->variables, name);
        if (found.kind != KQ_ABSENT) return found;
    }
    const kq_builtin *global = kq_builtin_find(kq_globals, name.text);
    return global ? (kq_object){KQ_BUILTIN, .builtin = global} : kq_undefined(name.text);
}

static kq_object capture(kq_sandbox *box, kq_scope *scope, const kq_node *body) {
    kq_marked text = kq_marked_of("");
    execute(box, scope, body, &text);
    return kq_text(text);
}

static kq_object call_macro(kq_sandbox *box, kq_object macro, const kq_arguments *arguments) {
    kq_scope *scope = inner_scope(box, macro.scope);
    size_t index = 0, used = 0;
    for (const kq_node *parameter = macro.macro->items; parameter; parameter = parameter->next, index++) {
        kq_object value = index < arguments->positional.count
                              ? arguments->positional.items[index]
                              : kq_objects_get(box, &arguments->named, parameter->value);
        if (value.kind != KQ_ABSENT) used++;
        else
            value = parameter->subject ? evaluate(box, scope, parameter->subject) : kq_undefined(parameter->value.text);
        kq_objects_set(box, &scope->variables, parameter->value, value);
    }
    if (used != arguments->positional.count + arguments->named.count / 2)
        kq_sandbox_raise(box, "the macro '%.*s' does not take these arguments", KQ_SHOWN(macro.macro->value.text));
    return capture(box, scope, macro.macro->body);
}

static kq_arguments evaluate_items(kq_sandbox *box, kq_scope *scope, const kq_node *items) {
    kq_arguments arguments = {0};
    for (const kq_node *item = items; item; item = item->next) {
        if (item->kind != KQ_NODE_NAMED) kq_objects_push(box, &arguments.positional, evaluate(box, scope, item));
        else kq_objects_set(box, &arguments.named, item->value, evaluate(box, scope, item->subject));
    }
    return arguments;
}

static kq_object build_collection(kq_sandbox *box, kq_object shape, kq_objects items) {
    const kq_object collection = kq_collection(box, shape.kind, shape.flavour);
    if (shape.kind == KQ_LIST) *collection.values = items;
    else
        for (size_t i = 0; i < items.count; i += 2)
            kq_objects_set(box, collection.values, items.items[i], items.items[i + 1]);
    return collection;
}

static kq_object call(kq_sandbox *box, kq_object function, const kq_arguments *arguments) {
    if (function.kind == KQ_MACRO) return call_macro(box, function, arguments);
    if (function.kind == KQ_UNDEFINED)
        kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "'%.*s' is undefined, or not supported", KQ_SHOWN(function.text));
    if (function.kind != KQ_BUILTIN) kq_object_refuse(box, function, "a function");
    return kq_builtin_call(box, function.builtin, function.self ? *function.self : (kq_object){KQ_ABSENT}, arguments);
}

/* For the nodes that have items. */
static kq_object apply(kq_sandbox *box, kq_scope *scope, const kq_node *node, kq_object subject) {
    const kq_node *only = node->kind == KQ_NODE_TEST && node->items && !node->items->next ? node->items : NULL;
    kq_object operand; /* comparisons are frequent, and need no memory */
    kq_arguments arguments = {{&operand, 1, 1}};
    if (only && only->kind != KQ_NODE_NAMED) operand = evaluate(box, scope, only);
    else arguments = evaluate_items(box, scope, node->items);
    box->line = node->line;
    switch (node->kind) {
    case KQ_NODE_COLLECTION: return build_collection(box, node->value, arguments.positional);
    case KQ_NODE_FILTER: return kq_apply_filter(box, node->value.text, subject, &arguments);
    case KQ_NODE_TEST: return kq_apply_test(box, node->value.text, subject, &arguments);
    default: return call(box, subject, &arguments);
    }
}

static kq_object filter_block(kq_sandbox *box, kq_scope *scope, const kq_node *filters, kq_object block) {
    if (!filters) return block;
    kq_sandbox_enter(box);
    const kq_object filtered = apply(box, scope, filters, filter_block(box, scope, filters->subject, block));
    kq_sandbox_leave(box);
    return filtered;
}

static kq_object slice(kq_sandbox *box, kq_scope *scope, kq_object subject, const kq_node *bounds) {
    const kq_object start = evaluate(box, scope, bounds), stop = evaluate(box, scope, bounds->next);
    return kq_slice_of(box, subject, start, stop, evaluate(box, scope, bounds->next->next));
}

static kq_object evaluate_node(kq_sandbox *box, kq_scope *scope, const kq_node *node) {
    if (node->kind == KQ_NODE_CONDITIONAL) {
        const kq_node *chosen = kq_object_true(evaluate(box, scope, node->condition)) ? node->subject : node->otherwise;
        return chosen ? evaluate(box, scope, chosen) : kq_undefined(kq_marked_of("an if without else"));
    }
    const kq_object subject = node->subject ? evaluate(box, scope, node->subject) : (kq_object){KQ_ABSENT};
    box->line = node->line;
    switch (node->kind) {
    case KQ_NODE_LITERAL: return node->value;
    case KQ_NODE_VARIABLE: return variable(box, scope, node->value);
    case KQ_NODE_ATTRIBUTE: return kq_attribute_of(box, subject, node->value);
    case KQ_NODE_ITEM: return kq_item_of(box, subject, evaluate(box, scope, node->operand));
    case KQ_NODE_SLICE: return slice(box, scope, subject, node->items);
    case KQ_NODE_NOT: return kq_boolean(!kq_object_true(subject));
    case KQ_NODE_AND: return kq_object_true(subject) ? evaluate(box, scope, node->operand) : subject;
    case KQ_NODE_OR: return kq_object_true(subject) ? subject : evaluate(box, scope, node->operand);
    case KQ_NODE_OPERATOR: return kq_operate(box, subject, node->value.text, evaluate(box, scope, node->operand));
    case KQ_NODE_CAPTURE:
        return filter_block(box, scope, node->operand, capture(box, inner_scope(box, scope), node->body));
    default: return apply(box, scope, node, subject);
    }
}

static kq_object evaluate(kq_sandbox *box, kq_scope *scope, const kq_node *node) {
    kq_sandbox_enter(box);
    const kq_object value = evaluate_node(box, scope, node);
    kq_sandbox_leave(box);
    return value;
}

static void assign(kq_sandbox *box, kq_scope *scope, const kq_node *target, kq_object value) {
    if (target->kind == KQ_NODE_VARIABLE) {
        kq_objects_set(box, &scope->variables, target->value, value);
    } else if (target->kind == KQ_NODE_ATTRIBUTE) {
        const kq_object owner = evaluate(box, scope, target->subject);
        if (owner.kind != KQ_NAMESPACE) kq_object_refuse(box, owner, "a namespace");
        kq_objects_set(box, owner.values, target->value, value);
    } else {
        const kq_objects *parts = kq_object_items(box, value);
        size_t i = 0;
        for (target = target->items; target && i < parts->count; target = target->next)
            assign(box, scope, target, parts->items[i++]);
        if (target || i < parts->count) kq_sandbox_raise(box, "the names do not match the %zu values", parts->count);
    }
}

static flow execute_for(kq_sandbox *box, kq_scope *outer, const kq_node *node, kq_marked *out) {
    kq_scope *scope = inner_scope(box, outer);
    kq_objects *items = kq_object_items(box, evaluate(box, outer, node->subject));
    if (node->condition) {
        const kq_objects all = *items;
        items = kq_sandbox_allocate(box, sizeof *items);
        for (size_t i = 0; i < all.count; i++) {
            assign(box, scope, node->operand, all.items[i]);
            if (kq_object_true(evaluate(box, scope, node->condition))) kq_objects_push(box, items, all.items[i]);
        }
    }
    bool completed_a_pass = false;
    for (size_t i = 0; i < items->count; i++) {
        scope->variables.count = 0; /* no pass sees what another set */
        kq_objects_set(box, &scope->variables, kq_word("loop"), (kq_object){KQ_LOOP, .values = items, .index = i});
        assign(box, scope, node->operand, items->items[i]);
        const flow next = execute(box, scope, node->body, out);
        if (next == BREAK) break;
        completed_a_pass |= next == GO_ON;
    }
    scope->variables.count = 0;
    return completed_a_pass ? GO_ON : execute(box, scope, node->otherwise, out);
}

static flow execute_one(kq_sandbox *box, kq_scope *scope, const kq_node *node, kq_marked *out) {
    switch (node->kind) {
    case KQ_NODE_IF:
        return execute(box, scope, kq_object_true(evaluate(box, scope, node->condition)) ? node->body : node->otherwise,
                       out);
    case KQ_NODE_FOR: return execute_for(box, scope, node, out);
    case KQ_NODE_BREAK: return BREAK;
    case KQ_NODE_CONTINUE: return CONTINUE;
    case KQ_NODE_SET: assign(box, scope, node->operand, evaluate(box, scope, node->subject)); break;
    case KQ_NODE_MACRO:
        kq_objects_set(box, &scope->variables, node->value, (kq_object){KQ_MACRO, .macro = node, .scope = scope});
        break;
    default: kq_marked_append(box, out, kq_object_string(box, evaluate(box, scope, node->subject)));
    }
    return GO_ON;
}

static flow execute(kq_sandbox *box, kq_scope *scope, const kq_node *statements, kq_marked *out) {
    flow next = GO_ON;
    kq_sandbox_enter(box);
    for (const kq_node *node = statements; node && next == GO_ON; node = node->next) {
        kq_sandbox_spend(box, 1);
        next = execute_one(box, scope, node, out);
    }
    kq_sandbox_leave(box);
    return next;
}

kq_marked kq_jinja_render(kq_sandbox *box, const kq_node *statements, const kq_objects *variables) {
    const kq_scope given = {*variables};
    return capture(box, inner_scope(box, &given), statements).text;
}
