/* Which rows a unit of a product works on, and what becomes of its results. */
#pragma once

#include "backend/gpu/kernels/tile.h"
#include "backend/gpu/matmul_args.h"
#include "base/exact.h"

KQ_INLINE const int32_t *kq_id_of(const kq_gpu_routing *routing, int row) {
    if (routing->stride == (size_t)routing->slots) return routing->ids + row;
    return routing->ids + row + (unsigned)row / (unsigned)routing->slots * (routing->stride - routing->slots);
}

/* -1 for an id out of range. */
KQ_INLINE int kq_checked_expert(const kq_gpu_routing *routing, int id) {
    return (unsigned)id < (unsigned)routing->experts ? id : -1;
}

/* `unsorted` is the count if the rows are taken as they come. */
KQ_INLINE int kq_job_count(const kq_gpu_routing *routing, int unsorted) {
    return routing->order ? *routing->job_count : unsorted;
}

KQ_INLINE kq_gpu_job kq_job_at(const kq_gpu_routing *routing, int index) {
    if (routing->order) return routing->jobs[index];
    const int first = index * routing->job_rows;
    const kq_gpu_job job = {0, first, KQ_MIN(routing->job_rows, routing->rows - first)};
    return job;
}

/* Past the job's end, its last row. */
KQ_INLINE int kq_output_row(const kq_gpu_routing *routing, kq_gpu_job job, int index) {
    const int at = job.first + KQ_MIN(index, job.count - 1);
    return routing->order ? routing->order[at] : at;
}

KQ_INLINE int kq_input_of(const kq_gpu_routing *routing, int output_row) {
    return (int)((uint64_t)(2u * output_row) * routing->input_reciprocal >> 32);
}

KQ_INLINE int kq_input_row(const kq_gpu_routing *routing, kq_gpu_job job, int index) {
    return kq_input_of(routing, kq_output_row(routing, job, index));
}

KQ_INLINE int kq_product_of(const kq_matmul_args *args, int unit) {
    int product = 0;
    KQ_UNROLL
    for (int i = 1; i < KQ_GPU_PRODUCTS; i++) product += unit >= args->products[i].first_unit;
    return product;
}

/* A job with a bad id multiplies by the first expert, and its results are then replaced. */
KQ_INLINE const uint8_t *kq_tile_of(const kq_gpu_matrix *matrix, kq_gpu_job job, int tile) {
    return matrix->data + KQ_MAX(job.expert, 0) * matrix->expert_bytes + (size_t)tile * matrix->tile_bytes;
}

KQ_INLINE int kq_step_slabs(const kq_gpu_input *input, int step) {
    return KQ_MIN(KQ_STEP_SLABS, input->slabs - step * KQ_STEP_SLABS);
}

/* The last step of a tile may be short. */
KQ_INLINE int kq_step_bytes(const kq_gpu_matrix *matrix, int step) {
    return KQ_MIN(matrix->step_bytes, matrix->tile_bytes - step * matrix->step_bytes);
}

KQ_INLINE float kq_bad_result(const kq_gpu_routing *routing) {
    if (routing->bad_id) *routing->bad_id = 1;
    return kq_float_of(KQ_NAN_BITS);
}

/* Where a lane's share of a tensor core's result goes, and what is added to it. */
typedef struct {
    float *output[2]; /* of its two tokens; NULL past the job */
    int rows;         /* of its two that exist */
    float bias[2], old[4];
} kq_group_ending;

KQ_INLINE kq_group_ending kq_plan_group(const kq_matmul_args *args, const kq_gpu_product *product, kq_gpu_job job,
                                        int group, int tile) {
    const int row = tile * KQ_TILE_ROWS + kq_lane_id() / 4 * 2, index = group * KQ_TOKEN_GROUP + kq_lane_id() % 4 * 2;
    kq_group_ending ends = {{NULL, NULL}, product->rows - row, {0, 0}, {0, 0, 0, 0}};
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        float *output = kq_row(product->output, (size_t)kq_output_row(&args->routing, job, index + i)) + row;
        ends.output[i] = index + i < job.count ? output : NULL;
        if (product->bias && i < ends.rows) ends.bias[i] = product->bias[row + i];
    }
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        if (product->add && ends.output[i % 2] && i / 2 < ends.rows) ends.old[i] = ends.output[i % 2][i / 2];
    return ends;
}

/* A sum is never -0, so a bias of zero changes nothing. */
KQ_INLINE void kq_finish_group(const kq_matmul_args *args, const kq_gpu_product *product, kq_gpu_job job,
                               const kq_group_ending *ends, kq_float_quad results, kq_float_quad gates) {
    float *result = results.value;
    if (product->side[1].data) {
        KQ_UNROLL
        for (int i = 0; i < 4; i++) result[i] = kq_silu(gates.value[i]) * result[i];
    } else {
        KQ_UNROLL
        for (int i = 0; i < 4; i++) result[i] += ends->bias[i / 2];
    }
    const float bad = job.expert < 0 ? kq_bad_result(&args->routing) : 0;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const float value = job.expert < 0 ? bad : product->add ? ends->old[i] + result[i] : result[i];
        if (ends->output[i % 2] && i / 2 < ends->rows) ends->output[i % 2][i / 2] = value;
    }
}

/* The word that a thread spreads. It is loaded before any weights are asked for, behind which it would wait. */
KQ_INLINE uint32_t kq_codebook_word(kq_gpu_codebooks codebooks) {
    return codebooks.doublings && kq_thread() < codebooks.words ? codebooks.all[codebooks.first + kq_thread()] : 0;
}

/* The block must synchronize before it decodes. Spreading takes a thread for each word. */
KQ_INLINE void kq_stage_codebooks(kq_gpu_codebooks codebooks, uint32_t word, uint8_t *shared) {
    const int quads = (1 << codebooks.doublings) / 4;
    const kq_quad copies = {{word, word, word, word}};
    KQ_NO_UNROLL
    for (int i = 0; i < quads && kq_thread() < codebooks.words; i++)
        ((kq_quad *)shared)[kq_thread() * quads + ((i + kq_thread()) & (quads - 1))] = copies;
    KQ_NO_UNROLL
    for (int i = kq_thread(); !quads && i < codebooks.words / 4; i += kq_threads())
        ((kq_quad *)shared)[i] = ((const kq_quad *)(codebooks.all + codebooks.first))[i];
}

/* Where the lane's copy of all the codebooks would start. */
KQ_INLINE kq_codebook kq_staged_codebooks(kq_gpu_codebooks codebooks, const uint8_t *shared) {
    const int copies = 1 << codebooks.doublings;
    const kq_codebook all = {(const uint32_t *)shared - (ptrdiff_t)codebooks.first * copies, 4u * copies,
                             4u * (kq_thread() & (copies - 1))};
    return all;
}
