/* Expressions, by recursive descent with Jinja's precedences. */
#include "chat/jinja/parser.h"

kq_node *kq_parser_node(kq_parser *in, kq_node contents) {
    kq_node *node = kq_sandbox_allocate(in->box, sizeof *node);
    *node = contents;
    node->line = contents.line ? contents.line : in->box->line;
    return node;
}

bool kq_lexeme_is(const kq_lexeme *lexeme, const char *spelling) {
    return lexeme && (lexeme->kind == KQ_LEXEME_NAME || lexeme->kind == KQ_LEXEME_SYMBOL) &&
           kq_marked_is(lexeme->value.text, spelling);
}

kq_object kq_parser_take(kq_parser *in) {
    const kq_lexeme *taken = in->at;
    in->box->line = taken->line;
    if (taken->next) in->at = taken->next;
    return taken->value;
}

bool kq_parser_accept(kq_parser *in, const char *spelling) {
    const bool found = kq_lexeme_is(in->at, spelling);
    if (found) kq_parser_take(in);
    return found;
}

__attribute__((noreturn)) static void fail_expecting(kq_parser *in, const char *wanted) {
    const kq_marked found = in->at->kind == KQ_LEXEME_LITERAL ? kq_marked_of("a literal") : in->at->value.text;
    in->box->line = in->at->line;
    kq_sandbox_fail(in->box, KQ_ERROR_FORMAT, "expected %s, and found %.*s", wanted, KQ_SHOWN(found));
}

void kq_parser_expect(kq_parser *in, const char *spelling) {
    if (!kq_parser_accept(in, spelling)) fail_expecting(in, spelling);
}

kq_object kq_parse_name(kq_parser *in) {
    if (in->at->kind != KQ_LEXEME_NAME) fail_expecting(in, "a name");
    return kq_parser_take(in);
}

static bool sees_any(const kq_parser *in, const char *const *spellings) {
    while (*spellings && !kq_lexeme_is(in->at, *spellings)) spellings++;
    return *spellings;
}

#define SEES_ANY(in, ...) sees_any(in, (const char *const[]){__VA_ARGS__, NULL})

static kq_node *literal(kq_parser *in, kq_object value) {
    return kq_parser_node(in, (kq_node){KQ_NODE_LITERAL, .value = value});
}

static kq_node *negated(kq_parser *in, const kq_node *subject) {
    return kq_parser_node(in, (kq_node){KQ_NODE_NOT, .subject = subject});
}

static kq_node *binary(kq_parser *in, kq_node_kind kind, const kq_node *left, kq_object symbol, const kq_node *right) {
    return kq_parser_node(in, (kq_node){kind, .value = symbol, .subject = left, .operand = right});
}

static kq_node *collection(kq_parser *in, kq_object_kind kind, kq_flavour flavour, const kq_node *items) {
    return kq_parser_node(in, (kq_node){KQ_NODE_COLLECTION, .value = {kind, flavour}, .items = items});
}

typedef enum { LIST_ITEMS, DICT_ITEMS, ARGUMENTS } item_form;

/* After the opening bracket. */
static const kq_node *parse_items(kq_parser *in, item_form form, const char *closer) {
    kq_node_chain items = {0};
    while (!kq_lexeme_is(in->at, closer)) {
        if (form == ARGUMENTS && SEES_ANY(in, "*", "**"))
            kq_sandbox_fail(in->box, KQ_ERROR_UNSUPPORTED, "unpacking arguments with * is not supported");
        if (form == ARGUMENTS && kq_lexeme_is(in->at->next, "=")) {
            const kq_object name = kq_parse_name(in);
            kq_parser_expect(in, "=");
            kq_chain_add(&items, binary(in, KQ_NODE_NAMED, kq_parse_expression(in), name, NULL));
        } else {
            kq_chain_add(&items, kq_parse_expression(in));
        }
        if (form == DICT_ITEMS) {
            kq_parser_expect(in, ":");
            kq_chain_add(&items, kq_parse_expression(in));
        }
        if (!kq_parser_accept(in, ",")) break;
    }
    kq_parser_expect(in, closer);
    return items.first;
}

kq_node *kq_parse_tuple(kq_parser *in, kq_node *(*parse_item)(kq_parser *in)) {
    kq_node_chain items = {0};
    kq_chain_add(&items, parse_item(in));
    if (!kq_lexeme_is(in->at, ",")) return items.first;
    while (kq_parser_accept(in, ",") && !SEES_ANY(in, ")", "%}", "}}", "in")) kq_chain_add(&items, parse_item(in));
    return collection(in, KQ_LIST, KQ_TUPLE, items.first);
}

static bool sees_string(const kq_parser *in) {
    return in->at->kind == KQ_LEXEME_LITERAL && in->at->value.kind == KQ_STRING;
}

static kq_node *parse_primary(kq_parser *in) {
    if (sees_string(in)) {
        kq_marked text = kq_parser_take(in).text;
        while (sees_string(in)) kq_marked_append(in->box, &text, kq_parser_take(in).text);
        return literal(in, kq_text((kq_marked){text.data, NULL, text.size}));
    }
    if (in->at->kind == KQ_LEXEME_LITERAL) return literal(in, kq_parser_take(in));
    if (kq_parser_accept(in, "true") || kq_parser_accept(in, "True")) return literal(in, kq_boolean(true));
    if (kq_parser_accept(in, "false") || kq_parser_accept(in, "False")) return literal(in, kq_boolean(false));
    if (kq_parser_accept(in, "none") || kq_parser_accept(in, "None")) return literal(in, (kq_object){KQ_NONE});
    if (in->at->kind == KQ_LEXEME_NAME) return binary(in, KQ_NODE_VARIABLE, NULL, kq_parser_take(in), NULL);
    if (kq_parser_accept(in, "[")) return collection(in, KQ_LIST, KQ_PLAIN, parse_items(in, LIST_ITEMS, "]"));
    if (kq_parser_accept(in, "{")) return collection(in, KQ_DICT, KQ_PLAIN, parse_items(in, DICT_ITEMS, "}"));
    if (!kq_parser_accept(in, "(")) fail_expecting(in, "a value");
    kq_node *inner =
        kq_lexeme_is(in->at, ")") ? collection(in, KQ_LIST, KQ_TUPLE, NULL) : kq_parse_tuple(in, kq_parse_expression);
    kq_parser_expect(in, ")");
    return inner;
}

/* After the bracket. */
static kq_node *parse_subscript(kq_parser *in, const kq_node *subject) {
    kq_node *first = kq_lexeme_is(in->at, ":") ? literal(in, (kq_object){KQ_NONE}) : kq_parse_expression(in);
    if (kq_parser_accept(in, "]")) return binary(in, KQ_NODE_ITEM, subject, (kq_object){0}, first);
    kq_node_chain bounds = {first, first};
    for (int i = 0; i < 2; i++) {
        const bool given = kq_parser_accept(in, ":") && !SEES_ANY(in, ":", "]");
        kq_chain_add(&bounds, given ? kq_parse_expression(in) : literal(in, (kq_object){KQ_NONE}));
    }
    kq_parser_expect(in, "]");
    return kq_parser_node(in, (kq_node){KQ_NODE_SLICE, .subject = subject, .items = first});
}

static kq_node *parse_postfix(kq_parser *in, kq_node *node) {
    for (;;) {
        if (kq_parser_accept(in, "[")) {
            node = parse_subscript(in, node);
        } else if (kq_parser_accept(in, "(")) {
            node = kq_parser_node(in, (kq_node){KQ_NODE_CALL, .subject = node});
            node->items = parse_items(in, ARGUMENTS, ")");
        } else if (!kq_parser_accept(in, ".")) {
            return node;
        } else if (in->at->value.kind == KQ_INTEGER) {
            node = binary(in, KQ_NODE_ITEM, node, (kq_object){0}, parse_primary(in));
        } else {
            node = binary(in, KQ_NODE_ATTRIBUTE, node, kq_parse_name(in), NULL);
        }
    }
}

kq_node *kq_parse_filter(kq_parser *in, const kq_node *subject) {
    kq_node *filter = binary(in, KQ_NODE_FILTER, subject, kq_parse_name(in), NULL);
    if (kq_parser_accept(in, "(")) filter->items = parse_items(in, ARGUMENTS, ")");
    return filter;
}

/* After `is`. One argument needs no parentheses. */
static kq_node *parse_test(kq_parser *in, const kq_node *subject) {
    const bool inverted = kq_parser_accept(in, "not"), bare = !kq_lexeme_is(in->at->next, "(");
    kq_node *test = kq_parse_filter(in, subject);
    test->kind = KQ_NODE_TEST;
    const bool sees_value = in->at->kind == KQ_LEXEME_NAME || in->at->kind == KQ_LEXEME_LITERAL;
    if (bare && (sees_value || SEES_ANY(in, "[", "{")) && !SEES_ANY(in, "else", "or", "and"))
        test->items = parse_postfix(in, parse_primary(in));
    return inverted ? negated(in, test) : test;
}

static kq_node *parse_signed(kq_parser *in) {
    if (!SEES_ANY(in, "-", "+")) return parse_postfix(in, parse_primary(in));
    const kq_node *factor = literal(in, kq_integer(kq_marked_is(kq_parser_take(in).text, "-") ? -1 : 1));
    kq_sandbox_enter(in->box);
    const kq_node *operand = parse_signed(in);
    kq_sandbox_leave(in->box);
    return binary(in, KQ_NODE_OPERATOR, factor, kq_word("*"), operand);
}

static kq_node *parse_filtered(kq_parser *in) {
    for (kq_node *node = parse_signed(in);;) {
        if (kq_parser_accept(in, "|")) node = kq_parse_filter(in, node);
        else if (kq_parser_accept(in, "is")) node = parse_test(in, node);
        else return node;
    }
}

static kq_node *parse_arithmetic(kq_parser *in, size_t level) {
    static const char *const levels[][5] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (level == KQ_COUNT(levels)) return parse_filtered(in);
    kq_node *left = parse_arithmetic(in, level + 1);
    while (sees_any(in, levels[level])) {
        const kq_object symbol = kq_parser_take(in);
        left = binary(in, KQ_NODE_OPERATOR, left, symbol, parse_arithmetic(in, level + 1));
    }
    return left;
}

/* A comparison is the test of that name, and a < b < c is a < b and b < c. */
static kq_node *parse_comparison(kq_parser *in) {
    kq_node *left = parse_arithmetic(in, 0), *all = NULL;
    for (;;) {
        const bool inverted = kq_lexeme_is(in->at->next, "in") && kq_parser_accept(in, "not");
        if (!SEES_ANY(in, "==", "!=", "<", "<=", ">", ">=", "in")) return all ? all : left;
        kq_node *test = binary(in, KQ_NODE_TEST, left, kq_parser_take(in), NULL);
        test->items = left = parse_arithmetic(in, 0);
        if (inverted) test = negated(in, test);
        all = all ? binary(in, KQ_NODE_AND, all, (kq_object){0}, test) : test;
    }
}

static kq_node *parse_negation(kq_parser *in) {
    kq_sandbox_enter(in->box);
    kq_node *node = kq_parser_accept(in, "not") ? negated(in, parse_negation(in)) : parse_comparison(in);
    kq_sandbox_leave(in->box);
    return node;
}

static kq_node *parse_conjunction(kq_parser *in) {
    kq_node *left = parse_negation(in);
    while (kq_parser_accept(in, "and")) left = binary(in, KQ_NODE_AND, left, (kq_object){0}, parse_negation(in));
    return left;
}

kq_node *kq_parse_disjunction(kq_parser *in) {
    kq_node *left = parse_conjunction(in);
    while (kq_parser_accept(in, "or")) left = binary(in, KQ_NODE_OR, left, (kq_object){0}, parse_conjunction(in));
    return left;
}

kq_node *kq_parse_expression(kq_parser *in) {
    kq_sandbox_enter(in->box);
    kq_node *node = kq_parse_disjunction(in);
    while (kq_parser_accept(in, "if")) {
        node = kq_parser_node(in, (kq_node){KQ_NODE_CONDITIONAL, .subject = node});
        node->condition = kq_parse_disjunction(in);
        if (kq_parser_accept(in, "else")) node->otherwise = kq_parse_expression(in);
    }
    kq_sandbox_leave(in->box);
    return node;
}
