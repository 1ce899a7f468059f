/* Which rows a unit of a product works on, and what becomes of its results. */
#pragma once

#include "backend/gpu/kernels/tile.h"
#include "backend/gpu/matmul_args.h"
#include "base/exact.h"

/* -1 for an id out of range. */
KQ_INLINE int kq_expert_of(const kq_gpu_routing *routing, int row) {
    const int id = routing->ids[row / routing->slots * routing->stride + row % routing->slots];
    return (unsigned)id < (unsigned)routing->experts ? id : -1;
}

KQ_INLINE int kq_job_count(const kq_gpu_routing *routing) {
    return routing->order ? *routing->job_count : KQ_DIVIDE_UP(routing->rows, routing->job_rows);
}

KQ_INLINE kq_gpu_job kq_job_at(const kq_gpu_routing *routing, int index) {
    if (routing->order) return routing->jobs[index];
    const int first = index * routing->job_rows;
    const kq_gpu_job job = {routing->ids ? kq_expert_of(routing, first) : 0, first,
                            KQ_MIN(routing->job_rows, routing->rows - first)};
    return job;
}

/* Past the job's end, its last row. */
KQ_INLINE int kq_output_row(const kq_gpu_routing *routing, kq_gpu_job job, int index) {
    const int at = job.first + KQ_MIN(index, job.count - 1);
    return routing->order ? routing->order[at] : at;
}

KQ_INLINE int kq_input_row(const kq_gpu_routing *routing, kq_gpu_job job, int index) {
    const int row = kq_output_row(routing, job, index);
    return routing->input_divisor == 1 ? row : row / routing->input_divisor;
}

KQ_INLINE int kq_product_of(const kq_matmul_args *args, int unit) {
    int product = 0;
    KQ_UNROLL
    for (int i = 1; i < KQ_GPU_PRODUCTS; i++)
        product += i < args->product_count && unit >= args->products[i].first_unit;
    return product;
}

/* A job with a bad id multiplies by the first expert, and its results are then replaced. */
KQ_INLINE const uint8_t *kq_tile_of(const kq_gpu_matrix *matrix, kq_gpu_job job, int tile) {
    return matrix->data + KQ_MAX(job.expert, 0) * matrix->expert_bytes + (size_t)tile * matrix->tile_bytes;
}

KQ_INLINE int kq_step_slabs(int columns, int step) {
    return KQ_MIN(KQ_STEP_SLABS, KQ_DIVIDE_UP(columns, KQ_SLAB) - step * KQ_STEP_SLABS);
}

/* The bytes of a step that go through shared memory. The last step of a narrow tile may be short. */
KQ_INLINE int kq_staged_bytes(const kq_gpu_matrix *matrix, int step) {
    return KQ_MIN(matrix->step_bytes, matrix->tile_bytes - step * matrix->step_bytes);
}

KQ_INLINE void kq_finish(const kq_matmul_args *args, const kq_gpu_product *product, kq_gpu_job job, int index, int row,
                         float result, float gate) {
    if (index >= job.count || row >= product->rows) return;
    float *output = kq_row(product->output, (size_t)kq_output_row(&args->routing, job, index)) + row;
    if (product->bias) result += product->bias[row];
    if (product->side[1].data) result = kq_silu(gate) * result;
    if (product->add) result = *output + result;
    if (job.expert < 0 && args->routing.bad_id) *args->routing.bad_id = 1;
    *output = job.expert < 0 ? kq_float_of(KQ_NAN_BITS) : result;
}

/* The same for a lane's share of a tensor core's result. */
KQ_INLINE void kq_finish_group(const kq_matmul_args *args, const kq_gpu_product *product, kq_gpu_job job, int group,
                               int tile, const float result[4], const float gate[4]) {
    const int lane = kq_lane_id();
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        kq_finish(args, product, job, group * KQ_TOKEN_GROUP + lane % 4 * 2 + i % 2,
                  tile * KQ_TILE_ROWS + lane / 4 * 2 + i / 2, result[i], gate[i]);
}

/* Copies the codebooks in use to shared memory, and returns where all of them would start. The block must synchronize
 * before it decodes. */
KQ_INLINE const uint32_t *kq_stage_codebooks(const uint32_t *codebooks, int first, int words, uint8_t *shared) {
    for (int i = kq_thread(); i < words / 4; i += kq_threads())
        ((kq_quad *)shared)[i] = ((const kq_quad *)(codebooks + first))[i];
    return (const uint32_t *)shared - first;
}
