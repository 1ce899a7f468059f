/* NVFP4: four runs of 16 weights, each with weight = d / 2 * level[code] and MXFP4's levels.
 *
 *   | 4 x d: unsigned E4M3 | 4 x 8 bytes: weight j in the low nibble, 8 + j in the high | */
#pragma once

#include "format/types/mxfp4.h"

KQ_INLINE void kq_nvfp4_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t code[8];
    KQ_UNROLL
    for (size_t i = 0; i < 8; i++) code[i] = kq_load32(block + 4 + 16 * group + i / 4 * 8 + i % 2 * 4) >> (i & 2) * 2;
    kq_pack_codes(code, 4, out->word);
}

KQ_CONSTANT kq_codec kq_nvfp4 = {
    .format = {.type = {40, "NVFP4", 64, 36},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 4,
               .words = 4,
               .term_span = 16,
               .offset = 12,
               .max_code = 24},
    .head_kind = KQ_HEAD_UE4M3,
    .levels = KQ_FP4_LEVELS,
    .split = kq_nvfp4_split,
    .decode = kq_mxfp4_decode,
};
