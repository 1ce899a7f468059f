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

/* With 128 tokens the two warpgroups take turns at the tensor cores, so that one's float work runs under the other's
 * products. */
KQ_INLINE bool kq_takes_turns(const kq_format *format, int n) { return format->family == KQ_FAMILY_WIDE && n == 128; }

/* Of the four floats that a lane reads for a pair of bundles, the one for sum j. */
KQ_INLINE float kq_column_value(const kq_float_quad *four, int j) { return four->value[j / 4 % 2 * 2 + j % 2]; }

KQ_INLINE void kq_add_wide_terms(const kq_format *format, int n, const kq_stage *stage, const kq_factors factors[2],
                                 const float *dots, const float *min_sums, float *sums) {
    kq_float_quad d;
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++) {
        if (j >= n / 2) break;
        if (j % 8 == 0) d = ((const kq_float_quad *)stage->margin)[j / 2 + kq_lane_id() % 4];
        const kq_factors own = factors[j / 2 % 2];
        sums[j] += format->has_min
                       ? kq_wide_term_with_min(own.d, own.dmin, kq_column_value(&d, j), dots[j], min_sums[j])
                       : kq_term(own.d, kq_column_value(&d, j), dots[j]);
    }
}

KQ_INLINE void kq_start_plane(int n, uint32_t bundles, uint32_t plane[8][4], bool is_signed, bool add, int *dots) {
    kq_pin(plane, 32);
    kq_wgmma_begin();
    KQ_UNROLL
    for (int k = 0; k < 8; k++)
        kq_wgmma(dots, n, plane[k], is_signed, kq_swizzled_operand(bundles, KQ_BUNDLE_BYTES, k), true, add || k);
    kq_wgmma_commit();
}

/* The planes share their sums, which are raised between the two. That leaves registers for all the operands, so no
 * product waits for decoding. */
KQ_INLINE void kq_wide_hopper_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), count = n / 2;
    const uint32_t bundles = kq_shared_address(stage->bundles);
    uint32_t high[8][4], low[8][4], mins[4];
    KQ_UNROLL
    for (size_t half = 0; half < 2; half++) {
        kq_decoded decoded[2];
        kq_decode_wide(codec, stage->weights, stage->codebooks, lane, (int)half, decoded);
        if (format->has_min) kq_min_operands(decoded, mins + 2 * half);
        KQ_UNROLL
        for (int k = 0; k < 4; k++) kq_split_planes(format, decoded, k, false, high[4 * half + k], low[4 * half + k]);
    }
    int whole[KQ_MAX_SUMS];
    if (kq_takes_turns(format, n)) kq_await_turn(stage->warpgroup);
    if (kq_has_high_plane(format)) {
        kq_start_plane(n, bundles, high, kq_high_plane_signed(format), false, whole);
        kq_pin(low, 32);
        kq_wgmma_wait(0);
        kq_pin(whole, count);
        KQ_UNROLL
        for (int j = 0; j < KQ_MAX_SUMS; j++)
            if (j < count) whole[j] = kq_join_planes(format, whole[j], 0);
        kq_pin(whole, count);
    }
    kq_start_plane(n, bundles, low, kq_low_plane_signed(format), kq_has_high_plane(format), whole);
    float min_sums[KQ_MAX_SUMS], dots[KQ_MAX_SUMS];
    if (format->has_min) {
        kq_pin(mins, 4);
        kq_wgmma_begin();
        kq_wgmma_whole_f16(min_sums, n, mins, kq_swizzled_operand(bundles + KQ_BUNDLE_CODES, KQ_BUNDLE_BYTES, 0));
        kq_wgmma_commit();
    }
    if (kq_takes_turns(format, n)) kq_give_turn(1 - stage->warpgroup);
    const kq_factors factors[2] = {kq_wide_factors(codec, stage->weights, lane / 4 * 2),
                                   kq_wide_factors(codec, stage->weights, lane / 4 * 2 + 1)};
    kq_wgmma_wait(0);
    kq_pin(whole, count);
    if (format->has_min) kq_pin_floats(min_sums, count);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++)
        if (j < count) dots[j] = (float)kq_join_planes(format, 0, whole[j]);
    kq_add_wide_terms(format, n, stage, factors, dots, min_sums, sums);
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
