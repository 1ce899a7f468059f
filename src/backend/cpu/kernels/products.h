/* An item of a matmul: a strip of one product's rows times a set of tokens, with its ending. Also embedding rows. */
#pragma once

#include "backend/cpu/kernels/panels.h"

enum {
    CHUNK_SLABS = 2, /* unpacked at once: they stay in the first-level cache */
    STRIP_TILES = KQ_ITEM_ROWS / TILE_ROWS,
    MOST_DECODED_TOKENS = FEW_TOKENS > 1 ? FEW_TOKENS : 0,
};

typedef kq_float_lane tile_sums[KQ_ITEM_TOKENS + MOST_TOKENS][TILE_PANELS];

typedef struct {
    weight_slab slabs[CHUNK_SLABS];
    tile_sums weight[STRIP_TILES], gate[STRIP_TILES];
} product_scratch;

_Static_assert(sizeof(product_scratch) <= KQ_SCRATCH_BYTES, "scratch is too small");
_Static_assert(KQ_ITEM_TOKENS % TILE_TOKENS == 0, "sets are whole tiles");

typedef struct {
    const kq_matmul_job *job;
    const kq_product *product;
    size_t expert, first_row, rows, tokens;
    const int32_t *input_rows, *output_rows;
    product_scratch *scratch;
} strip;

/* One of a strip's two matrices. */
typedef struct {
    format_kernels kernels;
    const uint8_t *data, *following; /* the strip's first panel, and the one that this thread will likely read next */
    size_t row_bytes, words;
    size_t slab_bytes; /* of a row */
    const kq_input_form *form;
    tile_sums *sums;
    bool last; /* its sums complete the results */
} matrix;

static matrix open_matrix(const kq_weight *weight, size_t expert, size_t row) {
    const kq_format *format = weight->format;
    return (matrix){kernels_for(format), kq_panel(weight, expert, row),
                    .row_bytes = kq_row_bytes(format, weight->columns),
                    .words = (size_t)weight->columns / (format->family == KQ_FAMILY_FLOAT ? 1 : 4),
                    .slab_bytes = kq_row_bytes(format, kq_slab_columns(format))};
}

/* The panel at `row` of `rows`, from word `word` on. */
KQ_INLINE panel panel_at(const matrix *m, size_t rows, size_t row, size_t word) {
    const size_t width = KQ_MIN(LANES, rows - row);
    return (panel){m->data + row * m->row_bytes + word / SLAB_WORDS * m->slab_bytes * width, width};
}

KQ_INLINE float *output_at(const strip *s, size_t token, size_t row) {
    return kq_row(s->product->output, (size_t)s->output_rows[token]) + s->first_row + row;
}

static void store_results(const strip *s, size_t tile, size_t first_token, size_t tokens) {
    const kq_product *product = s->product;
    const size_t row = tile * TILE_ROWS, rows = KQ_MIN(TILE_ROWS, s->rows - row);
    const float *bias = product->bias ? (const float *)product->bias->data + s->first_row + row : NULL;
    const bool gated = product->gate, add = product->add;
    for (size_t token = first_token; token < first_token + tokens; token++) {
        float *output = output_at(s, token, row);
        UNROLLED (p, TILE_PANELS) {
            const size_t at = p * LANES;
            if (at >= rows) continue;
            kq_float_lane result = s->scratch->weight[tile][token][p];
            if (bias) result += load_some(bias + at, rows - at);
            if (gated) result = kq_silu(s->scratch->gate[tile][token][p]) * result;
            if (add) result = load_some(output + at, rows - at) + result;
            store_some(output + at, rows - at, result);
        }
    }
}

/* A kernel's spare tokens repeat the set's last. */
KQ_INLINE void aim(product_step *step, const strip *s, const matrix *m, size_t tile, size_t token, size_t word) {
    const uint8_t *slabs = m->form->slabs + word / SLAB_WORDS * step->input_step;
    UNROLLED (t, MOST_TOKENS)
        step->input[t] = slabs + s->input_rows[KQ_MIN(token + t, s->tokens - 1)] * m->form->slab_bytes;
    step->sums = m->sums[tile] + token;
}

static void multiply_few(const strip *s, const matrix *m) {
    product_step step = {.input_step = m->form->slab_bytes * s->job->inputs, .words = m->words};
    for (size_t row = 0; row < s->rows; row += LANES)
        for (size_t token = 0; token < s->tokens; token += FEW_TOKENS) {
            aim(&step, s, m, row / TILE_ROWS, token, 0);
            panel_kernel *kernel = s->tokens - token == 1 ? m->kernels.one : m->kernels.few;
            kernel(panel_at(m, s->rows, row, 0), row / LANES % TILE_PANELS, &step);
        }
    for (size_t tile = 0; m->last && tile * TILE_ROWS < s->rows; tile++) store_results(s, tile, 0, s->tokens);
}

/* The chunk after this one: the next tile, or the first tile's next words, or another strip. */
KQ_INLINE const uint8_t *next_chunk(const strip *s, const matrix *m, size_t row, size_t word) {
    if (row + TILE_ROWS < s->rows) return panel_at(m, s->rows, row + TILE_ROWS, word).data;
    word += (size_t)CHUNK_SLABS * SLAB_WORDS;
    return word < m->words ? panel_at(m, s->rows, 0, word).data : m->following;
}

/* Full tiles, and as many short ones at the end as waste the fewest tokens. */
KQ_INLINE size_t tile_tokens(size_t left) {
    const size_t tiles = KQ_DIVIDE_UP(left, TILE_TOKENS);
    return left <= tiles * SHORT_TILE_TOKENS ? SHORT_TILE_TOKENS : TILE_TOKENS;
}

static void multiply_chunk(const strip *s, const matrix *m, size_t tile, size_t word, product_step *step) {
    const bool completes = m->last && word + step->words == m->words;
    for (size_t token = 0, count; token < s->tokens; token += count) {
        const bool full = tile_tokens(s->tokens - token) == TILE_TOKENS;
        count = KQ_MIN(full ? TILE_TOKENS : SHORT_TILE_TOKENS, s->tokens - token);
        aim(step, s, m, tile, token, word);
        for (size_t t = 0; completes && t < count; t++)
            UNROLLED (line, KQ_DIVIDE_UP(TILE_ROWS * sizeof(float), LINE))
                fetch_near(output_at(s, token + t, tile * TILE_ROWS), line * LINE);
        (full ? m->kernels.tiles.full : m->kernels.tiles.ragged)(step);
        if (completes) store_results(s, tile, token, count);
    }
}

/* The inputs of one chunk of words stay in the second-level cache while every tile of the strip meets them. */
static void multiply_many(const strip *s, const matrix *m) {
    const kq_format *format = m->form->format;
    const size_t span = format->family == KQ_FAMILY_FLOAT ? GROUP_WORDS : shape_of(format).span;
    const size_t spans = KQ_DIVIDE_UP(s->tokens, TILE_TOKENS) * SLAB_WORDS / span;
    product_step step = {.input_step = m->form->slab_bytes * s->job->inputs,
                         .slabs = s->scratch->slabs,
                         .fetch_step =
                             KQ_MIN(KQ_DIVIDE_UP(m->slab_bytes * LANES, spans), (size_t)LINES_PER_FETCH * LINE)};
    /* What too few tokens leave no time to fetch, for each slab of a panel. */
    const size_t early = m->slab_bytes * LANES - KQ_MIN(m->slab_bytes * LANES, spans * step.fetch_step);
    for (size_t word = 0; word < m->words; word += step.words) {
        step.words = KQ_MIN((size_t)CHUNK_SLABS * SLAB_WORDS, m->words - word);
        step.first = word == 0;
        for (size_t row = 0; row < s->rows; row += TILE_ROWS) {
            UNROLLED (p, TILE_PANELS) step.ahead[p] = next_chunk(s, m, row, word) + p * LANES * m->row_bytes;
            step.fetched = 0;
            for (size_t at = 0; at < step.words; at += SLAB_WORDS, step.fetched += early)
                for (size_t p = 0; p < TILE_PANELS && row + p * LANES < s->rows; p++) {
                    for (size_t byte = 0; byte < early; byte += LINE) fetch_far(step.ahead[p], step.fetched + byte);
                    m->kernels.unpack(panel_at(m, s->rows, row + p * LANES, word + at), p,
                                      KQ_MIN(SLAB_WORDS, step.words - at), s->scratch->slabs + at / SLAB_WORDS);
                }
            multiply_chunk(s, m, row / TILE_ROWS, word, &step);
        }
    }
}

static void multiply_matrix(const strip *s, const kq_weight *weight, tile_sums *sums, bool last,
                            const uint8_t *following) {
    matrix m = open_matrix(weight, s->expert, s->first_row);
    m.form = kq_find_form(s->job, weight->format);
    m.sums = sums;
    m.last = last;
    m.following = following;
    if (s->tokens <= KQ_MAX(MOST_DECODED_TOKENS, 1)) multiply_few(s, &m);
    else multiply_many(s, &m);
}

static void multiply(const void *argument, int item, void *scratch) {
    const kq_matmul_job *job = argument;
    const kq_row_set set = job->sets[item / job->strips];
    const kq_product *product = job->op->products;
    size_t row = (size_t)(item % job->strips) * job->strip_rows;
    while (row >= (size_t)product->weight->rows)
        row -= KQ_ROUND_UP((size_t)product->weight->rows, job->strip_rows), product++;
    const strip s = {job,
                     product,
                     (size_t)set.expert,
                     row,
                     KQ_MIN((size_t)job->strip_rows, product->weight->rows - row),
                     (size_t)set.count,
                     job->input_rows + set.first,
                     job->output_rows + set.first,
                     scratch};
    const uint8_t *next_strip = kq_panel(product->weight, s.expert, row + s.rows);
    multiply_matrix(&s, product->weight, s.scratch->weight, !product->gate,
                    product->gate ? kq_panel(product->gate, s.expert, row) : next_strip);
    if (product->gate) multiply_matrix(&s, product->gate, s.scratch->gate, true, next_strip);
}

KQ_INLINE uint32_t lane_at(const void *vector, size_t lane) { return kq_load32((const uint8_t *)vector + 4 * lane); }

/* One row of an unpacked slab, as kq_decode_row gives it. */
static void decode_lane(const kq_format *format, const weight_slab *slab, size_t lane, size_t words, float *output) {
    const dot_shape shape = shape_of(format);
    for (size_t span = 0; span < words / shape.span; span++) {
        const uint32_t scale = lane_at(slab->scale[span], lane);
        float step = kq_float_of(scale), base = 0;
        if (shape.wide) step = kq_float_of(lane_at(&slab->factors[0].d, lane)) * (float)(int16_t)scale;
        if (shape.has_min && shape.wide)
            base = kq_float_of(lane_at(&slab->factors[0].dmin, lane)) *
                   (float)(uint16_t)(lane_at(slab->min[span / 2], lane) >> span % 2 * 16);
        if (shape.has_min && !shape.wide) base = kq_float_of(lane_at(slab->min[span], lane));
        for (size_t word = span * shape.span; word < (span + 1) * shape.span; word++) {
            const uint32_t codes = lane_at(slab->code[word], lane);
            UNROLLED (i, 4) {
                const uint8_t code = (uint8_t)(codes >> 8 * i);
                *output++ = step * (float)(shape.chain == 1 ? (int8_t)code : code - format->offset) - base;
            }
        }
    }
}

static void embed(const void *argument, int token, void *scratch) {
    const kq_op_job *job = argument;
    const kq_weight *table = job->op->embed.table;
    const size_t row = (size_t)job->batch->ids[token], lane = row % LANES;
    const matrix m = open_matrix(table, 0, 0);
    weight_slab *slab = scratch;
    float *output = kq_row(job->op->embed.output, (size_t)token);
    for (size_t word = 0; word < m.words; word += SLAB_WORDS) {
        const size_t words = KQ_MIN(SLAB_WORDS, m.words - word);
        m.kernels.unpack(panel_at(&m, (size_t)table->rows, row - lane, word), 0, words, slab);
        if (table->format->family != KQ_FAMILY_FLOAT) decode_lane(table->format, slab, lane, words, output + 4 * word);
        else
            for (size_t i = 0; i < words; i++) output[word + i] = kq_float_of(lane_at(slab->code[i], lane));
    }
}
