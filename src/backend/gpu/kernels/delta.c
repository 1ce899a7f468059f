/* What comes before and after the delta rule, for long runs. */
#include "backend/gpu/kernels/delta_steps.h"

KQ_INLINE void convolve_token(const kq_delta_args *args, int head, int token, const kq_float_quad window[KQ_CONV_TAPS],
                              const kq_float_quad taps[4]) {
    kq_float_quad mixed;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const float inputs[KQ_CONV_TAPS] = {window[0].value[i], window[1].value[i], window[2].value[i],
                                            window[3].value[i]};
        mixed.value[i] = kq_convolve(inputs, taps[i].value);
    }
    if (head < 2 * args->key_heads) mixed = kq_l2_normalized(args, mixed);
    const int own = 4 * kq_lane_id(), value_head = head - 2 * args->key_heads;
    float *place = value_head < 0
                       ? kq_mixed_key(args, head, token) + own
                       : kq_mixed_value(args, value_head, own / KQ_DELTA_PART_ROWS, token) + own % KQ_DELTA_PART_ROWS;
    if (own < args->head_size) *(kq_float_quad *)place = mixed;
}

/* A warp convolves one head of some tokens, and normalizes it if it is a query or key. It loads all their inputs at
 * once. Lane i knows the slot and position of input i. */
KQ_KERNEL(kq_delta_convolve, kq_delta_args, KQ_DELTA_THREADS, 3) {
    enum { BACK = KQ_CONV_TAPS - 1, INPUTS = BACK + KQ_DELTA_WARP_TOKENS };
    const int size = args->head_size, heads = 2 * args->key_heads + args->value_heads;
    const int item = kq_block() * kq_warps() + kq_warp_id(), head = item % heads,
              first = item / heads * args->warp_tokens, count = KQ_MIN(args->warp_tokens, args->tokens - first);
    const int kind = (head >= args->key_heads) + (head >= 2 * args->key_heads);
    const size_t channel = (size_t)head * size;
    kq_float_quad taps[4], inputs[INPUTS];
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        taps[i] = ((const kq_float_quad *)args->filter)[channel + KQ_MIN(4 * kq_lane_id(), size - 4) + i];
    const int own = first - BACK + kq_lane_id();
    const kq_gpu_entry *entry = kq_step_entry(args->step, KQ_MAX(KQ_MIN(own, args->tokens - 1), 0));
    const int slots = own < 0 ? -1 : entry->slot, positions = entry->position;
    kq_begin();

    KQ_UNROLL
    for (int i = 0; i < INPUTS; i++)
        inputs[i] =
            kq_load_four(kq_row(args->qkv, (size_t)KQ_MAX(first - BACK + i, 0)) + channel, i - BACK < count ? size : 0);
    KQ_UNROLL
    for (int i = 0; i < KQ_DELTA_WARP_TOKENS; i++) {
        if (i >= count) break;
        const int slot = kq_shuffle_int(slots, i + BACK), position = kq_shuffle_int(positions, i + BACK);
        const uint32_t in_run = kq_ballot(slots == slot) >> i;
        kq_float_quad window[KQ_CONV_TAPS] = {inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]};
        if (!(in_run & 1)) {
            KQ_UNROLL
            for (int tap = 0; tap < BACK; tap++)
                if (!(in_run >> tap & 1))
                    window[tap] = kq_load_four(
                        kq_delta_history(args, slot, position - BACK + tap, head - kind * args->key_heads, kind),
                        position + tap >= BACK ? size : 0);
        }
        convolve_token(args, head, first + i, window, taps);
    }
}

/* A warp normalizes and gates one value head of one token. The last tokens of a run also become its history. */
KQ_KERNEL(kq_delta_finish, kq_delta_args, KQ_DELTA_THREADS, 1) {
    const int size = args->head_size, item = kq_block() * kq_warps() + kq_warp_id();
    const int head = item % args->value_heads, token = item / args->value_heads;
    const kq_float_quad norm = kq_load_four(args->norm, size);
    const kq_gpu_entry *entry = kq_step_entry(args->step, KQ_MIN(token, args->tokens - 1));
    const bool remembered = entry->kept_after >= 0 && entry->kept_after < KQ_CONV_TAPS - 1;
    kq_begin();
    if (token >= args->tokens) return;
    float *output = kq_row(args->output, (size_t)token) + (size_t)head * size;
    const kq_float_quad gate = kq_load_four(kq_row(args->gate, (size_t)token) + (size_t)head * size, size);
    kq_store_four(output, size, kq_gated_norm(args, kq_load_four(output, size), norm, gate));

    if (!remembered) return;
    kq_float_quad inputs[3];
    KQ_UNROLL
    for (int kind = 0; kind < 3; kind++)
        inputs[kind] = kq_load_four(kq_row(args->qkv, (size_t)token) + kq_delta_channel(args, head, kind), size);
    KQ_UNROLL
    for (int kind = 0; kind < 3; kind++)
        kq_store_four(kq_delta_history(args, entry->slot, entry->position, head, kind), size, inputs[kind]);
}
