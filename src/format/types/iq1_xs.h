/* IQ1_XS, from Unsloth's fork: IQ1_S with 1,024 entries.
 *
 *   | d: f16 | 32 low bytes of indices | 8 bytes: their high pairs | 8 nibbles: a 3-bit scale, the sign | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq1_xs_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_load32(block + 2 + 4 * group);
    out->aux = block[34 + group] | kq_nibble(block + 42, group) << 8;
}

KQ_INLINE void kq_iq1_xs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq1_codes(codebook, in->word[0], in->aux, 2, in->aux >> 11, 0, out->code);
    out->scale[0] = kq_odd_scale(in->aux, 8, 3);
}

KQ_CONSTANT kq_codec kq_iq1_xs = {
    .format = {.type = {64, "IQ1_XS", 256, 46},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 1,
               .aux_bits = 12,
               .term_span = 256,
               .scale_span = 32,
               .offset = 9,
               .max_code = 18,
               .min_scale = 1,
               .max_scale = 15,
               KQ_CODEBOOK(iq1_xs)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .split = kq_iq1_xs_split,
    .decode = kq_iq1_xs_decode,
};
