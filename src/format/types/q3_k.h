/* Q3_K: weight = d * (scale - 32) * (code - 4), with a 6-bit scale for each 16 weights.
 *
 *   | 32 bytes: bit g is bit 2 of group g | 2 x 32 bytes: four groups of low pairs |
 *   | 8 bytes: low nibbles of scales 0-7, 8-15 | 4 bytes: their high pairs | d: f16 | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q3_k_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8] = {0};
    kq_read_plane(code, block + 32 + group / 4 * 32, group % 4 * 2, 2, 0);
    kq_read_plane(code, block, group, 1, 2);
    kq_pack_codes(code, 3, out->word);
    out->aux = 0;
    KQ_UNROLL
    for (size_t half = 0; half < 2; half++) {
        const size_t i = 2 * group + half;
        const uint32_t scale = (block[96 + i % 8] >> i / 8 * 4 & 15) | (block[104 + i % 4] >> i / 4 * 2 & 3) << 4;
        out->aux |= (scale ^ 32) << 6 * half;
    }
}

KQ_INLINE void kq_q3_k_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 3, out->code);
    out->scale[0] = kq_signed_field(in->aux, 0, 6);
    out->scale[1] = kq_signed_field(in->aux, 6, 6);
}

KQ_CONSTANT kq_codec kq_q3_k = {
    .format = {.type = {11, "Q3_K", 256, 110},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 3,
               .aux_bits = 12,
               .term_span = 256,
               .scale_span = 16,
               .offset = 4,
               .max_code = 7,
               .min_scale = -32,
               .max_scale = 31},
    .head_kind = KQ_HEAD_F16,
    .head_at = 108,
    .split = kq_q3_k_split,
    .decode = kq_q3_k_decode,
};
