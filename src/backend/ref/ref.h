/* The reference back end: plain loops over the file's own blocks. It is the specification of every op. */
#pragma once

#include "backend/backend.h"

typedef void kq_ref_kernel(const kq_op *op, const kq_batch *batch, void *workspace);

kq_ref_kernel kq_ref_embed, kq_ref_matmul, kq_ref_attention, kq_ref_delta, kq_ref_route, kq_ref_combine, kq_ref_pick;

size_t kq_ref_matmul_workspace(const kq_matmul_op *op);
size_t kq_ref_attention_memory(const kq_attention_op *op, int context);
size_t kq_ref_delta_memory(const kq_delta_op *op);
size_t kq_ref_delta_workspace(const kq_delta_op *op);

/* The pairwise tree: neighbours are added, then neighbouring sums, and so on. A missing neighbour counts as zero. */
float kq_ref_tree_sum(const float *x, int count);
/* The pairwise tree over the rounded squares. Every norm uses this order. */
float kq_ref_sum_of_squares(const float *x, int count);
/* x = (x * kq_rms_factor) * weight. */
void kq_ref_rms_norm(float *x, int count, const kq_vector *weight, float epsilon);

static inline float *kq_ref_row(const kq_value *value, size_t row) {
    return (float *)value->data + row * value->stride;
}

static inline const uint8_t *kq_ref_weight_row(const kq_weight *weight, size_t expert, size_t row) {
    return (const uint8_t *)weight->data +
           (expert * weight->rows + row) * kq_row_bytes(weight->format, weight->columns);
}
