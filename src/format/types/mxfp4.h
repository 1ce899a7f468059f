/* MXFP4: weight = 2^(e - 128) * level[code]. The levels are E2M1 floats, doubled.
 *
 *   | e: u8 | 16 bytes of nibbles, as in Q4_0 | */
#pragma once

#include "format/codebooks/levels.h"
#include "format/codes.h"

KQ_INLINE void kq_mxfp4_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    kq_copy_words(out->word, block + 1, 4);
}

KQ_INLINE void kq_mxfp4_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    const kq_levels levels = KQ_FP4_LEVELS;
    kq_lookup_codes(in->word, levels, out->code);
}

KQ_CONSTANT kq_codec kq_mxfp4 = {
    .format = {.type = {39, "MXFP4", 32, 17},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 1,
               .words = 4,
               .term_span = 32,
               .offset = 12,
               .max_code = 24},
    .head_kind = KQ_HEAD_E8M0,
    .levels = KQ_FP4_LEVELS,
    .split = kq_mxfp4_split,
    .decode = kq_mxfp4_decode,
};
