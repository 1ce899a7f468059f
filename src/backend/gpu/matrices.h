/* The host's side of a product: the kernels that matmul.c chooses among. */
#pragma once

#include "backend/gpu/matmul_args.h"
#include "backend/gpu/queue.h"

kq_gpu_matrix kq_gpu_matrix_of(const kq_weight *weight);

/* ---- warp_matmul.c: the kernels in which a warp multiplies a tile. ---- */

void kq_gpu_add_product(kq_matmul_args *args, const kq_product *product);

/* The largest matrix. */
const kq_gpu_matrix *kq_gpu_main_matrix(const kq_matmul_args *args);

/* Whether the one-token kernel has the shared memory for these products. */
bool kq_gpu_matvec_fits(const kq_gpu *gpu, const kq_matmul_args *args);
kq_status kq_gpu_launch_matvec(kq_gpu_queue *queue, kq_matmul_args *args);

/* Chooses among the kernels for several tokens, and sets routing.job_rows to suit. */
kq_gpu_kernel kq_gpu_choose_batch_kernel(const kq_gpu *gpu, kq_matmul_args *args);
kq_status kq_gpu_launch_batch(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args);

static inline int kq_gpu_most_jobs(const kq_gpu_routing *routing) {
    const int full = KQ_DIVIDE_UP(routing->rows, routing->job_rows);
    return routing->order ? KQ_MIN(routing->rows, full + routing->experts) : full;
}

/* ---- hopper_matmul.c ---- */

enum { KQ_HOPPER_LEAST_TOKENS = 33, KQ_HOPPER_LAUNCHES = 2 * KQ_MAX_PRODUCTS };

typedef struct {
    int count;
    struct {
        const kq_format *format;
        bool gated; /* it reads what an earlier launch wrote */
        kq_hopper_args args;
    } launches[KQ_HOPPER_LAUNCHES];
} kq_hopper_plan;

static inline int kq_hopper_flag_count(const kq_gpu *gpu) { return 1 + gpu->multiprocessors * KQ_PANEL_TILES; }

/* Adds a product to the plan, unless it is one for the other kernels. */
bool kq_hopper_take(kq_hopper_plan *plan, const kq_product *product);

/* `quantized` made the sheets, and cleared kq_hopper_flag_count flags for each launch. */
kq_status kq_hopper_launch(kq_gpu_queue *queue, kq_hopper_plan *plan, const kq_quantize_args *quantized,
                           float *handover);
