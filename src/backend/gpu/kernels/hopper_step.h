/* One step of a warpgroup's 64 rows times n tokens of a sheet. Sum 4j + 2r + c is row 2g + r and token 8j + 2t + c. */
#pragma once

#define KQ_GROUPS KQ_MAX_TOKEN_GROUPS

#include "backend/gpu/kernels/batch_step.h"
#include "backend/gpu/kernels/hopper.h"

enum { KQ_MAX_SUMS = KQ_SHEET_ROWS / 2, KQ_FEW_SUMS = KQ_FEW_TOKENS / 2 };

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

KQ_INLINE void kq_start_min_sums(int n, uint32_t bundles, const uint32_t mins[4], float *sums) {
    kq_wgmma_begin();
    kq_wgmma_whole_f16(sums, n, mins, kq_operand(bundles + KQ_BUNDLE_CODES, KQ_BUNDLE_BYTES, 0));
    kq_wgmma_commit();
}

KQ_INLINE void kq_wide_hopper_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), count = n / 2;
    const uint32_t bundles = kq_shared_address(stage->bundles);
    int high_sums[KQ_MAX_SUMS], low_sums[KQ_MAX_SUMS];
    uint32_t mins[4];
    kq_decoded decoded[2];
    KQ_UNROLL
    for (int k = 0; k < 8; k++) {
        if (k % 4 == 0) kq_decode_wide(codec, stage->weights, stage->codebooks, lane, k / 4, decoded);
        uint32_t high[4], low[4];
        kq_split_planes(format, decoded, k % 4, high, low);
        if (kq_has_high_plane(format)) kq_pin(high, 4);
        kq_pin(low, 4);
        if (kq_takes_turns(format, n) && k == 0) kq_await_turn(stage->warpgroup);
        const uint64_t codes = kq_operand(bundles, KQ_BUNDLE_BYTES, k);
        kq_wgmma_begin();
        if (kq_has_high_plane(format)) kq_wgmma(high_sums, n, high, kq_high_plane_signed(format), codes, true, k);
        kq_wgmma(low_sums, n, low, kq_low_plane_signed(format), codes, true, k);
        kq_wgmma_commit();
        if (n == 128 && k < 7) kq_wgmma_wait(1); /* there are registers for two operands in flight */
    }
    if (kq_takes_turns(format, n)) kq_give_turn(1 - stage->warpgroup);

    /* Decoding the mins again is cheaper than keeping them. At 128 tokens their sums wait for the high plane's
     * registers. */
    const bool mins_wait = n == 128 && kq_has_high_plane(format);
    float min_sums[KQ_MAX_SUMS], dots[KQ_MAX_SUMS];
    const kq_factors factors[2] = {kq_wide_factors(codec, stage->weights, lane / 4 * 2),
                                   kq_wide_factors(codec, stage->weights, lane / 4 * 2 + 1)};
    KQ_UNROLL
    for (int half = 0; half < 2 * format->has_min; half++) {
        kq_decode_wide(codec, stage->weights, stage->codebooks, lane, half, decoded);
        kq_min_operands(decoded, half ? mins + 2 : mins);
    }
    if (format->has_min) kq_pin(mins, 4);
    if (format->has_min && !mins_wait) kq_start_min_sums(n, bundles, mins, min_sums);
    kq_wgmma_wait(0);
    if (kq_has_high_plane(format)) kq_pin(high_sums, count);
    kq_pin(low_sums, count);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++)
        if (j < count) low_sums[j] = kq_join_planes(format, kq_has_high_plane(format) ? high_sums[j] : 0, low_sums[j]);
    if (format->has_min && mins_wait) kq_pin(low_sums, count), kq_start_min_sums(n, bundles, mins, min_sums);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++)
        if (j < count) dots[j] = (float)low_sums[j];
    if (format->has_min) {
        kq_pin_floats(dots, count);
        if (mins_wait) kq_wgmma_wait(0);
        kq_pin_floats(min_sums, count);
    }
    kq_add_wide_terms(format, n, stage, factors, dots, min_sums, sums);
}

/* With so few tokens a warpgroup's products would mostly wait for each other, so each warp does its own. */
KQ_INLINE void kq_wide_warp_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    kq_batch_work work = {0};
    KQ_UNROLL
    for (int j = 0; j < KQ_FEW_SUMS; j++)
        work.first[j / 4] = j / 4 * KQ_TOKEN_GROUP + kq_lane_id() / 4, work.sums[j / 4][j % 4] = sums[j];
    kq_wide_batch_step(codec, stage->weights, stage->codebooks, stage->bundles, n / KQ_TOKEN_GROUP, &work, false);
    KQ_UNROLL
    for (int j = 0; j < KQ_FEW_SUMS; j++) sums[j] = work.sums[j / 4][j % 4];
}

/* Levels times scales would take two planes of bytes, at twice the cost of looking them up. But each word of such a
 * format decodes alone, so the four lanes of a row can share one group, whose scale then waits until after the product.
 */
KQ_INLINE void kq_levels_warp_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    const kq_format *format = &codec->format;
    const int g = kq_lane_id() / 4, t = kq_lane_id() % 4;
    int dots[KQ_FEW_SUMS] = {0};
    KQ_UNROLL
    for (int group = 0; group < 8; group++) {
        const int owner = group / 2, half = group % 2;
        const uint8_t *words = stage->weights + (half * kq_wide_aux_at(format) / 2 + 4 * t);
        uint32_t a[4];
        int scale[2];
        KQ_UNROLL
        for (int row = 0; row < 2; row++) {
            const kq_packed packed = {{*(const uint32_t *)(words + kq_plane_offset(16 * row, 32, 16, 4 * g + owner))},
                                      kq_load_aux(format, stage->weights, 4 * g + owner, 2 * half + row)};
            kq_decoded decoded;
            codec->decode(&packed, stage->codebooks, &decoded);
            a[row] = kq_signed_codes(format, decoded.code[0]), a[2 + row] = kq_signed_codes(format, decoded.code[4]);
            scale[row] = decoded.scale[0];
        }
        KQ_UNROLL
        for (int j = 0; j < KQ_FEW_SUMS; j += 4) {
            if (j >= n / 2) break;
            const uint32_t *codes = (const uint32_t *)(stage->bundles + (size_t)((2 * j + g) * KQ_PADDED_RECORD)) +
                                    (32 * half + 4 * owner + t);
            const uint32_t b[2] = {codes[0], codes[16]};
            int unscaled[4] = {0, 0, 0, 0};
            kq_mma(unscaled, a, true, b, true);
            KQ_UNROLL
            for (int i = 0; i < 4; i++) dots[j + i] += unscaled[i] * scale[i / 2];
        }
    }
    const kq_factors factors[2] = {kq_wide_factors(codec, stage->weights, 2 * g),
                                   kq_wide_factors(codec, stage->weights, 2 * g + 1)};
    KQ_UNROLL
    for (int j = 0; j < KQ_FEW_SUMS; j++) {
        if (j >= n / 2) break;
        const uint8_t *record = stage->bundles + (size_t)((j / 4 * KQ_TOKEN_GROUP + 2 * t + j % 2) * KQ_PADDED_RECORD);
        sums[j] += kq_term(factors[j / 2 % 2].d, *(const float *)(record + KQ_RECORD_WIDE_D), (float)dots[j]);
    }
}

KQ_INLINE void kq_start_narrow_term(const kq_format *format, int n, const kq_stage *stage, const uint32_t *code,
                                    int group, int part, int *dots) {
    uint32_t a[4];
    kq_narrow_operand(format, code, part, a);
    if (n <= KQ_FEW_TOKENS) {
        KQ_UNROLL
        for (int j = 0; j < KQ_FEW_SUMS; j += 4) {
            if (j >= n / 2) break;
            const uint32_t *codes =
                (const uint32_t *)(stage->bundles + (j / 4 * KQ_BUNDLE_BYTES + 2 * group * KQ_CORE_MATRIX_BYTES)) +
                kq_lane_id();
            const uint32_t b[2] = {codes[0], codes[KQ_WARP]};
            dots[j] = dots[j + 1] = dots[j + 2] = dots[j + 3] = (int)kq_bits_of(KQ_ROUNDER);
            kq_mma(dots + j, a, true, b, true);
        }
        return;
    }
    kq_pin(a, 4);
    kq_wgmma_begin();
    kq_wgmma(dots, n, a, true, kq_operand(kq_shared_address(stage->bundles), KQ_BUNDLE_BYTES, group), true, false);
    kq_wgmma_commit();
}

KQ_INLINE void kq_add_narrow_term(const kq_codec *codec, int n, const kq_stage *stage, int group, int part, int *dots,
                                  float *sums) {
    const int lane = kq_lane_id();
    const kq_factors factors[2] = {kq_narrow_factors(codec, stage->weights, group, part, lane / 4 * 2),
                                   kq_narrow_factors(codec, stage->weights, group, part, lane / 4 * 2 + 1)};
    const uint8_t *scales = stage->bundles + ((group >> 2) * KQ_BUNDLE_BYTES + KQ_BUNDLE_CODES + (group & 3) * 64);
    kq_float_quad d, sum = {{0}};
    if (n > KQ_FEW_TOKENS) kq_pin(dots, n / 2);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j++) {
        if (j >= n / 2) break;
        if (j % 8 == 0) d = ((const kq_float_quad *)scales)[j / 4 * (KQ_BUNDLE_BYTES / 16) + lane % 4];
        if (j % 8 == 0 && codec->format.has_min)
            sum = ((const kq_float_quad *)stage->margin)[(j + group) * 4 + lane % 4];
        const kq_factors own = factors[j / 2 % 2];
        /* A sum that started from the rounder's bits needs no conversion, whose unit the decoders keep busy. */
        const float column_d = kq_column_value(&d, j),
                    dot = n <= KQ_FEW_TOKENS ? kq_float_of(dots[j]) - KQ_ROUNDER : (float)dots[j];
        sums[j] += codec->format.has_min
                       ? kq_narrow_term_with_min(own.d, own.dmin, column_d, dot, kq_column_value(&sum, j))
                       : kq_term(own.d, column_d, dot);
    }
    if (n > KQ_FEW_TOKENS) kq_pin_floats(sums, n / 2);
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
            if (n > KQ_FEW_TOKENS) kq_wgmma_wait(term == first);
            if (term == 2 * parts - 1)
                kq_decode_narrow(codec, stage->weights, kq_lane_id(), (slab + 1) & (KQ_STEP_SLABS - 1), code);
            kq_add_narrow_term(codec, n, stage, 2 * slab + term / parts, term % parts, dots[term % 2], sums);
        }
    }
}

/* With few tokens the slabs must overlap to hide their delays. With many they would not fit the instruction cache. */
KQ_INLINE void kq_narrow_hopper_step(const kq_codec *codec, int n, const kq_stage *stage, float *sums) {
    uint32_t code[8];
    kq_decode_narrow(codec, stage->weights, kq_lane_id(), 0, code);
    if (n <= KQ_FEW_TOKENS) {
        KQ_UNROLL
        for (int slab = 0; slab < KQ_STEP_SLABS; slab++) kq_narrow_slab(codec, n, stage, slab, code, sums);
        return;
    }
    KQ_NO_UNROLL
    for (int slab = 0; slab < KQ_STEP_SLABS; slab++) kq_narrow_slab(codec, n, stage, slab, code, sums);
}
