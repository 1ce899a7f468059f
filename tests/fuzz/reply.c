/* Whatever a model writes comes apart into UTF-8 text and calls whose arguments are JSON objects, and in the same way
 * however it is cut into tokens. The input is a byte of options and then the reply. */
#include "fuzz/fuzz.h"
#include "support/chats.h"

enum { FORM = 3, THINKING = 4, STOPS = 8, KINDS = KQ_REPLY_TOOL_CALL + 1 };

static const kq_prompt *prompt_for(int mode) {
    static const char *const forms[FORM + 1] = {"xml", "json", "bare"};
    static kq_prompt *prompts[(FORM | THINKING) + 1];
    kq_prompt **prompt = &prompts[mode & (FORM | THINKING)];
    if (*prompt || !forms[mode & FORM]) return *prompt;
    const char *source = tools_template(forms[mode & FORM]);
    char *json;
    kq_chat *chat;
    require(asprintf(&json, "{%s, \"enable_thinking\": %d}", sample_conversation, mode & THINKING) > 0);
    require(kq_chat_create(tiny_file(), tiny_tokenizer(), source, &chat) == KQ_OK);
    require(kq_chat_render(chat, json, strlen(json), prompt) == KQ_OK);
    kq_chat_free(chat);
    free(json);
    return *prompt;
}

/* Each kind of part, joined. */
typedef struct {
    FILE *streams[KINDS];
    char *texts[KINDS];
    size_t sizes[KINDS];
} transcript;

static void receive(void *user, const kq_reply_part *part) {
    FILE *stream = ((transcript *)user)->streams[part->kind];
    require(part->size && is_utf8(part->text, part->size) && fwrite(part->text, part->size, 1, stream));
    if (part->kind != KQ_REPLY_TOOL_CALL) return;
    require(*part->name && is_utf8(part->name, strlen(part->name)) && fputs(part->name, stream) >= 0);
    json_error_t error;
    json_t *arguments = json_loadb(part->text, part->size, JSON_ALLOW_NUL, &error);
    /* A zero byte in a key is valid JSON, which Jansson cannot hold. */
    require(arguments ? json_is_object(arguments) : json_error_code(&error) == json_error_null_byte_in_key);
    json_decref(arguments);
}

static void read_reply(int mode, const kq_token *tokens, size_t count, transcript *out) {
    for (size_t i = 0; i < KINDS; i++) out->streams[i] = open_memstream(&out->texts[i], &out->sizes[i]);
    const kq_reply_options options = {prompt_for(mode), (const char *[]){"ééa"}, !!(mode & STOPS), receive, out};
    kq_reply *reply;
    require(kq_reply_create(tiny_tokenizer(), &options, &reply) == KQ_OK);
    for (size_t i = 0; i < count; i++) require(kq_reply_push(reply, tokens[i]) == KQ_OK);
    require(kq_reply_finish(reply) == KQ_OK);
    kq_reply_free(reply);
    for (size_t i = 0; i < KINDS; i++) require(!fclose(out->streams[i]));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    size_t count = size - 1;
    kq_token *tokens = calloc(size, sizeof *tokens);
    require(tokens);
    for (size_t i = 0; i < count; i++) tokens[i] = data[i + 1];
    transcript by_byte, by_token = {0};
    read_reply(data[0], tokens, count, &by_byte);
    free(tokens);

    if (accepted(kq_tokenize(tiny_tokenizer(), (const char *)data + 1, size - 1, 0, &tokens, &count))) {
        read_reply(data[0], tokens, count, &by_token);
        for (size_t i = 0; i < KINDS; i++)
            require(by_byte.sizes[i] == by_token.sizes[i] &&
                    !memcmp(by_byte.texts[i], by_token.texts[i], by_byte.sizes[i]));
        accepted_inputs++;
    }
    free(tokens);
    for (size_t i = 0; i < KINDS; i++) free(by_byte.texts[i]), free(by_token.texts[i]);
    return 0;
}

#define XML_CALL                                                                                                  \
    "<tool_call>\n<function=f>\n<parameter=s>\n007</tool_call>\n</parameter>\n<parameter=n>[1e3, {}]</parameter>" \
    "<parameter=e>1</parameter><parameter=u>None</parameter>\n</function>\n</tool_call>"
#define JSON_CALL "{\"name\": \"f\", \"arguments\": {\"s\": \"\\u00e9\\n\", \"n\": [-0.5, null]}}"

void give_seeds(seed_taker *take) {
    give_text(take, 0, "\n<think>\nLet me see.\n</think>\n\nI will look.\n" XML_CALL "\nDone");
    give_text(take, THINKING, "So " XML_CALL "</think>\n");
    give_text(take, 1 | THINKING, "Hm</think><tool_call>\n" JSON_CALL "\n</tool_call><tool_call>{\"name\": \"f\"}");
    give_text(take, 1, "<tool_call>{\"name\": \"f\", \"arguments\": \"{\\\"n\\\": 1}\"}</tool_call>");
    give_text(take, 2, " " JSON_CALL);
    give_text(take, FORM | STOPS, "\U0001F9A9 éé éééa more");
}
