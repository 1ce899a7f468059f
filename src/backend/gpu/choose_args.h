/* The arguments of the route, combine and pick kernels, and of those that measure the device. */
#pragma once

#include "backend/gpu/layout.h"
#include "backend/gpu/step.h"
#include "base/shortlist.h"

enum {
    KQ_COMBINED_COLUMNS = 4,
    KQ_CHOOSE_THREADS = 256,
    KQ_PICK_PARTS = 1024,
    KQ_MEASURE_THREADS = 512,
    KQ_MEASURE_CHAINS = 8,
    KQ_MEASURE_SHARED = 4096
};

typedef struct {
    kq_gpu_rows logits, ids, weights;
    int32_t tokens, experts, slots;
} kq_route_args;

typedef struct {
    kq_gpu_rows experts, weights, shared, shared_gate, output;
    int32_t tokens, width, slots;
} kq_combine_args;

typedef struct {
    kq_gpu_rows logits, output;
    uint64_t *ranks; /* the best of each of a row's KQ_PICK_PARTS, which take 32 logits at a time by turns */
    kq_shortlist *shortlists;
    int32_t width;
} kq_pick_args;

typedef struct {
    uint32_t *memory;
    size_t count; /* of 16-byte loads, or of rounds of products */
} kq_measure_args;
