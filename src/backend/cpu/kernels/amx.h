/* Many tokens times one unpacked slab of a tile, on AMX.
 *
 * A step multiplies two tiles of 16 tokens by two tiles of weights. In a wide format the scales go into the codes,
 * which become 16-bit numbers, and the two tiles are a panel's low bytes and its high ones: a whole block is then one
 * integer sum. In a narrow format they are the two panels, and each span is summed alone. Either way the vector unit
 * makes the terms of one step while the tile unit does the next. */
#pragma once

#include KQ_AMX_HEADER
#include "backend/cpu/kernels/strip.h"

enum {
    AMX_ROWS = 16,
    AMX_TOKENS = 2 * AMX_ROWS,
    WIDE_PASSES = SLAB_WORDS / AMX_ROWS,
};

/* The tile registers. The sums are [weights][tokens]. */
enum { SUMS = 0, INPUTS = 4, WEIGHTS = 6, AMX_TILES = 8 };

typedef struct {
    kq_lane planes[TILE_PANELS][2][SLAB_WORDS];
    kq_lane dots[2][AMX_TOKENS];
    input_slab gathered[KQ_ITEM_TOKENS + KQ_INPUT_OVERHANG];
} amx_scratch;

_Static_assert(sizeof(product_scratch) + sizeof(amx_scratch) <= KQ_SCRATCH_BYTES, "scratch is too small");
_Static_assert((int)AMX_TOKENS <= KQ_INPUT_OVERHANG && TILE_PANELS == 2, "the tiles do not fit");

typedef struct {
    _Alignas(LINE) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} amx_config;

KQ_INLINE bool suits_amx(const kq_format *format, size_t tokens) {
    return format->family != KQ_FAMILY_FLOAT && tokens >= AMX_LEAST_TOKENS(format->family);
}

static void configure_amx(dot_shape shape) {
    const size_t words = shape.wide ? AMX_ROWS : shape.span;
    amx_config config = {1};
    for (size_t tile = 0; tile < AMX_TILES; tile++) {
        config.row_bytes[tile] = tile >= INPUTS && tile < WEIGHTS ? (uint16_t)(4 * words) : LANE_BYTES;
        config.rows[tile] = tile >= WEIGHTS ? (uint8_t)words : AMX_ROWS;
    }
    AMX_CONFIGURE(&config);
}

/* scale * (code - offset) = 256 * high + low. */
static void fold_scales(const weight_slab *slab, size_t span, int offset, amx_scratch *scratch) {
    const kq_lane low_bytes = kq_lane_of(0x00ff00ff), offsets = kq_lane_of((uint32_t)offset * 0x01010101u);
    for (size_t word = 0; word < SLAB_WORDS; word += span)
        UNROLLED (p, TILE_PANELS) {
            const kq_lane byte = slab->scale[word / span][p] & 255, scale = byte | byte << 16;
            const __m512i shift = _mm512_maddubs_epi16((__m512i)offsets, (__m512i)scale);
            for (size_t i = word; i < word + span; i++) {
                const __m512i codes = (__m512i)slab->code[i][p];
                const kq_lane even = (kq_lane)_mm512_sub_epi16(_mm512_maddubs_epi16(codes, (__m512i)scale), shift);
                const kq_lane odd =
                    (kq_lane)_mm512_sub_epi16(_mm512_maddubs_epi16(codes, (__m512i)(scale << 8)), shift);
                scratch->planes[p][0][i] = (even & low_bytes) | (odd << 8 & ~low_bytes);
                scratch->planes[p][1][i] = (even >> 8 & low_bytes) | (odd & ~low_bytes);
            }
        }
}

static void remove_offset(const weight_slab *slab, size_t words, int offset, amx_scratch *scratch) {
    for (size_t i = 0; i < words; i++)
        UNROLLED (p, TILE_PANELS) scratch->planes[p][0][i] = without_offset(slab->code[i][p], offset);
}

/* Up to AMX_TOKENS tokens of the strip, and a panel (wide) or a span (narrow). */
typedef struct {
    size_t token, tokens, part;
} amx_step;

typedef struct {
    const input_slab *inputs;
    const weight_slab *slab;
    kq_float_lane (*sums)[TILE_PANELS];
    amx_scratch *scratch;
} amx_operands;

/* Tokens past the step's last are multiplied too, and ignored. */
KQ_INLINE void multiply_tiles(bool low_first, const uint32_t *codes, size_t tokens, const kq_lane *first,
                              const kq_lane *second) {
    AMX_LOAD(INPUTS, codes, sizeof(input_slab));
    AMX_LOAD(WEIGHTS, first, LANE_BYTES);
    if (low_first) AMX_DOT_UNSIGNED(SUMS, INPUTS, WEIGHTS);
    else AMX_DOT_SIGNED(SUMS, INPUTS, WEIGHTS);
    AMX_LOAD(WEIGHTS + 1, second, LANE_BYTES);
    AMX_DOT_SIGNED(SUMS + 2, INPUTS, WEIGHTS + 1);
    if (tokens <= AMX_ROWS) return;
    AMX_LOAD(INPUTS + 1, (const uint8_t *)codes + AMX_ROWS * sizeof(input_slab), sizeof(input_slab));
    if (low_first) AMX_DOT_UNSIGNED(SUMS + 1, INPUTS + 1, WEIGHTS);
    else AMX_DOT_SIGNED(SUMS + 1, INPUTS + 1, WEIGHTS);
    AMX_DOT_SIGNED(SUMS + 3, INPUTS + 1, WEIGHTS + 1);
}

KQ_INLINE void take_dots(size_t tokens, amx_scratch *scratch) {
    AMX_STORE(SUMS, scratch->dots[0], LANE_BYTES);
    AMX_ZERO(SUMS);
    AMX_STORE(SUMS + 2, scratch->dots[1], LANE_BYTES);
    AMX_ZERO(SUMS + 2);
    if (tokens <= AMX_ROWS) return;
    AMX_STORE(SUMS + 1, scratch->dots[0] + AMX_ROWS, LANE_BYTES);
    AMX_ZERO(SUMS + 1);
    AMX_STORE(SUMS + 3, scratch->dots[1] + AMX_ROWS, LANE_BYTES);
    AMX_ZERO(SUMS + 3);
}

/* The terms of a step's tokens from `first` to `end`, once its dots are taken. */
KQ_INLINE void add_step_terms(dot_shape shape, amx_operands at, amx_step step, size_t first, size_t end) {
    const size_t pairs = shape.wide && shape.has_min ? SLAB_WORDS / shape.span / 2 : 0, part = step.part;
    const kq_factors factors = at.slab->factors[shape.wide ? part : 0];
    kq_lane min[SLAB_GROUPS], d[TILE_PANELS], dmin[TILE_PANELS];
    UNROLLED (pair, pairs) min[pair] = at.slab->min[pair][part];
    UNROLLED (p, TILE_PANELS) d[p] = at.slab->scale[part][p], dmin[p] = at.slab->min[part % SLAB_GROUPS][p];
    for (size_t t = first; t < KQ_MIN(end, step.tokens); t++) {
        const input_slab *input = at.inputs + step.token + t;
        kq_float_lane *sums = at.sums[step.token + t];
        if (shape.wide) {
            kq_lane mins = kq_lane_of(0);
            UNROLLED (pair, pairs) mins = add_word_products(mins, min[pair], broadcast(input->wide.sum + 2 * pair));
            sums[part] +=
                wide_term(shape, factors, input, at.scratch->dots[0][t] + (at.scratch->dots[1][t] << 8), mins);
        } else {
            UNROLLED (p, TILE_PANELS)
                sums[p] +=
                    narrow_term(shape, d[p], dmin[p], input, part * shape.span / GROUP_WORDS, at.scratch->dots[p][t]);
        }
    }
}

/* Starts a step, with the terms of the one before it in between. */
KQ_INLINE void overlap_steps(dot_shape shape, amx_operands at, amx_step before, amx_step step, product_step *fetches) {
    const size_t passes = shape.wide ? WIDE_PASSES : 1, share = AMX_TOKENS / passes;
    KQ_NO_UNROLL
    for (size_t pass = 0; pass < passes; pass++) {
        const size_t word = shape.wide ? pass * AMX_ROWS : step.part * shape.span;
        const kq_lane *first = at.scratch->planes[shape.wide ? step.part : 0][0] + word;
        const kq_lane *second = (shape.wide ? at.scratch->planes[step.part][1] : at.scratch->planes[1][0]) + word;
        multiply_tiles(shape.wide, at.inputs[step.token].code + word, step.tokens, first, second);
        fetch_ahead(fetches, &fetches->fetched);
        add_step_terms(shape, at, before, pass * share, (pass + 1) * share);
    }
    take_dots(step.tokens, at.scratch);
}

KQ_INLINE void run_steps(dot_shape shape, amx_operands at, const strip *s, size_t tile, bool completes,
                         product_step *chunk) {
    const size_t parts = shape.wide ? TILE_PANELS : chunk->words / shape.span;
    amx_step before = {0};
    for (size_t token = 0; token < s->tokens; token += AMX_TOKENS) {
        const size_t tokens = KQ_MIN(AMX_TOKENS, s->tokens - token);
        if (chunk->first) memset(at.sums + token, 0, tokens * sizeof *at.sums);
        if (completes) fetch_outputs(s, tile, token, tokens);
        for (amx_step step = {token, tokens, 0}; step.part < parts; before = step, step.part++) {
            overlap_steps(shape, at, before, step, chunk);
            if (completes && step.part == 0) store_results(s, tile, before.token, before.tokens);
        }
    }
    add_step_terms(shape, at, before, 0, AMX_TOKENS);
    if (completes) store_results(s, tile, before.token, before.tokens);
}

/* The first tile of a grouped product gathers the inputs, since a tile's rows are evenly spaced. */
static const input_slab *spaced_inputs(const strip *s, const matrix *m, size_t tile, size_t word,
                                       amx_scratch *scratch) {
    const input_slab *all = (const input_slab *)m->form->slabs + word / SLAB_WORDS * s->job->inputs;
    if (!s->job->op->expert_ids) return all + s->input_rows[0];
    for (size_t token = 0; tile == 0 && token < s->tokens; token++)
        scratch->gathered[token] = all[s->input_rows[token]];
    return scratch->gathered;
}

static void multiply_amx_chunk(const strip *s, const matrix *m, size_t tile, size_t word, product_step *chunk) {
    const kq_format *format = m->form->format;
    const dot_shape shape = shape_of(format);
    amx_scratch *scratch = (amx_scratch *)(s->scratch + 1);
    const amx_operands at = {spaced_inputs(s, m, tile, word, scratch), chunk->slabs, m->sums[tile], scratch};
    const bool completes = m->last && word + chunk->words == m->words;
    if (shape.wide) fold_scales(at.slab, shape.span, format->offset, scratch);
    else remove_offset(at.slab, chunk->words, format->offset, scratch);
    UNROLLED (wide, 2)
        UNROLLED (has_min, 2)
            UNROLLED (halves, 2) {
                const dot_shape constant = {wide, has_min, GROUP_WORDS >> halves};
                if (shape.wide == wide && shape.has_min == has_min && shape.span == constant.span)
                    run_steps(constant, at, s, tile, completes, chunk);
            }
}
