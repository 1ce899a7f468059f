/* The arithmetic of a product: decoded codes, one weight row in each lane, times broadcast activations. The few-token
 * kernels and the tile kernels are both made of these steps.
 *
 * Codes stay unsigned. The quantizer stores -offset * sum(activations) for each chain of words, and that seeds the
 * chain's partial sum, so an offset costs no multiplication. Where partial sums have 16 bits they may wrap around on
 * the way, and chains are short enough that the result fits. */
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "format/activation.h"
#include "format/codec.h"

enum {
    SLAB_WORDS = 64,
    SLAB_GROUPS = KQ_WIDE_BLOCK / KQ_GROUP,
    GROUP_WORDS = KQ_GROUP / 4,
    LEAST_SEEDED_CHAIN = PARTIAL_BITS == 16 ? 2 : 4,
    MOST_TOKENS = KQ_MAX(TILE_TOKENS, FEW_TOKENS),
};

/* 256 quantized activations. */
typedef struct {
    _Alignas(LINE) uint32_t code[SLAB_WORDS];
    union {
        struct {
            int16_t sum[2 * SLAB_GROUPS]; /* for each span, if the format has mins */
            float d;
        } wide;
        struct {
            float d[SLAB_GROUPS], sum[SLAB_GROUPS];
        } narrow;
    };
    uint32_t seed[SLAB_WORDS / LEAST_SEEDED_CHAIN];
} input_slab;

/* All that the arithmetic needs to know of a quantized format. */
typedef struct {
    bool wide, has_min;
    size_t span;  /* words that share a scale (wide) or a term (narrow): 4 or 8 */
    size_t chain; /* words in a partial sum. With 1, a tier multiplies signed codes */
} dot_shape;

KQ_INLINE dot_shape shape_of(const kq_format *format) {
    const bool wide = format->family == KQ_FAMILY_WIDE;
    const size_t span = (size_t)(wide ? format->scale_span : format->term_span) / 4;
    const int largest = 127 * KQ_MAX(format->offset, format->max_code - format->offset); /* of the products */
    const int fitting = PARTIAL_BITS == 32 ? INT32_MAX / (4 * largest) : INT16_MAX / (2 * largest);
    const size_t longest = fitting >= 8 ? 8 : fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
    const size_t chain = KQ_MIN(span, longest);
    return (dot_shape){wide, format->has_min, span, chain};
}

/* No format has both mins and an offset. */
KQ_INLINE bool is_seeded(dot_shape shape) { return !shape.has_min && shape.chain > 1; }

#ifdef HALF_PARTIALS
KQ_INLINE kq_lane whole_sum(kq_lane partial) { return add_word_products(kq_lane_of(0), partial, kq_lane_of(0x10001)); }
KQ_INLINE kq_lane scale_operand(kq_signed_lane scale) { return ((kq_lane)scale & 0xffff) | (kq_lane)scale << 16; }
KQ_INLINE kq_lane add_scaled(kq_lane sum, kq_lane partial, kq_lane scale) {
    return add_word_products(sum, partial, scale);
}
#else
KQ_INLINE kq_lane add_partials(kq_lane a, kq_lane b) { return a + b; }
KQ_INLINE kq_lane negate_partial(kq_lane x) { return -x; }
KQ_INLINE kq_lane byte_magnitudes(kq_lane x) { return x; } /* never used: no chain is so short */
KQ_INLINE kq_lane whole_sum(kq_lane partial) { return partial; }
KQ_INLINE kq_lane scale_operand(kq_signed_lane scale) { return (kq_lane)scale; }
KQ_INLINE kq_lane add_scaled(kq_lane sum, kq_lane partial, kq_lane scale) { return sum + partial * scale; }
#endif

/* Whether the dots get this format's codes as signed bytes, less their offset. */
KQ_INLINE bool is_centered(const kq_format *format) {
    return format->max_code > LARGEST_CODE || shape_of(format).chain == 1;
}

/* The offset that is still in the codes then. */
KQ_INLINE int remaining_offset(const kq_format *format) { return is_centered(format) ? 0 : format->offset; }

KQ_INLINE kq_lane without_offset(kq_lane codes, int offset) {
    typedef uint8_t bytes __attribute__((vector_size(LANE_BYTES)));
    return (kq_lane)((bytes)codes - (uint8_t)offset);
}

/* Operands of one span of `panels` panels, each array with the panel as its last index. */
typedef struct {
    const kq_lane *code;
    const kq_lane *scale;     /* a wide format's scale_operand, or the bits of a narrow one's d */
    const kq_lane *dmin;      /* narrow */
    const kq_lane *magnitude; /* of each code, in chains of 1 */
} span_weights;

KQ_INLINE kq_lane extend_chain(dot_shape shape, kq_lane partial, span_weights weights, size_t at, const uint32_t *words,
                               size_t index) {
    (void)shape;
    const kq_lane codes = weights.code[at];
#ifdef HALF_PARTIALS
    if (shape.chain == 1) return signed_byte_products(codes, weights.magnitude[at], broadcast(words + index));
#endif
#ifdef INDEXED_PRODUCTS
    return add_indexed_products(partial, codes, words, index);
#else
    return add_byte_products(partial, codes, broadcast(words + index));
#endif
}

/* Sums: integers within a wide block, and a narrow format's floats. */
typedef kq_lane register_tile[MOST_TOKENS][TILE_PANELS];

/* The part of a register_tile in use. It is passed by value, so that loops unroll early enough for GCC to keep the
 * sums in registers. */
typedef struct {
    size_t tokens, panels;
} tile_size;

#define EACH_SUM(size, t, p)    \
    UNROLLED (t, (size).tokens) \
        UNROLLED (p, (size).panels)

KQ_INLINE kq_float_lane narrow_term(dot_shape shape, kq_lane d, kq_lane dmin, const input_slab *input, size_t group,
                                    kq_lane dot) {
    const kq_float_lane input_d = broadcast_float(input->narrow.d + group);
    if (!shape.has_min) return kq_term(kq_lane_float(d), input_d, to_floats(dot));
    return kq_narrow_term_with_min(kq_lane_float(d), kq_lane_float(dmin), input_d, to_floats(dot),
                                   broadcast_float(input->narrow.sum + group));
}

KQ_INLINE void add_narrow_terms(dot_shape shape, tile_size size, register_tile tile, span_weights weights,
                                const input_slab *const *input, size_t group, register_tile dots) {
    EACH_SUM (size, t, p)
        tile[t][p] = kq_lane_bits(kq_lane_float(tile[t][p]) +
                                  narrow_term(shape, weights.scale[p], weights.dmin[p], input[t], group, dots[t][p]));
}

/* Adds span `index` of a slab. */
KQ_INLINE void add_span(dot_shape shape, tile_size size, register_tile tile, span_weights weights,
                        const input_slab *const *input, size_t index) {
    /* A short chain is done in one go, so that its partial sum holds no register. */
    const size_t burst = shape.chain <= 2 ? shape.chain : 1;
    register_tile partial, dots;
    EACH_SUM (size, t, p) partial[t][p] = dots[t][p] = kq_lane_of(0);
    UNROLLED (step, shape.span / burst) {
        const size_t word = step * burst;
        const bool starts = word % shape.chain == 0, ends = (word + burst) % shape.chain == 0;
        EACH_SUM (size, t, p) {
            const uint32_t *seed = input[t]->seed + index * (shape.span / shape.chain) + word / shape.chain;
            const uint32_t *activations = input[t]->code + index * shape.span;
            if (starts) partial[t][p] = is_seeded(shape) ? broadcast(seed) : kq_lane_of(0);
            UNROLLED (i, burst)
                partial[t][p] =
                    extend_chain(shape, partial[t][p], weights, (word + i) * size.panels + p, activations, word + i);
            PIN(partial[t][p]);
            if (!ends) continue;
            kq_lane *total = shape.wide ? &tile[t][p] : &dots[t][p];
            *total =
                shape.wide ? add_scaled(*total, partial[t][p], weights.scale[p]) : *total + whole_sum(partial[t][p]);
            if (burst == shape.chain) PIN(*total);
        }
    }
    if (!shape.wide) add_narrow_terms(shape, size, tile, weights, input, index * shape.span / GROUP_WORDS, dots);
}

KQ_INLINE kq_float_lane wide_term(dot_shape shape, kq_factors factors, const input_slab *input, kq_lane dot,
                                  kq_lane mins) {
    const kq_float_lane input_d = broadcast_float(&input->wide.d);
    return shape.has_min ? kq_wide_term_with_min(factors.d, factors.dmin, input_d, to_floats(dot), to_floats(mins))
                         : kq_term(factors.d, input_d, to_floats(dot));
}
