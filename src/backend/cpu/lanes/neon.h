/* Four lanes of NEON with the dot product extension. lanes/scalar.h says what the names mean. */
#pragma once

#include <arm_neon.h>

enum {
    LANES = 4,
    TILE_PANELS = 2,
    TILE_TOKENS = 4,
    SHORT_TILE_TOKENS = 2,
    FEW_TOKENS = 4,
    WORD_TILE_VECTORS = 2,
    PARTIAL_BITS = 32,
    LARGEST_CODE = INT8_MAX,
};

#include "backend/cpu/lanes/vector.h"

#define PIN(lane) PIN_IN("+w", lane)

KQ_INLINE kq_float_lane kq_fma(kq_float_lane a, kq_float_lane b, kq_float_lane c) { return vfmaq_f32(c, a, b); }
KQ_INLINE kq_float_lane kq_max(kq_float_lane a, kq_float_lane b) { return vmaxnmq_f32(a, b); }
KQ_INLINE kq_float_lane kq_min(kq_float_lane a, kq_float_lane b) { return vminnmq_f32(a, b); }
KQ_INLINE kq_float_lane kq_lane_from_f16(kq_lane half) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(half))); }

KQ_INLINE kq_lane kq_lane_gather(const uint32_t *table, kq_lane index) {
    return (kq_lane){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

KQ_INLINE void kq_lane_lookup(kq_levels levels, int entries, kq_lane nibbles, kq_lane *low, kq_lane *high) {
    (void)entries;
    const kq_lane table = {levels.word[0], levels.word[1], levels.word[2], levels.word[3]};
    *low = (kq_lane)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)(nibbles & 0x0f0f0f0f));
    *high = (kq_lane)vqtbl1q_u8((uint8x16_t)table, vshrq_n_u8((uint8x16_t)nibbles, 4));
}

KQ_INLINE kq_lane lane_numbers(void) { return (kq_lane){0, 1, 2, 3}; }

KQ_INLINE kq_lane load_bytes(const void *from) {
    uint32_t word;
    __builtin_memcpy(&word, from, sizeof word);
    return vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(word))));
}

KQ_INLINE void store_bytes(void *to, kq_lane x) {
    const kq_lane bytes = (kq_lane)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)kq_lane_of(0x0c080400));
    __builtin_memcpy(to, &bytes, sizeof(uint32_t));
}

KQ_INLINE kq_lane load_byte_pairs(const void *from) { return (kq_lane)vmovl_s8(vld1_s8(from)); }
KQ_INLINE kq_lane load_halves(const void *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }
KQ_INLINE void store_halves(void *to, kq_lane x) { vst1_u8(to, (uint8x8_t)vmovn_u32(x)); }
KQ_INLINE kq_float_lane load_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
KQ_INLINE kq_float_lane round_to_f16(kq_float_lane x) { return vcvt_f32_f16(vcvt_f16_f32(x)); }

KQ_INLINE kq_float_lane load_masked(const float *from, kq_lane mask) {
    return (kq_float_lane){mask[0] ? from[0] : 0, mask[1] ? from[1] : 0, mask[2] ? from[2] : 0, mask[3] ? from[3] : 0};
}

KQ_INLINE void store_masked(float *to, kq_lane mask, kq_float_lane x) {
    KQ_UNROLL
    for (int i = 0; i < LANES; i++)
        if (mask[i]) to[i] = x[i];
}

KQ_INLINE kq_lane evens(kq_lane a, kq_lane b) { return vuzp1q_u32(a, b); }
KQ_INLINE kq_lane odds(kq_lane a, kq_lane b) { return vuzp2q_u32(a, b); }
KQ_INLINE kq_lane signed_max(kq_lane a, kq_lane b) { return (kq_lane)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
KQ_INLINE kq_lane unsigned_max(kq_lane a, kq_lane b) { return vmaxq_u32(a, b); }

/* A long sum keeps each half's products apart until its end, which halves the instructions. */
#define OWN_WORD_SUMS
typedef struct {
    int32x4_t low, high;
} word_sum;

KQ_INLINE word_sum extend_word_sum(word_sum sum, kq_lane a, kq_lane b) {
    return (word_sum){vmlal_s16(sum.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                      vmlal_high_s16(sum.high, (int16x8_t)a, (int16x8_t)b)};
}

KQ_INLINE kq_lane finish_word_sum(word_sum sum) { return (kq_lane)vpaddq_s32(sum.low, sum.high); }

KQ_INLINE kq_lane add_word_products(kq_lane sum, kq_lane a, kq_lane b) {
    const word_sum products = {vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                               vmull_high_s16((int16x8_t)a, (int16x8_t)b)};
    return sum + finish_word_sum(products);
}

KQ_INLINE kq_lane add_byte_products(kq_lane partial, kq_lane codes, kq_lane activations) {
    return (kq_lane)vdotq_s32((int32x4_t)partial, (int8x16_t)codes, (int8x16_t)activations);
}

/* With word `index` of `words` in every lane. One load serves four. */
#define INDEXED_PRODUCTS
KQ_INLINE kq_lane add_indexed_products(kq_lane partial, kq_lane codes, const uint32_t *words, size_t index) {
    const int8x16_t four = (int8x16_t)vld1q_u32(words + index / 4 * 4), weights = (int8x16_t)codes;
    if (index % 4 == 0) return (kq_lane)vdotq_laneq_s32((int32x4_t)partial, weights, four, 0);
    if (index % 4 == 1) return (kq_lane)vdotq_laneq_s32((int32x4_t)partial, weights, four, 1);
    if (index % 4 == 2) return (kq_lane)vdotq_laneq_s32((int32x4_t)partial, weights, four, 2);
    return (kq_lane)vdotq_laneq_s32((int32x4_t)partial, weights, four, 3);
}
