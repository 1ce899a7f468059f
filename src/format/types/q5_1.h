/* Q5_1: weight = d * code + m.
 *
 *   | d: f16 | m: f16 | 20 bytes of codes, as in Q5_0 | */
#pragma once

#include "format/types/q5_0.h"

KQ_INLINE void kq_q5_1_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    kq_q5_0_split(block + 2, 0, out);
}

KQ_CONSTANT kq_codec kq_q5_1 = {
    .format = {.type = {7, "Q5_1", 32, 24},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 4,
               .words = 5,
               .term_span = 32,
               .max_code = 31,
               .has_min = true},
    .head_kind = KQ_HEAD_F16_BIAS,
    .split = kq_q5_1_split,
    .decode = kq_q5_0_decode,
};
