/* Q5_0: weight = d * (code - 16).
 *
 *   | d: f16 | 32 bits: bit j is bit 4 of weight j | 16 bytes of nibbles, as in Q4_0 | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q5_0_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    kq_copy_words(out->word, block + 6, 4);
    out->word[4] = kq_bit_plane(kq_load32(block + 2));
}

KQ_INLINE void kq_q5_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 5, out->code);
}

KQ_CONSTANT kq_codec kq_q5_0 = {
    .format = {.type = {6, "Q5_0", 32, 22},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 2,
               .words = 5,
               .term_span = 32,
               .offset = 16,
               .max_code = 31},
    .head_kind = KQ_HEAD_F16,
    .split = kq_q5_0_split,
    .decode = kq_q5_0_decode,
};
