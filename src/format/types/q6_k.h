/* Q6_K: weight = d * scale * (code - 32), with a signed byte of scale for each 16 weights.
 *
 *   | 2 x 64 bytes: low nibbles of groups 0 and 1, under those of 2 and 3 | 2 x 32 bytes: four groups of high pairs |
 *   | 16 scales | d: f16 | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_q6_k_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8] = {0};
    kq_read_plane(code, block + group / 4 * 64 + group % 2 * 32, (group & 2) * 2, 4, 0);
    kq_read_plane(code, block + 128 + group / 4 * 32, group % 4 * 2, 2, 4);
    kq_pack_codes(code, 6, out->word);
    out->aux = kq_load16(block + 192 + 2 * group);
}

KQ_INLINE void kq_q6_k_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 6, out->code);
    out->scale[0] = kq_signed_field(in->aux, 0, 8);
    out->scale[1] = kq_signed_field(in->aux, 8, 8);
}

KQ_CONSTANT kq_codec kq_q6_k = {
    .format = {.type = {14, "Q6_K", 256, 210},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 6,
               .aux_bits = 16,
               .term_span = 256,
               .scale_span = 16,
               .offset = 32,
               .max_code = 63,
               .min_scale = -128,
               .max_scale = 127},
    .head_kind = KQ_HEAD_F16,
    .head_at = 208,
    .split = kq_q6_k_split,
    .decode = kq_q6_k_decode,
};
