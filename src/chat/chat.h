/* What the parts of a chat share: the template, and what a rendered prompt tells the reader of its reply. */
#pragma once

#include "chat/jinja/object.h"

#define KQ_THINK_OPEN "<think>"
#define KQ_THINK_CLOSE "</think>"
#define KQ_CALL_OPEN "<tool_call>"
#define KQ_CALL_CLOSE "</tool_call>"

/* How a model writes a tool call. */
typedef enum {
    KQ_CALLS_NONE,
    KQ_CALLS_XML,  /* <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call> */
    KQ_CALLS_JSON, /* <tool_call>{"name": NAME, "arguments": {...}}</tool_call> */
    KQ_CALLS_BARE, /* {"name": NAME, "parameters": {...}} as the whole reply */
} kq_call_form;

struct kq_chat {
    const kq_tokenizer *tokenizer;
    kq_sandbox box; /* holds the source and the tree */
    kq_marked source;
    const struct kq_node *statements;
    kq_marked start_token, end_token;
    kq_call_form form;
    bool takes_late_system;
};

/* Adds the variables that transformers gives every template, and renders it. */
kq_marked kq_apply_template(kq_sandbox *box, const kq_chat *chat, kq_object variables);

typedef struct {
    kq_prompt public;
    kq_sandbox box;    /* holds the text and the tools */
    kq_call_form form; /* KQ_CALLS_NONE if no tool was offered */
    kq_object tools;
    bool may_reason, opens_reasoning;
} kq_rendered;

/* The template's variables from JSON, with the messages and tools checked and in the shape that templates expect. */
kq_object kq_read_conversation(kq_sandbox *box, kq_marked json);
/* For a template that takes a system message only at the start. No text is lost, and none changes its place. */
void kq_fold_system_messages(kq_sandbox *box, kq_objects *messages);

typedef struct {
    enum { KQ_CALL_MALFORMED, KQ_CALL_UNFINISHED, KQ_CALL_WHOLE } state;
    kq_marked name, arguments;
} kq_tool_call;

/* Reads what lies between a call's tags. */
kq_tool_call kq_read_tool_call(kq_sandbox *box, const kq_rendered *prompt, kq_marked text);
