/* Q8_0: weight = d * byte.
 *
 *   | d: f16 | 32 signed bytes | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q8_0_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    KQ_UNROLL
    for (size_t i = 0; i < 8; i++) out->word[i] = kq_load32(block + 2 + 4 * i) ^ KQ_EACH_BYTE(128);
}

KQ_INLINE void kq_q8_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 8, out->code);
}

KQ_CONSTANT kq_codec kq_q8_0 = {
    .format = {.type = {8, "Q8_0", 32, 34},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 2,
               .words = 8,
               .term_span = 32,
               .offset = 128,
               .max_code = 255},
    .head_kind = KQ_HEAD_F16,
    .split = kq_q8_0_split,
    .decode = kq_q8_0_decode,
};
