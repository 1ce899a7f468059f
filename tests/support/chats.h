/* A tiny model's tokenizer, and conversations rendered for it. In their JSON, single quotes stand for double ones. */
#pragma once

#include "keepquant.h"

#define SAYING(content) "{'messages': [{'role': 'user', 'content': " content "}]}"

/* Valid between open_chat_model and close_chat_model, which are a group's setup and teardown. */
extern kq_file *chat_file;
extern kq_tokenizer *chat_tokenizer;
int open_chat_model(void **state);
int close_chat_model(void **state);

/* The template with tools. `form` is how it writes a call: "xml", "json" or "bare". It lasts until the next call. */
const char *tools_template(const char *form);

/* The caller frees the copy. */
char *with_quotes(const char *text);

/* A NULL source is the model's own template. */
kq_status render(const char *source, const char *conversation, kq_prompt **prompt);
kq_prompt *prompt_of(const char *source, const char *conversation);
