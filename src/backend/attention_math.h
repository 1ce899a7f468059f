/* The constants and scalar steps of fixed-point attention. ref/attention.c puts them together, and docs/numerics.md
 * explains them.
 *
 * Queries, keys, values and softmax weights are int16 vectors with one float unit each. The units bound the norms, so
 * that whole dot products fit int32: |q|2 |k|2 < 2^31 and |p|1 |v|max < 2^31. In a byte cache, keys and values
 * are int8. */
#pragma once

#include "base/exact.h"

enum {
    KQ_SPAN = 128,        /* positions whose weights share a unit */
    KQ_SPAN_GROUP = 1024, /* positions whose spans merge before they join the rest */
    KQ_SPAN_LANES = 8,    /* a span's sums run in this many lanes, position mod 8, and end in the pairwise tree */
    KQ_MAX_HEAD_SIZE = 256,
    KQ_LEAST_MIX = 16, /* a byte cache's head size is a multiple of this */
};

#define KQ_NO_MAX (-0x1p30f)
#define KQ_LEAST_UNIT 0x1p-60f

/* A code is rint(x / unit). A vector whose sum of squares is not finite is stored as zeros, and makes the output of its
 * token NaN, for all query heads of that KV head. */
KQ_INLINE float kq_query_key_unit(float largest, float squares) {
    const float by_largest = largest / 32767.0f, by_norm = kq_scalar_sqrt(squares) / 46000.0f;
    return KQ_MAX(KQ_MAX(by_largest, by_norm), KQ_LEAST_UNIT);
}

KQ_INLINE float kq_value_unit(float largest) {
    const float unit = largest / 8191.0f;
    return KQ_MAX(unit, KQ_LEAST_UNIT);
}

/* Of a key or a value in a byte cache. */
KQ_INLINE float kq_byte_unit(float largest) {
    const float unit = largest / 127.0f;
    return KQ_MAX(unit, KQ_LEAST_UNIT);
}

/* Eight bits have no room for a large channel, so a byte cache mixes each run of this many channels by the Hadamard
 * matrix: pairs 1 apart become their sum and difference, then pairs 2 apart, and so on. Mixing twice multiplies by the
 * run's length, so keys and values are also divided by it. Mixed queries then give the same scores, and a mixed result
 * is the output. */
KQ_INLINE int kq_mix_size(int head_size) { return head_size & -head_size; }

/* What turns a query's scores, times the key's unit, into base-2 logits. */
KQ_INLINE float kq_logit_unit(float query_unit, float scale) { return query_unit * (scale * KQ_LOG2_E); }

/* A whole number at or above a span's logits, from the largest score times key unit. */
KQ_INLINE float kq_span_max(float top, float logit_unit) {
#ifdef __CUDACC__
    return fminf(fmaxf(ceilf(top * logit_unit), KQ_NO_MAX), -KQ_NO_MAX);
#else
    const float ceiling = __builtin_ceilf(top * logit_unit);
    return ceiling > KQ_NO_MAX ? KQ_MIN(ceiling, -KQ_NO_MAX) : KQ_NO_MAX;
#endif
}

/* 2^x within 4e-6, and zero from -127 down. x is fma(score, logit_unit, -max): at most a rounding error above zero,
 * unless the logits are absurdly large, which the upper bound is for. */
KQ_INLINE kq_float_lane kq_softmax_exp2(kq_float_lane x) {
    x = kq_min(kq_max(x, KQ_SPLAT(-127)), KQ_SPLAT(1));
    const kq_float_lane biased = x + (KQ_ROUNDER + 127), fraction = x - (biased - (KQ_ROUNDER + 127));
    kq_float_lane p = kq_fma(KQ_SPLAT(0.00966636852f), fraction, KQ_SPLAT(0.0559219758f));
    p = kq_fma(p, fraction, KQ_SPLAT(0.240223490f));
    p = kq_fma(p, fraction, KQ_SPLAT(0.693121034f));
    return kq_fma(p, fraction, KQ_SPLAT(1)) * kq_power_of_biased(biased);
}

KQ_INLINE kq_float_lane kq_weight_unit(kq_float_lane largest, kq_float_lane sum) {
    return kq_max(kq_max(largest * (1 / 32767.0f), sum * (1 / 260000.0f)), KQ_SPLAT(0x1p-100f));
}

/* The weight's code is the low 16 bits. */
KQ_INLINE kq_lane kq_weight_code(kq_float_lane weight, kq_float_lane inverse_unit) {
    return kq_lane_bits(kq_fma(weight, inverse_unit, KQ_SPLAT(KQ_ROUNDER)));
}

/* A softmax so far: the sum of 2^(logit - max). It starts as {KQ_NO_MAX, 0}. */
typedef struct {
    kq_float_lane max, sum;
} kq_softmax;

/* Powers of two for the sums so far and for the new part. */
typedef struct {
    kq_float_lane old, part;
} kq_merge_factors;

KQ_INLINE kq_merge_factors kq_softmax_merge(kq_softmax *total, kq_softmax part) {
    const kq_float_lane top = kq_max(total->max, part.max), least = KQ_SPLAT(-127);
    const kq_merge_factors factors = {kq_power_of_biased(kq_max(total->max - top, least) + (KQ_ROUNDER + 127)),
                                      kq_power_of_biased(kq_max(part.max - top, least) + (KQ_ROUNDER + 127))};
    total->max = top;
    total->sum = kq_fma(part.sum, factors.part, total->sum * factors.old);
    return factors;
}

/* The output before its gate. The last term makes -0 into +0, and carries a NaN logit unit. */
KQ_INLINE kq_float_lane kq_attention_finish(kq_float_lane weighted, kq_float_lane sum, kq_float_lane logit_unit) {
    return weighted * (1.0f / sum) + logit_unit * 0.0f;
}
