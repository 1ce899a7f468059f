/* The pre-tokenizers of byte-level BPE, which cut a text into the words that merges stay inside. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "gguf/gguf.h"

typedef struct {
    const char *name; /* as in tokenizer.ggml.pre */
    const char *pattern;
    bool composes;    /* the text is put in NFC first */
    bool whole_words; /* a word that is a token needs no merges to lead to it */
    bool adds_start;  /* unless the file says otherwise */
} kq_word_rules;

/* It starts zeroed, and may be shared by threads. */
typedef struct {
    const kq_word_rules *rules;
    pcre2_code *code;
    pcre2_match_context *limits;
} kq_word_splitter;

/* Refuses an unknown name. The splitter needs freeing after a failure too. */
kq_status kq_word_splitter_load(kq_string name, kq_word_splitter *splitter);
void kq_word_splitter_free(kq_word_splitter *splitter);

/* The size of the first word of a text that is valid UTF-8 and not empty. */
kq_status kq_first_word(const kq_word_splitter *splitter, pcre2_match_data *match, kq_string text, size_t *size);
