/* Takes a strip through the kernels that suit its number of tokens. */
#pragma once

#include "backend/cpu/kernels/strip.h"

#ifdef KQ_AMX_HEADER
#include "backend/cpu/kernels/amx.h"
enum { WIDEST_TOKENS = AMX_TOKENS };
#else
enum { WIDEST_TOKENS = TILE_TOKENS };
#endif

_Static_assert(KQ_ITEM_TOKENS % WIDEST_TOKENS == 0, "sets are whole tiles");

/* A kernel's spare tokens repeat the set's last. */
KQ_INLINE void aim(product_step *step, const strip *s, const matrix *m, size_t tile, size_t token, size_t word) {
    const uint8_t *slabs = m->form->slabs + word / SLAB_WORDS * step->input_step;
    UNROLLED (t, MOST_TOKENS)
        step->input[t] = slabs + s->input_rows[KQ_MIN(token + t, s->tokens - 1)] * m->form->slab_bytes;
    step->sums = m->sums[tile] + token;
}

static void multiply_few(const strip *s, const matrix *m) {
    product_step step = {.input_step = m->form->slab_bytes * s->job->inputs, .words = m->words};
    panel_kernel *kernel = s->tokens == 1 ? m->kernels.one : m->kernels.few;
    aim(&step, s, m, 0, 0, 0);
    for (size_t tile = 0; m->last && tile * TILE_ROWS < s->rows; tile++) fetch_outputs(s, tile, 0, s->tokens);
    for (size_t row = 0; row < s->rows; row += LANES) {
        step.sums = m->sums[row / TILE_ROWS];
        kernel(panel_at(m, s->rows, row, 0), row / LANES % TILE_PANELS, &step);
    }
    for (size_t tile = 0; m->last && tile * TILE_ROWS < s->rows; tile++) store_results(s, tile, 0, s->tokens);
}

/* The chunk after this one: the next tile, or the first tile's next words, or another strip. */
KQ_INLINE const uint8_t *next_chunk(const strip *s, const matrix *m, size_t row, size_t word, size_t words) {
    if (row + TILE_ROWS < s->rows) return panel_at(m, s->rows, row + TILE_ROWS, word).data;
    word += words;
    return word < m->words ? panel_at(m, s->rows, 0, word).data : m->following;
}

/* Full tiles, and as many short ones at the end as waste the fewest tokens. */
KQ_INLINE size_t tile_tokens(size_t left) {
    const size_t tiles = KQ_DIVIDE_UP(left, TILE_TOKENS);
    return left <= tiles * SHORT_TILE_TOKENS ? SHORT_TILE_TOKENS : TILE_TOKENS;
}

static void multiply_chunk(const strip *s, const matrix *m, size_t tile, size_t word, product_step *step) {
    const kq_format *format = m->form->format;
    for (size_t at = 0; format->family != KQ_FAMILY_FLOAT && at < step->words; at += SLAB_WORDS)
        pair_codes(s->scratch->slabs[at / SLAB_WORDS].code, KQ_MIN(SLAB_WORDS, step->words - at),
                   remaining_offset(format));
    const bool completes = m->last && word + step->words == m->words;
    for (size_t token = 0, count; token < s->tokens; token += count) {
        const bool full = tile_tokens(s->tokens - token) == TILE_TOKENS;
        count = KQ_MIN(full ? TILE_TOKENS : SHORT_TILE_TOKENS, s->tokens - token);
        aim(step, s, m, tile, token, word);
        if (completes) fetch_outputs(s, tile, token, count);
        (full ? m->kernels.tiles.full : m->kernels.tiles.ragged)(step);
        if (completes) store_results(s, tile, token, count);
    }
}

/* A way to multiply a tile's unpacked chunk by all of a strip's tokens. */
typedef struct {
    void (*multiply)(const strip *s, const matrix *m, size_t tile, size_t word, product_step *step);
    size_t slabs, last_slabs; /* in a chunk, and the most in a row's last */
    size_t tokens;            /* that it takes at once */
} chunk_method;

/* The inputs of one chunk of words stay in the second-level cache while every tile of the strip meets them. */
static void multiply_many(const strip *s, const matrix *m, chunk_method method) {
    const kq_format *format = m->form->format;
    const size_t span = format->family == KQ_FAMILY_FLOAT ? GROUP_WORDS : shape_of(format).span;
    const size_t spans = KQ_DIVIDE_UP(s->tokens, method.tokens) * SLAB_WORDS / span;
    /* The next chunk is fetched at an even pace, first while this one is unpacked and then while it is multiplied. */
    enum { UNPACKING_IN_TOKENS = 3 };
    const size_t panel_bytes = m->slab_bytes * LANES;
    const size_t early_step = panel_bytes / SLAB_GROUPS * UNPACKING_IN_TOKENS / (UNPACKING_IN_TOKENS + s->tokens);
    product_step step = {.input_step = m->form->slab_bytes * s->job->inputs,
                         .slabs = s->scratch->slabs,
                         .fetch_step = KQ_DIVIDE_UP(panel_bytes - early_step * SLAB_GROUPS, spans)};
    for (size_t word = 0; word < m->words; word += step.words) {
        step.words = m->words - word <= method.last_slabs * SLAB_WORDS ? m->words - word : method.slabs * SLAB_WORDS;
        step.first = word == 0;
        for (size_t row = 0; row < s->rows; row += TILE_ROWS) {
            UNROLLED (p, TILE_PANELS)
                step.ahead[p] = next_chunk(s, m, row, word, step.words) + p * LANES * m->row_bytes;
            step.fetched = 0;
            for (size_t at = 0; at < step.words; at += SLAB_WORDS) {
                const size_t words = KQ_MIN(SLAB_WORDS, step.words - at);
                for (size_t p = 0; p < TILE_PANELS && row + p * LANES < s->rows; p++)
                    m->kernels.unpack(panel_at(m, s->rows, row + p * LANES, word + at), p, words,
                                      s->scratch->slabs + at / SLAB_WORDS,
                                      (early_fetch){step.ahead[p] + step.fetched, early_step});
                step.fetched += early_step * words / GROUP_WORDS;
            }
            method.multiply(s, m, row / TILE_ROWS, word, &step);
        }
    }
}

static void multiply_matrix(const strip *s, const kq_weight *weight, tile_sums *sums, bool last,
                            const uint8_t *following) {
    matrix m = open_matrix(weight, (kq_rows){s->expert, s->first_row, s->rows}, s->scratch);
    m.form = kq_find_form(s->job, weight->format);
    m.sums = sums;
    m.last = last;
    m.following = following;
#ifdef KQ_AMX_HEADER
    if (suits_amx(weight->format, s->tokens)) {
        configure_amx(shape_of(weight->format));
        multiply_many(s, &m, (chunk_method){multiply_amx_chunk, 1, 1, AMX_TOKENS});
        AMX_RELEASE();
        return;
    }
#endif
    if (s->tokens <= FEW_TOKENS) multiply_few(s, &m);
    else multiply_many(s, &m, (chunk_method){multiply_chunk, CHUNK_SLABS, LAST_CHUNK_SLABS, TILE_TOKENS});
}

static void multiply(const void *argument, int item, void *scratch) {
    const kq_matmul_job *job = argument;
    const kq_row_set set = job->sets[item / job->strips];
    size_t row;
    const kq_product *product = kq_find_strip(job, item % job->strips, &row);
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
