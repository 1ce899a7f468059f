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
    static char source[8192];
    FILE *stored = fopen(TEST_DATA "/chat/tools.jinja", "r");
    assert_non_null(stored);
    source[fread(source, 1, sizeof source - 1, stored)] = 0;
    fclose(stored);
    if (strcmp(form, "xml") != 0)
        memcpy(strstr(source, "'xml' ") + 1, (char[]){form[0], form[1], form[2], form[3], '\''}, 5);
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
