/* From a conversation to the text of a prompt, and from that to its tokens. */
#include "chat/chat.h"
#include "text/tokenizer.h"

typedef struct {
    const kq_chat *chat;
    kq_marked json, text;
    kq_rendered *prompt;
    kq_token_list tokens;
    KQ_LIST_OF(int) boundaries;
} rendering;

static bool has_foreign(kq_marked text, size_t start, size_t size) {
    return text.foreign && memchr(text.foreign + start, true, size);
}

static void render_prompt(kq_sandbox *box, void *job) {
    rendering *work = job;
    kq_rendered *prompt = work->prompt;
    const kq_object variables = kq_read_conversation(box, work->json);
    if (!work->chat->takes_late_system) kq_fold_system_messages(box, kq_field(box, variables, "messages").values);
    prompt->tools = kq_field(box, variables, "tools");
    if (prompt->tools.kind == KQ_LIST && !(prompt->form = work->chat->form))
        kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED,
                        "tools are not supported: this chat template writes no tool calls, or "
                        "writes them in a form other than Qwen's and Llama's");
    const kq_marked text = work->text = kq_apply_template(box, work->chat, variables);
    prompt->public.text = memcpy(kq_sandbox_allocate(box, text.size + 1), text.data, text.size);
    prompt->public.size = text.size;

    const kq_marked opener = kq_marked_of(KQ_THINK_OPEN);
    const size_t at = kq_marked_strip(box, text, KQ_RIGHT, NULL).size - opener.size;
    prompt->opens_reasoning = kq_marked_has_at(text, at, opener) && !has_foreign(text, at, opener.size);
    prompt->may_reason = kq_chat_mentions(work->chat, KQ_THINK_CLOSE);
}

static kq_status append_plain(rendering *work, size_t start, size_t end) {
    kq_token *tokens;
    size_t count;
    KQ_TRY(kq_tokenize(work->chat->tokenizer, work->text.data + start, end - start, 0, &tokens, &count));
    const kq_status status = kq_list_reserve(&work->tokens, count + 1);
    for (size_t i = 0; status == KQ_OK && i < count; i++) work->tokens.items[work->tokens.count++] = tokens[i];
    free(tokens);
    return status;
}

/* A control token counts only where the template wrote every byte of it. */
static kq_status tokenize(rendering *work) {
    const kq_tokenizer *tokenizer = work->chat->tokenizer;
    const kq_marked text = work->text;
    size_t start = 0;
    for (size_t at = 0, offset;;) {
        const kq_token token =
            kq_added_tokens_find(&tokenizer->added, (kq_string){text.data + at, text.size - at}, true, &offset);
        if (token == KQ_NO_TOKEN) return append_plain(work, start, text.size);
        const size_t found = at + offset, size = kq_vocabulary_bytes(&tokenizer->vocabulary, token).size;
        at = found + size;
        if (!kq_token_is_control(tokenizer, token)) continue;
        if (has_foreign(text, found, size)) {
            at = found + 1;
            continue;
        }
        KQ_TRY(append_plain(work, start, found)); /* which leaves room for one more */
        work->tokens.items[work->tokens.count++] = token;
        start = at;
        if (!kq_token_ends_text(tokenizer, token)) continue;
        KQ_TRY(kq_list_reserve(&work->boundaries, 1));
        work->boundaries.items[work->boundaries.count++] = (int)work->tokens.count;
    }
}

kq_status kq_chat_render(const kq_chat *chat, const char *json, size_t size, kq_prompt **prompt) {
    *prompt = NULL;
    rendering work = {chat, {json, NULL, size}, .prompt = calloc(1, sizeof *work.prompt)};
    if (!work.prompt) return kq_out_of_memory();
    kq_status status = kq_sandbox_protect(&work.prompt->box, render_prompt, &work);
    if (status == KQ_OK) status = tokenize(&work);

    kq_prompt *made = &work.prompt->public;
    made->tokens = work.tokens.items;
    made->count = (int)work.tokens.count;
    made->boundaries = work.boundaries.items;
    made->boundary_count = (int)work.boundaries.count;
    if (status == KQ_OK) *prompt = made;
    else kq_prompt_free(made);
    return status;
}

void kq_prompt_free(kq_prompt *prompt) {
    if (!prompt) return;
    free((void *)prompt->tokens);
    free((void *)prompt->boundaries);
    kq_sandbox_free(&((kq_rendered *)prompt)->box);
    free(prompt);
}
