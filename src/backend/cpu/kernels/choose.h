/* The ops that choose: experts, their mixture, and the likeliest token. */
#pragma once

#include "backend/cpu/kernels/simd.h"

_Static_assert(KQ_MAX_ROUTED * sizeof(uint32_t) <= KQ_SCRATCH_BYTES, "scratch is too small");

/* kq_order_key, which is never 0. */
KQ_INLINE kq_lane order_keys(kq_float_lane x) {
    const kq_lane magnitude = magnitude_bits(x), negative = (kq_lane)((kq_signed_lane)kq_lane_bits(x) >> 31);
    return (0x80000000u + ((magnitude ^ negative) - negative)) |
           MASK_OF((kq_signed_lane)magnitude > (int32_t)KQ_INFINITY_BITS);
}

/* The lowest index of the highest key. */
static uint32_t best_key(const uint32_t *keys, size_t count) {
    kq_lane highest = kq_lane_of(0), places = kq_lane_of(0);
    for (size_t i = 0; i < count; i += LANES) highest = unsigned_max(highest, load(keys + i));
    const uint32_t best = reduce(unsigned_max, highest);
    for (size_t i = 0; i < count; i += LANES)
        places = unsigned_max(places, ~(lane_numbers() + (uint32_t)i) & MASK_OF(load(keys + i) == best));
    return ~reduce(unsigned_max, places);
}

static void store_keys(const float *x, size_t count, uint32_t *keys) {
    for (size_t i = 0; i < count; i += LANES)
        store(keys + i, order_keys(load_some(x + i, count - i)) & first_lanes(count - i));
}

static void route(const void *argument, int token, void *scratch) {
    const kq_route_op *op = &((const kq_op_job *)argument)->op->route;
    const size_t experts = (size_t)op->logits->width, slots = (size_t)op->slots;
    const float *logits = kq_row(op->logits, (size_t)token);
    int32_t *ids = (int32_t *)kq_row(op->expert_ids, (size_t)token);
    float *weights = kq_row(op->weights, (size_t)token), sum = 0;
    uint32_t *keys = scratch;
    store_keys(logits, experts, keys);
    for (size_t slot = 0; slot < slots; slot++) {
        ids[slot] = (int32_t)best_key(keys, experts);
        keys[ids[slot]] = 0;
        weights[slot] = logits[ids[slot]];
    }
    const float top = weights[0];
    for (size_t slot = 0; slot < slots; slot += LANES)
        store_some(weights + slot, slots - slot, kq_exp(load_some(weights + slot, slots - slot) - top) + top * 0.0f);
    for (size_t slot = 0; slot < slots; slot++) sum += weights[slot];
    for (size_t slot = 0; slot < slots; slot++) weights[slot] /= sum;
}

static void combine(const void *argument, int item, void *scratch) {
    (void)scratch;
    const kq_combine_op *op = &((const kq_op_job *)argument)->op->combine;
    const size_t token = (size_t)item, width = (size_t)op->output->width, slots = (size_t)op->slots;
    const float *weights = kq_row(op->weights, token), *experts = kq_row(op->experts, token * slots);
    const float *shared = op->shared ? kq_row(op->shared, token) : NULL;
    const kq_float_lane gate = shared ? kq_sigmoid(broadcast_float(kq_row(op->shared_gate, token))) : KQ_SPLAT(0);
    float *output = kq_row(op->output, token);
    for (size_t c = 0; c < width; c += LANES) {
        kq_float_lane sum = KQ_SPLAT(0);
        for (size_t slot = 0; slot < slots; slot++)
            sum = kq_fma(broadcast_float(weights + slot),
                         load_some(experts + slot * op->experts->stride + c, width - c), sum);
        if (shared) sum = kq_fma(gate, load_some(shared + c, width - c), sum);
        store_some(output + c, width - c, load_some(output + c, width - c) + sum);
    }
}

/* One pass finds the best stretch, which is then searched. */
static void pick(const void *argument, int row, void *scratch) {
    enum { STRETCH = 1024 };
    const kq_pick_op *op = &((const kq_op_job *)argument)->op->pick;
    const float *logits = kq_row(op->logits, (size_t)row);
    const size_t count = (size_t)op->logits->width;
    kq_lane largest = kq_lane_of(0);
    float best = -__builtin_inff();
    size_t best_first = 0;
    for (size_t first = 0; first < count; first += STRETCH) {
        kq_float_lane top = KQ_SPLAT(best);
        for (size_t i = first; i < KQ_MIN(count, first + STRETCH); i += LANES) {
            const kq_float_lane x = load_some(logits + i, count - i);
            largest = signed_max(largest, magnitude_bits(x));
            top = kq_max(count - i < LANES ? choose(first_lanes(count - i), x, top) : x, top);
        }
        const float highest = kq_float_of(reduce(float_max, kq_lane_bits(top)));
        if (highest > best) best = highest, best_first = first;
    }
    const size_t length = KQ_MIN(STRETCH, count - best_first);
    store_keys(logits + best_first, length, scratch);
    const bool finite = reduce(signed_max, largest) < KQ_INFINITY_BITS;
    *(int32_t *)kq_row(op->output, (size_t)row) = finite ? (int32_t)(best_first + best_key(scratch, length)) : -1;
}
