/* IQ4_NL: weight = d * level[code], with sixteen uneven levels.
 *
 *   | d: f16 | 16 bytes of nibbles, as in Q4_0 | */
#pragma once

#include "format/codebooks/levels.h"
#include "format/codes.h"

KQ_INLINE void kq_iq4_nl_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    kq_copy_words(out->word, block + 2, 4);
}

KQ_INLINE void kq_iq4_nl_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    const kq_levels levels = KQ_IQ4_LEVELS;
    kq_lookup_codes(in->word, levels, out->code);
}

KQ_CONSTANT kq_codec kq_iq4_nl = {
    .format = {.type = {20, "IQ4_NL", 32, 18},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 2,
               .words = 4,
               .term_span = 32,
               .offset = 128,
               .max_code = 241},
    .head_kind = KQ_HEAD_F16,
    .levels = KQ_IQ4_LEVELS,
    .split = kq_iq4_nl_split,
    .decode = kq_iq4_nl_decode,
};
