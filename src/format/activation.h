/* How activations are quantized, and the float term that a span of exact integer sums becomes.
 *
 * The codes and factors are those of ggml's reference Q8_K and Q8_1 quantizers, except that: a block whose largest
 * magnitude is below KQ_TINY is zero; a block with an infinity or a NaN has zero codes and NaN factors; and a factor
 * too large for f16 stays f32. Q8_0 is Q8_1 without the sum. */
#pragma once

#include "base/exact.h"
#include "format/format.h"

#define KQ_TINY 0x1p-118f

/* A code is round(x * multiplier), and 0 for every x if the multiplier is 0. */
typedef struct {
    float multiplier, d;
} kq_quantizer;

KQ_INLINE bool kq_can_quantize(float peak) {
    return kq_magnitude_bits(peak) - kq_bits_of(KQ_TINY) < KQ_INFINITY_BITS - kq_bits_of(KQ_TINY);
}

KQ_INLINE kq_quantizer kq_checked_quantizer(float peak, float multiplier, float d) {
    const float none = kq_float_of(kq_is_finite(peak) ? 0 : KQ_NAN_BITS);
    const kq_quantizer quantizer = {kq_can_quantize(peak) ? multiplier : 0, kq_can_quantize(peak) ? d : none};
    return quantizer;
}

/* A power of two that takes a peak away from the ends of the range. It changes no bit of a quotient. */
KQ_INLINE float kq_moderating(float peak) { return kq_magnitude_bits(peak) > kq_bits_of(1) ? 0x1p-64f : 0x1p64f; }

/* Q8_K. `peak` is the first element of the largest kq_magnitude_bits, with its sign. Ties round to even. */
KQ_INLINE kq_quantizer kq_wide_quantizer(float peak) {
    const float multiplier = kq_quotient(-127, peak * kq_moderating(peak)) * kq_moderating(peak);
    return kq_checked_quantizer(peak, multiplier, kq_scalar_reciprocal(multiplier));
}

/* Q8_1. `peak` is the largest magnitude. Ties round away from zero. The block keeps kq_narrow_factor of d, and of d
 * times the sum of its codes. */
KQ_INLINE kq_quantizer kq_narrow_quantizer(float peak) {
    const float d =
        kq_quotient(peak * kq_moderating(peak), 127) * kq_float_of((254u << 23) - kq_bits_of(kq_moderating(peak)));
    return kq_checked_quantizer(peak, kq_scalar_reciprocal(d), d);
}

KQ_INLINE float kq_narrow_factor(float x) {
    return kq_magnitude_bits(x) < kq_bits_of(65520.0f) ? kq_from_f16(kq_to_f16(x)) : x;
}

/* Truncating this rounds x with ties away from zero. */
KQ_INLINE kq_float_lane kq_nudge_outward(kq_float_lane x) {
    return x + kq_lane_float((kq_lane_bits(x) & 0x80000000u) | 0x3effffffu);
}

/* Terms are added in the file's order, from +0. `dot` is the sum of scale * (code - offset) * activation code. */
KQ_INLINE kq_float_lane kq_term(kq_float_lane d, kq_float_lane activation_d, kq_float_lane dot) {
    return (d * activation_d) * dot;
}

/* `mins` is the sum of min * activation code. */
KQ_INLINE kq_float_lane kq_wide_term_with_min(kq_float_lane d, kq_float_lane dmin, kq_float_lane activation_d,
                                              kq_float_lane dot, kq_float_lane mins) {
    return kq_term(d, activation_d, dot) - kq_term(dmin, activation_d, mins);
}

KQ_INLINE kq_float_lane kq_narrow_term_with_min(kq_float_lane d, kq_float_lane dmin, kq_float_lane activation_d,
                                                kq_float_lane dot, kq_float_lane activation_sum) {
    return kq_term(d, activation_d, dot) - dmin * activation_sum;
}

/* One block, on the host. A narrow block uses the first KQ_GROUP codes. */
typedef struct {
    float d, sum; /* `sum` only if narrow */
    int8_t code[KQ_WIDE_BLOCK];
} kq_activation_block;

void kq_quantize_wide(const float *x, kq_activation_block *block);
void kq_quantize_narrow(const float *x, kq_activation_block *block);
