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

/* A kernel that stores words for a lookup in 16 entries passes them through this first. */
KQ_INLINE uint32_t kq_order_nibbles(uint32_t nibbles) {
#ifdef __CUDACC__
    /* The four low nibbles, then the four high ones. */
    uint32_t ordered = 0;
    for (int i = 0; i < 8; i++) ordered |= (nibbles >> 4 * i & 15) << (i % 2 * 16 + i / 2 * 4);
    return ordered;
#else
    return nibbles;
#endif
}

/* A zero that NVIDIA's assembler cannot fold. */
KQ_INLINE uint32_t kq_hidden_zero(void) {
#ifdef __CUDACC__
    return threadIdx.y;
#else
    return 0;
#endif
}

#ifdef __CUDACC__
/* Four of eight bytes, by the low four nibbles. A nibble of 8 or more gives its byte's top bit in all places. */
KQ_INLINE uint32_t kq_select_bytes(const uint32_t table[2], uint32_t nibbles) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(nibbles) : "r"(table[0]), "r"(table[1]));
    return nibbles;
}

/* x >> 16 * half. Lookups keep the unit that shifts busy, and this goes to the one that multiplies. */
KQ_INLINE uint32_t kq_half_word(uint32_t x, int half) { return half ? __dp2a_lo(x, 0x100u, 0u) : x; }

/* kq_select_bytes for a constant table, whose first word the assembler would otherwise load anew for every lookup. */
KQ_INLINE uint32_t kq_select_levels(const uint32_t levels[2], uint32_t nibbles) {
    const uint32_t table[2] = {levels[0] + kq_hidden_zero(), levels[1]};
    return kq_select_bytes(table, nibbles);
}
#endif

/* Replaces each byte's low nibble, into *low, and its high nibble, into *high, by that entry of `levels`. The nibbles
 * are below `entries`, which is 8 or 16. */
KQ_INLINE void kq_lane_lookup(kq_levels levels, int entries, kq_lane nibbles, kq_lane *low, kq_lane *high) {
    const uint32_t *table = levels.word;
#if defined(__CUDACC__)
    if (entries == 8) {
        const uint32_t first = kq_select_levels(table, nibbles),
                       second = kq_select_levels(table, kq_half_word(nibbles, 1));
        *low = __byte_perm(first, second, 0x6420);
        *high = __byte_perm(first, second, 0x7531);
        return;
    }
    /* Each half of the table gives zero for the other's nibbles, if its bytes are below 128. A table with larger ones
     * has them all in its upper half, and is taken as distances from 128. */
    const uint32_t middle = table[2] & 0x80808080;
    const uint32_t lower[2] = {middle ? middle - table[0] : table[0], middle ? middle - table[1] : table[1]};
    const uint32_t upper[2] = {table[2] - middle, table[3] - middle};
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t below = kq_select_levels(lower, kq_half_word(nibbles, i)),
                       above = kq_select_levels(upper, kq_half_word(nibbles ^ 0x88888888, i));
        *(i ? high : low) = middle ? middle + above - below : above + below;
    }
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
