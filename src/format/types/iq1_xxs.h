/* IQ1_XXS, from Unsloth's fork: IQ1_S with 512 entries.
 *
 *   | d: f16 | 32 low bytes of indices | 8 bytes: their four ninth bits, a 3-bit scale, the sign | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq1_xxs_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_load32(block + 2 + 4 * group);
    out->aux = block[34 + group];
}

KQ_INLINE void kq_iq1_xxs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq1_codes(codebook, in->word[0], in->aux, 1, in->aux >> 7, 0, out->code);
    out->scale[0] = kq_odd_scale(in->aux, 4, 3);
}

KQ_CONSTANT kq_codec kq_iq1_xxs = {
    .format = {.type = {65, "IQ1_XXS", 256, 42},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 1,
               .aux_bits = 8,
               .term_span = 256,
               .scale_span = 32,
               .offset = 9,
               .max_code = 18,
               .min_scale = 1,
               .max_scale = 15,
               KQ_CODEBOOK(iq1_xxs)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .split = kq_iq1_xxs_split,
    .decode = kq_iq1_xxs_decode,
};
