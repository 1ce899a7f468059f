/* IQ2_XS: IQ2_XXS with 512 entries, and a scale for each 16 weights.
 *
 *   | d: f16 | 32 x 16 bits: a 9-bit index, then 7 signs | 16 nibbles of scales | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq2_xs_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t signs = 0, ninth_bits = 0;
    out->word[0] = 0;
    KQ_UNROLL
    for (size_t k = 0; k < 4; k++) {
        const uint32_t octet = kq_load16(block + 2 + 8 * group + 2 * k);
        out->word[0] |= (octet & 255) << 8 * k;
        ninth_bits |= (octet >> 8 & 1) << k;
        signs |= octet >> 9 << 7 * k;
    }
    out->word[1] = kq_split_signs(signs, 7) | ninth_bits << 28;
    out->aux = block[66 + group];
}

KQ_INLINE void kq_iq2_xs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq2_codes(codebook, in->word[0], in->word[1] >> 28, 1, kq_complete_signs(in->word[1]), out);
    out->scale[0] = kq_odd_scale(in->aux, 0, 4);
    out->scale[1] = kq_odd_scale(in->aux, 4, 4);
}

KQ_CONSTANT kq_codec kq_iq2_xs = {
    .format = {.type = {17, "IQ2_XS", 256, 74},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 2,
               .aux_bits = 8,
               .term_span = 256,
               .scale_span = 16,
               .offset = 43,
               .max_code = 86,
               .min_scale = 1,
               .max_scale = 31,
               KQ_CODEBOOK(iq2_xs)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .levels = KQ_IQ2_LEVELS,
    .split = kq_iq2_xs_split,
    .decode = kq_iq2_xs_decode,
};
