/* A template's syntax tree. Rendering never changes it. */
#pragma once

#include "chat/jinja/object.h"

/* Each kind lists the fields that it uses. */
typedef enum {
    KQ_NODE_LITERAL,     /* value */
    KQ_NODE_VARIABLE,    /* value: its name */
    KQ_NODE_COLLECTION,  /* items; value: its kind and flavour */
    KQ_NODE_ATTRIBUTE,   /* subject.value */
    KQ_NODE_ITEM,        /* subject[operand] */
    KQ_NODE_SLICE,       /* subject[items], of which there are three */
    KQ_NODE_CALL,        /* subject(items) */
    KQ_NODE_NAMED,       /* value=subject, among a call's items or a macro's, where subject may be NULL */
    KQ_NODE_FILTER,      /* subject | value(items); without a subject, it filters a block */
    KQ_NODE_TEST,        /* subject is value(items) */
    KQ_NODE_NOT,         /* subject */
    KQ_NODE_AND,         /* subject, operand */
    KQ_NODE_OR,          /* subject, operand */
    KQ_NODE_OPERATOR,    /* subject value operand */
    KQ_NODE_CONDITIONAL, /* subject if condition else otherwise */
    KQ_NODE_CAPTURE,     /* the text of body, through the filters in operand */

    KQ_NODE_OUTPUT, /* subject */
    KQ_NODE_IF,     /* condition, body, otherwise */
    KQ_NODE_FOR,    /* operand in subject if condition, body, otherwise */
    KQ_NODE_SET,    /* operand = subject */
    KQ_NODE_MACRO,  /* value(items), body */
    KQ_NODE_BREAK,
    KQ_NODE_CONTINUE,
} kq_node_kind;

typedef struct kq_node {
    kq_node_kind kind;
    int line;
    kq_object value;
    const struct kq_node *subject, *operand, *condition, *items, *body, *otherwise;
    const struct kq_node *next; /* item or statement */
} kq_node;

/* The first statement, or NULL. The tree lives as long as the sandbox. */
const kq_node *kq_jinja_parse(kq_sandbox *box, kq_marked source);
kq_marked kq_jinja_render(kq_sandbox *box, const kq_node *statements, const kq_objects *variables);
