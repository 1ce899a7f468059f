/* Sixteen lanes of AVX-512 with VNNI. lanes/scalar.h says what the names mean. */
#pragma once

#include <immintrin.h>

enum {
    LANES = 16,
    TILE_PANELS = 2,
    TILE_TOKENS = 6,
    SHORT_TILE_TOKENS = 4,
    FEW_TOKENS = 4,
    WORD_TILE_VECTORS = 4,
    PARTIAL_BITS = 32,
    LARGEST_CODE = UINT8_MAX,
};

#include "backend/cpu/lanes/vector.h"

#define PIN(lane) PIN_IN("+v", lane)

KQ_INLINE kq_float_lane kq_fma(kq_float_lane a, kq_float_lane b, kq_float_lane c) { return _mm512_fmadd_ps(a, b, c); }
KQ_INLINE kq_float_lane kq_max(kq_float_lane a, kq_float_lane b) { return _mm512_max_ps(a, b); }
KQ_INLINE kq_float_lane kq_min(kq_float_lane a, kq_float_lane b) { return _mm512_min_ps(a, b); }
KQ_INLINE kq_float_lane kq_lane_from_f16(kq_lane half) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)half)); }

KQ_INLINE kq_lane kq_lane_gather(const uint32_t *table, kq_lane index) {
    return (kq_lane)_mm512_i32gather_epi32((__m512i)index, table, 4);
}

/* `table` is sixteen bytes, four times over. */
KQ_INLINE kq_lane look_up_low_nibbles(kq_lane table, kq_lane x) {
#ifdef __AVX512VBMI__
    return (kq_lane)_mm512_permutexvar_epi8((__m512i)x, (__m512i)table);
#else
    return (kq_lane)_mm512_shuffle_epi8((__m512i)table, (__m512i)(x & 0x0f0f0f0f));
#endif
}

KQ_INLINE void kq_lane_lookup(kq_levels levels, int entries, kq_lane nibbles, kq_lane *low, kq_lane *high) {
    (void)entries;
    const uint32_t *word = levels.word;
    const kq_lane table = (kq_lane)_mm512_set4_epi32((int)word[3], (int)word[2], (int)word[1], (int)word[0]);
    *low = look_up_low_nibbles(table, nibbles);
    *high = look_up_low_nibbles(table, nibbles >> 4);
}

KQ_INLINE kq_lane lane_numbers(void) { return (kq_lane){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
KQ_INLINE kq_lane load_bytes(const void *from) { return (kq_lane)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
KQ_INLINE kq_lane load_byte_pairs(const void *from) { return (kq_lane)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
KQ_INLINE kq_lane load_halves(const void *from) { return (kq_lane)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
KQ_INLINE void store_bytes(void *to, kq_lane x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
KQ_INLINE void store_halves(void *to, kq_lane x) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x)); }
KQ_INLINE kq_float_lane load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
KQ_INLINE kq_float_lane round_to_f16(kq_float_lane x) { return _mm512_cvtph_ps(_mm512_cvtps_ph(x, 0)); }

KQ_INLINE kq_float_lane load_masked(const float *from, kq_lane mask) {
    return _mm512_maskz_loadu_ps(_mm512_movepi32_mask((__m512i)mask), from);
}

KQ_INLINE void store_masked(float *to, kq_lane mask, kq_float_lane x) {
    _mm512_mask_storeu_ps(to, _mm512_movepi32_mask((__m512i)mask), x);
}

KQ_INLINE kq_lane evens(kq_lane a, kq_lane b) {
    return (kq_lane)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(2 * lane_numbers()), (__m512i)b);
}

KQ_INLINE kq_lane odds(kq_lane a, kq_lane b) {
    return (kq_lane)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(2 * lane_numbers() + 1), (__m512i)b);
}

KQ_INLINE kq_lane signed_max(kq_lane a, kq_lane b) { return (kq_lane)_mm512_max_epi32((__m512i)a, (__m512i)b); }
KQ_INLINE kq_lane unsigned_max(kq_lane a, kq_lane b) { return (kq_lane)_mm512_max_epu32((__m512i)a, (__m512i)b); }

/* In assembly, because GCC copies the accumulator around each of these intrinsics. */
KQ_INLINE kq_lane add_word_products(kq_lane sum, kq_lane a, kq_lane b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

KQ_INLINE kq_lane add_byte_products(kq_lane partial, kq_lane codes, kq_lane activations) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(codes), "v"(activations));
    return partial;
}
