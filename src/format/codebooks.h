/* Every codebook, in one block that is the source for all back ends.
 *
 * An entry of eight weights has weight j in the low nibble of byte j, and weight 4 + j in the high nibble, each as the
 * rank of its level. An IQ3 entry has four weights, a byte each, as the code of the positive value. */
#pragma once

#include "base/compiler.h"

typedef struct {
    uint32_t iq2_xxs[256], iq2_xs[512], iq2_s[1024];
    uint32_t iq3_xxs[256], iq3_s[512];
    uint32_t iq1_s[2048];
    uint32_t iq1_xs[1024], iq1_xxs[512], iq1_xxxs[256]; /* zero in a build without the fork's tables */
} kq_codebooks;

enum { KQ_MAX_CODEBOOK_ENTRIES = 2048 };

extern const kq_codebooks kq_host_codebooks;

/* The traits of a format that uses this codebook. */
#define KQ_CODEBOOK(name) \
    .codebook_first = offsetof(kq_codebooks, name) / 4, .codebook_entries = sizeof(((kq_codebooks *)0)->name) / 4
