/* The arguments and the shared memory of Hopper's own products.
 *
 * A panel is some tiles of a matrix, and a patch is a panel times a job's tokens. A block takes its patches a step at a
 * time, through a ring of stages: some warps fetch, and the others multiply. */
#pragma once

#include "backend/gpu/matmul_args.h"

typedef enum { KQ_END_STORE, KQ_END_ADD, KQ_END_GATE } kq_hopper_ending; /* GATE: silu(output) * result */

typedef struct {
    const uint8_t *data[2]; /* the weight, and its gate if that has the same format */
    size_t expert_bytes;
    const float *bias;
    kq_gpu_rows output;
    int32_t rows, first_panel, ending;
} kq_hopper_product;

/* Products of one format. */
typedef struct {
    kq_hopper_product products[KQ_GPU_PRODUCTS];
    int32_t product_count, panel_tiles, panels, steps, most_jobs;
    kq_gpu_routing routing;
    const uint8_t *input; /* records or sheets */
    kq_gpu_codebooks codebooks;
    bool sorted_earlier; /* for one of these kernels, in the op before */
    bool streams;        /* whether most weights are read only once */
} kq_hopper_work;

/* Some steps of a patch. A block's list of them ends with an empty job. */
typedef struct __attribute__((aligned(16))) {
    kq_gpu_job job;
    int32_t job_index, product, first_tile, first_step, end_step;
} kq_piece;

/* Shared memory opens with the stages' barriers, room for two lists of pieces, and the codebook. */
enum {
    KQ_HOPPER_SHARED = 227 * 1024,
    KQ_MAX_STAGES = 32,
    KQ_MAX_PIECES = 128,
    KQ_PIECES_AT = sizeof(uint64_t) * 2 * KQ_MAX_STAGES,
    KQ_HOPPER_CODEBOOK_AT = KQ_PIECES_AT + sizeof(kq_piece) * 2 * KQ_MAX_PIECES,
};

/* ---- Jobs of up to 32 tokens. A stage is their records, the gates' tiles and the weights' tiles. ---- */

enum {
    KQ_RELAY_TOKENS = KQ_MAX_TOKEN_GROUPS * KQ_TOKEN_GROUP,
    KQ_RELAY_CONSUMERS = 16, /* warps */
    KQ_RELAY_PRODUCERS = 2,  /* warps for the weights, and as many for the records */
    KQ_RELAY_THREADS = (KQ_RELAY_CONSUMERS + 2 * KQ_RELAY_PRODUCERS) * KQ_WARP,
    KQ_GROUP_RECORD_BYTES = KQ_TOKEN_GROUP * 320,
    KQ_GROUP_SUM_BYTES = sizeof(float) * KQ_TOKEN_GROUP * KQ_TILE_ROWS,
};

/* Whether a warp has the registers to keep a step's terms until the steps before it have been added. */
KQ_INLINE bool kq_holds_terms(const kq_format *format, int groups) {
    return groups == 1 || kq_step_terms(format) * groups <= 8;
}

typedef struct {
    kq_hopper_work work;
    int32_t gate_tiles, tiles;          /* of a stage; the second includes the first */
    int32_t consumers;                  /* that have work */
    int32_t tile_advance, step_advance; /* from one of a warp's items to its next */
    int32_t stages;
    int32_t added_at, sums_at, sum_bytes, stages_at, stage_bytes, weights_at;
    int32_t step_nanoseconds; /* what memory takes to bring every block a step, or 0 for no pace */
    int32_t lead_bytes;       /* of each tile, which a block asks for as it starts */
} kq_relay_args;

/* ---- Jobs of n = 64 or 128 tokens. A stage is a sheet's bundles and margin, and the weights' tiles. ---- */

enum {
    KQ_PANEL_TILES = 4, /* a block takes two panels at a time, one for each warpgroup */
    KQ_STAGE_TILES = 2 * KQ_PANEL_TILES,
    KQ_HOPPER_CONSUMERS = KQ_STAGE_TILES * KQ_WARP,
    KQ_HOPPER_PRODUCERS = 4, /* warps */
    KQ_HOPPER_THREADS = KQ_HOPPER_CONSUMERS + KQ_HOPPER_PRODUCERS * KQ_WARP,
};

#define KQ_HANDOVER_FLOATS(n) (KQ_STAGE_TILES * KQ_TILE_ROWS * (n))

KQ_INLINE int kq_margin_at(int n) { return n / KQ_BUNDLE_ROWS * KQ_BUNDLE_BYTES; }

KQ_INLINE int kq_margin_bytes(const kq_format *format, int n) {
    return format->family == KQ_FAMILY_WIDE ? 4 * n : format->has_min ? 32 * n : 0;
}

KQ_INLINE int kq_weights_at(const kq_format *format, int n) { return kq_margin_at(n) + kq_margin_bytes(format, n); }

KQ_INLINE int kq_sheet_stage_bytes(const kq_format *format, int n) {
    return KQ_ROUND_UP(kq_weights_at(format, n) + KQ_STAGE_TILES * kq_tile_bytes(format, KQ_STEP), 256);
}

KQ_INLINE int kq_sheet_stages_at(const kq_format *format) {
    return KQ_ROUND_UP(KQ_HOPPER_CODEBOOK_AT + 4 * format->codebook_entries, 256);
}

KQ_INLINE int kq_sheet_stages(const kq_format *format, int n) {
    return (KQ_HOPPER_SHARED - kq_sheet_stages_at(format)) / kq_sheet_stage_bytes(format, n);
}

typedef struct {
    kq_hopper_work work;
    kq_gpu_prefetch own_weights[2];
    float *handover; /* KQ_HANDOVER_FLOATS for each block */
    int32_t *flags;  /* zeroed: one for each consumer warp of each block */
} kq_hopper_args;
