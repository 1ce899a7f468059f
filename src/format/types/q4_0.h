/* Q4_0: weight = d * (code - 8).
 *
 *   | d: f16 | 16 bytes: weight j in the low nibble, 16 + j in the high | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q4_0_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    kq_copy_words(out->word, block + 2, 4);
}

KQ_INLINE void kq_q4_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 4, out->code);
}

KQ_CONSTANT kq_codec kq_q4_0 = {
    .format = {.type = {2, "Q4_0", 32, 18},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 2,
               .words = 4,
               .term_span = 32,
               .offset = 8,
               .max_code = 15},
    .head_kind = KQ_HEAD_F16,
    .split = kq_q4_0_split,
    .decode = kq_q4_0_decode,
};
