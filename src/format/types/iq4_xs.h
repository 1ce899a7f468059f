/* IQ4_XS: weight = d * (scale - 32) * level[code], with IQ4_NL's levels and a 6-bit scale for each group.
 *
 *   | d: f16 | 16 bits: high pairs of the scales | 4 bytes: their low nibbles | 8 x 16 bytes of nibbles, as in Q4_0 |
 */
#pragma once

#include "format/types/iq4_nl.h"

KQ_INLINE void kq_iq4_xs_split(const uint8_t *block, size_t group, kq_split *out) {
    kq_copy_words(out->word, block + 8 + 16 * group, 4);
    out->aux = (kq_nibble(block + 4, group) | (kq_load16(block + 2) >> 2 * group & 3) << 4) ^ 32;
}

KQ_INLINE void kq_iq4_xs_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_iq4_nl_decode(in, codebook, out);
    out->scale[0] = kq_signed_field(in->aux, 0, 6);
}

KQ_CONSTANT kq_codec kq_iq4_xs = {
    .format = {.type = {23, "IQ4_XS", 256, 136},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 4,
               .aux_bits = 6,
               .term_span = 256,
               .scale_span = 32,
               .offset = 128,
               .max_code = 241,
               .min_scale = -32,
               .max_scale = 31},
    .head_kind = KQ_HEAD_F16,
    .levels = KQ_IQ4_LEVELS,
    .split = kq_iq4_xs_split,
    .decode = kq_iq4_xs_decode,
};
