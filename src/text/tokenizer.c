/* Makes a tokenizer from a file's metadata, and answers questions about single tokens. */
#include "text/tokenizer.h"

static kq_status read_name(const kq_file *file, const char *key, kq_string *name) {
    const kq_gguf_value *value;
    KQ_TRY(kq_tokenizer_value(file, key, &value));
    return kq_gguf_string(value, 0, name);
}

/* Leaves *flag as it is if the key is absent. */
static kq_status read_flag(const kq_file *file, const char *key, bool *flag) {
    const kq_gguf_value *value = kq_gguf_find(file, key);
    int64_t integer = *flag;
    if (value) KQ_TRY(kq_gguf_integer(value, 0, &integer));
    *flag = integer != 0;
    return KQ_OK;
}

/* Leaves *token as it is if the key is absent or out of range, which is how some files say "none". */
static kq_status read_token(const kq_file *file, const char *key, const kq_tokenizer *tokenizer, kq_token *token) {
    const kq_gguf_value *value = kq_gguf_find(file, key);
    int64_t id = KQ_NO_TOKEN;
    if (value) KQ_TRY(kq_gguf_integer(value, 0, &id));
    if (id >= 0 && id < tokenizer->vocabulary.count) *token = (kq_token)id;
    return KQ_OK;
}

static kq_token control_named(const kq_tokenizer *tokenizer, const char *name) {
    size_t offset;
    const kq_token token = kq_added_tokens_find(&tokenizer->added, (kq_string){name, strlen(name)}, true, &offset);
    const bool found =
        kq_token_is_control(tokenizer, token) && kq_string_is(kq_vocabulary_bytes(&tokenizer->vocabulary, token), name);
    return found ? token : KQ_NO_TOKEN;
}

/* A file names one end token, but models are trained to stop on several. */
static kq_status load_endings(const kq_file *file, kq_tokenizer *tokenizer) {
    static const char *const keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    static const char *const names[] = {"<|endoftext|>", "<|im_end|>",  "<|end_of_text|>", "<|eot_id|>",  "<|eom_id|>",
                                        "</s>",          "<|fim_pad|>", "<|repo_name|>",   "<|file_sep|>"};
    tokenizer->ends_text = calloc(tokenizer->vocabulary.count, sizeof *tokenizer->ends_text);
    if (!tokenizer->ends_text) return kq_out_of_memory();
    for (size_t i = 0; i < KQ_COUNT(keys); i++) {
        kq_token token = KQ_NO_TOKEN;
        KQ_TRY(read_token(file, keys[i], tokenizer, &token));
        if (token != KQ_NO_TOKEN) tokenizer->ends_text[token] = true;
    }
    for (size_t i = 0; i < KQ_COUNT(names); i++) {
        const kq_token token = control_named(tokenizer, names[i]);
        if (token != KQ_NO_TOKEN) tokenizer->ends_text[token] = true;
    }
    return KQ_OK;
}

static kq_status load_special_tokens(const kq_file *file, kq_tokenizer *tokenizer) {
    const bool sentencepiece = tokenizer->vocabulary.spelling == KQ_SPELLING_SENTENCEPIECE;
    bool adds_start = sentencepiece || tokenizer->words.rules->adds_start, adds_end = false;
    KQ_TRY(read_flag(file, "tokenizer.ggml.add_bos_token", &adds_start));
    KQ_TRY(read_flag(file, "tokenizer.ggml.add_eos_token", &adds_end));

    tokenizer->before = adds_start ? control_named(tokenizer, "<s>") : KQ_NO_TOKEN;
    tokenizer->after = adds_end ? control_named(tokenizer, "</s>") : KQ_NO_TOKEN;
    tokenizer->unknown = sentencepiece ? control_named(tokenizer, "<unk>") : KQ_NO_TOKEN;
    tokenizer->space_prefix = sentencepiece;
    if (adds_start) KQ_TRY(read_token(file, "tokenizer.ggml.bos_token_id", tokenizer, &tokenizer->before));
    if (adds_end) KQ_TRY(read_token(file, "tokenizer.ggml.eos_token_id", tokenizer, &tokenizer->after));
    if (sentencepiece) {
        KQ_TRY(read_token(file, "tokenizer.ggml.unknown_token_id", tokenizer, &tokenizer->unknown));
        KQ_TRY(read_flag(file, "tokenizer.ggml.add_space_prefix", &tokenizer->space_prefix));
    }
    return load_endings(file, tokenizer);
}

static kq_status load(const kq_file *file, kq_tokenizer *tokenizer) {
    kq_string model, pre_tokenizer;
    KQ_TRY(read_name(file, "tokenizer.ggml.model", &model));
    const bool byte_level = kq_string_is(model, "gpt2");
    if (byte_level) {
        KQ_TRY(read_name(file, "tokenizer.ggml.pre", &pre_tokenizer));
        KQ_TRY(kq_word_splitter_load(pre_tokenizer, &tokenizer->words));
    } else if (!kq_string_is(model, "llama")) {
        return kq_fail(KQ_ERROR_UNSUPPORTED,
                       "the tokenizer '%.*s' is not supported; these are: gpt2 (byte-level BPE), llama (SentencePiece)",
                       kq_string_shown(model), model.data);
    }
    const kq_spelling spelling = byte_level ? KQ_SPELLING_BYTE_LEVEL : KQ_SPELLING_SENTENCEPIECE;
    KQ_TRY(kq_vocabulary_load(file, spelling, &tokenizer->vocabulary));
    KQ_TRY(kq_merges_load(file, &tokenizer->vocabulary, &tokenizer->merges));
    KQ_TRY(kq_added_tokens_load(&tokenizer->vocabulary, &tokenizer->added));
    return load_special_tokens(file, tokenizer);
}

kq_status kq_tokenizer_create(const kq_file *file, kq_tokenizer **tokenizer) {
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer) return kq_out_of_memory();
    const kq_status status = load(file, *tokenizer);
    if (status == KQ_OK) return KQ_OK;
    kq_tokenizer_free(*tokenizer);
    *tokenizer = NULL;
    return kq_fail(status, "%s: %s", kq_gguf_path(file), kq_last_error());
}

void kq_tokenizer_free(kq_tokenizer *tokenizer) {
    if (!tokenizer) return;
    kq_vocabulary_free(&tokenizer->vocabulary);
    kq_word_splitter_free(&tokenizer->words);
    free(tokenizer->merges.slots);
    free(tokenizer->added.nodes.items);
    free(tokenizer->ends_text);
    free(tokenizer);
}

static bool is_token(const kq_tokenizer *tokenizer, kq_token token) {
    return token >= 0 && token < tokenizer->vocabulary.count;
}

const char *kq_token_bytes(const kq_tokenizer *tokenizer, kq_token token, size_t *size) {
    const kq_string bytes =
        is_token(tokenizer, token) ? kq_vocabulary_bytes(&tokenizer->vocabulary, token) : (kq_string){"", 0};
    *size = bytes.size;
    return bytes.data;
}

bool kq_token_is_control(const kq_tokenizer *tokenizer, kq_token token) {
    return is_token(tokenizer, token) && kq_kind_is_control(tokenizer->vocabulary.kinds[token]);
}

bool kq_token_ends_text(const kq_tokenizer *tokenizer, kq_token token) {
    return is_token(tokenizer, token) && tokenizer->ends_text[token];
}

kq_token kq_token_start(const kq_tokenizer *tokenizer) { return tokenizer->before; }
