/* Routing to experts, mixing their results, and picking the likeliest token. */
#include "backend/choose_math.h"
#include "backend/gpu/choose_args.h"
#include "backend/gpu/kernels/primitives.h"

KQ_INLINE uint64_t warp_best(uint64_t rank) {
    const uint32_t key = (uint32_t)(rank >> 32), best = kq_warp_max(key);
    return (uint64_t)best << 32 | kq_warp_max(key == best ? (uint32_t)rank : 0);
}

/* A warp takes a token, and lane i ends with its slot i. */
KQ_KERNEL(kq_route, kq_route_args, KQ_CHOOSE_THREADS, 1) {
    enum { KEPT = 8 }; /* experts in each lane's registers */
    kq_begin();
    const int token = kq_block() * kq_warps() + kq_warp_id(), lane = kq_lane_id();
    if (token >= args->tokens) return;
    const float *logits = kq_row(args->logits, (size_t)token);
    uint32_t kept[KEPT]; /* a chosen expert's key becomes 0, which is below all others */
    KQ_UNROLL
    for (int i = 0; i < KEPT; i++) {
        const int expert = lane + i * KQ_WARP;
        kept[i] = kq_order_key(logits[KQ_MIN(expert, args->experts - 1)]) & -(uint32_t)(expert < args->experts);
    }
    uint64_t bound = UINT64_MAX;
    int id = 0;
    KQ_NO_UNROLL
    for (int slot = 0; slot < args->slots; slot++) {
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
        best = warp_best(best);
        KQ_UNROLL
        for (int i = 0; i < KEPT; i++) kept[i] = kq_ranked_index(best) == lane + i * KQ_WARP ? 0 : kept[i];
        id = lane == slot ? kq_ranked_index(best) : id;
        bound = best - 1;
    }
    const float logit = logits[id], weight = kq_route_weight(logit, kq_shuffle_float(logit, 0));
    float sum = 0;
    for (int slot = 0; slot < args->slots; slot++) sum += kq_shuffle_float(weight, slot);
    if (lane >= args->slots) return;
    ((int32_t *)kq_row(args->ids, (size_t)token))[lane] = id;
    kq_row(args->weights, (size_t)token)[lane] = weight / sum;
}

KQ_KERNEL(kq_combine, kq_combine_args, KQ_CHOOSE_THREADS, 1) {
    kq_begin();
    const int parts = KQ_DIVIDE_UP(args->width, KQ_CHOOSE_THREADS),
              column = kq_block() % parts * KQ_CHOOSE_THREADS + kq_thread();
    const size_t token = (size_t)(kq_block() / parts);
    if (column >= args->width) return;
    float *output = kq_row(args->output, token) + column, sum = 0;
    const float before = *output, shared = args->shared.data ? kq_row(args->shared, token)[column] : 0;
    const float gate = args->shared.data ? *kq_row(args->shared_gate, token) : 0;
    KQ_UNROLL_BY(8)
    for (int slot = 0; slot < args->slots; slot++)
        sum =
            kq_fma(kq_row(args->weights, token)[slot], kq_row(args->experts, token * args->slots + slot)[column], sum);
    if (args->shared.data) sum = kq_fma(kq_sigmoid(gate), shared, sum);
    *output = before + sum;
}

/* A warp ranks one part of a row. A logit that is not finite outranks all, with the index -1. */
KQ_KERNEL(kq_rank_parts, kq_pick_args, KQ_CHOOSE_THREADS, 1) {
    kq_begin();
    const int item = kq_block() * kq_warps() + kq_warp_id();
    const float *logits = kq_row(args->logits, (size_t)(item / KQ_PICK_PARTS));
    uint64_t best = 0;
    KQ_UNROLL_BY(8)
    for (int i = item % KQ_PICK_PARTS * KQ_WARP + kq_lane_id(); i < args->width; i += KQ_PICK_PARTS * KQ_WARP) {
        const uint64_t rank = kq_is_finite(logits[i]) ? kq_rank(logits[i], i) : kq_rank(kq_float_of(KQ_NAN_BITS), -1);
        best = KQ_MAX(best, rank);
    }
    best = warp_best(best);
    if (kq_lane_id() == 0) args->ranks[item] = best;
}

KQ_KERNEL(kq_pick, kq_pick_args, KQ_WARP, 1) {
    kq_begin();
    const uint64_t *ranks = args->ranks + (size_t)kq_block() * KQ_PICK_PARTS;
    uint64_t best = 0;
    KQ_UNROLL
    for (int i = 0; i < KQ_PICK_PARTS; i += KQ_WARP) best = KQ_MAX(best, ranks[i + kq_thread()]);
    best = warp_best(best);
    if (kq_thread() == 0) *(int32_t *)kq_row(args->output, (size_t)kq_block()) = kq_ranked_index(best);
}
