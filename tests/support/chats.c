#include "support/chats.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/models.h"
#include "support/test.h"

kq_file *chat_file;
kq_tokenizer *chat_tokenizer;

int open_chat_model(void **state) {
    (void)state;
    chat_file = synthetic_file("qwen3 --layers 1");
    return kq_tokenizer_create(chat_file, &chat_tokenizer);
}

int close_chat_model(void **state) {
    (void)state;
    kq_tokenizer_free(chat_tokenizer);
    kq_file_close(chat_file);
    return 0;
}

const char *tools_template(const char *form) {
    static const char setting[] = "form = '";
    static char source[8192];
    char stored[sizeof source] = "";
    FILE *file = fopen(TEST_DATA "/chat/tools.jinja", "r");
    assert_true(file && fread(stored, 1, sizeof stored - 1, file) && !fclose(file));
    const char *value = strstr(stored, setting) + strlen(setting);
    snprintf(source, sizeof source, "%.*s%s%s", (int)(value - stored), stored, form, strchr(value, '\''));
    return source;
}

char *with_quotes(const char *text) {
    char *copy = strdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));) *quote = '"';
    return copy;
}

kq_status render(const char *source, const char *conversation, kq_prompt **prompt) {
    kq_chat *chat;
    char *json = with_quotes(conversation);
    assert_ok(kq_chat_create(chat_file, chat_tokenizer, source, &chat));
    const kq_status status = kq_chat_render(chat, json, strlen(json), prompt);
    kq_chat_free(chat);
    free(json);
    return status;
}

kq_prompt *prompt_of(const char *source, const char *conversation) {
    kq_prompt *prompt;
    assert_ok(render(source, conversation, &prompt));
    return prompt;
}
