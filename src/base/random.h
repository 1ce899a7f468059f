/* SplitMix64: the one source of pseudo-random numbers, the same on every machine. */
#pragma once

#include <stdint.h>

static inline uint64_t kq_random(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

/* Uniform in [-1, 1). */
static inline float kq_random_signed(uint64_t *state) { return (float)((int32_t)kq_random(state) >> 8) * 0x1p-23f; }
