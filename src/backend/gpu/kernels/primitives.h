/* All that the kernels know of the machine they run on. They are C, in the subset that C++ compilers take too.
 *
 * Grids and blocks have one dimension, and warps have 32 lanes. A function here that involves a warp is called by all
 * of its lanes. cuda.h documents each primitive; KQ_PRIMITIVES names another header that defines the same. */
#pragma once

#include "backend/gpu/layout.h"
#include "base/lane.h"

typedef struct __attribute__((aligned(16))) {
    uint32_t word[4];
} kq_quad;

typedef struct __attribute__((aligned(8))) {
    uint32_t word[2];
} kq_pair;

typedef struct __attribute__((aligned(16))) {
    float value[4];
} kq_float_quad;

typedef struct __attribute__((aligned(8))) {
    float value[2];
} kq_float_pair;

/* In shared memory. It counts arrivals and copied bytes, and then starts its next phase. */
typedef uint64_t kq_barrier;

#ifdef KQ_PRIMITIVES
#include KQ_PRIMITIVES
#elif defined(__HIP__)
#include "backend/gpu/kernels/amd.h"
#else
#include "backend/gpu/kernels/cuda.h"
#endif

#ifndef KQ_GLOBAL
#define KQ_GLOBAL /* marks a pointer to global memory */
#endif

KQ_INLINE int kq_lane_id(void) { return kq_thread() % KQ_WARP; }
KQ_INLINE int kq_warps(void) { return kq_threads() / KQ_WARP; }
KQ_INLINE int kq_warp_id(void) { return kq_thread() / KQ_WARP; }
/* Tells the compiler that a value is the same in all lanes, so that it can keep it in one register for the warp. */
KQ_INLINE int kq_uniform(int x) { return (int)kq_shuffle((uint32_t)x, 0); }

KQ_INLINE int kq_shuffle_int(int x, int lane) { return (int)kq_shuffle((uint32_t)x, lane); }
KQ_INLINE float kq_shuffle_float(float x, int lane) { return kq_float_of(kq_shuffle(kq_bits_of(x), lane)); }
KQ_INLINE int kq_swap_int(int x, int mask) { return (int)kq_swap((uint32_t)x, mask); }
KQ_INLINE float kq_swap_float(float x, int mask) { return kq_float_of(kq_swap(kq_bits_of(x), mask)); }

KQ_INLINE const uint8_t *kq_shuffle_pointer(const uint8_t *pointer, int lane) {
    const uint64_t bits = (uintptr_t)pointer;
    const uint64_t high = kq_shuffle((uint32_t)(bits >> 32), lane);
    const uintptr_t address = high << 32 | kq_shuffle((uint32_t)bits, lane);
    return (const uint8_t *)(const KQ_GLOBAL uint8_t *)address; // NOLINT(*-int-to-ptr)
}

/* The pairwise tree over each run of `lanes` lanes. */
KQ_INLINE float kq_tree_sum(float x, int lanes) {
    KQ_UNROLL
    for (int mask = 1; mask < KQ_WARP; mask *= 2)
        if (mask < lanes) x += kq_swap_float(x, mask);
    return x;
}

KQ_INLINE float kq_lanes_max(float x, int lanes) {
    KQ_UNROLL
    for (int mask = 1; mask < KQ_WARP; mask *= 2)
        if (mask < lanes) x = kq_max(kq_swap_float(x, mask), x);
    return x;
}

/* The contract's sum of squares, of a vector of which each lane has `count` consecutive elements: 4 or 8. */
KQ_INLINE float kq_sum_of_squares(const float *x, int count) {
    float sum = (x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]);
    if (count == 8) sum += (x[4] * x[4] + x[5] * x[5]) + (x[6] * x[6] + x[7] * x[7]);
    return kq_tree_sum(sum, KQ_WARP);
}

/* For a kernel with nothing to do before its input is ready. */
KQ_INLINE void kq_begin(void) {
    kq_release_next();
    kq_await_previous();
}
