/* Loads a file's tokens as raw bytes, and indexes them. */
#include "text/vocabulary.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"

/* A slot is 0, or holds a token plus one under some bits of its hash, which spare most comparisons. */
#define SLOT_TOKEN_BITS (2u * KQ_MAX_TOKENS - 1)

kq_status kq_tokenizer_value(const kq_file *file, const char *key, const kq_gguf_value **value) {
    *value = kq_gguf_find(file, key);
    return *value ? KQ_OK : kq_fail(KQ_ERROR_FORMAT, "%s is missing, and the tokenizer needs it", key);
}

/* Printable Latin-1 stands for itself. The 68 other bytes are, in order, the characters from U+0100 on. */
static int byte_of_character(unsigned point) {
    if (point < 0x100) return (int)point;
    const int index = (int)point - 0x100;
    return index <= ' ' ? index : index < 67 ? index - 33 + 0x7f : index == 67 ? 0xad : -1;
}

size_t kq_unspell(kq_spelling spelling, kq_string spelled, char *bytes) {
    const uint8_t *text = (const uint8_t *)spelled.data;
    size_t size = 0;
    for (size_t at = 0; at < spelled.size; at++) {
        int byte = text[at];
        if (spelling == KQ_SPELLING_SENTENCEPIECE) {
            if (spelled.size - at >= 3 && memcmp(text + at, KQ_SPACE_MARK, 3) == 0) {
                byte = ' ';
                at += 2;
            }
        } else if (byte >= 0xc2 && byte < 0xe0 && at + 1 < spelled.size) {
            const int meant = byte_of_character((byte & 0x1f) << 6 | (text[at + 1] & 0x3f));
            if (meant >= 0) {
                byte = meant;
                at++;
            }
        }
        bytes[size++] = (char)byte;
    }
    return size;
}

static uint64_t hash_bytes(const char *bytes, size_t size) {
    uint64_t state = size, word;
    for (; size > sizeof word; bytes += sizeof word, size -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        state ^= word;
        state = kq_random(&state);
    }
    /* The last 1 to 8 bytes, by reads that may overlap. */
    if (size >= 4) {
        uint32_t first, last;
        memcpy(&first, bytes, sizeof first);
        memcpy(&last, bytes + size - sizeof last, sizeof last);
        word = (uint64_t)first << 32 | last;
    } else {
        word = size ? (uint8_t)bytes[0] << 16 | (uint8_t)bytes[size / 2] << 8 | (uint8_t)bytes[size - 1] : 0;
    }
    state = state << 56 ^ state >> 8 ^ word;
    return kq_random(&state);
}

static kq_token token_of_slot(uint32_t slot) { return (kq_token)(slot & SLOT_TOKEN_BITS) - 1; }

/* The slot that holds these bytes, or the empty one that would. */
static uint32_t *find_slot(const kq_vocabulary *vocabulary, kq_string bytes, uint32_t *tag) {
    const uint64_t hash = hash_bytes(bytes.data, bytes.size);
    *tag = (uint32_t)(hash >> 32) & ~SLOT_TOKEN_BITS;
    for (size_t index = hash;; index++) {
        uint32_t *slot = &vocabulary->slots[index & vocabulary->slot_mask];
        if (!*slot) return slot;
        if ((*slot & ~SLOT_TOKEN_BITS) != *tag) continue;
        const kq_string held = kq_vocabulary_bytes(vocabulary, token_of_slot(*slot));
        if (held.size == bytes.size && memcmp(held.data, bytes.data, bytes.size) == 0) return slot;
    }
}

kq_token kq_vocabulary_find(const kq_vocabulary *vocabulary, const char *bytes, size_t size) {
    uint32_t tag;
    return token_of_slot(*find_slot(vocabulary, (kq_string){bytes, size}, &tag));
}

static kq_status parse_byte_token(kq_string spelled, kq_token token, char *byte) {
    const char *text = spelled.data;
    if (spelled.size != 6 || memcmp(text, "<0x", 3) != 0 || !isxdigit((uint8_t)text[3]) || !isxdigit((uint8_t)text[4]))
        return kq_fail(KQ_ERROR_FORMAT, "token %d is marked as a byte, but is not spelled like <0x0A>", token);
    *byte = (char)strtol((const char[]){text[3], text[4], 0}, NULL, 16);
    return KQ_OK;
}

static kq_status add_token(kq_vocabulary *vocabulary, kq_token token, kq_string spelled, int64_t kind) {
    char *bytes = vocabulary->bytes + vocabulary->starts[token];
    size_t size = 0;
    switch (kind) {
    case KQ_TOKEN_NORMAL: size = kq_unspell(vocabulary->spelling, spelled, bytes); break;
    case KQ_TOKEN_UNKNOWN:
    case KQ_TOKEN_CONTROL:
    case KQ_TOKEN_USER_DEFINED: memcpy(bytes, spelled.data, size = spelled.size); break;
    case KQ_TOKEN_UNUSED: break;
    case KQ_TOKEN_BYTE:
        KQ_TRY(parse_byte_token(spelled, token, bytes));
        size = 1;
        break;
    default: return kq_fail(KQ_ERROR_FORMAT, "token %d has the unknown type %lld", token, (long long)kind);
    }
    vocabulary->kinds[token] = (uint8_t)kind;
    vocabulary->starts[token + 1] = vocabulary->starts[token] + (uint32_t)size;

    const kq_token_kind byte_kind = vocabulary->spelling == KQ_SPELLING_BYTE_LEVEL ? KQ_TOKEN_NORMAL : KQ_TOKEN_BYTE;
    if (kind == byte_kind && size == 1) vocabulary->of_byte[(uint8_t)*bytes] = token;
    return KQ_OK;
}

static kq_status allocate(kq_vocabulary *vocabulary, const kq_gguf_value *tokens) {
    if (tokens->count == 0 || tokens->count >= KQ_MAX_TOKENS)
        return kq_fail(KQ_ERROR_FORMAT, "%s has %zu tokens; it needs 1 to %d", tokens->key, tokens->count,
                       KQ_MAX_TOKENS - 1);
    size_t total = 1, slots = 1;
    for (size_t token = 0; token < tokens->count; token++) {
        kq_string spelled;
        KQ_TRY(kq_gguf_string(tokens, token, &spelled));
        if (spelled.size > KQ_MAX_TOKEN_BYTES)
            return kq_fail(KQ_ERROR_UNSUPPORTED, "token %zu has %zu bytes; the limit is %d", token, spelled.size,
                           KQ_MAX_TOKEN_BYTES);
        total += spelled.size;
    }
    while (slots < 2 * tokens->count) slots *= 2;

    vocabulary->count = (int32_t)tokens->count;
    vocabulary->slot_mask = slots - 1;
    vocabulary->bytes = malloc(total);
    vocabulary->starts = calloc(tokens->count + 1, sizeof *vocabulary->starts);
    vocabulary->kinds = malloc(tokens->count);
    vocabulary->slots = calloc(slots, sizeof *vocabulary->slots);
    const bool allocated = vocabulary->bytes && vocabulary->starts && vocabulary->kinds && vocabulary->slots;
    return allocated ? KQ_OK : kq_out_of_memory();
}

kq_status kq_vocabulary_load(const kq_file *file, kq_spelling spelling, kq_vocabulary *vocabulary) {
    const kq_gguf_value *tokens, *kinds = kq_gguf_find(file, "tokenizer.ggml.token_type");
    KQ_TRY(kq_tokenizer_value(file, "tokenizer.ggml.tokens", &tokens));
    KQ_TRY(allocate(vocabulary, tokens));
    vocabulary->spelling = spelling;
    for (int byte = 0; byte < 256; byte++) vocabulary->of_byte[byte] = KQ_NO_TOKEN;

    for (kq_token token = 0; token < vocabulary->count; token++) {
        kq_string spelled;
        int64_t kind = KQ_TOKEN_NORMAL;
        KQ_TRY(kq_gguf_string(tokens, token, &spelled));
        if (kinds) KQ_TRY(kq_gguf_integer(kinds, token, &kind));
        KQ_TRY(add_token(vocabulary, token, spelled, kind));
        if (kind != KQ_TOKEN_NORMAL) continue;
        uint32_t tag, *slot = find_slot(vocabulary, kq_vocabulary_bytes(vocabulary, token), &tag);
        *slot = tag | (uint32_t)(token + 1);
    }
    return KQ_OK;
}

void kq_vocabulary_free(kq_vocabulary *vocabulary) {
    free(vocabulary->bytes);
    free(vocabulary->starts);
    free(vocabulary->kinds);
    free(vocabulary->slots);
}
