/* A working byte-level BPE vocabulary of any size. Ids 0 to 255 are those bytes. Then come the lower-case words, with
 * and without a leading space, shortest first; each merges a shorter one with a letter. The special tokens are last. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"
#include "synth.h"
#include "text/vocabulary.h"

enum { BYTES = 256, LETTERS = 26, TEXT_SIZE = 12 };

static const char *const specials[] = {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"};
enum { END_OF_TEXT, TURN_START, TURN_END };

static const char chat_template[] =
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/* GPT-2 shows a printable byte as that code point, and the others as U+0100 and up. */
static void spell_bytes(char (*texts)[TEXT_SIZE]) {
    int next_unprintable = 0x100;
    for (int byte = 0; byte < BYTES; byte++) {
        const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        const int point = printable ? byte : next_unprintable++;
        texts[byte][0] = (char)(point < 0x80 ? point : 0xc0 | point >> 6);
        texts[byte][1] = (char)(point < 0x80 ? 0 : 0x80 | (point & 0x3f));
    }
}

static void spell_merges(char (*texts)[TEXT_SIZE], char (*merges)[TEXT_SIZE], size_t count) {
    for (size_t i = 0; i < count; i++) {
        const size_t rank = i / LETTERS, parent = !rank             ? ' '
                                                  : rank <= LETTERS ? 'a' + rank - 1
                                                                    : BYTES + rank - LETTERS - 1;
        const size_t length = strlen(texts[parent]);
        memcpy(texts[BYTES + i], texts[parent], length);
        memcpy(merges[i], texts[parent], length);
        merges[i][length] = ' ';
        merges[i][length + 1] = texts[BYTES + i][length] = (char)('a' + i % LETTERS);
    }
}

static void put_settings(const kq_blueprint *model, uint32_t first_special, kq_gguf_writer *writer) {
    const bool llama = !strcmp(model->architecture, "llama");
    kq_gguf_put_text(writer, "tokenizer.ggml.model", "gpt2");
    kq_gguf_put_text(writer, "tokenizer.ggml.pre", llama ? "llama-bpe" : model->key_heads ? "qwen35" : "qwen2");
    kq_gguf_put_u32(writer, "tokenizer.ggml.bos_token_id", first_special + END_OF_TEXT);
    kq_gguf_put_u32(writer, "tokenizer.ggml.eos_token_id", first_special + TURN_END);
    kq_gguf_put_bool(writer, "tokenizer.ggml.add_bos_token", llama);
    kq_gguf_put_text(writer, "tokenizer.chat_template", chat_template);
}

kq_status synth_put_vocabulary(const kq_blueprint *model, kq_gguf_writer *writer) {
    const size_t count = (size_t)model->vocabulary, least = BYTES + 1 + KQ_COUNT(specials);
    if (count < least) return kq_fail(KQ_ERROR_ARGUMENT, "the vocabulary needs at least %zu tokens", least);
    const size_t first_special = count - KQ_COUNT(specials), merges = first_special - BYTES;

    /* The tokens, then the merges. */
    char(*texts)[TEXT_SIZE] = calloc(count + merges, sizeof *texts);
    kq_string *strings = calloc(count + merges, sizeof *strings);
    int32_t *kinds = calloc(count, sizeof *kinds);
    const kq_status status = texts && strings && kinds ? KQ_OK : kq_out_of_memory();
    if (status == KQ_OK) {
        spell_bytes(texts);
        spell_merges(texts, texts + count, merges);
        for (size_t i = 0; i < count + merges; i++) {
            const bool special = i >= first_special && i < count;
            const char *text = special ? specials[i - first_special] : texts[i];
            strings[i] = (kq_string){text, strlen(text)};
            if (i < count)
                kinds[i] = !special ? KQ_TOKEN_NORMAL : text[1] == '|' ? KQ_TOKEN_CONTROL : KQ_TOKEN_USER_DEFINED;
        }
        kq_gguf_put_array(writer, "tokenizer.ggml.tokens", KQ_GGUF_STRING, strings, count);
        kq_gguf_put_array(writer, "tokenizer.ggml.token_type", KQ_GGUF_I32, kinds, count);
        kq_gguf_put_array(writer, "tokenizer.ggml.merges", KQ_GGUF_STRING, strings + count, merges);
        put_settings(model, (uint32_t)first_special, writer);
    }
    free(texts);
    free(strings);
    free(kinds);
    return status;
}
