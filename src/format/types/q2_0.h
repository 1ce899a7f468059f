/* Q2_0: weight = d * (code - 1).
 *
 *   | d: f16 | 64 pairs of bits, the low pair first | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q2_0_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8];
    KQ_UNROLL
    for (size_t i = 0; i < 8; i++) {
        const uint32_t pairs = block[2 + 8 * group + i];
        code[i] = (pairs | pairs << 6 | pairs << 12 | pairs << 18) & KQ_EACH_BYTE(3);
    }
    kq_pack_codes(code, 2, out->word);
}

KQ_INLINE void kq_q2_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 2, out->code);
}

KQ_CONSTANT kq_codec kq_q2_0 = {
    .format = {.type = {42, "Q2_0", 64, 18},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 2,
               .words = 2,
               .term_span = 32,
               .offset = 1,
               .max_code = 3},
    .head_kind = KQ_HEAD_F16,
    .split = kq_q2_0_split,
    .decode = kq_q2_0_decode,
};
