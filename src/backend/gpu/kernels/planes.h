/* Folding a wide format's integer scales into its codes, so that a tensor core sums a whole block.
 *
 * scale * (code - offset) seldom fits a byte, so it becomes radix * high + low, with a product for each of the two
 * planes. The cheapest exact way follows from the format's traits. */
#pragma once

#include "backend/gpu/kernels/tile.h"

typedef enum {
    KQ_PLANES_ONE,           /* the products fit a signed byte */
    KQ_PLANES_NEGATED,       /* their negatives do */
    KQ_PLANES_DIGITS,        /* the scale is split into octal digits; all is unsigned */
    KQ_PLANES_SIGNED_DIGITS, /* the same with digits from -3 to 4 */
    KQ_PLANES_BYTES,         /* 16-bit products are split into bytes */
} kq_planes;

KQ_INLINE bool kq_products_fit(const kq_format *format, int low_scale, int high_scale) {
    const int low = -format->offset, high = format->max_code - format->offset;
    return KQ_MAX(low * low_scale, high * high_scale) <= 127 && KQ_MIN(low * high_scale, high * low_scale) >= -128;
}

KQ_INLINE kq_planes kq_planes_of(const kq_format *format) {
    if (kq_products_fit(format, format->min_scale, format->max_scale)) return KQ_PLANES_ONE;
    if (kq_products_fit(format, -format->max_scale, -format->min_scale)) return KQ_PLANES_NEGATED;
    if (format->min_scale < 0 || format->max_scale > 63) return KQ_PLANES_BYTES;
    if (!format->offset && format->max_code * 7 <= 255) return KQ_PLANES_DIGITS;
    if (kq_products_fit(format, -3, KQ_MAX(4, (format->max_scale + 3) / 8))) return KQ_PLANES_SIGNED_DIGITS;
    return KQ_PLANES_BYTES;
}

KQ_INLINE bool kq_has_high_plane(const kq_format *format) { return kq_planes_of(format) > KQ_PLANES_NEGATED; }

/* Signed planes come out 128 too high. They may stay `raised`, which spares an instruction for each word, if the dot is
 * then lowered by kq_raised_by times the sum of all activations. */
KQ_INLINE bool kq_high_plane_signed(const kq_format *format) { return kq_planes_of(format) != KQ_PLANES_DIGITS; }
KQ_INLINE bool kq_low_plane_signed(const kq_format *format) {
    return kq_planes_of(format) != KQ_PLANES_DIGITS && kq_planes_of(format) != KQ_PLANES_BYTES;
}

/* The block's dot from the planes' sums. */
KQ_INLINE int kq_join_planes(const kq_format *format, uint32_t high, uint32_t low) {
    const kq_planes planes = kq_planes_of(format);
    if (!kq_has_high_plane(format)) return (int)(planes == KQ_PLANES_NEGATED ? -low : low);
    return (int)(high * (planes == KQ_PLANES_BYTES ? 256 : 8) + low);
}

KQ_INLINE uint32_t kq_raised_by(const kq_format *format) {
    return format->offset ? (uint32_t)kq_join_planes(format, 128, kq_low_plane_signed(format) ? 128 : 0) : 0;
}

/* One multiplication scales four codes: the bias keeps each byte from borrowing from the next. */
KQ_INLINE uint32_t kq_scale_bytes(uint32_t codes, int offset, int scale, uint32_t lowering) {
    if (!offset) return codes * scale;
    uint32_t bias = KQ_EACH_BYTE(128 - offset * scale);
#ifdef __CUDACC__
    asm("" : "+r"(bias)); /* or the compiler takes the offset from each word first */
#endif
    return (codes * scale + bias) ^ lowering;
}

KQ_INLINE void kq_split_word(const kq_format *format, uint32_t codes, int scale, bool raised, uint32_t *high,
                             uint32_t *low) {
    const uint32_t lowering = raised ? 0 : KQ_EACH_BYTE(128);
    const kq_planes planes = kq_planes_of(format);
    if (planes == KQ_PLANES_BYTES) {
        const uint32_t bias = (0x8000u - format->offset * scale) * 0x10001u;
        const uint32_t even = (codes & 0x00ff00ff) * scale + bias, odd = kq_permute(codes, 0, 0x4341) * scale + bias;
        *low = kq_permute(even, odd, 0x6240);
        *high = kq_permute(even, odd, 0x7351) ^ lowering;
    } else if (kq_has_high_plane(format)) {
        const int digit = planes == KQ_PLANES_DIGITS ? scale >> 3 : (scale + 3) >> 3;
        *high = kq_scale_bytes(codes, format->offset, digit, lowering);
        *low =
            kq_scale_bytes(codes, format->offset, planes == KQ_PLANES_DIGITS ? scale & 7 : scale - 8 * digit, lowering);
    } else {
        *high = 0;
        *low = kq_scale_bytes(codes, format->offset, planes == KQ_PLANES_NEGATED ? -scale : scale, lowering);
    }
}

/* The A operands of product `quarter` of the four that a lane's group takes. */
KQ_INLINE void kq_split_planes(const kq_format *format, const kq_decoded decoded[2], int quarter, bool raised,
                               uint32_t high[4], uint32_t low[4]) {
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        kq_split_word(format, decoded[i % 2].code[2 * quarter + i / 2], decoded[i % 2].scale[quarter / 2], raised,
                      high + i, low + i);
}

/* kq_split_planes for a format of few levels, which are scaled and split before they are looked up. */
KQ_INLINE void kq_look_up_planes(const kq_codec *codec, const kq_decoded decoded[2], int quarter, bool raised,
                                 uint32_t high[4], uint32_t low[4]) {
    KQ_UNROLL
    for (int row = 0; row < 2; row++) {
        uint32_t tables[2][2];
        KQ_UNROLL
        for (int i = 0; i < 2; i++)
            kq_split_word(&codec->format, codec->levels.word[i], decoded[row].scale[quarter / 2], raised, tables[0] + i,
                          tables[1] + i);
        KQ_UNROLL
        for (int half = 0; half < 2; half++) {
            high[2 * half + row] = kq_select_interleaved(tables[0], decoded[row].nibbles[quarter], half);
            low[2 * half + row] = kq_select_interleaved(tables[1], decoded[row].nibbles[quarter], half);
        }
    }
}

/* Two registers of the A operand that multiplies the activations' sums. */
KQ_INLINE void kq_min_operands(const kq_decoded decoded[2], uint32_t mins[2]) {
    KQ_UNROLL
    for (int row = 0; row < 2; row++) mins[row] = kq_small_halves(decoded[row].min[0] | decoded[row].min[1] << 16);
}
