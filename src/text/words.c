/* Each pre-tokenizer as one pattern. Every character matches some alternative, and none looks behind. */
#include "text/words.h"

#include <stdio.h>

#include "base/compiler.h"
#include "base/error.h"

/* Unicode's White_Space, for use inside a class. PCRE2's own \s also takes U+180E. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define CONTRACTION "'(?:[stmd]|re|ve|ll)"

/* A run of whitespace leaves its last character to what follows, unless that is one of `stops`. */
#define SPACES(stops) "[" SPACE "]+(?![^" SPACE stops "])|[" SPACE "]+"

#define GPT2_PATTERN(number, stops) CONTRACTION "| ?\\p{L}+|" number "| ?[^" SPACE "\\p{L}\\p{N}]+|" SPACES(stops)

#define GPT4_PATTERN(letter, number)                                                                            \
    "(?i:" CONTRACTION ")|[^\\r\\n\\p{L}\\p{N}]?[" letter "]+|" number "| ?[^" SPACE letter "\\p{N}]+[\\r\\n]*" \
    "|[" SPACE "]*[\\r\\n]|" SPACES("")

static const kq_word_rules all_rules[] = {
    {"qwen35", GPT4_PATTERN("\\p{L}\\p{M}", "\\p{N}"), .composes = true},
    {"qwen2", GPT4_PATTERN("\\p{L}", "\\p{N}"), .composes = true},
    {"deepseek-r1-qwen", GPT4_PATTERN("\\p{L}", "\\p{N}"), .composes = true},
    {"llama-bpe", GPT4_PATTERN("\\p{L}", "\\p{N}{1,3}"), .whole_words = true, .adds_start = true},
    /* SmolLM cuts each digit out first, so whitespace ends at one as it does at the end of the text. */
    {"smollm", GPT2_PATTERN("\\p{N}", "\\p{N}")},
    {"gpt-2", GPT2_PATTERN(" ?\\p{N}+", "")},
};

static kq_status refuse(kq_string name) {
    char known[128];
    for (size_t i = 0, size = 0; i < KQ_COUNT(all_rules) && size < sizeof known; i++)
        size += snprintf(known + size, sizeof known - size, "%s%s", i ? ", " : "", all_rules[i].name);
    return kq_fail(KQ_ERROR_UNSUPPORTED, "the pre-tokenizer '%.*s' is not supported; these are: %s",
                   kq_string_shown(name), name.data, known);
}

static kq_status pattern_failure(int error) {
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(error, message, sizeof message);
    const bool memory = error == PCRE2_ERROR_NOMEMORY || error == PCRE2_ERROR_HEAP_FAILED;
    return kq_fail(memory ? KQ_ERROR_MEMORY : KQ_ERROR_UNSUPPORTED, "cannot split text into words: %s", message);
}

kq_status kq_word_splitter_load(kq_string name, kq_word_splitter *splitter) {
    for (size_t i = 0; i < KQ_COUNT(all_rules); i++)
        if (kq_string_is(name, all_rules[i].name)) splitter->rules = &all_rules[i];
    if (!splitter->rules) return refuse(name);

    int error;
    PCRE2_SIZE offset;
    splitter->code = pcre2_compile((PCRE2_SPTR)splitter->rules->pattern, PCRE2_ZERO_TERMINATED,
                                   PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, NULL);
    if (!splitter->code) return pattern_failure(error);
    pcre2_jit_compile(splitter->code, PCRE2_JIT_COMPLETE); /* where this fails, pcre2_match interprets */

    /* The patterns take linear time, so a long word is no reason to give up. */
    splitter->limits = pcre2_match_context_create(NULL);
    if (!splitter->limits) return kq_out_of_memory();
    pcre2_set_match_limit(splitter->limits, UINT32_MAX);
    return KQ_OK;
}

void kq_word_splitter_free(kq_word_splitter *splitter) {
    pcre2_code_free(splitter->code);
    pcre2_match_context_free(splitter->limits);
}

kq_status kq_first_word(const kq_word_splitter *splitter, pcre2_match_data *match, kq_string text, size_t *size) {
    const int result =
        pcre2_match(splitter->code, (PCRE2_SPTR)text.data, text.size, 0, PCRE2_NO_UTF_CHECK, match, splitter->limits);
    if (result < 0) return pattern_failure(result);
    *size = pcre2_get_ovector_pointer(match)[1];
    return KQ_OK;
}
