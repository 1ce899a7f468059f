/* Eight lanes of AVX2, with or without AVX-VNNI. lanes/scalar.h says what the names mean. */
#pragma once

#include <immintrin.h>

enum {
    LANES = 8,
    TILE_PANELS = 2,
    FEW_TOKENS = 4,
    WORD_TILE_VECTORS = 2,
#ifdef __AVXVNNI__
    TILE_TOKENS = 6,
    SHORT_TILE_TOKENS = 4,
    PARTIAL_BITS = 32,
    LARGEST_CODE = UINT8_MAX,
#else
    TILE_TOKENS = 4,
    SHORT_TILE_TOKENS = 3,
    PARTIAL_BITS = 16,
    LARGEST_CODE = 128, /* a pair of larger products saturates */
#endif
};

#include "backend/cpu/lanes/vector.h"

#define PIN(lane) PIN_IN("+x", lane)

KQ_INLINE kq_float_lane kq_fma(kq_float_lane a, kq_float_lane b, kq_float_lane c) { return _mm256_fmadd_ps(a, b, c); }
KQ_INLINE kq_float_lane kq_max(kq_float_lane a, kq_float_lane b) { return _mm256_max_ps(a, b); }
KQ_INLINE kq_float_lane kq_min(kq_float_lane a, kq_float_lane b) { return _mm256_min_ps(a, b); }

KQ_INLINE __m128i low_halves(kq_lane x) {
    const __m256i within = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(0x0d0c090805040100));
    return _mm256_castsi256_si128(_mm256_permute4x64_epi64(within, 8));
}

KQ_INLINE kq_float_lane kq_lane_from_f16(kq_lane half) { return _mm256_cvtph_ps(low_halves(half)); }

/* The gather instruction is microcode on AMD's processors, and on Intel's under the Downfall mitigation. Plain loads
 * are faster, if few indices have to leave the vector unit: so several share a lane. */
#define KQ_LANE_GATHERS_FIELDS

KQ_INLINE size_t field_of_lane(kq_lane fields, int lane, int shift, int bits) {
    typedef uint64_t lane_pairs __attribute__((vector_size(sizeof(kq_lane))));
    uint64_t pair = ((lane_pairs)fields)[lane / 2];
    __asm__("" : "+r"(pair)); /* or GCC extracts each field from the vector */
    return pair >> (lane % 2 * 32 + shift) & ((1u << bits) - 1);
}

KQ_INLINE kq_lane kq_lane_gather_field(const uint32_t *table, kq_lane fields, int shift, int bits) {
    __m256i pairs[4];
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] =
            _mm256_blend_epi32(_mm256_set1_epi32((int)table[field_of_lane(fields, 2 * i, shift, bits)]),
                               _mm256_set1_epi32((int)table[field_of_lane(fields, 2 * i + 1, shift, bits)]), 0xaa);
    return (kq_lane)_mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0x0c),
                                       _mm256_blend_epi32(pairs[2], pairs[3], 0xc0), 0xf0);
}

KQ_INLINE void kq_lane_lookup(kq_levels levels, int entries, kq_lane nibbles, kq_lane *low, kq_lane *high) {
    (void)entries;
    const uint32_t *word = levels.word;
    const kq_lane table = {word[0], word[1], word[2], word[3], word[0], word[1], word[2], word[3]};
    *low = (kq_lane)_mm256_shuffle_epi8((__m256i)table, (__m256i)(nibbles & 0x0f0f0f0f));
    *high = (kq_lane)_mm256_shuffle_epi8((__m256i)table, (__m256i)(nibbles >> 4 & 0x0f0f0f0f));
}

KQ_INLINE kq_lane lane_numbers(void) { return (kq_lane){0, 1, 2, 3, 4, 5, 6, 7}; }
KQ_INLINE kq_lane load_bytes(const void *from) { return (kq_lane)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
KQ_INLINE kq_lane load_byte_pairs(const void *from) { return (kq_lane)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
KQ_INLINE kq_lane load_halves(const void *from) { return (kq_lane)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
KQ_INLINE void store_halves(void *to, kq_lane x) { _mm_storeu_si128(to, low_halves(x)); }
KQ_INLINE kq_float_lane load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
KQ_INLINE kq_float_lane round_to_f16(kq_float_lane x) { return _mm256_cvtph_ps(_mm256_cvtps_ph(x, 0)); }

KQ_INLINE void store_bytes(void *to, kq_lane x) {
    const __m256i within = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(within), _mm256_extracti128_si256(within, 1)));
}

KQ_INLINE kq_float_lane load_masked(const float *from, kq_lane mask) { return _mm256_maskload_ps(from, (__m256i)mask); }
KQ_INLINE void store_masked(float *to, kq_lane mask, kq_float_lane x) { _mm256_maskstore_ps(to, (__m256i)mask, x); }

KQ_INLINE kq_lane evens(kq_lane a, kq_lane b) {
    return (kq_lane)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88), 0xd8);
}

KQ_INLINE kq_lane odds(kq_lane a, kq_lane b) {
    return (kq_lane)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd), 0xd8);
}

KQ_INLINE kq_lane signed_max(kq_lane a, kq_lane b) { return (kq_lane)_mm256_max_epi32((__m256i)a, (__m256i)b); }
KQ_INLINE kq_lane unsigned_max(kq_lane a, kq_lane b) { return (kq_lane)_mm256_max_epu32((__m256i)a, (__m256i)b); }

#ifdef __AVXVNNI__

/* In assembly, because GCC copies the accumulator around each of these intrinsics. */
KQ_INLINE kq_lane add_word_products(kq_lane sum, kq_lane a, kq_lane b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

KQ_INLINE kq_lane add_byte_products(kq_lane partial, kq_lane codes, kq_lane activations) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(codes), "x"(activations));
    return partial;
}

#else

KQ_INLINE kq_lane add_word_products(kq_lane sum, kq_lane a, kq_lane b) {
    return sum + (kq_lane)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#define HALF_PARTIALS

KQ_INLINE kq_lane add_partials(kq_lane a, kq_lane b) { return (kq_lane)_mm256_add_epi16((__m256i)a, (__m256i)b); }
KQ_INLINE kq_lane negate_partial(kq_lane x) { return (kq_lane)_mm256_sub_epi16(_mm256_setzero_si256(), (__m256i)x); }

KQ_INLINE kq_lane add_byte_products(kq_lane partial, kq_lane codes, kq_lane activations) {
    return add_partials(partial, (kq_lane)_mm256_maddubs_epi16((__m256i)codes, (__m256i)activations));
}

KQ_INLINE kq_lane byte_magnitudes(kq_lane x) { return (kq_lane)_mm256_abs_epi8((__m256i)x); }

/* The sign moves to the activation, which is never -128. A weight may be: its magnitude is read as unsigned. */
KQ_INLINE kq_lane signed_byte_products(kq_lane weights, kq_lane magnitudes, kq_lane activations) {
    return (kq_lane)_mm256_maddubs_epi16((__m256i)magnitudes, _mm256_sign_epi8((__m256i)activations, (__m256i)weights));
}

#endif
