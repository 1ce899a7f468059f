/* The primitives of a tier, over the scalar lanes of base/lane.h. This header says what each one means; a vector tier's
 * header defines the same names, and those of base/lane.h. */
#pragma once

#include "base/lane.h"

enum {
    LANES = 1,
    /* Register tiles. A product's tile is TILE_PANELS panels by TILE_TOKENS or, at a ragged end, SHORT_TILE_TOKENS. */
    TILE_PANELS = 2,
    TILE_TOKENS = 2,
    SHORT_TILE_TOKENS = 1,
    FEW_TOKENS = 1,        /* that share a decoding in registers */
    WORD_TILE_VECTORS = 2, /* of the cache, in attention */
    /* The width of a partial sum's fields. With 16, a tier also defines HALF_PARTIALS and what dots.h asks for then. */
    PARTIAL_BITS = 32,
    LARGEST_CODE = UINT8_MAX, /* that add_byte_products takes; with INT8_MAX it reads codes as signed */
};

/* All ones where a comparison of lanes holds. */
#define MASK_OF(comparison) (-(kq_lane)(comparison))
/* Has the compiler finish computing a lane here, in a register. */
#define PIN(lane) (void)(lane)

KQ_INLINE kq_lane lane_numbers(void) { return 0; }

/* LANES narrow elements, extended with zeros or cut down. */
KQ_INLINE kq_lane load_bytes(const void *from) { return *(const uint8_t *)from; }
KQ_INLINE void store_bytes(void *to, kq_lane x) { *(uint8_t *)to = (uint8_t)x; }

KQ_INLINE kq_lane load_halves(const void *from) {
    uint16_t half;
    __builtin_memcpy(&half, from, sizeof half);
    return half;
}

KQ_INLINE void store_halves(void *to, kq_lane x) { __builtin_memcpy(to, &(uint16_t){(uint16_t)x}, sizeof(uint16_t)); }
KQ_INLINE kq_float_lane load_f16(const void *from) { return kq_from_f16(load_halves(from)); }
KQ_INLINE kq_float_lane round_to_f16(kq_float_lane x) { return kq_from_f16(kq_to_f16(x)); }
KQ_INLINE kq_lane truncated(kq_float_lane x) { return (kq_lane)(kq_signed_lane)x; }

/* These do not touch the memory of lanes outside the mask, which load as zeros. */
KQ_INLINE kq_float_lane load_masked(const float *from, kq_lane mask) { return mask ? *from : 0; }
KQ_INLINE void store_masked(float *to, kq_lane mask, kq_float_lane x) {
    if (mask) *to = x;
}

/* Every other element of `a` followed by `b`. */
KQ_INLINE kq_lane evens(kq_lane a, kq_lane b) { return (void)b, a; }
KQ_INLINE kq_lane odds(kq_lane a, kq_lane b) { return (void)a, b; }

KQ_INLINE kq_lane signed_max(kq_lane a, kq_lane b) { return (kq_signed_lane)a > (kq_signed_lane)b ? a : b; }
KQ_INLINE kq_lane unsigned_max(kq_lane a, kq_lane b) { return a > b ? a : b; }

/* 2 * LANES signed bytes, each extended to a half. */
KQ_INLINE kq_lane load_byte_pairs(const void *from) {
    const int8_t *bytes = from;
    return (uint16_t)bytes[0] | (kq_lane)bytes[1] << 16;
}

/* Adds the products of each lane's two signed halves. */
KQ_INLINE kq_lane add_word_products(kq_lane sum, kq_lane a, kq_lane b) {
    return sum + (kq_lane)((int16_t)a * (int16_t)b) + (kq_lane)((int16_t)(a >> 16) * (int16_t)(b >> 16));
}

/* Adds the products of each lane's four unsigned and four signed bytes to a partial sum. */
KQ_INLINE kq_lane add_byte_products(kq_lane partial, kq_lane codes, kq_lane activations) {
    KQ_UNROLL
    for (int shift = 0; shift < 32; shift += 8) partial += (codes >> shift & 255) * (int8_t)(activations >> shift);
    return partial;
}
