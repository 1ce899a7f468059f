/* What the parsers of expressions and of statements share. */
#pragma once

#include "chat/jinja/lexer.h"
#include "chat/jinja/syntax.h"

typedef struct {
    kq_sandbox *box;
    const kq_lexeme *at;
    bool in_loop;
} kq_parser;

/* Nodes linked by `next`. */
typedef struct {
    kq_node *first, *last;
} kq_node_chain;

static inline void kq_chain_add(kq_node_chain *chain, kq_node *node) {
    if (chain->last) chain->last->next = node;
    else chain->first = node;
    chain->last = node;
}

kq_node *kq_parser_node(kq_parser *in, kq_node contents);
/* These take the spelling of a name or a symbol. */
bool kq_lexeme_is(const kq_lexeme *lexeme, const char *spelling);
bool kq_parser_accept(kq_parser *in, const char *spelling);
void kq_parser_expect(kq_parser *in, const char *spelling);
/* Moves on, and returns the value that it passed. */
kq_object kq_parser_take(kq_parser *in);
kq_object kq_parse_name(kq_parser *in);

kq_node *kq_parse_expression(kq_parser *in);
/* An expression without an inline `if`. */
kq_node *kq_parse_disjunction(kq_parser *in);
/* One item, or a tuple of those that commas part. */
kq_node *kq_parse_tuple(kq_parser *in, kq_node *(*parse_item)(kq_parser *in));
/* A filter's name and arguments. */
kq_node *kq_parse_filter(kq_parser *in, const kq_node *subject);
