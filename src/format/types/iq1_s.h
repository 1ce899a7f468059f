/* IQ1_S: weight = d / 8 * (2 * scale + 1) * (8 * trit + sign), with an octet's trits from 2,048 entries.
 *
 *   | d: f16 | 32 low bytes of indices | 8 x 16 bits: 4 x 3 high bits of indices, a 3-bit scale, the sign | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq1_s_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_load32(block + 2 + 4 * group);
    out->aux = kq_load16(block + 34 + 2 * group);
}

KQ_INLINE void kq_iq1_s_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq1_codes(codebook, in->word[0], in->aux, 3, in->aux >> 15, 0, out->code);
    out->scale[0] = kq_odd_scale(in->aux, 12, 3);
}

KQ_CONSTANT kq_codec kq_iq1_s = {
    .format = {.type = {19, "IQ1_S", 256, 50},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 1,
               .aux_bits = 16,
               .term_span = 256,
               .scale_span = 32,
               .offset = 9,
               .max_code = 18,
               .min_scale = 1,
               .max_scale = 15,
               KQ_CODEBOOK(iq1_s)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .split = kq_iq1_s_split,
    .decode = kq_iq1_s_decode,
};
