/* Q2_K: weight = d * scale * code - dmin * min, with a scale and a min for each 16 weights.
 *
 *   | 16 bytes: min << 4 | scale | 2 x 32 bytes: four groups of 2-bit codes | d: f16 | dmin: f16 | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q2_k_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8] = {0};
    kq_read_plane(code, block + 16 + group / 4 * 32, group % 4 * 2, 2, 0);
    kq_pack_codes(code, 2, out->word);
    out->aux = kq_load16(block + 2 * group);
}

KQ_INLINE void kq_q2_k_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 2, out->code);
    KQ_UNROLL
    for (int half = 0; half < 2; half++) {
        out->scale[half] = kq_field(in->aux, 8 * half, 4);
        out->min[half] = (kq_lane)kq_field(in->aux, 8 * half + 4, 4);
    }
}

KQ_CONSTANT kq_codec kq_q2_k = {
    .format = {.type = {10, "Q2_K", 256, 84},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 4,
               .words = 2,
               .aux_bits = 16,
               .term_span = 256,
               .scale_span = 16,
               .max_code = 3,
               .min_scale = 0,
               .max_scale = 15,
               .has_min = true},
    .head_kind = KQ_HEAD_F16_MIN,
    .head_at = 80,
    .split = kq_q2_k_split,
    .decode = kq_q2_k_decode,
};
