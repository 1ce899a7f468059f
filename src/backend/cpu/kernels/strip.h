/* An item of a matmul: a strip of one product's rows times a set of tokens. This is where its weights and sums are, and
 * its ending. */
#pragma once

#include "backend/cpu/kernels/panels.h"

enum {
    CHUNK_SLABS = 2,      /* unpacked at once: they stay in the first-level cache */
    LAST_CHUNK_SLABS = 3, /* a short chunk would leave no time to fetch the one after it */
    STRIP_TILES = KQ_ITEM_ROWS / TILE_ROWS,
};

typedef kq_float_lane tile_sums[KQ_ITEM_TOKENS + MOST_TOKENS][TILE_PANELS];

typedef struct {
    weight_slab slabs[LAST_CHUNK_SLABS];
    tile_sums weight[STRIP_TILES], gate[STRIP_TILES];
} product_scratch;

_Static_assert(sizeof(product_scratch) <= KQ_SCRATCH_BYTES, "scratch is too small");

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

static matrix open_matrix(const kq_weight *weight, kq_rows rows, void *scratch) {
    const kq_format *format = weight->format;
    return (matrix){kernels_for(format),
                    kq_is_resident(weight, rows.expert) ? kq_panel(weight, rows.expert, rows.first)
                                                        : kq_cpu_stage(weight, rows, LANES, scratch),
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

KQ_INLINE void fetch_outputs(const strip *s, size_t tile, size_t first_token, size_t tokens) {
    for (size_t token = first_token; token < first_token + tokens; token++)
        UNROLLED (line, KQ_DIVIDE_UP(TILE_ROWS * sizeof(float), LINE))
            fetch_to_write(output_at(s, token, tile * TILE_ROWS), line * LINE);
}
