/* A file's tokens: their bytes and kinds, and the way from bytes back to a token. */
#pragma once

#include "gguf/gguf.h"

enum { KQ_NO_TOKEN = -1, KQ_MAX_TOKEN_BYTES = 1024, KQ_MAX_TOKENS = 1 << 22 };

/* Numbered as in tokenizer.ggml.token_type. */
typedef enum {
    KQ_TOKEN_NORMAL = 1,
    KQ_TOKEN_UNKNOWN,
    KQ_TOKEN_CONTROL,
    KQ_TOKEN_USER_DEFINED,
    KQ_TOKEN_UNUSED,
    KQ_TOKEN_BYTE,
} kq_token_kind;

/* How a file writes a token's bytes. */
typedef enum {
    KQ_SPELLING_BYTE_LEVEL,    /* each byte is a printable character */
    KQ_SPELLING_SENTENCEPIECE, /* a space is KQ_SPACE_MARK, and a lone byte is <0x0A> */
} kq_spelling;

#define KQ_SPACE_MARK "\xe2\x96\x81"

typedef struct {
    kq_spelling spelling;
    int32_t count;
    char *bytes;
    uint32_t *starts; /* [count + 1], into `bytes` */
    uint8_t *kinds;
    uint32_t *slots; /* a hash table of the normal tokens */
    size_t slot_mask;
    kq_token of_byte[256]; /* KQ_NO_TOKEN where the vocabulary lacks one */
} kq_vocabulary;

/* A value that the tokenizer cannot do without. */
kq_status kq_tokenizer_value(const kq_file *file, const char *key, const kq_gguf_value **value);

/* `vocabulary` starts zeroed, and needs freeing after a failure too. */
kq_status kq_vocabulary_load(const kq_file *file, kq_spelling spelling, kq_vocabulary *vocabulary);
void kq_vocabulary_free(kq_vocabulary *vocabulary);

/* Writes the bytes that a normal token's spelling stands for, which are never more than it has, and counts them. */
size_t kq_unspell(kq_spelling spelling, kq_string spelled, char *bytes);

/* The normal token with these bytes, or KQ_NO_TOKEN. */
kq_token kq_vocabulary_find(const kq_vocabulary *vocabulary, const char *bytes, size_t size);

static inline kq_string kq_vocabulary_bytes(const kq_vocabulary *vocabulary, kq_token token) {
    const uint32_t *start = vocabulary->starts + token;
    return (kq_string){vocabulary->bytes + start[0], start[1] - start[0]};
}

static inline bool kq_kind_is_control(kq_token_kind kind) {
    return kind == KQ_TOKEN_CONTROL || kind == KQ_TOKEN_UNKNOWN;
}
