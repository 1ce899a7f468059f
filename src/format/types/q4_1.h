/* Q4_1: weight = d * code + m.
 *
 *   | d: f16 | m: f16 | 16 bytes of nibbles, as in Q4_0 | */
#pragma once

#include "format/types/q4_0.h"

KQ_INLINE void kq_q4_1_split(const uint8_t *block, size_t group, kq_split *out) {
    (void)group;
    kq_copy_words(out->word, block + 4, 4);
}

KQ_CONSTANT kq_codec kq_q4_1 = {
    .format = {.type = {3, "Q4_1", 32, 20},
               .family = KQ_FAMILY_NARROW,
               .head_bytes = 4,
               .words = 4,
               .term_span = 32,
               .max_code = 15,
               .has_min = true},
    .head_kind = KQ_HEAD_F16_BIAS,
    .split = kq_q4_1_split,
    .decode = kq_q4_0_decode,
};
