/* Text to tokens: cut out the added tokens, spell what lies between in the smallest tokens, and merge those. */
#include "text/tokenizer.h"
#include "text/unicode.h"

/* Keeps positions in 31 bits, however much NFC lengthens a text. */
enum { MAX_TEXT_MIB = 512 };

typedef struct {
    const kq_tokenizer *tokenizer;
    kq_token_list tokens;
    kq_merge_scratch scratch;
    pcre2_match_data *match;
} text_encoder;

static kq_string skip(kq_string text, size_t size) { return (kq_string){text.data + size, text.size - size}; }

/* KQ_NO_TOKEN adds nothing. */
static kq_status append(text_encoder *encoder, kq_token token) {
    KQ_TRY(kq_list_reserve(&encoder->tokens, 1));
    if (token != KQ_NO_TOKEN) encoder->tokens.items[encoder->tokens.count++] = token;
    return KQ_OK;
}

static kq_status append_bytes(text_encoder *encoder, kq_string bytes) {
    for (size_t i = 0; i < bytes.size; i++)
        KQ_TRY(append(encoder, encoder->tokenizer->vocabulary.of_byte[(uint8_t)bytes.data[i]]));
    return KQ_OK;
}

static kq_status merge_from(text_encoder *encoder, size_t first) {
    return kq_merge_tokens(&encoder->tokenizer->merges, &encoder->scratch, &encoder->tokens, first);
}

/* ---- Byte-level BPE ---- */

static kq_status encode_word(text_encoder *encoder, kq_string word) {
    if (encoder->tokenizer->words.rules->whole_words) {
        const kq_token token = kq_vocabulary_find(&encoder->tokenizer->vocabulary, word.data, word.size);
        if (token != KQ_NO_TOKEN) return append(encoder, token);
    }
    const size_t first = encoder->tokens.count;
    KQ_TRY(append_bytes(encoder, word));
    return merge_from(encoder, first);
}

static kq_status encode_words(text_encoder *encoder, kq_string text) {
    for (size_t size; text.size; text = skip(text, size)) {
        KQ_TRY(kq_first_word(&encoder->tokenizer->words, encoder->match, text, &size));
        KQ_TRY(encode_word(encoder, (kq_string){text.data, size}));
    }
    return KQ_OK;
}

static kq_status encode_byte_level(text_encoder *encoder, kq_string text) {
    if (!encoder->tokenizer->words.rules->composes) return encode_words(encoder, text);
    char *composed;
    size_t size;
    KQ_TRY(kq_compose(text, &composed, &size));
    const kq_status status = encode_words(encoder, (kq_string){composed, size});
    free(composed);
    return status;
}

/* ---- SentencePiece ---- */

/* A character is a token, or else its bytes are, or else a run of such characters is one unknown token. */
static kq_status append_character(text_encoder *encoder, kq_string character, size_t first) {
    const kq_tokenizer *tokenizer = encoder->tokenizer;
    if (kq_string_is(character, KQ_SPACE_MARK)) character = (kq_string){" ", 1};
    const kq_token token = kq_vocabulary_find(&tokenizer->vocabulary, character.data, character.size);
    if (token != KQ_NO_TOKEN) return append(encoder, token);

    bool has_bytes = true;
    for (size_t i = 0; i < character.size; i++)
        has_bytes &= tokenizer->vocabulary.of_byte[(uint8_t)character.data[i]] != KQ_NO_TOKEN;
    if (has_bytes) return append_bytes(encoder, character);

    const kq_token_list *tokens = &encoder->tokens;
    const bool in_run = tokens->count > first && tokens->items[tokens->count - 1] == tokenizer->unknown;
    return in_run ? KQ_OK : append(encoder, tokenizer->unknown);
}

static kq_status encode_sentencepiece(text_encoder *encoder, kq_string text) {
    const size_t first = encoder->tokens.count;
    if (encoder->tokenizer->space_prefix) KQ_TRY(append_character(encoder, (kq_string){" ", 1}, first));
    for (size_t size; text.size; text = skip(text, size)) {
        kq_utf8_measure(text.data, text.size, &size);
        KQ_TRY(append_character(encoder, (kq_string){text.data, size}, first));
    }
    return merge_from(encoder, first);
}

/* ---- Both ---- */

static kq_status encode(text_encoder *encoder, kq_string text, unsigned flags) {
    const kq_tokenizer *tokenizer = encoder->tokenizer;
    const bool byte_level = tokenizer->vocabulary.spelling == KQ_SPELLING_BYTE_LEVEL;
    const bool add_special = flags & KQ_TOKENIZE_ADD_SPECIAL;
    KQ_TRY(append(encoder, add_special ? tokenizer->before : KQ_NO_TOKEN));
    while (text.size) {
        kq_string plain = {text.data};
        const kq_token added =
            kq_added_tokens_find(&tokenizer->added, text, flags & KQ_TOKENIZE_PARSE_CONTROL, &plain.size);
        if (plain.size) KQ_TRY(byte_level ? encode_byte_level(encoder, plain) : encode_sentencepiece(encoder, plain));
        if (added == KQ_NO_TOKEN) break;
        KQ_TRY(append(encoder, added));
        text = skip(text, plain.size + kq_vocabulary_bytes(&tokenizer->vocabulary, added).size);
    }
    return append(encoder, add_special ? tokenizer->after : KQ_NO_TOKEN);
}

kq_status kq_tokenize(const kq_tokenizer *tokenizer, const char *text, size_t size, unsigned flags, kq_token **tokens,
                      size_t *count) {
    *tokens = NULL;
    *count = 0;
    if (size > (size_t)MAX_TEXT_MIB << 20)
        return kq_fail(KQ_ERROR_ARGUMENT, "the text has %zu bytes; the limit is %d MiB", size, MAX_TEXT_MIB);
    KQ_TRY(kq_utf8_check((kq_string){text, size}));

    text_encoder encoder = {.tokenizer = tokenizer, .match = pcre2_match_data_create(1, NULL)};
    const kq_status status = encoder.match ? encode(&encoder, (kq_string){text, size}, flags) : kq_out_of_memory();
    pcre2_match_data_free(encoder.match);
    kq_merge_scratch_free(&encoder.scratch);
    if (status != KQ_OK) {
        free(encoder.tokens.items);
        return status;
    }
    *tokens = encoder.tokens.items;
    *count = encoder.tokens.count;
    return KQ_OK;
}
