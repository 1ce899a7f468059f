/* The 32-bit lane types that decoders and exact math are written over.
 *
 * Here a lane is one scalar, which also serves a GPU thread. A vector tier defines KQ_LANE_HEADER as a header with the
 * same names over GCC vector types. Code over lanes may use arithmetic and bit operators, with scalars mixed in, and
 * these functions; it may not compare or branch on a lane. */
#pragma once

#include "base/half.h"

/* A table of sixteen bytes, little-endian, as immediates. */
typedef struct {
    uint32_t word[4];
} kq_levels;

#ifdef KQ_LANE_HEADER
#include KQ_LANE_HEADER
#else

typedef uint32_t kq_lane;
typedef int32_t kq_signed_lane;
typedef float kq_float_lane;

KQ_INLINE kq_lane kq_lane_of(uint32_t x) { return x; }
KQ_INLINE kq_float_lane kq_float_lane_of(float x) { return x; }
KQ_INLINE kq_lane kq_lane_bits(kq_float_lane x) { return kq_bits_of(x); }
KQ_INLINE kq_float_lane kq_lane_float(kq_lane bits) { return kq_float_of(bits); }
KQ_INLINE kq_float_lane kq_lane_convert(kq_signed_lane x) { return (float)x; }
/* Reads the low 16 bits. */
KQ_INLINE kq_float_lane kq_lane_from_f16(kq_lane half) { return kq_from_f16(half); }

#ifdef __CUDACC__
KQ_INLINE kq_float_lane kq_fma(kq_float_lane a, kq_float_lane b, kq_float_lane c) { return __fmaf_rn(a, b, c); }
#else
KQ_INLINE kq_float_lane kq_fma(kq_float_lane a, kq_float_lane b, kq_float_lane c) { return __builtin_fmaf(a, b, c); }
#endif

/* The larger or smaller. A NaN in `a` gives `b`; `b` is never NaN. No result depends on which of two zeros is taken. */
#ifdef __CUDACC__
KQ_INLINE kq_float_lane kq_max(kq_float_lane a, kq_float_lane b) { return fmaxf(a, b); }
KQ_INLINE kq_float_lane kq_min(kq_float_lane a, kq_float_lane b) { return fminf(a, b); }
#elif defined(__HIP__)
KQ_INLINE kq_float_lane kq_max(kq_float_lane a, kq_float_lane b) { return __builtin_fmaxf(a, b); }
KQ_INLINE kq_float_lane kq_min(kq_float_lane a, kq_float_lane b) { return __builtin_fminf(a, b); }
#else
KQ_INLINE kq_float_lane kq_max(kq_float_lane a, kq_float_lane b) { return a > b ? a : b; }
KQ_INLINE kq_float_lane kq_min(kq_float_lane a, kq_float_lane b) { return a < b ? a : b; }
#endif

KQ_INLINE kq_lane kq_lane_gather(const uint32_t *table, kq_lane index) { return table[index]; }

/* Replaces each byte's low nibble, into *low, and its high nibble, into *high, by that entry of `levels`. The nibbles
 * are below `entries`, which is 8 or 16. */
KQ_INLINE void kq_lane_lookup(kq_levels levels, int entries, kq_lane nibbles, kq_lane *low, kq_lane *high) {
    const uint32_t *table = levels.word;
#if defined(__CUDACC__)
    uint32_t half[2];
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t index = (entries == 8 ? nibbles : nibbles & 0x77777777) >> 16 * i;
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(half[i]) : "r"(table[0]), "r"(table[1]), "r"(index));
        if (entries == 8) continue;
        const uint32_t which = ((nibbles >> 1 & 0x44444444) | 0x32103210) >> 16 * i;
        asm("{.reg .b32 upper; prmt.b32 upper, %1, %2, %3; prmt.b32 %0, %0, upper, %4;}"
            : "+r"(half[i])
            : "r"(table[2]), "r"(table[3]), "r"(index), "r"(which));
    }
    *low = __byte_perm(half[0], half[1], 0x6420);
    *high = __byte_perm(half[0], half[1], 0x7531);
#elif defined(__HIP__)
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t index = nibbles >> 4 * i & 0x07070707,
                       which = (nibbles >> (4 * i + 1) & 0x04040404) | 0x03020100;
        const uint32_t lower = __builtin_amdgcn_perm(table[1], table[0], index);
        *(i ? high : low) = entries == 8
                                ? lower
                                : __builtin_amdgcn_perm(__builtin_amdgcn_perm(table[3], table[2], index), lower, which);
    }
#else
    *low = *high = 0;
    for (int i = 0; i < 8; i++) {
        const uint32_t index = nibbles >> 4 * i & (entries - 1);
        *(i % 2 ? high : low) |= (table[index / 4] >> index % 4 * 8 & 255) << i / 2 * 8;
    }
#endif
}

#endif
