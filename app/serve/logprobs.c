#include "serve/logprobs.h"

#include <math.h>

/* A token that is part of a character is spelled as OpenAI does. */
static json_t *token_json(const kq_tokenizer *tokenizer, kq_token token) {
    size_t size;
    const char *bytes = kq_token_bytes(tokenizer, token, &size);
    json_t *string = json_stringn(bytes, size);
    if (string) return string;
    buffer spelled = {0};
    buffer_print(&spelled, "bytes:");
    for (size_t i = 0; i < size; i++) buffer_print(&spelled, "\\x%02x", (unsigned char)bytes[i]);
    string = buffer_take_string(&spelled);
    free(spelled.data);
    return string;
}

/* JSON has no infinity. */
static json_t *logprob_json(kq_logprob entry) { return json_real(fmax(entry.logprob, -9999)); }

static json_t *chat_entry(const kq_tokenizer *tokenizer, kq_logprob entry) {
    size_t size;
    const char *bytes = kq_token_bytes(tokenizer, entry.token, &size);
    json_t *values = json_array();
    for (size_t i = 0; i < size; i++) json_array_append_new(values, json_integer((unsigned char)bytes[i]));
    return json_pack("{so so so}", "token", token_json(tokenizer, entry.token), "logprob", logprob_json(entry), "bytes",
                     values);
}

static json_t *chat_logprobs(const kq_tokenizer *tokenizer, const kq_logprob *row, int count, int top) {
    json_t *content = json_array();
    for (; count--; row += 1 + top) {
        json_t *entry = chat_entry(tokenizer, row[0]), *likeliest = json_array();
        for (int i = 1; i <= top; i++) json_array_append_new(likeliest, chat_entry(tokenizer, row[i]));
        json_object_set_new(entry, "top_logprobs", likeliest);
        json_array_append_new(content, entry);
    }
    return json_pack("{so sn}", "content", content, "refusal");
}

static int characters_in(const kq_tokenizer *tokenizer, kq_token token) {
    size_t size;
    const char *bytes = kq_token_bytes(tokenizer, token, &size);
    int count = 0;
    for (size_t i = 0; i < size; i++) count += (bytes[i] & 0xc0) != 0x80;
    return kq_token_is_control(tokenizer, token) ? 0 : count;
}

static json_t *text_logprobs(const kq_tokenizer *tokenizer, const kq_logprob *row, int count, int top, int *offset) {
    json_t *tokens = json_array(), *chosen = json_array(), *tops = json_array(), *offsets = json_array();
    for (; count--; row += 1 + top) {
        json_t *likeliest = json_object();
        for (int i = 1; i <= top; i++) {
            json_t *key = token_json(tokenizer, row[i].token);
            json_object_setn_new(likeliest, json_string_value(key), json_string_length(key), logprob_json(row[i]));
            json_decref(key);
        }
        json_array_append_new(tokens, token_json(tokenizer, row[0].token));
        json_array_append_new(chosen, logprob_json(row[0]));
        json_array_append_new(tops, likeliest);
        json_array_append_new(offsets, json_integer(*offset));
        *offset += characters_in(tokenizer, row[0].token);
    }
    return json_pack("{so so so so}", "tokens", tokens, "token_logprobs", chosen, "top_logprobs", tops, "text_offset",
                     offsets);
}

json_t *logprobs_json(const kq_tokenizer *tokenizer, const api_request *request, const kq_logprob *rows, int count,
                      int *offset) {
    const int top = request->generation.top_logprobs;
    return request->is_chat ? chat_logprobs(tokenizer, rows, count, top)
                            : text_logprobs(tokenizer, rows, count, top, offset);
}
