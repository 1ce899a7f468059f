/* Statements: text, output and the tags. */
#include "chat/jinja/parser.h"

static const kq_node *parse_statements(kq_parser *in);

/* From the end of a tag to the keyword of the one that ends its body. */
static const kq_node *parse_body(kq_parser *in, const char *closer) {
    kq_parser_accept(in, ":");
    kq_parser_expect(in, "%}");
    const kq_node *body = parse_statements(in);
    if (!kq_parser_accept(in, "{%")) kq_sandbox_fail(in->box, KQ_ERROR_FORMAT, "an %s is missing", closer);
    return body;
}

/* A body that `break` and `continue` cannot leave, with its closing keyword. */
static const kq_node *parse_closed_body(kq_parser *in, const char *closer) {
    const bool in_loop = in->in_loop;
    in->in_loop = false;
    const kq_node *body = parse_body(in, closer);
    kq_parser_expect(in, closer);
    in->in_loop = in_loop;
    return body;
}

static kq_node *parse_target(kq_parser *in) {
    if (kq_parser_accept(in, "(")) {
        kq_sandbox_enter(in->box);
        kq_node *inner = kq_parse_tuple(in, parse_target);
        kq_sandbox_leave(in->box);
        kq_parser_expect(in, ")");
        return inner;
    }
    kq_node *variable = kq_parser_node(in, (kq_node){KQ_NODE_VARIABLE, .value = kq_parse_name(in)});
    if (!kq_parser_accept(in, ".")) return variable;
    return kq_parser_node(in, (kq_node){KQ_NODE_ATTRIBUTE, .value = kq_parse_name(in), .subject = variable});
}

static void parse_if(kq_parser *in, kq_node *node) {
    for (;;) {
        node->condition = kq_parse_tuple(in, kq_parse_disjunction);
        node->body = parse_body(in, "endif");
        if (!kq_parser_accept(in, "elif")) break;
        kq_node *next = kq_parser_node(in, (kq_node){KQ_NODE_IF});
        node->otherwise = next;
        node = next;
    }
    if (kq_parser_accept(in, "else")) node->otherwise = parse_body(in, "endif");
    kq_parser_expect(in, "endif");
}

static void parse_for(kq_parser *in, kq_node *node) {
    node->operand = kq_parse_tuple(in, parse_target);
    kq_parser_expect(in, "in");
    node->subject = kq_parse_tuple(in, kq_parse_disjunction);
    if (kq_parser_accept(in, "if")) node->condition = kq_parse_expression(in);
    if (kq_parser_accept(in, "recursive"))
        kq_sandbox_fail(in->box, KQ_ERROR_UNSUPPORTED, "recursive loops are not supported");
    const bool in_loop = in->in_loop;
    in->in_loop = true;
    node->body = parse_body(in, "endfor");
    in->in_loop = in_loop;
    if (kq_parser_accept(in, "else")) node->otherwise = parse_body(in, "endfor");
    kq_parser_expect(in, "endfor");
}

static const kq_node *parse_capture(kq_parser *in, const kq_node *filters, const char *closer) {
    while (kq_parser_accept(in, "|")) filters = kq_parse_filter(in, filters);
    return kq_parser_node(in, (kq_node){KQ_NODE_CAPTURE, .operand = filters, .body = parse_closed_body(in, closer)});
}

static void parse_set(kq_parser *in, kq_node *node) {
    node->operand = kq_parse_tuple(in, parse_target);
    node->subject =
        kq_parser_accept(in, "=") ? kq_parse_tuple(in, kq_parse_expression) : parse_capture(in, NULL, "endset");
}

static void parse_filter_block(kq_parser *in, kq_node *node) {
    node->subject = parse_capture(in, kq_parse_filter(in, NULL), "endfilter");
}

/* transformers' tag, which marks what a model is trained on and changes no text. */
static void parse_generation(kq_parser *in, kq_node *node) { node->subject = parse_capture(in, NULL, "endgeneration"); }

static void parse_macro(kq_parser *in, kq_node *node) {
    node->value = kq_parse_name(in);
    kq_parser_expect(in, "(");
    kq_node_chain parameters = {0};
    while (!kq_parser_accept(in, ")")) {
        if (parameters.first) kq_parser_expect(in, ",");
        kq_node *parameter = kq_parser_node(in, (kq_node){KQ_NODE_NAMED, .value = kq_parse_name(in)});
        if (kq_parser_accept(in, "=")) parameter->subject = kq_parse_expression(in);
        kq_chain_add(&parameters, parameter);
    }
    node->items = parameters.first;
    node->body = parse_closed_body(in, "endmacro");
}

static void parse_jump(kq_parser *in, kq_node *node) {
    if (!in->in_loop)
        kq_sandbox_fail(in->box, KQ_ERROR_FORMAT, "%s is outside a loop",
                        node->kind == KQ_NODE_BREAK ? "break" : "continue");
}

static kq_node *parse_tag(kq_parser *in) {
    static const struct {
        const char *keyword;
        kq_node_kind kind;
        void (*parse)(kq_parser *in, kq_node *node);
    } tags[] = {
        {"if", KQ_NODE_IF, parse_if},
        {"for", KQ_NODE_FOR, parse_for},
        {"set", KQ_NODE_SET, parse_set},
        {"macro", KQ_NODE_MACRO, parse_macro},
        {"filter", KQ_NODE_OUTPUT, parse_filter_block},
        {"generation", KQ_NODE_OUTPUT, parse_generation},
        {"break", KQ_NODE_BREAK, parse_jump},
        {"continue", KQ_NODE_CONTINUE, parse_jump},
    };
    const kq_marked keyword = kq_parse_name(in).text;
    for (size_t i = 0; i < KQ_COUNT(tags); i++) {
        if (!kq_marked_is(keyword, tags[i].keyword)) continue;
        kq_node *node = kq_parser_node(in, (kq_node){tags[i].kind});
        tags[i].parse(in, node);
        kq_parser_expect(in, "%}");
        return node;
    }
    kq_sandbox_fail(in->box, KQ_ERROR_UNSUPPORTED, "the tag '%.*s' is not supported", KQ_SHOWN(keyword));
}

static kq_node *parse_statement(kq_parser *in) {
    if (kq_parser_accept(in, "{%")) return parse_tag(in);
    const kq_node *subject;
    if (kq_parser_accept(in, "{{")) {
        subject = kq_parse_tuple(in, kq_parse_expression);
        kq_parser_expect(in, "}}");
    } else {
        subject = kq_parser_node(in, (kq_node){KQ_NODE_LITERAL, .value = kq_parser_take(in)});
    }
    return kq_parser_node(in, (kq_node){KQ_NODE_OUTPUT, .subject = subject});
}

static bool ends_body(const kq_lexeme *at) {
    if (!kq_lexeme_is(at, "{%")) return at->kind == KQ_LEXEME_END;
    return kq_lexeme_is(at->next, "else") || kq_lexeme_is(at->next, "elif") ||
           (at->next->kind == KQ_LEXEME_NAME && kq_marked_has_at(at->next->value.text, 0, kq_marked_of("end")));
}

static const kq_node *parse_statements(kq_parser *in) {
    kq_node_chain statements = {0};
    kq_sandbox_enter(in->box);
    while (!ends_body(in->at)) kq_chain_add(&statements, parse_statement(in));
    kq_sandbox_leave(in->box);
    return statements.first;
}

const kq_node *kq_jinja_parse(kq_sandbox *box, kq_marked source) {
    kq_parser in = {box, kq_jinja_lex(box, source)};
    const kq_node *statements = parse_statements(&in);
    if (!kq_parser_accept(&in, "{%")) return statements;
    const kq_marked keyword = kq_parse_name(&in).text;
    kq_sandbox_fail(box, KQ_ERROR_FORMAT, "this %.*s closes nothing", KQ_SHOWN(keyword));
}
