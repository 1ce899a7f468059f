/* Q4_K: weight = d * scale * code - dmin * min, with a 6-bit scale and min for each group.
 *
 *   | d: f16 | dmin: f16 | 12 bytes of scales and mins | 4 x 32 bytes: one group in the low nibbles, the next above |
 *
 * Bytes 0-3 of the twelve hold scales 0-3, and bytes 4-7 mins 0-3. Their top pairs are the top pairs of scales and mins
 * 4-7, whose low nibbles are in bytes 8-11. */
#pragma once

#include "format/codes.h"

KQ_INLINE uint32_t kq_q4_k_scale_and_min(const uint8_t *bytes, size_t group) {
    const uint32_t scale = bytes[group % 4], min = bytes[4 + group % 4], low = bytes[8 + group % 4];
    if (group < 4) return (scale & 63) | (min & 63) << 6;
    return (low & 15) | scale >> 6 << 4 | (low >> 4 | min >> 6 << 4) << 6;
}

KQ_INLINE void kq_q4_k_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8] = {0};
    kq_read_plane(code, block + 16 + group / 2 * 32, group % 2 * 4, 4, 0);
    kq_pack_codes(code, 4, out->word);
    out->aux = kq_q4_k_scale_and_min(block + 4, group);
}

KQ_INLINE void kq_q4_k_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 4, out->code);
    out->scale[0] = kq_field(in->aux, 0, 6);
    out->min[0] = (kq_lane)kq_field(in->aux, 6, 6);
}

KQ_CONSTANT kq_codec kq_q4_k = {
    .format = {.type = {12, "Q4_K", 256, 144},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 4,
               .words = 4,
               .aux_bits = 12,
               .term_span = 256,
               .scale_span = 32,
               .max_code = 15,
               .min_scale = 0,
               .max_scale = 63,
               .has_min = true},
    .head_kind = KQ_HEAD_F16_MIN,
    .split = kq_q4_k_split,
    .decode = kq_q4_k_decode,
};
