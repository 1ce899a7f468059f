/* Q1_0: weight = d for a set bit, and -d for a clear one.
 *
 *   | d: f16 | 128 bits, the low one first | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q1_0_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_bit_plane(kq_load32(block + 2 + 4 * group));
}

KQ_INLINE void kq_q1_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 1, out->code);
    KQ_UNROLL
    for (int i = 0; i < 8; i++) out->code[i] <<= 1;
}

KQ_CONSTANT kq_codec kq_q1_0 = {
    .format = {.type = {41, "Q1_0", 128, 18},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 2,
               .words = 1,
               .term_span = 32,
               .offset = 1,
               .max_code = 2},
    .head_kind = KQ_HEAD_F16,
    .split = kq_q1_0_split,
    .decode = kq_q1_0_decode,
};
