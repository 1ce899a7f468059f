/* What the kernels share, written over a tier's primitives. */
#pragma once

#include <string.h>

#include "backend/cpu/tier.h"
#include "base/exact.h"

#ifndef KQ_LANE_HEADER
#include "backend/cpu/lanes/scalar.h"
#endif

#define OUT_OF_LINE static __attribute__((noinline))
#define UNROLLED(i, count) \
    KQ_UNROLL              \
    for (size_t i = 0; (i) != (size_t)(count); (i)++)

enum {
    LINE = KQ_LINE,
    LANE_BYTES = 4 * LANES,
    FETCH_DISTANCE = 8192, /* how far ahead a stream from memory is fetched */
};

/* Not through memcpy, which GCC splits into halves for AVX2. */
typedef kq_lane lane_in_memory __attribute__((aligned(1), may_alias));

KQ_INLINE kq_lane load(const void *from) { return *(const lane_in_memory *)from; }
KQ_INLINE void store(void *to, kq_lane x) { *(lane_in_memory *)to = x; }
KQ_INLINE kq_float_lane load_floats(const void *from) { return kq_lane_float(load(from)); }
KQ_INLINE void store_floats(void *to, kq_float_lane x) { store(to, kq_lane_bits(x)); }

KQ_INLINE kq_lane broadcast(const void *word) {
    uint32_t x;
    memcpy(&x, word, sizeof x);
    return kq_lane_of(x);
}

KQ_INLINE kq_float_lane broadcast_float(const void *word) { return kq_lane_float(broadcast(word)); }

KQ_INLINE uint32_t first_lane(kq_lane x) {
    uint32_t first;
    memcpy(&first, &x, sizeof first);
    return first;
}

KQ_INLINE kq_lane first_lanes(size_t count) {
    return MASK_OF((kq_signed_lane)lane_numbers() < (int32_t)KQ_MIN(count, LANES));
}

/* These touch no more than `count` floats. Missing ones load as zeros. */
KQ_INLINE kq_float_lane load_some(const float *from, size_t count) {
    return __builtin_expect(count >= LANES, 1) ? load_floats(from) : load_masked(from, first_lanes(count));
}

KQ_INLINE void store_some(float *to, size_t count, kq_float_lane x) {
    if (__builtin_expect(count >= LANES, 1)) store_floats(to, x);
    else store_masked(to, first_lanes(count), x);
}

/* Into the first-level cache, or only the second. No address faults. */
KQ_INLINE void fetch_near(const void *base, size_t offset) { __builtin_prefetch((const char *)base + offset, 0, 3); }
KQ_INLINE void fetch_far(const void *base, size_t offset) { __builtin_prefetch((const char *)base + offset, 0, 2); }
/* Also takes the line from other cores, so that a store to it will not wait. */
KQ_INLINE void fetch_to_write(const void *base, size_t offset) {
    __builtin_prefetch((const char *)base + offset, 1, 3);
}

KQ_INLINE kq_float_lane masked(kq_float_lane x, kq_lane mask) { return kq_lane_float(kq_lane_bits(x) & mask); }

KQ_INLINE kq_float_lane choose(kq_lane mask, kq_float_lane where_set, kq_float_lane elsewhere) {
    return kq_lane_float((kq_lane_bits(where_set) & mask) | (kq_lane_bits(elsewhere) & ~mask));
}

KQ_INLINE kq_lane magnitude_bits(kq_float_lane x) { return kq_lane_bits(x) & 0x7fffffffu; }
KQ_INLINE kq_float_lane to_floats(kq_lane x) { return kq_lane_convert((kq_signed_lane)x); }
/* For magnitudes below 2^22: the nearest integers, in the low 22 bits. */
KQ_INLINE kq_lane nearest(kq_float_lane x) { return kq_lane_bits(x + KQ_ROUNDER); }

KQ_INLINE kq_lane add_floats(kq_lane a, kq_lane b) { return kq_lane_bits(kq_lane_float(a) + kq_lane_float(b)); }
KQ_INLINE kq_lane add_integers(kq_lane a, kq_lane b) { return a + b; }
KQ_INLINE kq_lane float_max(kq_lane a, kq_lane b) { return kq_lane_bits(kq_max(kq_lane_float(a), kq_lane_float(b))); }

typedef kq_lane combiner(kq_lane, kq_lane);

/* One level of the pairwise tree over the elements of `a` and then `b`. */
KQ_INLINE kq_lane combine_neighbours(combiner *combine, kq_lane a, kq_lane b) {
    return combine(evens(a, b), odds(a, b));
}

/* Makes each `run` neighbouring elements of `count` vectors into one, in place. Both are powers of two. */
KQ_INLINE void combine_runs(combiner *combine, kq_lane *x, size_t count, size_t run) {
    UNROLLED (level, __builtin_ctzl(run)) {
        const size_t left = count >> level;
        if (left <= 1) x[0] = combine_neighbours(combine, x[0], x[0]);
        UNROLLED (i, count / 2)
            if (i < left / 2) x[i] = combine_neighbours(combine, x[2 * i], x[2 * i + 1]);
    }
}

KQ_INLINE uint32_t reduce(combiner *combine, kq_lane x) {
    combine_runs(combine, &x, 1, LANES);
    return first_lane(x);
}

/* The pairwise tree over the squares. Squares are never -0, so padding with zeros changes nothing. */
OUT_OF_LINE float sum_of_squares(const float *x, size_t count) {
    enum { LEAF = 4 * LANES, MOST = 128 * LEAF };
    if (count > MOST) {
        size_t half = MOST;
        while (2 * half < count) half *= 2;
        return sum_of_squares(x, half) + sum_of_squares(x + half, count - half);
    }
    kq_lane sums[MOST / LEAF + 1];
    size_t leaves = 0;
    for (size_t first = 0; first < count; first += LEAF) {
        kq_lane squares[LEAF / LANES];
        UNROLLED (i, LEAF / LANES) {
            const size_t at = first + i * LANES;
            const kq_float_lane v = at < count ? load_some(x + at, count - at) : KQ_SPLAT(0);
            squares[i] = kq_lane_bits(v * v);
        }
        combine_runs(add_floats, squares, LEAF / LANES, LEAF / LANES);
        sums[leaves++] = squares[0];
    }
    for (; leaves > 1; leaves = (leaves + 1) / 2) {
        sums[leaves] = kq_lane_of(0);
        for (size_t i = 0; 2 * i < leaves; i++) sums[i] = combine_neighbours(add_floats, sums[2 * i], sums[2 * i + 1]);
    }
    return leaves ? kq_float_of(reduce(add_floats, sums[0])) : 0;
}

/* In place. `x` has room for whole vectors. */
KQ_INLINE void rms_norm(float *x, size_t count, const kq_vector *weight, float epsilon) {
    const float factor = kq_rms_factor(sum_of_squares(x, count), (int)count, epsilon);
    for (size_t c = 0; c < count; c += LANES)
        store_floats(x + c, load_floats(x + c) * factor * load_some((const float *)weight->data + c, count - c));
}
