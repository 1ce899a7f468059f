/* Loading a chat template, and learning from its output what it can write. */
#include "chat/chat.h"

#include <stdlib.h>

#include "chat/jinja/syntax.h"
#include "text/unicode.h"

enum { MAX_TEMPLATE_KIB = 1024 };

kq_marked kq_apply_template(kq_sandbox *box, const kq_chat *chat, kq_object variables) {
    const struct {
        const char *name;
        kq_object value;
    } defaults[] = {
        {"add_generation_prompt", kq_boolean(true)},
        {"documents", {KQ_NONE}},
        {"bos_token", kq_text(chat->start_token)},
        {"eos_token", kq_text(chat->end_token)},
    };
    for (size_t i = 0; i < KQ_COUNT(defaults); i++)
        if (kq_field(box, variables, defaults[i].name).kind == KQ_ABSENT)
            kq_objects_set(box, variables.values, kq_word(defaults[i].name), defaults[i].value);
    return kq_jinja_render(box, chat->statements, variables.values);
}

/* A model writes a tool call as its template does, so have the template write one. */
static void learn_call_form(kq_sandbox *box, void *job) {
    static const char probe[] =
        "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"F\", \"description\": \"D\", \"parameters\": "
        "{\"type\": \"object\", \"properties\": {\"K\": {\"type\": \"string\", \"description\": \"D\"}}}}}], "
        "\"messages\": [{\"role\": \"user\", \"content\": \"Q\"}, {\"role\": \"assistant\", \"tool_calls\": [{\"id\": "
        "\"123456789\", \"type\": \"function\", \"function\": {\"name\": \"F\", \"arguments\": {\"K\": \"V\"}}}]}]}";
    static const char *const written[] = {
        [KQ_CALLS_XML] = KQ_CALL_OPEN "<function=F><parameter=K>V</parameter></function>" KQ_CALL_CLOSE,
        [KQ_CALLS_JSON] = KQ_CALL_OPEN "{\"name\":\"F\",\"arguments\":{\"K\":\"V\"}}" KQ_CALL_CLOSE,
        [KQ_CALLS_BARE] = "{\"name\":\"F\",\"parameters\":{\"K\":\"V\"}}<|",
    };
    kq_chat *chat = job;
    const kq_marked text = kq_apply_template(box, chat, kq_read_conversation(box, kq_marked_of(probe)));
    char *dense = kq_sandbox_allocate(box, text.size + 1), *end = dense;
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] != ' ' && text.data[i] != '\n') *end++ = text.data[i];
    for (kq_call_form form = KQ_CALLS_XML; form <= KQ_CALLS_BARE; form++)
        if (strstr(dense, written[form])) chat->form = form;
}

/* Some templates raise an error at a system message that is not the first, and some drop it. */
static void learn_late_system(kq_sandbox *box, void *job) {
    static const char probe[] = "{\"messages\": [{\"role\": \"system\", \"content\": \"(early)\"}, {\"role\": "
                                "\"user\", \"content\": \"(asked)\"}, "
                                "{\"role\": \"system\", \"content\": \"(late)\"}]}";
    static const char *const in_order[] = {"(early)", "(asked)", "(late)"};
    kq_chat *chat = job;
    const kq_marked text = kq_apply_template(box, chat, kq_read_conversation(box, kq_marked_of(probe)));
    size_t at = 0;
    for (size_t i = 0; i < KQ_COUNT(in_order) && at != SIZE_MAX; i++)
        at = kq_marked_find(box, text, at, kq_marked_of(in_order[i]));
    chat->takes_late_system = at != SIZE_MAX;
}

/* That the template refuses a probe is an answer too. */
static kq_status try_probe(kq_chat *chat, void (*learn)(kq_sandbox *box, void *job)) {
    kq_sandbox trial = {0};
    const kq_status status = kq_sandbox_protect(&trial, learn, chat);
    kq_sandbox_free(&trial);
    return status == KQ_ERROR_MEMORY ? status : KQ_OK;
}

static void parse(kq_sandbox *box, void *job) {
    kq_chat *chat = job;
    chat->source.data = memcpy(kq_sandbox_allocate(box, chat->source.size), chat->source.data, chat->source.size);
    chat->statements = kq_jinja_parse(box, chat->source);
}

static kq_marked token_text(const kq_file *file, const kq_tokenizer *tokenizer, const char *key) {
    const kq_gguf_value *value = kq_gguf_find(file, key);
    int64_t id;
    kq_marked text = kq_marked_of("");
    if (value && kq_gguf_integer(value, 0, &id) == KQ_OK && id == (kq_token)id)
        text.data = kq_token_bytes(tokenizer, (kq_token)id, &text.size);
    return kq_utf8_check((kq_string){text.data, text.size}) == KQ_OK ? text : kq_marked_of("");
}

static kq_status load(const kq_file *file, const char *given, kq_chat *chat) {
    kq_string source = {given, given ? strlen(given) : 0};
    if (!given) {
        const kq_gguf_value *value = kq_gguf_find(file, "tokenizer.chat_template");
        if (!value) return kq_fail(KQ_ERROR_UNSUPPORTED, "%s has no chat template", kq_gguf_path(file));
        KQ_TRY(kq_gguf_string(value, 0, &source));
    }
    if (source.size > (size_t)MAX_TEMPLATE_KIB << 10)
        return kq_fail(KQ_ERROR_UNSUPPORTED, "the chat template is longer than %d KiB", MAX_TEMPLATE_KIB);
    if (kq_utf8_check(source) != KQ_OK) return kq_fail(KQ_ERROR_FORMAT, "the chat template: %s", kq_last_error());
    chat->source = (kq_marked){source.data, NULL, source.size};
    chat->start_token = token_text(file, chat->tokenizer, "tokenizer.ggml.bos_token_id");
    chat->end_token = token_text(file, chat->tokenizer, "tokenizer.ggml.eos_token_id");
    KQ_TRY(kq_sandbox_protect(&chat->box, parse, chat));
    KQ_TRY(try_probe(chat, learn_call_form));
    return try_probe(chat, learn_late_system);
}

kq_status kq_chat_create(const kq_file *file, const kq_tokenizer *tokenizer, const char *source, kq_chat **chat) {
    *chat = calloc(1, sizeof **chat);
    if (!*chat) return kq_out_of_memory();
    (*chat)->tokenizer = tokenizer;
    const kq_status status = load(file, source, *chat);
    if (status == KQ_OK) return KQ_OK;
    kq_chat_free(*chat);
    *chat = NULL;
    return status;
}

void kq_chat_free(kq_chat *chat) {
    if (chat) kq_sandbox_free(&chat->box);
    free(chat);
}

bool kq_chat_mentions(const kq_chat *chat, const char *text) {
    return memmem(chat->source.data, chat->source.size, text, strlen(text));
}
