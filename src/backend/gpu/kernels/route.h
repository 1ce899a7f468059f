/* Choosing a token's experts. A warp does it, and lane i ends with slot i. */
#pragma once

#include "backend/choose_math.h"
#include "backend/gpu/choose_args.h"
#include "backend/gpu/kernels/primitives.h"

KQ_INLINE uint64_t kq_warp_best(uint64_t rank) {
    const uint32_t key = (uint32_t)(rank >> 32), best = kq_warp_max(key);
    return (uint64_t)best << 32 | kq_warp_max(key == best ? (uint32_t)rank : 0);
}

/* The ids of the first `slots` slots. */
KQ_INLINE int kq_route_ids(const kq_route_args *args, int token, int slots) {
    enum { KEPT = 8 }; /* experts in each lane's registers */
    const float *logits = kq_row(args->logits, (size_t)token);
    const int lane = kq_lane_id();
    uint32_t kept[KEPT]; /* a chosen expert's key becomes 0, which is below all others */
    KQ_UNROLL
    for (int i = 0; i < KEPT; i++) {
        const int expert = lane + i * KQ_WARP;
        kept[i] = kq_order_key(logits[KQ_MIN(expert, args->experts - 1)]) & -(uint32_t)(expert < args->experts);
    }
    uint64_t bound = UINT64_MAX;
    int id = 0;
    KQ_NO_UNROLL
    for (int slot = 0; slot < slots; slot++) {
        uint32_t key = 0, index = 0;
        KQ_UNROLL
        for (int i = 0; i < KEPT; i++) key = KQ_MAX(key, kept[i]);
        KQ_UNROLL
        for (int i = KEPT - 1; i >= 0; i--) index = kept[i] == key ? (uint32_t)(lane + i * KQ_WARP) : index;
        uint64_t best = (uint64_t)key << 32 | ~index;
        KQ_NO_UNROLL
        for (int expert = lane + KEPT * KQ_WARP; expert < args->experts; expert += KQ_WARP) {
            const uint64_t rank = kq_rank(logits[expert], expert);
            if (rank <= bound) best = KQ_MAX(best, rank);
        }
        best = kq_warp_best(best);
        KQ_UNROLL
        for (int i = 0; i < KEPT; i++) kept[i] = kq_ranked_index(best) == lane + i * KQ_WARP ? 0 : kept[i];
        id = lane == slot ? kq_ranked_index(best) : id;
        bound = best - 1;
    }
    return id;
}

KQ_INLINE float kq_route_weights(const kq_route_args *args, int token, int id) {
    const float logit = kq_row(args->logits, (size_t)token)[id];
    const float weight = kq_route_weight(logit, kq_shuffle_float(logit, 0));
    float sum = 0;
    for (int slot = 0; slot < args->slots; slot++) sum += kq_shuffle_float(weight, slot);
    return weight / sum;
}
