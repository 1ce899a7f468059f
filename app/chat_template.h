/* The chat template that the flags ask for, shared by `chat` and `serve`. */
#pragma once

#include "arm.h"

/* The file's template, or --chat-template-file. On a failure *chat is NULL, and kq_last_error() has the cause. */
kq_status open_chat_template(arm *model, kq_chat **chat);

/* A new object, with the variables of --chat-template-kwargs. */
json_t *template_variables(const options *flags);

kq_status render_conversation(const kq_chat *chat, const json_t *variables, kq_prompt **prompt);
