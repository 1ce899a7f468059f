/* The host's side of a product: the kernels that matmul.c chooses among. */
#pragma once

#include "backend/gpu/hopper_args.h"
#include "backend/gpu/queue.h"

int kq_gpu_format_index(const kq_format *format);
kq_gpu_matrix kq_gpu_matrix_of(const kq_weight *weight);
kq_gpu_input kq_gpu_input_of(const kq_matmul_op *op, int tokens);
/* With the rows as they come. */
kq_gpu_routing kq_gpu_routing_of(const kq_matmul_op *op, int tokens);
kq_route_args kq_route_args_of(const kq_route_op *op, int tokens);

/* Widens the range to hold this weight's codebook. The weight may be NULL. */
void kq_add_codebook(kq_gpu_codebooks *used, const kq_weight *weight);

/* The start of the next weights after `op`. The sizes are whole, and zero for routed weights, which are not known yet.
 */
void kq_find_upcoming(const kq_gpu_queue *queue, const kq_op *op, kq_gpu_prefetch upcoming[2]);

/* `whole` has each range's whole size. */
static inline void kq_divide_prefetch(const kq_gpu_prefetch whole[2], int blocks, kq_gpu_prefetch divided[2]) {
    for (int i = 0; i < 2; i++)
        divided[i] = (kq_gpu_prefetch){whole[i].data, whole[i].block_bytes / blocks / 128 * 128};
}

/* A copy in every bank ends a lookup's conflicts, and half as many halve them. Making them takes a block a few steps.
 */
static inline void kq_spread_codebooks(const kq_gpu *gpu, kq_gpu_codebooks *codebooks, int block_steps) {
    enum { LEAST_STEPS = 32, ALL_BANKS = 5, MOST_WORDS = 8192 };
    for (int doublings = ALL_BANKS - 1; doublings <= ALL_BANKS && gpu->hopper && block_steps >= LEAST_STEPS;
         doublings++)
        if (codebooks->words << doublings <= MOST_WORDS) codebooks->doublings = doublings;
}

static inline int kq_codebooks_end(kq_gpu_codebooks codebooks) {
    return KQ_RING_BARRIER_BYTES + (4 * codebooks.words << codebooks.doublings);
}

/* ---- matvec.c: one row at a time ---- */

enum { KQ_TERM_BYTES = KQ_TILE_ROWS * sizeof(float) };

typedef struct {
    kq_matvec_args args;
    int warps, shared_bytes;
} kq_matvec_launch;

/* False if the kernel cannot take the op, or if those for several tokens are faster. */
bool kq_gpu_plan_matvec(const kq_gpu *gpu, const kq_matmul_op *op, int tokens, kq_matvec_launch *launch);
kq_status kq_gpu_launch_matvec(kq_gpu_queue *queue, kq_matvec_launch *launch, const kq_op *op);

/* ---- mixture.c: a whole mixture of experts ---- */

typedef struct {
    kq_matvec_launch first;
    kq_mixture_args args;
    int warps, shared_bytes;
} kq_mixture_launch;

/* False unless this op opens a mixture that two kernels can take. */
bool kq_gpu_plan_mixture(const kq_gpu_queue *queue, const kq_op *op, kq_mixture_launch *launch);
kq_status kq_gpu_launch_mixture(kq_gpu_queue *queue, kq_mixture_launch *launch, const kq_op *op);

/* ---- warp_matmul.c: several tokens, with a tile to a warp ---- */

void kq_gpu_add_product(kq_matmul_args *args, const kq_product *product);

/* Chooses among the kernels for several tokens, and sets routing.job_rows to suit. */
kq_gpu_kernel kq_gpu_choose_batch_kernel(const kq_gpu *gpu, kq_matmul_args *args);
kq_status kq_gpu_launch_batch(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args);

static inline int kq_gpu_most_jobs(const kq_gpu_routing *routing) {
    const int full = KQ_DIVIDE_UP(routing->rows, routing->job_rows);
    return routing->order ? KQ_MIN(routing->rows, full + routing->experts) : full;
}

/* ---- hopper_matmul.c ---- */

enum { KQ_HOPPER_LAUNCHES = 2 * KQ_MAX_PRODUCTS };

/* Products of one format that end alike. */
typedef struct {
    const kq_format *format;
    bool paired; /* they have gates of that format */
    bool gated;  /* they read what an earlier launch wrote */
    kq_hopper_kind kind;
    kq_relay_args args; /* the other kinds take only its work */
    int32_t *flags;
} kq_hopper_launch;

typedef struct {
    int count;
    kq_hopper_launch launches[KQ_HOPPER_LAUNCHES];
} kq_hopper_plan;

static inline int kq_hopper_flag_count(const kq_gpu *gpu) { return gpu->multiprocessors * KQ_STAGE_TILES; }

/* The sheets of a step that this many output rows could take, or any fewer; 0 if they are for the other kernels.
 * `experts` is 0 for a plain product. */
size_t kq_hopper_sheets(const kq_gpu *gpu, int rows, int experts);

bool kq_hopper_suits(const kq_matmul_op *op, int tokens);

/* Adds a product to the plan, unless it is one for the other kernels. For a routed one it sets the rows of a job. */
bool kq_hopper_take(kq_hopper_plan *plan, const kq_product *product, kq_gpu_routing *routing);

/* Chooses each launch's kernel, and adds to `quantize` the forms and the zeroed flags that it wants. */
void kq_hopper_shape(const kq_gpu *gpu, kq_hopper_plan *plan, kq_quantize_args *quantize);

kq_status kq_hopper_launch_all(kq_gpu_queue *queue, const kq_hopper_plan *plan, float *handover);

void kq_cut_patches(kq_hopper_work *work, int panel_tiles, int job_rows);

/* ---- relay.c ---- */

/* Returns about how many nanoseconds the best plan will take. */
int64_t kq_plan_relay(const kq_gpu *gpu, const kq_format *format, const kq_hopper_work *work, kq_relay_args *best);
