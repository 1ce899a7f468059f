/* IQ2_XXS: weight = d / 8 * (2 * scale + 1) * sign * magnitude, with an octet's magnitudes from 256 entries.
 *
 *   | d: f16 | 8 x (4 indices | 32 bits: 4 x 7 signs, then the scale) | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq2_xxs_split(const uint8_t *block, size_t group, kq_split *out) {
    out->word[0] = kq_load32(block + 2 + 8 * group);
    out->word[1] = kq_split_signs_and_scale(kq_load32(block + 6 + 8 * group));
}

KQ_INLINE void kq_iq2_xxs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq2_codes(codebook, in->word[0], kq_lane_of(0), 0, kq_complete_signs(in->word[1]), out);
    out->scale[0] = kq_odd_scale(in->word[1], 28, 4);
}

KQ_CONSTANT kq_codec kq_iq2_xxs = {
    .format = {.type = {16, "IQ2_XXS", 256, 66},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 2,
               .term_span = 256,
               .scale_span = 32,
               .offset = 43,
               .max_code = 86,
               .min_scale = 1,
               .max_scale = 31,
               KQ_CODEBOOK(iq2_xxs)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 3,
    .levels = KQ_IQ2_LEVELS,
    .split = kq_iq2_xxs_split,
    .decode = kq_iq2_xxs_decode,
};
