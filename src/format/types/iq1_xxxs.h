/* IQ1_XXXS, from Unsloth's fork: IQ1_S with 256 entries.
 *
 *   | d: f16 | 32 indices | 8 nibbles: a 3-bit scale, the sign | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq1_xxxs_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_load32(block + 2 + 4 * group);
    out->aux = kq_nibble(block + 34, group);
}

KQ_INLINE void kq_iq1_xxxs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq1_codes(codebook, in->word[0], in->aux, 0, in->aux >> 3, 0, out->code);
    out->scale[0] = kq_odd_scale(in->aux, 0, 3);
}

KQ_CONSTANT kq_codec kq_iq1_xxxs = {
    .format = {.type = {66, "IQ1_XXXS", 256, 38},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 1,
               .aux_bits = 4,
               .term_span = 256,
               .scale_span = 32,
               .offset = 9,
               .max_code = 18,
               .min_scale = 1,
               .max_scale = 15,
               KQ_CODEBOOK(iq1_xxxs)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .split = kq_iq1_xxxs_split,
    .decode = kq_iq1_xxxs_decode,
};
