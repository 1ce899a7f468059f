/* One step of a warpgroup's 64 rows times n tokens of a sheet. Sum 4j + 2r + c is row 2g + r and token 8j + 2t + c. */
#pragma once

#include "backend/gpu/kernels/hopper.h"
#include "backend/gpu/kernels/planes.h"
#include "format/activation.h"

enum { KQ_MAX_SUMS = KQ_SHEET_ROWS / 2 };

typedef struct {
    const uint8_t *bundles, *margin, *weights; /* in shared memory */
    kq_codebook codebooks;
    int warpgroup;
} kq_stage;

/* Of the four floats that a lane reads for a pair of bundles, the one for sum j. */
KQ_INLINE float kq_column_value(const kq_float_quad *four, int j) { return four->value[j / 4 % 2 * 2 + j % 2]; }

/* Some of the tokens, from sum `first` on. */
typedef struct {
    int first, sums;
} kq_part;

KQ_INLINE bool kq_in_part(kq_part part, int sum) { return sum >= part.first && sum < part.first + part.sums; }

KQ_INLINE void kq_start_plane(const kq_stage *stage, kq_part part, uint32_t plane[8][4], bool is_signed, bool add,
                              int *dots) {
    const uint32_t bundles = kq_shared_address(stage->bundles) + part.first / 4 * KQ_BUNDLE_BYTES;
    kq_wgmma_begin();
    KQ_UNROLL
    for (int k = 0; k < 8; k++)
        kq_wgmma(dots + part.first, 2 * part.sums, plane[k], is_signed,
                 kq_swizzled_operand(bundles, KQ_BUNDLE_BYTES, k), true, add || k);
    kq_wgmma_commit();
}

/* The tensor cores wait for this, so half of it goes to the unit that multiplies. */
KQ_INLINE void kq_raise_high_plane(const kq_format *format, kq_part part, int *dots) {
    const uint32_t radix = kq_join_planes(format, 1, 0);
    kq_pin(dots + part.first, part.sums);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++)
        if (kq_in_part(part, j)) dots[j] = (int)(dots[j] * (j % 2 ? radix : radix + kq_hidden_zero()));
    kq_pin(dots + part.first, part.sums);
}

KQ_INLINE void kq_add_wide_terms(const kq_format *format, const kq_stage *stage, kq_part part,
                                 const kq_factors factors[2], int *dots, float *min_sums, float *sums) {
    kq_pin(dots + part.first, part.sums);
    if (format->has_min) kq_pin_floats(min_sums, part.sums);
    kq_float_quad d;
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++) {
        if (!kq_in_part(part, j)) continue;
        if (j % 8 == 0) d = ((const kq_float_quad *)stage->margin)[j / 2 + kq_lane_id() % 4];
        const kq_factors own = factors[j / 2 % 2];
        const float dot = (float)kq_join_planes(format, 0, dots[j]);
        sums[j] += format->has_min ? kq_wide_term_with_min(own.d, own.dmin, kq_column_value(&d, j), dot, min_sums[j])
                                   : kq_term(own.d, kq_column_value(&d, j), dot);
    }
    kq_pin_floats(sums + part.first, part.sums);
}

/* The two warpgroups take turns at the tensor cores, so that each decodes under the other's products.
 *
 * The planes share their sums, which leaves registers for all the operands. Unless mins need the rest, the tokens go in
 * two parts, and one's sums are worked on under the other's products. */
KQ_INLINE void kq_wide_hopper_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    const kq_format *format = &codec->format;
    const bool two_planes = kq_has_high_plane(format);
    const int lane = kq_lane_id(), count = n == 128 && two_planes && !format->has_min ? 2 : 1;
    const kq_part parts[2] = {{0, n / 2 / count}, {n / 4, n / 4}};
    uint32_t high[8][4], low[8][4], mins[4];
    KQ_UNROLL
    for (size_t half = 0; half < 2; half++) {
        kq_decoded decoded[2];
        kq_decode_wide(codec, stage->weights, stage->codebooks, lane, (int)half, decoded);
        if (format->has_min) kq_min_operands(decoded, mins + 2 * half);
        KQ_UNROLL
        for (int k = 0; k < 4; k++) kq_split_planes(format, decoded, k, false, high[4 * half + k], low[4 * half + k]);
    }
    int dots[KQ_MAX_SUMS];
    kq_await_turn(stage->warpgroup);
    if (two_planes) kq_pin(high, 32);
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        if (two_planes && i < count) kq_start_plane(stage, parts[i], high, kq_high_plane_signed(format), false, dots);
    kq_pin(low, 32);
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        if (i >= count) continue;
        if (two_planes) kq_wgmma_wait(count - 1), kq_raise_high_plane(format, parts[i], dots);
        kq_start_plane(stage, parts[i], low, kq_low_plane_signed(format), two_planes, dots);
    }
    float min_sums[KQ_MAX_SUMS];
    if (format->has_min) {
        kq_pin(mins, 4);
        kq_wgmma_begin();
        kq_wgmma_whole_f16(min_sums, n, mins,
                           kq_swizzled_operand(kq_shared_address(stage->bundles), KQ_BUNDLE_BYTES, 8));
        kq_wgmma_commit();
    }
    kq_give_turn(1 - stage->warpgroup);
    const kq_factors factors[2] = {kq_wide_factors(codec, stage->weights, lane / 4 * 2),
                                   kq_wide_factors(codec, stage->weights, lane / 4 * 2 + 1)};
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        if (i >= count) continue;
        kq_wgmma_wait(count - 1 - i);
        kq_add_wide_terms(format, stage, parts[i], factors, dots, min_sums, sums);
    }
}

KQ_INLINE void kq_start_narrow_term(const kq_format *format, int n, const kq_stage *stage, const uint32_t *code,
                                    int group, int part, int *dots) {
    uint32_t a[4];
    kq_narrow_operand(format, code, part, a);
    kq_pin(a, 4);
    kq_wgmma_begin();
    kq_wgmma(dots, n, a, true, kq_swizzled_operand(kq_shared_address(stage->bundles), KQ_BUNDLE_BYTES, group), true,
             false);
    kq_wgmma_commit();
}

KQ_INLINE void kq_add_narrow_term(const kq_codec *codec, int n, const kq_stage *stage, int group, int part, int *dots,
                                  float *sums) {
    const int lane = kq_lane_id();
    const kq_factors factors[2] = {kq_narrow_factors(codec, stage->weights, group, part, lane / 4 * 2),
                                   kq_narrow_factors(codec, stage->weights, group, part, lane / 4 * 2 + 1)};
    const uint8_t *scales = stage->bundles + ((group >> 2) * KQ_BUNDLE_BYTES + KQ_BUNDLE_CODES + (group & 3) * 64);
    kq_float_quad d, sum = {{0}};
    kq_pin(dots, n / 2);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++) {
        if (j >= n / 2) break;
        if (j % 8 == 0) d = ((const kq_float_quad *)scales)[j / 4 * (KQ_BUNDLE_BYTES / 16) + lane % 4];
        if (j % 8 == 0 && codec->format.has_min)
            sum = ((const kq_float_quad *)stage->margin)[(j + group) * 4 + lane % 4];
        const kq_factors own = factors[j / 2 % 2];
        const float column_d = kq_column_value(&d, j), dot = (float)dots[j];
        sums[j] += codec->format.has_min
                       ? kq_narrow_term_with_min(own.d, own.dmin, column_d, dot, kq_column_value(&sum, j))
                       : kq_term(own.d, column_d, dot);
    }
    kq_pin_floats(sums, n / 2);
}

/* Terms go in pairs: the second's product runs under the first's float work. */
KQ_INLINE void kq_narrow_slab(const kq_codec *codec, int n, const kq_stage *stage, int slab, uint32_t code[8],
                              float *sums) {
    const kq_format *format = &codec->format;
    const int parts = kq_group_terms(format);
    KQ_UNROLL
    for (int first = 0; first < 4; first += 2) {
        if (first >= 2 * parts) continue;
        int dots[2][KQ_MAX_SUMS];
        KQ_UNROLL
        for (int term = first; term < first + 2; term++)
            kq_start_narrow_term(format, n, stage, term / parts ? code + 4 : code, 2 * slab + term / parts,
                                 term % parts, dots[term % 2]);
        KQ_UNROLL
        for (int term = first; term < first + 2; term++) {
            kq_wgmma_wait(term == first);
            if (term == 2 * parts - 1)
                kq_decode_narrow(codec, stage->weights, kq_lane_id(), (slab + 1) & (KQ_STEP_SLABS - 1), code);
            kq_add_narrow_term(codec, n, stage, 2 * slab + term / parts, term % parts, dots[term % 2], sums);
        }
    }
}

/* Unrolled, the slabs would not fit the instruction cache. */
KQ_INLINE void kq_narrow_hopper_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    uint32_t code[8];
    kq_decode_narrow(codec, stage->weights, kq_lane_id(), 0, code);
    KQ_NO_UNROLL
    for (int slab = 0; slab < KQ_STEP_SLABS; slab++) kq_narrow_slab(codec, n, stage, slab, code, sums);
}
