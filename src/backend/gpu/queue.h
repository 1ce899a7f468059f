/* Turning ops into kernel launches. */
#pragma once

#include "backend/carve.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/layout.h"

/* How a product has left its rows sorted. */
typedef struct {
    const kq_op *next;
    const int32_t *ids;
    int experts, job_rows;
    bool placed;
    bool awaited; /* whether later kernels start only once the sorting has ended */
} kq_gpu_sorting;

typedef struct {
    kq_gpu *gpu;
    void *stream;
    /* A decode step has one token in each run. Its launches may depend on their number alone, not on the runs. */
    const kq_batch *batch;
    const kq_limits *limits;
    const kq_gpu_step *step;
    uint8_t *workspace;
    const kq_op *end;  /* of the ops that will run */
    bool overlaps;     /* whether the next kernel may start before the one before it ends */
    bool follows_wait; /* whether it then starts only once all before that one have ended */
    int room_beside;   /* the shared memory that the last kernel leaves, if it has a block on every multiprocessor */
    kq_gpu_sorting sorted;
    uint64_t *stamp; /* if set, kernels raise it to the time at which they end */
} kq_gpu_queue;

static inline bool kq_is_decode(const kq_batch *batch) { return batch->run_count == batch->tokens; }

/* An op's entry in the kernel table. */
typedef struct {
    kq_status (*launch)(kq_gpu_queue *queue, const kq_op *op);
    size_t (*workspace_bytes)(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits); /* NULL for none */
    size_t (*memory_bytes)(const kq_op *op, int context);                                   /* likewise */
} kq_gpu_op;

extern const kq_gpu_op kq_gpu_embed, kq_gpu_matmul, kq_gpu_attention, kq_gpu_delta, kq_gpu_route, kq_gpu_combine,
    kq_gpu_pick;
extern const kq_kernel kq_gpu_op_kernels[KQ_OP_KINDS];

/* The part of the workspace that each op has to itself in turn. */
uint8_t *kq_gpu_op_workspace(const kq_schedule *schedule);

kq_status kq_gpu_launch(kq_gpu_queue *queue, kq_gpu_kernel kernel, int blocks, int threads, int shared_bytes,
                        const void *args);

/* Blocks that start early go where there is most room, so two of them would take each multiprocessor that the kernel
 * before leaves idle. This launches a block for each, of which those from `blocks` on must only keep their place. */
kq_status kq_gpu_launch_evenly(kq_gpu_queue *queue, kq_gpu_kernel kernel, int blocks, int threads, int shared_bytes,
                               const void *args);

static inline int kq_padded_blocks(const kq_gpu *gpu, int blocks) {
    return gpu->hopper ? KQ_MAX(blocks, gpu->multiprocessors) : blocks;
}

/* The driver takes this much shared memory for each block, and a kernel's own variables take less. */
enum { KQ_RESERVED_SHARED = 1024 };

static inline int kq_blocks_for_warps(int warps, int threads) { return KQ_DIVIDE_UP(warps, threads / KQ_WARP); }

/* Shared memory enough that blocks which start early cannot crowd onto a few multiprocessors. */
static inline int kq_spreading_shared(const kq_gpu *gpu, int blocks, int needed) {
    const int share = gpu->shared_bytes / (KQ_DIVIDE_UP(blocks, gpu->multiprocessors) + 1) + KQ_RESERVED_SHARED;
    return gpu->hopper ? KQ_MAX(needed, share) : needed;
}

static inline kq_gpu_rows kq_gpu_rows_of(const kq_value *value) {
    return value ? (kq_gpu_rows){value->data, value->stride} : (kq_gpu_rows){NULL, 0};
}

static inline const void *kq_vector_data(const kq_vector *vector) { return vector ? vector->data : NULL; }
