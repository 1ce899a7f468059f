/* Scalar bit casts and 16-bit floats. Conversions round to nearest even. */
#pragma once

#include "base/compiler.h"

KQ_INLINE uint32_t kq_bits_of(float x) {
#ifdef __CUDACC__
    return __float_as_uint(x);
#else
    uint32_t bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
#endif
}

KQ_INLINE float kq_float_of(uint32_t bits) {
#ifdef __CUDACC__
    return __uint_as_float(bits);
#else
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
#endif
}

#define KQ_INFINITY_BITS 0x7f800000u
#define KQ_NAN_BITS 0x7fc00000u /* the canonical NaN */

/* Orders as |x| does, with infinity and then NaN on top. */
KQ_INLINE uint32_t kq_magnitude_bits(float x) { return kq_bits_of(x) & 0x7fffffffu; }
KQ_INLINE bool kq_is_finite(float x) { return kq_magnitude_bits(x) < KQ_INFINITY_BITS; }

/* Reads the low 16 bits. */
KQ_INLINE float kq_from_f16(uint32_t half) {
#if defined(__CUDACC__)
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((uint16_t)half));
    return x;
#elif defined(__HIP__)
    return __builtin_bit_cast(_Float16, (uint16_t)half);
#else
    const uint32_t sign = (half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400) return kq_float_of(sign | kq_bits_of((float)rest * 0x1p-24f));
    return kq_float_of(sign | ((rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23)));
#endif
}

KQ_INLINE uint16_t kq_to_f16(float x) {
#if defined(__CUDACC__)
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
#elif defined(__HIP__)
    asm("" : "+v"(x)); /* keeps the compiler from fusing this rounding with the one that made x */
    return __builtin_bit_cast(uint16_t, (_Float16)x);
#else
    const uint32_t sign = kq_bits_of(x) >> 16 & 0x8000, rest = kq_magnitude_bits(x);
    if (rest >= 143u << 23) return (uint16_t)(sign | (rest > KQ_INFINITY_BITS ? 0x7e00 : 0x7c00));
    /* Adding a half leaves a subnormal's units in the low bits, rounded. */
    if (rest < 113u << 23) return (uint16_t)(sign | (kq_bits_of(kq_float_of(rest) + 0.5f) - (126u << 23)));
    return (uint16_t)(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
#endif
}

KQ_INLINE float kq_from_bf16(uint32_t half) { return kq_float_of(half << 16); }

KQ_INLINE uint16_t kq_to_bf16(float x) {
    const uint32_t bits = kq_bits_of(x);
    if (kq_magnitude_bits(x) > KQ_INFINITY_BITS) return KQ_NAN_BITS >> 16;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
