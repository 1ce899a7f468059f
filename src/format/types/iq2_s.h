/* IQ2_S: IQ2_XS with 1,024 entries and all eight signs.
 *
 *   | d: f16 | 32 low bytes of indices | 32 bytes of signs | 8 bytes: the indices' high pairs | 16 nibbles of scales |
 */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq2_s_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_load32(block + 2 + 4 * group);
    out->word[1] = kq_split_signs(kq_load32(block + 34 + 4 * group), 8);
    out->aux = block[74 + group] | block[66 + group] << 8;
}

KQ_INLINE void kq_iq2_s_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq2_codes(codebook, in->word[0], in->aux >> 8, 2, in->word[1], out);
    out->scale[0] = kq_odd_scale(in->aux, 0, 4);
    out->scale[1] = kq_odd_scale(in->aux, 4, 4);
}

KQ_CONSTANT kq_codec kq_iq2_s = {
    .format = {.type = {22, "IQ2_S", 256, 82},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 2,
               .aux_bits = 16,
               .term_span = 256,
               .scale_span = 16,
               .offset = 43,
               .max_code = 86,
               .min_scale = 1,
               .max_scale = 31,
               KQ_CODEBOOK(iq2_s)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .levels = KQ_IQ2_LEVELS,
    .split = kq_iq2_s_split,
    .decode = kq_iq2_s_decode,
};
