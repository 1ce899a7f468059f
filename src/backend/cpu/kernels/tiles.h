/* The many-token kernels. They take weights that are already unpacked, so formats of one dot_shape share a kernel. */
#pragma once

#include "backend/cpu/kernels/dots.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
#include "backend/cpu/kernels/i8mm.h"
#else
#define add_paired_span add_span
KQ_INLINE void pair_codes(kq_lane (*code)[TILE_PANELS], size_t words, int offset) {
    (void)code, (void)words, (void)offset;
}
KQ_INLINE void unpair_sums(tile_size size, register_tile sums) { (void)size, (void)sums; }
#endif

enum { TILE_ROWS = TILE_PANELS * LANES };

/* A slab of a tile's weights. In a float format `code` has the floats, and nothing else is used. */
typedef struct {
    kq_lane code[SLAB_WORDS][TILE_PANELS];
    kq_lane scale[2 * SLAB_GROUPS][TILE_PANELS]; /* for each span, as span_weights has it */
    kq_lane min[SLAB_GROUPS][TILE_PANELS];       /* wide: those of two spans in each word; narrow: dmin */
    kq_factors factors[TILE_PANELS];             /* wide */
    kq_lane magnitude[PARTIAL_BITS == 16 ? SLAB_WORDS : 1][TILE_PANELS];
} weight_slab;

/* Some tokens' products with some slabs of one tile, or with all of one panel. */
typedef struct {
    const uint8_t *input[MOST_TOKENS]; /* each token's first slab */
    size_t input_step;                 /* bytes to its next */
    size_t words;
    kq_float_lane (*sums)[TILE_PANELS]; /* [token] */

    /* Tile kernels only. */
    const weight_slab *slabs;
    bool first;                        /* the sums start from zero */
    const uint8_t *ahead[TILE_PANELS]; /* the weights that will be unpacked next, which are fetched meanwhile */
    size_t fetched, fetch_step;        /* bytes of them so far, and for each span */
} product_step;

typedef void tile_kernel(product_step *step);

/* Spread through the arithmetic, the fetches hide the time of memory. Fetching a line twice is slow. */
KQ_INLINE void fetch_ahead(const product_step *step, size_t *fetched) {
    size_t at = KQ_ROUND_UP(*fetched, LINE);
    *fetched += step->fetch_step;
    for (; at < *fetched; at += LINE)
        UNROLLED (p, TILE_PANELS) fetch_far(step->ahead[p], at);
}

/* A span's share of the next tile's inputs, which follow these unless the product is grouped. */
KQ_INLINE void fetch_next_inputs(const input_slab *input, size_t index, size_t span) {
    const size_t share = TILE_TOKENS * sizeof *input * span / SLAB_WORDS;
    UNROLLED (line, KQ_DIVIDE_UP(share, LINE)) fetch_near(input + TILE_TOKENS, index * share + line * LINE);
}

KQ_INLINE void add_wide_terms(dot_shape shape, tile_size size, register_tile tile, const weight_slab *slab,
                              const input_slab *const *input, kq_float_lane (*sums)[TILE_PANELS]) {
    unpair_sums(size, tile);
    register_tile mins;
    EACH_SUM (size, t, p) mins[t][p] = kq_lane_of(0);
    const size_t pairs = shape.has_min ? SLAB_WORDS / shape.span / 2 : 0;
    KQ_NO_UNROLL
    for (size_t pair = 0; pair < pairs; pair++)
        EACH_SUM (size, t, p)
            mins[t][p] = add_word_products(mins[t][p], slab->min[pair][p], broadcast(input[t]->wide.sum + 2 * pair));
    EACH_SUM (size, t, p) sums[t][p] += wide_term(shape, slab->factors[p], input[t], tile[t][p], mins[t][p]);
}

KQ_INLINE void multiply_tile(dot_shape shape, size_t tokens, product_step *step) {
    kq_float_lane(*const sums)[TILE_PANELS] = step->sums;
    const tile_size size = {tokens, TILE_PANELS};
    register_tile tile;
    const input_slab *input[MOST_TOKENS];
    UNROLLED (t, tokens) input[t] = (const input_slab *)step->input[t];
    if (step->first)
        EACH_SUM (size, t, p) sums[t][p] = KQ_SPLAT(0);
    size_t fetched = step->fetched;
    const weight_slab *slab = step->slabs;
    for (size_t first = 0; first < step->words; first += SLAB_WORDS, slab++) {
        const size_t spans = (shape.wide ? SLAB_WORDS : KQ_MIN(SLAB_WORDS, step->words - first)) / shape.span;
        EACH_SUM (size, t, p) tile[t][p] = shape.wide ? kq_lane_of(0) : kq_lane_bits(sums[t][p]);
        KQ_NO_UNROLL
        for (size_t i = 0; i < spans; i++) {
            fetch_ahead(step, &fetched);
            fetch_next_inputs(input[0], i, shape.span);
            const span_weights weights = {slab->code[i * shape.span], slab->scale[i], slab->min[i % SLAB_GROUPS],
                                          shape.chain == 1 ? slab->magnitude[i * shape.span] : NULL};
            add_paired_span(shape, size, tile, weights, input, i);
        }
        if (shape.wide) add_wide_terms(shape, size, tile, slab, input, sums);
        else
            EACH_SUM (size, t, p) sums[t][p] = kq_lane_float(tile[t][p]);
        UNROLLED (t, tokens) input[t] = (const input_slab *)((const uint8_t *)input[t] + step->input_step);
    }
    step->fetched = fetched;
}

KQ_INLINE void add_column(tile_size size, kq_float_lane (*terms)[TILE_PANELS], const weight_slab *slab,
                          const float *const *input, size_t column) {
    EACH_SUM (size, t, p) {
        terms[t][p] = kq_fma(kq_lane_float(slab->code[column][p]), broadcast_float(input[t] + column), terms[t][p]);
        PIN(terms[t][p]);
    }
}

KQ_INLINE void multiply_float_tile(size_t tokens, product_step *step) {
    kq_float_lane(*const sums)[TILE_PANELS] = step->sums;
    const tile_size size = {tokens, TILE_PANELS};
    if (step->first)
        EACH_SUM (size, t, p) sums[t][p] = KQ_SPLAT(0);
    const weight_slab *slab = step->slabs;
    for (size_t first = 0, at = 0; first < step->words; first += SLAB_WORDS, slab++, at += step->input_step) {
        kq_float_lane terms[MOST_TOKENS][TILE_PANELS];
        const float *input[MOST_TOKENS];
        UNROLLED (t, tokens) input[t] = (const float *)(step->input[t] + at);
        EACH_SUM (size, t, p) terms[t][p] = KQ_SPLAT(0);
        const size_t words = KQ_MIN(SLAB_WORDS, step->words - first);
        size_t column = 0;
        for (; column + GROUP_WORDS <= words; column += GROUP_WORDS) {
            fetch_ahead(step, &step->fetched);
            UNROLLED (i, GROUP_WORDS) add_column(size, terms, slab, input, column + i);
        }
        for (; column < words; column++) add_column(size, terms, slab, input, column);
        EACH_SUM (size, t, p) sums[t][p] += terms[t][p];
    }
}

typedef struct {
    tile_kernel *full, *ragged;
} tile_kernels;

static void float_tile(product_step *step) { multiply_float_tile(TILE_TOKENS, step); }
static void short_float_tile(product_step *step) { multiply_float_tile(SHORT_TILE_TOKENS, step); }

/* Every shape has kernels here, and the compiler keeps those that a format asks for. */
#if defined(HALF_PARTIALS)
#define EACH_CHAIN(X, wide, min) \
    X(wide, min, 8, 8) X(wide, min, 8, 4) X(wide, min, 8, 2) X(wide, min, 8, 1) X(wide, min, 4, 4) X(wide, min, 4, 2)
#else
#define EACH_CHAIN(X, wide, min) X(wide, min, 8, 8) X(wide, min, 4, 4)
#endif
#define EACH_SHAPE(X) EACH_CHAIN(X, 0, 0) EACH_CHAIN(X, 0, 1) EACH_CHAIN(X, 1, 0) EACH_CHAIN(X, 1, 1)

#define TILE_NAME(size, wide, min, span, chain) size##_tile_##wide##_##min##_##span##_##chain
#define DEFINE_TILES(wide, min, span, chain)                                         \
    static void TILE_NAME(full, wide, min, span, chain)(product_step * step) {       \
        multiply_tile((dot_shape){wide, min, span, chain}, TILE_TOKENS, step);       \
    }                                                                                \
    static void TILE_NAME(short, wide, min, span, chain)(product_step * step) {      \
        multiply_tile((dot_shape){wide, min, span, chain}, SHORT_TILE_TOKENS, step); \
    }
EACH_SHAPE(DEFINE_TILES)

KQ_INLINE tile_kernels tiles_for(dot_shape shape) {
#define RETURN_IF_IT_IS(w, m, s, c)                                                           \
    if (shape.wide == (w) && shape.has_min == (m) && shape.span == (s) && shape.chain == (c)) \
        return (tile_kernels){TILE_NAME(full, w, m, s, c), TILE_NAME(short, w, m, s, c)};
    EACH_SHAPE(RETURN_IF_IT_IS)
    return (tile_kernels){NULL, NULL};
}
