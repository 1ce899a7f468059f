/* Products with tiles to spare: each warp sweeps along tiles of its own, with the sums in registers. The warps of a
 * block have the same job, so they share its activations in the cache. */
#define KQ_GROUPS KQ_MAX_TOKEN_GROUPS

#include "backend/gpu/kernels/batch_step.h"
#include "backend/gpu/kernels/ring.h"

/* A place in a warp's work: for each of its units, the gate's steps and then the weight's. */
typedef struct {
    int unit, product, side, step;
    const uint8_t *tile;
} cursor;

KQ_INLINE const kq_gpu_matrix *matrix_of(const kq_matmul_args *args, const cursor *at) {
    return &args->products[at->product].side[at->side];
}

KQ_INLINE void enter_tile(const kq_matmul_args *args, kq_gpu_job job, cursor *at, int unit, bool gate_done) {
    at->unit = unit;
    at->product = kq_product_of(args, unit);
    at->side = !gate_done && args->products[at->product].side[1].data;
    at->step = 0;
    at->tile = kq_tile_of(matrix_of(args, at), job, unit - args->products[at->product].first_unit);
}

KQ_INLINE void advance(const kq_matmul_args *args, kq_gpu_job job, cursor *at) {
    if (++at->step == args->input.steps)
        enter_tile(args, job, at, at->side ? at->unit : at->unit + kq_warps(), at->side);
}

KQ_INLINE const uint8_t *source_of(const kq_matmul_args *args, const cursor *at) {
    return at->tile + (size_t)at->step * matrix_of(args, at)->step_bytes;
}

KQ_INLINE void fetch(const kq_matmul_args *args, kq_gpu_job job, int end, cursor *at, const kq_ring *ring, int slot) {
    if (!KQ_STAGES(args->ring_depth) || at->unit >= end) return;
    const kq_gpu_matrix *matrix = matrix_of(args, at);
    const int bytes = matrix->family == KQ_FAMILY_FLOAT ? 0 : kq_step_bytes(matrix, at->step);
    kq_ring_fill(ring, slot, source_of(args, at), bytes, false);
    advance(args, job, at);
}

KQ_KERNEL(kq_sweep, kq_matmul_args, KQ_SWEEP_THREADS, 2) {
    kq_ring ring = kq_ring_open(args->ring_at, args->ring_depth, args->slot_bytes);
    kq_codebook codebooks = kq_staged_codebooks(args->codebooks, kq_shared() + KQ_RING_BARRIER_BYTES);
    kq_stage_codebooks(args->codebooks, 0, kq_shared() + KQ_RING_BARRIER_BYTES);
    kq_sync_block();
    kq_begin();

    /* Blocks that run together share their weights: a plain product's jobs, or the jobs of one expert. */
    const int block_units = args->warp_units * kq_warps(), bands = KQ_DIVIDE_UP(args->units, block_units);
    const int jobs = kq_job_count(&args->routing, args->most_jobs);
    const int index = args->routing.ids ? kq_block() / bands : kq_block() % jobs;
    const int first = (args->routing.ids ? kq_block() % bands : kq_block() / jobs) * block_units;
    if (index >= jobs) return;
    const int end = KQ_MIN(first + block_units, args->units);
    const kq_gpu_job job = kq_job_at(&args->routing, index);

    cursor ahead, at;
    enter_tile(args, job, &at, first + kq_warp_id(), false);
    ahead = at;
    for (int i = 0; i < args->ring_depth; i++) fetch(args, job, end, &ahead, &ring, i);
    kq_batch_work work = {0};
    kq_batch_take_job(&work, args, job);
    kq_float_quad *gates = (kq_float_quad *)(kq_shared() + args->terms_at) + kq_thread();

    for (; at.unit < end; advance(args, job, &at)) {
        work.step = at.step;
        work.slabs = kq_step_slabs(&args->input, at.step);
        const int slot = kq_ring_read(&ring);
        const uint8_t *staged = KQ_STAGES(args->ring_depth) ? kq_ring_slot(&ring, slot) : source_of(args, &at);
#define KQ_FORMAT_CASE(codec) kq_quantized_batch_step(codec, staged, codebooks, args, &work, false)
#define KQ_FLOAT_CASE(element) kq_float_batch_step(element, source_of(args, &at), args, &work, false)
        KQ_SWITCH_FORMAT(matrix_of(args, &at)->format)
        kq_yield_shared();
        fetch(args, job, end, &ahead, &ring, slot);
        if (at.step + 1 < args->input.steps) continue;

        const kq_gpu_product *product = &args->products[at.product];
        KQ_UNROLL
        for (int group = 0; group < KQ_GROUPS; group++) {
            float *sums = work.sums[group];
            kq_float_quad *gate = gates + (size_t)group * KQ_SWEEP_THREADS;
            const kq_float_quad result = {{sums[0], sums[1], sums[2], sums[3]}};
            sums[0] = sums[1] = sums[2] = sums[3] = 0;
            if (at.side) *gate = result;
            if (at.side || group * KQ_TOKEN_GROUP >= job.count) continue;
            const kq_group_ending ends = kq_plan_group(args, product, job, group, at.unit - product->first_unit);
            kq_finish_group(args, product, job, &ends, result, product->side[1].data ? *gate : result);
        }
    }
}
