/* Tiny models from keepquant-synth, and their logits. */
#pragma once

#include "keepquant.h"

enum { TINY_VOCABULARY = 512, MOST_TEST_TOKENS = 1024 };

/* `arguments` follow the preset's name in one string: "qwen35 --value-heads 6". The file has no name once it is open.
 */
kq_file *synthetic_file(const char *arguments);

/* MOST_TEST_TOKENS ids, the same on every call. */
const kq_token *test_tokens(void);

/* The logits of every position, from a model of its own. The caller frees them. */
float *logits_of(const kq_file *file, kq_device *device, kq_model_options options, const kq_token *tokens, int count);

bool same_logits(const float *a, const float *b, int rows);
