/* IQ1_M: IQ1_S with a sign for each octet, and a scale for each 16 weights.
 *
 *   | 32 low bytes of indices | 32 nibbles: 3 high bits of an index, the sign | 4 x 16 bits: 4 scales, a nibble of d |
 */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq1_m_split(const uint8_t *block, size_t group, kq_split *out) {
    const uint32_t nibbles = kq_load16(block + 32 + 2 * group);
    out->word[0] = kq_load32(block + 4 * group);
    out->aux = (kq_load16(block + 48 + group / 2 * 2) >> group % 2 * 6 & 63) << 16;
    KQ_UNROLL
    for (int k = 0; k < 4; k++) out->aux |= (nibbles >> 4 * k & 7) << 3 * k | (nibbles >> (4 * k + 3) & 1) << (12 + k);
}

KQ_INLINE void kq_iq1_m_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq1_codes(codebook, in->word[0], in->aux, 3, in->aux >> 12, 1, out->code);
    out->scale[0] = kq_odd_scale(in->aux, 16, 3);
    out->scale[1] = kq_odd_scale(in->aux, 19, 3);
}

KQ_CONSTANT kq_codec kq_iq1_m = {
    .format = {.type = {29, "IQ1_M", 256, 56},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 1,
               .aux_bits = 22,
               .term_span = 256,
               .scale_span = 16,
               .offset = 9,
               .max_code = 18,
               .min_scale = 1,
               .max_scale = 15,
               KQ_CODEBOOK(iq1_s)},
    .head_kind = KQ_HEAD_F16_SCATTERED,
    .head_at = 48,
    .unit_shift = 3,
    .split = kq_iq1_m_split,
    .decode = kq_iq1_m_decode,
};
