/* The tile kernels' span on Arm's matrix instruction, which multiplies 8 bytes of two tokens by 8 bytes of two rows.
 *
 * Its operands and sums are "paired": where two vectors would hold four rows, for two words or two tokens, the first
 * holds rows 0 and 1 for both, and the second rows 2 and 3. A wide block's sums stay paired until its end. */
#pragma once

#include "backend/cpu/kernels/dots.h"

_Static_assert(TILE_TOKENS % 2 == 0 && SHORT_TILE_TOKENS % 2 == 0, "tokens go in pairs");

KQ_INLINE kq_lane first_halves(kq_lane a, kq_lane b) { return (kq_lane)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b); }
KQ_INLINE kq_lane second_halves(kq_lane a, kq_lane b) { return (kq_lane)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b); }

/* In place. It also takes away the offset, so the sums need no seeds. */
static void pair_codes(kq_lane (*code)[TILE_PANELS], size_t words, int offset) {
    for (size_t word = 0; word < words; word += 2)
        UNROLLED (p, TILE_PANELS) {
            const kq_lane first = without_offset(code[word][p], offset),
                          second = without_offset(code[word + 1][p], offset);
            code[word][p] = vzip1q_u32(first, second);
            code[word + 1][p] = vzip2q_u32(first, second);
        }
}

KQ_INLINE void unpair_sums(tile_size size, register_tile sums) {
    UNROLLED (pair, size.tokens / 2)
        UNROLLED (p, size.panels) {
            const kq_lane low = sums[2 * pair][p], high = sums[2 * pair + 1][p];
            sums[2 * pair][p] = first_halves(low, high);
            sums[2 * pair + 1][p] = second_halves(low, high);
        }
}

KQ_INLINE void add_paired_span(dot_shape shape, tile_size size, register_tile tile, span_weights weights,
                               const input_slab *const *input, size_t index) {
    register_tile dots;
    EACH_SUM (size, t, p) dots[t][p] = kq_lane_of(0);
    UNROLLED (step, shape.span / 2)
        EACH_SUM (size, t, p) {
            const size_t at = index * shape.span + step / 2 * LANES;
            const kq_lane a = load(input[t / 2 * 2]->code + at), b = load(input[t | 1]->code + at);
            const kq_lane tokens = step % 2 ? second_halves(a, b) : first_halves(a, b);
            const kq_lane rows = weights.code[(2 * step + t % 2) * size.panels + p];
            dots[t][p] = (kq_lane)vmmlaq_s32((int32x4_t)dots[t][p], (int8x16_t)tokens, (int8x16_t)rows);
            PIN(dots[t][p]);
        }
    if (shape.wide) {
        EACH_SUM (size, t, p) {
            const kq_lane scale = weights.scale[p];
            tile[t][p] += dots[t][p] * (t % 2 ? second_halves(scale, scale) : first_halves(scale, scale));
        }
    } else {
        unpair_sums(size, dots);
        add_narrow_terms(shape, size, tile, weights, input, index * shape.span / GROUP_WORDS, dots);
    }
}
