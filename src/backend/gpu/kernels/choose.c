/* Routing to experts, mixing their results, and picking the likeliest token. */
#include "backend/gpu/kernels/route.h"

/* A warp takes a token. */
KQ_KERNEL(kq_route, kq_route_args, KQ_CHOOSE_THREADS, 1) {
    kq_begin();
    const int token = kq_block() * kq_warps() + kq_warp_id(), lane = kq_lane_id();
    if (token >= args->tokens) return;
    const int id = kq_route_ids(args, token, args->slots);
    const float weight = kq_route_weights(args, token, id);
    if (lane >= args->slots) return;
    ((int32_t *)kq_row(args->ids, (size_t)token))[lane] = id;
    kq_row(args->weights, (size_t)token)[lane] = weight;
}

/* A thread takes KQ_COMBINED_COLUMNS columns, a block's threads apart. */
KQ_KERNEL(kq_combine, kq_combine_args, KQ_CHOOSE_THREADS, 1) {
    enum { EACH = KQ_COMBINED_COLUMNS };
    kq_begin();
    const int parts = KQ_DIVIDE_UP(args->width, EACH * KQ_CHOOSE_THREADS),
              first = kq_block() % parts * EACH * KQ_CHOOSE_THREADS + kq_thread();
    const size_t token = (size_t)(kq_block() / parts);
    const float gate = args->shared.data ? *kq_row(args->shared_gate, token) : 0;
    float *output = kq_row(args->output, token), before[EACH], shared[EACH], sums[EACH] = {0};
    int columns[EACH];
    KQ_UNROLL
    for (int i = 0; i < EACH; i++) {
        columns[i] = KQ_MIN(first + i * KQ_CHOOSE_THREADS, args->width - 1);
        before[i] = first + i * KQ_CHOOSE_THREADS < args->width ? output[columns[i]] : 0;
        shared[i] = args->shared.data ? kq_row(args->shared, token)[columns[i]] : 0;
    }
    KQ_UNROLL_BY(4)
    for (int slot = 0; slot < args->slots; slot++) {
        const float weight = kq_row(args->weights, token)[slot],
                    *result = kq_row(args->experts, token * args->slots + slot);
        KQ_UNROLL
        for (int i = 0; i < EACH; i++) sums[i] = kq_fma(weight, result[columns[i]], sums[i]);
    }
    KQ_UNROLL
    for (int i = 0; i < EACH; i++) {
        if (args->shared.data) sums[i] = kq_fma(kq_sigmoid(gate), shared[i], sums[i]);
        if (first + i * KQ_CHOOSE_THREADS < args->width) output[columns[i]] = before[i] + sums[i];
    }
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
    best = kq_warp_best(best);
    if (kq_lane_id() == 0) args->ranks[item] = best;
}

KQ_KERNEL(kq_pick, kq_pick_args, KQ_WARP, 1) {
    kq_begin();
    const uint64_t *ranks = args->ranks + (size_t)kq_block() * KQ_PICK_PARTS;
    uint64_t best = 0;
    KQ_UNROLL
    for (int i = 0; i < KQ_PICK_PARTS; i += KQ_WARP) best = KQ_MAX(best, ranks[i + kq_thread()]);
    best = kq_warp_best(best);
    if (kq_thread() == 0) *(int32_t *)kq_row(args->output, (size_t)kq_block()) = kq_ranked_index(best);
}
