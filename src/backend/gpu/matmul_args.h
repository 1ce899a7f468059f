/* The arguments of the kernels that pack, embed, quantize and multiply. */
#pragma once

#include "backend/gpu/choose_args.h"
#include "backend/gpu/layout.h"
#include "backend/gpu/step.h"

typedef struct {
    const uint8_t *data; /* NULL for an absent gate */
    size_t expert_bytes;
    int32_t tile_bytes;
    int32_t step_bytes;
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
    int32_t element, columns, slabs, steps, rows;
    bool plain; /* f32, in aligned rows of whole eights */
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
    int32_t rows, job_rows;    /* of the output; the most in a job */
    int32_t input_divisor;     /* output row / this is the input row */
    uint32_t input_reciprocal; /* 2^31 / input_divisor, rounded up */
    /* Where the rows are sorted by expert, in the workspace; NULL if they are taken as they come. */
    int32_t *order, *job_count, *counters;
    kq_gpu_job *jobs;
    int32_t *places; /* if set, where each output row stands when every job is given job_rows */
} kq_gpu_routing;

enum { KQ_PACK_THREADS = 256, KQ_QUANTIZE_THREADS = 1024, KQ_SHARED_COUNTERS = 1280, KQ_MAX_STEPS = 1024 };

/* Otherwise the counters are in the workspace, and one block sorts all rows. */
KQ_INLINE bool kq_counts_in_shared(const kq_gpu_routing *routing) { return 2 * routing->experts < KQ_SHARED_COUNTERS; }

/* Sets of the forms that an input is wanted in. With KQ_PLACED_FORM a row stands in the sheets at each of its places.
 */
#define KQ_RECORD_FORM(family) (1 << (family))
#define KQ_SHEET_FORM(family) (8 << (family))
enum { KQ_PLACED_FORM = 64 };

/* The first blocks sort the routing, and the very first clears `zeros`. Each of the others takes an input row. */
typedef struct {
    kq_gpu_input input;
    int32_t forms;
    uint8_t *records[KQ_FAMILIES], *sheets[KQ_FAMILIES];
    kq_gpu_routing routing;
    int32_t *zeros;
    int32_t zero_count, sorters;
} kq_quantize_args;

KQ_INLINE int kq_leading_blocks(const kq_quantize_args *args) { return KQ_MAX(args->sorters, args->zero_count > 0); }

typedef struct {
    kq_gpu_matrix side[2]; /* the weight, the gate */
    const float *bias;
    kq_gpu_rows output;
    int32_t rows;
    int32_t first_unit; /* a unit is a tile of a product, with its gate's tile */
    bool add;
} kq_gpu_product;

/* Part of the next op's weights, for the L2 cache. */
typedef struct {
    const uint8_t *data;
    int32_t block_bytes;
} kq_gpu_prefetch;

/* The words of kq_codebooks that a kernel copies to shared memory. Each is there 2^doublings times in a row, for lanes
 * that would otherwise wait for one bank. */
typedef struct {
    const uint32_t *all;
    int32_t first, words, doublings;
} kq_gpu_codebooks;

enum { KQ_GPU_PRODUCTS = 4, KQ_MAX_RING_DEPTH = 4 };
enum { KQ_RING_BARRIER_BYTES = sizeof(uint64_t) * KQ_MAX_RING_DEPTH * 32 }; /* for a block of any size */

/* In the kernels below, shared memory starts with the rings' barriers and then the codebooks. Offsets ending in _at are
 * into it. A tile has an area there for its terms. */

/* The blocks of the one-token kernel that take one product, or one expert of it. */
typedef struct {
    kq_gpu_product product;
    int32_t first_block, blocks;
    int32_t block_tiles, fuller_blocks; /* the blocks after those have one tile fewer */
    int32_t paired;                     /* 1 with a gate */
    int32_t ring_depth, slot_bytes, terms_at, area_bytes, round_tiles;
    /* From one of a warp's steps to its next. The bytes are by side, and by whether the steps run into another tile. */
    int32_t tile_advance, step_advance;
    int64_t byte_advance[2][2];
} kq_matvec_share;

typedef struct {
    kq_gpu_input input;
    kq_gpu_routing routing;
    kq_gpu_codebooks codebooks;
    kq_gpu_prefetch upcoming[2];
    int32_t records_at, squares_at, ring_at; /* the expert of a kernel that routes follows the squares */
    int32_t step_reciprocal;                 /* 2^16 / input.steps, rounded up */
    int32_t blocks;                          /* that have work */
    int32_t row_blocks;                      /* for each row of the output */
    kq_route_args route;                     /* if it has logits, the kernel routes for itself */
    bool follows_wait;                       /* see kq_gpu_queue */
    bool holds_next;                         /* whether the next kernel may start only after this one's wait */
    bool lingers;                            /* whether blocks without work stay a while */
    kq_matvec_share shares[KQ_GPU_PRODUCTS];
} kq_matvec_args;

typedef struct {
    kq_gpu_matrix matrix;
    kq_gpu_input input;
    int32_t terms; /* of a row */
} kq_mixture_part;

enum { KQ_MIXTURE_THREADS = 18 * KQ_WARP };

typedef struct {
    kq_mixture_part parts[2]; /* the routed experts, the shared one */
    kq_route_args route;
    kq_gpu_rows shared_gate, output;
    kq_gpu_codebooks codebooks;
    int32_t width, tiles, items, blocks;
    int32_t block_tiles, row_blocks;
    int32_t records_at, ring_at, ring_depth, slot_bytes, terms_at, area_bytes, results_at;
} kq_mixture_args;

/* For the split and sweep kernels. */
typedef struct {
    kq_gpu_product products[KQ_GPU_PRODUCTS];
    int32_t product_count, units, sides;
    kq_gpu_input input;
    kq_gpu_routing routing;
    const uint8_t *records[KQ_FAMILIES];
    kq_gpu_codebooks codebooks;

    kq_gpu_prefetch upcoming[2];

    int32_t ring_at, ring_depth, slot_bytes, terms_at, area_bytes;
    int32_t round_tiles, round_steps;
    int32_t tile_reciprocal; /* 2^16 / round_tiles, rounded up */
    int32_t most_jobs;
    int32_t warp_units; /* sweep */
    bool lone_row;      /* floats: whether the last product is one row, and has no unit */
} kq_matmul_args;

enum {
    KQ_SPLIT_THREADS = 512,
    KQ_SWEEP_THREADS = 256,
    KQ_TOKEN_GROUP = 8,
    KQ_MAX_TOKEN_GROUPS = 4,
};

/* For a team that takes a square of this many float rows and tokens. A block has at most KQ_FLOAT_TEAMS. */
#define KQ_FLOAT_TEAMS(side) (256 / KQ_FLOAT_THREADS(side))
#define KQ_FLOAT_TEAM_SHARED(side) (KQ_FLOAT_SHARED(side) + (side) * (side) * (int)sizeof(float))
#define KQ_FLOAT_THREADS(side) ((side) * (side) / 16)
#define KQ_FLOAT_SHARED(side) ((side) * (2 * KQ_SLAB + 4) * (int)sizeof(float))
