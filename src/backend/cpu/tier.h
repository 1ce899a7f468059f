/* A tier is the kernels compiled for one instruction set. Each kernel is a task of the thread pool, and this header has
 * the jobs that they take. */
#pragma once

#include "backend/pool.h"
#include "program/op.h"

typedef struct {
    int lanes;
    int tile_rows, tile_tokens; /* that the widest kernel takes at once */
    size_t input_slab_bytes;
    void (*prepare)(void); /* before any kernel runs */

    kq_task *quantize, *multiply;                    /* kq_matmul_job */
    kq_task *remember, *attend, *merge;              /* kq_attention_job */
    kq_task *embed, *delta, *route, *combine, *pick; /* kq_op_job */

    /* For the ceilings. Each returns something of what it computed. */
    uint32_t (*read)(const void *data, size_t size);
    uint32_t (*byte_dots)(size_t multiplies);
} kq_tier;

static inline float *kq_row(const kq_value *value, size_t row) { return (float *)value->data + row * value->stride; }

/* An item is a token, an output (pick), or a value head of a run (delta). */
typedef struct {
    const kq_op *op;
    const kq_batch *batch;
} kq_op_job;

enum { KQ_MAX_ROUTED = 65536 }; /* experts */

/* ---- Products ---- */

/* The most that one item of a product takes. Its sums then stay in the second-level cache. */
enum { KQ_ITEM_ROWS = 128, KQ_ITEM_TOKENS = 288 };

enum { KQ_INPUT_OVERHANG = 32 }; /* slabs past the last that a kernel may read */

/* Products go through their columns in slabs, which are 64 words of operands. */
static inline int kq_slab_columns(const kq_format *format) {
    return format->family == KQ_FAMILY_FLOAT ? KQ_FLOAT_SPAN : KQ_WIDE_BLOCK;
}

/* The input rows, as weights of one format want them. */
typedef struct {
    const kq_format *format;
    size_t slab_bytes;
    uint8_t *slabs; /* [slab][input row] */
} kq_input_form;

/* Rows that meet the same matrix: entries of input_rows and output_rows. */
typedef struct {
    int32_t expert, first, count;
} kq_row_set;

/* `quantize` has an item for each `inputs_per_item` input rows. `multiply` has one for each set and each strip, which
 * is `strip_rows` rows of one product's weight. */
typedef struct {
    const kq_matmul_op *op;
    const int32_t *sources; /* for each input row, its row of op->input; NULL if that is the same */
    int inputs, inputs_per_item;
    int form_count;
    kq_input_form forms[2 * KQ_MAX_PRODUCTS];
    int32_t *input_rows, *output_rows;
    kq_row_set *sets;
    int strip_rows, strips;
} kq_matmul_job;

/* The product of a set's strip number `strip`, and in `*row` the strip's first. */
static inline const kq_product *kq_find_strip(const kq_matmul_job *job, int strip, size_t *row) {
    const kq_product *product = job->op->products;
    *row = (size_t)strip * job->strip_rows;
    while (*row >= (size_t)product->weight->rows)
        *row -= KQ_ROUND_UP((size_t)product->weight->rows, job->strip_rows), product++;
    return product;
}

/* Float formats all share one form. */
static inline const kq_input_form *kq_find_form(const kq_matmul_job *job, const kq_format *format) {
    for (const kq_input_form *form = job->forms; form < job->forms + job->form_count; form++)
        if (form->format == format || (form->format->family == KQ_FAMILY_FLOAT && format->family == KQ_FAMILY_FLOAT))
            return form;
    return NULL;
}

/* ---- Attention ---- */

enum {
    KQ_HEAD_STEP = 16,    /* head sizes are padded with zeros to a multiple of this */
    KQ_BLOCK_QUERIES = 96 /* the most that go through the cache together */
};

/* Consecutive tokens of one run, all in one span. */
typedef struct {
    uint8_t *cache;
    int32_t first, count, position;
} kq_token_block;

/* What some spans contribute to one query. */
typedef struct {
    float max, sum, unit;
    _Alignas(64) float weighted[];
} kq_attention_part;

/* `remember` has an item for each block. `attend` has one for each block, KV head and part. With `parts` above 1 it
 * leaves its results in `partials`, and `merge` then has an item for each block and KV head. */
typedef struct {
    const kq_attention_op *op;
    int tokens;
    size_t size;                   /* of a head, padded */
    size_t span_bytes, head_bytes; /* the cache is [KV head][span] */
    size_t part_bytes;             /* of a kq_attention_part */
    int16_t *queries;              /* [KV head][token][head that shares it][size] */
    float *logit_units;            /* in the same order */
    uint8_t *partials;             /* in the same order, then [part] */
    kq_token_block *blocks;
    int block_count, parts, part_positions;
} kq_attention_job;

/* ---- The delta rule ---- */

enum { KQ_DELTA_STRIP = 32 }; /* a head's value channels are padded to a multiple of this */

/* A value head's memory: a cache line for its gain and position, the last inputs of its query, key and value, and its
 * state. */
static inline size_t kq_delta_head_floats(const kq_delta_op *op) {
    const size_t size = (size_t)op->head_size, history = (size_t)3 * (KQ_CONV_TAPS - 1);
    return 16 + KQ_ROUND_UP(size, KQ_DELTA_STRIP) * (history + size);
}

/* A head's journal follows it. A row has a token's query, key and value, and a cache line for its alpha and beta. */
static inline size_t kq_journal_row_floats(const kq_delta_op *op) {
    return 3 * KQ_ROUND_UP((size_t)op->head_size, KQ_DELTA_STRIP) + 16;
}

static inline size_t kq_delta_head_stride(const kq_delta_op *op) {
    return kq_delta_head_floats(op) + (op->journals ? KQ_JOURNAL_TOKENS * kq_journal_row_floats(op) : 0);
}
