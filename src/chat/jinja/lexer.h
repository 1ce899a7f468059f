/* Cuts a template into lexemes, with Jinja's trim_blocks and lstrip_blocks on. */
#pragma once

#include "chat/jinja/object.h"

typedef enum {
    KQ_LEXEME_END,
    KQ_LEXEME_TEXT,    /* between tags */
    KQ_LEXEME_NAME,    /* keywords too */
    KQ_LEXEME_LITERAL, /* a string or a number */
    KQ_LEXEME_SYMBOL,  /* an operator, a bracket, or one of {{ }} {% %} */
} kq_lexeme_kind;

typedef struct kq_lexeme {
    kq_lexeme_kind kind;
    int line;
    kq_object value; /* its spelling, unless it is a literal */
    struct kq_lexeme *next;
} kq_lexeme;

/* The source is valid UTF-8. The result does not point into it, and ends with KQ_LEXEME_END. */
const kq_lexeme *kq_jinja_lex(kq_sandbox *box, kq_marked source);
