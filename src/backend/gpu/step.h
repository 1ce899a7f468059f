/* A batch in device memory. Kernels take positions and slots from here, so that a captured graph replays unchanged. */
#pragma once

#include "program/op.h"

/* Entry i describes token i, output i and run i, as far as each exists. */
typedef struct {
    int32_t id, slot, position;
    int32_t kept_after; /* the later tokens of its run that are remembered; negative if it is not itself */
    int32_t output_token;
    kq_run run;
} kq_gpu_entry;

/* The entries follow it. */
typedef struct {
    int32_t last_position; /* the highest of any token */
    int32_t padding[7];
} kq_gpu_step;

KQ_INLINE const kq_gpu_entry *kq_step_entry(const kq_gpu_step *step, int index) {
    return (const kq_gpu_entry *)(step + 1) + index;
}

typedef struct {
    float *data;
    size_t stride;
} kq_gpu_rows;

KQ_INLINE float *kq_row(kq_gpu_rows rows, size_t row) { return rows.data + row * rows.stride; }
