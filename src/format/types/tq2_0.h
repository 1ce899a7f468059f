/* TQ2_0: weight = d * (code - 1).
 *
 *   | 2 x 32 bytes: four groups of 2-bit codes | d: f16 | */
#pragma once

#include "format/codes.h"

KQ_INLINE void kq_tq2_0_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8] = {0};
    kq_read_plane(code, block + group / 4 * 32, group % 4 * 2, 2, 0);
    kq_pack_codes(code, 2, out->word);
}

KQ_INLINE void kq_tq2_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_unpack_codes(in->word, 2, out->code);
    out->scale[0] = (kq_signed_lane)kq_lane_of(1);
}

KQ_CONSTANT kq_codec kq_tq2_0 = {
    .format = {.type = {35, "TQ2_0", 256, 66},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 2,
               .term_span = 256,
               .scale_span = 32,
               .offset = 1,
               .max_code = 3,
               .min_scale = 1,
               .max_scale = 1},
    .head_kind = KQ_HEAD_F16,
    .head_at = 64,
    .split = kq_tq2_0_split,
    .decode = kq_tq2_0_decode,
};
