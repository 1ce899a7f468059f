/* The transcendental functions of the forward pass. They use only operations that IEEE 754 rounds one way, so they
 * give the same bits on every machine. */
#pragma once

#include "base/lane.h"

/* Adding this to a float below 2^22 leaves its nearest integer in the low bits. */
#define KQ_ROUNDER 12582912.0f
#define KQ_LOG2_E 1.44269504f

#define KQ_SPLAT kq_float_lane_of

/* x + KQ_ROUNDER + 127, for a whole x from -127 to 127, to 2^x. At -127 it is zero. */
KQ_INLINE kq_float_lane kq_power_of_biased(kq_float_lane biased) { return kq_lane_float(kq_lane_bits(biased) << 23); }

/* e^x, within 2e-7 relative, for x held to [-87, 87]: the result is a normal number. A NaN counts as -87. */
KQ_INLINE kq_float_lane kq_exp(kq_float_lane x) {
    x = kq_min(kq_max(x, KQ_SPLAT(-87)), KQ_SPLAT(87));
    const kq_float_lane biased = kq_fma(x, KQ_SPLAT(KQ_LOG2_E), KQ_SPLAT(KQ_ROUNDER + 127));
    const kq_float_lane n = biased - (KQ_ROUNDER + 127);
    const kq_float_lane r = kq_fma(n, KQ_SPLAT(-1.42860677e-6f), kq_fma(n, KQ_SPLAT(-0.693145752f), x));
    kq_float_lane p = kq_fma(KQ_SPLAT(8.2903150e-3f), r, KQ_SPLAT(4.1897929e-2f));
    p = kq_fma(p, r, KQ_SPLAT(1.6667636e-1f));
    p = kq_fma(p, r, KQ_SPLAT(4.9999150e-1f));
    p = kq_fma(p, r, KQ_SPLAT(9.9999970e-1f));
    return kq_fma(p, r, KQ_SPLAT(1)) * kq_power_of_biased(biased);
}

/* The correctly rounded 1 / x, for |x| from 2^-125 to 2^125.9. In that range NVIDIA's own sequence needs no branch. */
KQ_INLINE float kq_scalar_reciprocal(float x) {
#ifdef __CUDACC__
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return kq_fma(estimate, -kq_fma(x, estimate, -1), estimate);
#else
    return 1.0f / x;
#endif
}

KQ_INLINE kq_float_lane kq_reciprocal(kq_float_lane x) {
#ifdef __CUDACC__
    return kq_scalar_reciprocal(x);
#else
    return 1.0f / x;
#endif
}

/* The correctly rounded a / b, for operands and a quotient far from the ends of the range. */
KQ_INLINE float kq_quotient(float a, float b) {
#ifdef __CUDACC__
    const float reciprocal = kq_reciprocal(b), estimate = a * reciprocal;
    return kq_fma(kq_fma(-estimate, b, a), reciprocal, estimate);
#else
    return a / b;
#endif
}

/* `x * 0` carries a NaN or an infinity through kq_exp's clamp, so that it reaches the logits and is reported. */
KQ_INLINE kq_float_lane kq_sigmoid(kq_float_lane x) { return kq_reciprocal(1.0f + kq_exp(-x)) + x * 0.0f; }
KQ_INLINE kq_float_lane kq_silu(kq_float_lane x) { return x * kq_reciprocal(1.0f + kq_exp(-x)); }

/* ln(1 + e^x) = max(x, 0) + 2 atanh(t / (2 + t)), with t = e^-|x|. */
KQ_INLINE kq_float_lane kq_softplus(kq_float_lane x) {
    const kq_float_lane t = kq_exp(kq_lane_float(kq_lane_bits(x) | 0x80000000u)), s = t / (2.0f + t);
    const kq_float_lane held = kq_max(s, KQ_SPLAT(0x1p-30f)), square = held * held; /* never subnormal */
    kq_float_lane series = KQ_SPLAT(2.0f / 13);
    KQ_UNROLL
    for (int odd = 11; odd > 0; odd -= 2) series = kq_fma(series, square, KQ_SPLAT(2.0f / (float)odd));
    return kq_fma(s, series, kq_max(x, KQ_SPLAT(0))) + x * 0.0f;
}

/* The sine of phase / 2^32 turns, within 3e-7. */
KQ_INLINE kq_float_lane kq_sine(kq_lane phase) {
    const kq_lane half_turns = (phase + 0x40000000u) & 0x80000000u;
    const kq_float_lane x = kq_lane_convert((kq_signed_lane)(phase - half_turns)) * (6.28318531f * 0x1p-32f);
    const kq_float_lane square = x * x;
    kq_float_lane p = kq_fma(KQ_SPLAT(-1.0f / 39916800), square, KQ_SPLAT(1.0f / 362880));
    p = kq_fma(p, square, KQ_SPLAT(-1.0f / 5040));
    p = kq_fma(p, square, KQ_SPLAT(1.0f / 120));
    p = kq_fma(p, square, KQ_SPLAT(-1.0f / 6));
    return kq_lane_float(kq_lane_bits(kq_fma(p * square, x, x)) ^ half_turns);
}

KQ_INLINE kq_float_lane kq_cosine(kq_lane phase) { return kq_sine(phase + 0x40000000u); }

KQ_INLINE float kq_scalar_sqrt(float x) {
#ifdef __CUDACC__
    return __fsqrt_rn(x);
#else
    return __builtin_sqrtf(x);
#endif
}

/* 1 / sqrt(x), in two roundings, with x held above 2^-100. It is NaN unless x is finite. */
KQ_INLINE float kq_inverse_root(float x) {
    const float held = x > 0x1p-100f ? x : 0x1p-100f;
#ifdef __CUDACC__
    float estimate;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(held));
    const float near = held * estimate;
    return kq_reciprocal(kq_fma(kq_fma(-near, near, held), estimate * 0.5f, near)) + x * 0.0f;
#else
    return 1.0f / kq_scalar_sqrt(held) + x * 0.0f;
#endif
}

/* What RMS norm multiplies by, from the sum of `count` squares. */
KQ_INLINE float kq_rms_factor(float squares, int count, float epsilon) {
    return kq_inverse_root(squares * kq_scalar_reciprocal((float)count) + epsilon);
}

/* Orders floats as unsigned integers: -0 with +0, and every NaN above infinity. */
KQ_INLINE uint32_t kq_order_key(float x) {
    const uint32_t magnitude = kq_magnitude_bits(x);
    const uint32_t key = kq_bits_of(x) >> 31 ? 0x80000000u - magnitude : 0x80000000u + magnitude;
    return magnitude > KQ_INFINITY_BITS ? 0xffffffffu : key;
}
