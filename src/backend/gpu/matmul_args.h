/* The arguments of the kernels that pack, embed, quantize and multiply. */
#pragma once

#include "backend/gpu/layout.h"
#include "backend/gpu/step.h"

typedef struct {
    const uint8_t *data; /* NULL for an absent gate */
    size_t expert_bytes;
    int32_t tile_bytes;
    int32_t step_bytes; /* 0 for floats, which are not staged in shared memory */
    uint8_t format, family, step_terms;
} kq_gpu_matrix;

/* File rows to tiles. Each matrix of `rows` starts a new tile. */
typedef struct {
    const uint8_t *blocks;
    uint8_t *tiles;
    int32_t format, columns, rows, matrices, row_bytes, tile_bytes;
} kq_pack_args;

typedef struct {
    kq_gpu_matrix table;
    const uint32_t *codebooks;
    const kq_gpu_step *step;
    kq_gpu_rows output;
    int32_t columns;
} kq_embed_args;

typedef struct {
    const void *data;
    size_t stride;
    const float *norm;
    const kq_gpu_step *gather; /* if set, row i is that step's output i */
    float epsilon;
    int32_t element, columns, steps, rows;
} kq_gpu_input;

/* Output rows that share a matrix: rows first to first + count - 1 of the order. */
typedef struct {
    int32_t expert, first, count;
} kq_gpu_job;

typedef struct {
    const int32_t *ids; /* NULL for a plain product */
    size_t stride;
    int32_t *bad_id;
    int32_t slots, experts;
    int32_t rows, job_rows; /* of the output; the most in a job */
    int32_t input_divisor;  /* output row / this is the input row */
    /* Where the rows are sorted by expert, in the workspace; NULL if they are taken as they come. */
    int32_t *order, *job_count, *counters;
    kq_gpu_job *jobs;
} kq_gpu_routing;

enum { KQ_PACK_THREADS = 256, KQ_QUANTIZE_THREADS = 1024, KQ_SHARED_COUNTERS = 2048, KQ_MAX_STEPS = 1024 };

/* The first block sorts the routing and clears `zeros`. Each of the others takes block_rows input rows. */
typedef struct {
    kq_gpu_input input;
    uint8_t *records[KQ_FAMILIES], *sheets[KQ_FAMILIES]; /* those that are wanted */
    kq_gpu_routing routing;
    int32_t *zeros;
    int32_t zero_count, block_rows;
} kq_quantize_args;

typedef struct {
    kq_gpu_matrix side[2]; /* the weight, the gate */
    const float *bias;
    kq_gpu_rows output;
    int32_t rows;
    int32_t first_unit; /* a unit is a tile of a product, with its gate's tile */
    bool add;
} kq_gpu_product;

typedef struct {
    const uint8_t *data;
    int32_t warp_bytes; /* for each warp of the grid */
} kq_gpu_prefetch;

enum { KQ_GPU_PRODUCTS = 4, KQ_MAX_RING_DEPTH = 8, KQ_RING_BARRIER_BYTES = 1024 };

/* For the split and sweep kernels. Offsets ending in _at are into shared memory, which starts with the barriers. */
typedef struct {
    kq_gpu_product products[KQ_GPU_PRODUCTS];
    int32_t product_count, units, sides;
    kq_gpu_input input;
    kq_gpu_routing routing;
    const uint8_t *records[KQ_FAMILIES]; /* from the quantize kernel */
    int32_t records_at[KQ_FAMILIES];     /* or made by the vector kernel itself; 0 if not wanted */

    const uint32_t *codebooks;
    int32_t codebook_first, codebook_words, codebooks_at;

    int32_t ring_at, ring_depth, slot_bytes; /* each warp has ring_depth slots */
    int32_t terms_at, term_capacity, round_steps;
    int32_t warp_units;          /* sweep */
    kq_gpu_prefetch upcoming[2]; /* the next op's weights, for the L2 cache */
    int32_t early;
} kq_matmul_args;

enum {
    KQ_SPLIT_THREADS = 512,
    KQ_SWEEP_THREADS = 256,
    KQ_TOKEN_GROUP = 8,
    KQ_MAX_TOKEN_GROUPS = 4,
};

typedef enum { KQ_END_STORE, KQ_END_ADD, KQ_END_GATE } kq_hopper_ending; /* GATE: silu(output) * result */

typedef struct {
    const uint8_t *data;
    const float *bias;
    kq_gpu_rows output;
    int32_t rows, first_panel, ending;
} kq_hopper_product;

enum {
    KQ_PANEL_TILES = 8, /* a block multiplies a panel of 128 rows */
    KQ_HOPPER_CONSUMERS = KQ_PANEL_TILES * KQ_WARP,
    KQ_HOPPER_THREADS = KQ_HOPPER_CONSUMERS + 128,
    KQ_HOPPER_SHARED = 227 * 1024,
    KQ_HANDOVER_FLOATS = KQ_PANEL_TILES * KQ_TILE_ROWS * KQ_SHEET_ROWS,
};

/* Products of one format. */
typedef struct {
    kq_hopper_product products[KQ_GPU_PRODUCTS];
    int32_t product_count, panels, steps, tokens;
    const uint8_t *sheets;
    const uint32_t *codebooks;
    float *handover; /* KQ_HANDOVER_FLOATS for each block */
    int32_t *flags;  /* zeroed: a ticket, then one for each consumer warp of each block */
} kq_hopper_args;
