/* The inside of a kq_matrix. */
#pragma once

#include "backend/backend.h"
#include "backend/carve.h"

/* One allocation on a device, handed out in aligned pieces. Take every piece to learn its size, allocate it, and take
 * them again. */
typedef struct {
    kq_carving pieces;
    size_t size;
} kq_matrix_memory;

kq_status kq_matrix_allocate(kq_device *device, kq_matrix_memory *memory);
void kq_matrix_release(kq_device *device, kq_matrix_memory *memory);

struct kq_matrix {
    kq_device *device;
    kq_weight weight;
    int max_slots; /* 0 for a plain matrix */
    kq_limits limits;
    size_t workspace_bytes;

    kq_matrix_memory memory;
    void *workspace;
    int32_t *bad_id;

    /* Where host memory passes through, unless the device is the host. */
    int staged_tokens;
    void *staged_input;
    float *staged_output;
    int32_t *staged_ids;
};

/* Checks a shape and fills in all that depends on it alone. */
kq_status kq_matrix_plan(kq_device *device, const kq_matrix_shape *shape, kq_matrix *matrix);

typedef struct {
    kq_value input, output, ids;
} kq_matrix_values;

/* The op of one product. It points into `values`, which this fills. */
kq_op kq_matrix_op(const kq_weight *weight, const kq_product_args *args, kq_matrix_values *values);
