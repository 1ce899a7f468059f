/* IQ3_XXS: weight = d / 2 * (2 * scale + 1) * sign * magnitude, with each four magnitudes from 256 entries. Ours are
 * half of ggml's, which are all even.
 *
 *   | d: f16 | 64 indices | 8 x 32 bits: 4 x 7 signs, then the scale | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq3_xxs_split(const uint8_t *block, size_t group, kq_split *out) {
    kq_copy_words(out->word, block + 2 + 8 * group, 2);
    out->word[2] = kq_split_signs_and_scale(kq_load32(block + 66 + 4 * group));
}

KQ_INLINE void kq_iq3_xxs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    const kq_lane signs = kq_complete_signs(in->word[2]);
    KQ_UNROLL
    for (int i = 0; i < 8; i++)
        out->code[i] = kq_iq3_codes(kq_entry(codebook, in->word[i / 4], kq_lane_of(0), 0, i), signs, i, 63, 1);
    out->scale[0] = kq_odd_scale(in->word[2], 28, 4);
}

KQ_CONSTANT kq_codec kq_iq3_xxs = {
    .format = {.type = {18, "IQ3_XXS", 256, 98},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 3,
               .term_span = 256,
               .scale_span = 32,
               .offset = 32,
               .max_code = 63,
               .min_scale = 1,
               .max_scale = 31,
               KQ_CODEBOOK(iq3_xxs)},
    .head_kind = KQ_HEAD_F16,
    .unit_shift = 1,
    .split = kq_iq3_xxs_split,
    .decode = kq_iq3_xxs_decode,
};
