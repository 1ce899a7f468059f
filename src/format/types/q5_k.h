/* Q5_K: Q4_K with a fifth bit.
 *
 *   | d: f16 | dmin: f16 | 12 bytes of scales and mins | 32 bytes: bit g is bit 4 of group g | 128 bytes of nibbles |
 */
#pragma once

#include "format/types/q4_k.h"

KQ_INLINE void kq_q5_k_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8] = {0};
    kq_read_plane(code, block + 48 + group / 2 * 32, group % 2 * 4, 4, 0);
    kq_read_plane(code, block + 16, group, 1, 4);
    kq_pack_codes(code, 5, out->word);
    out->aux = kq_q4_k_scale_and_min(block + 4, group);
}

KQ_INLINE void kq_q5_k_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    kq_q4_k_decode(in, codebook, out);
    kq_unpack_codes(in->word, 5, out->code);
}

KQ_CONSTANT kq_codec kq_q5_k = {
    .format = {.type = {13, "Q5_K", 256, 176},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 4,
               .words = 5,
               .aux_bits = 12,
               .term_span = 256,
               .scale_span = 32,
               .max_code = 31,
               .min_scale = 0,
               .max_scale = 63,
               .has_min = true},
    .head_kind = KQ_HEAD_F16_MIN,
    .split = kq_q5_k_split,
    .decode = kq_q5_k_decode,
};
