/* The delta op: one kernel for runs of one token, and three for longer runs. */
#include "backend/gpu/kernels/delta_steps.h"

KQ_INLINE kq_chain scaled_chain(const float *vector, int size, float factor) {
    kq_chain chain;
    kq_load_chain(vector, size, chain.quad);
    KQ_EACH_ELEMENT(i, size) if (i % 2) KQ_CHAIN_ELEMENT(&chain, i) *= factor;
    return chain;
}

/* A block takes one value head of one token, with four threads for each channel. The first three quarters convolve a
 * channel of its query, key or value. Only the token's own projections wait for the kernel before. */
KQ_INLINE void take_token(const kq_delta_args *args, int size) {
    KQ_SHARED float vectors[6][KQ_DELTA_MAX_SIZE]; /* query, key, value, output, norm, gate */
    KQ_SHARED kq_delta_scalars scalars;
    kq_release_next();
    const int head = kq_block() % args->value_heads, warp = kq_warp_id();
    const size_t token = (size_t)(kq_block() / args->value_heads);
    const kq_gpu_entry entry = *kq_step_entry(args->step, (int)token);
    const int kind = kq_thread() / size, within = kq_thread() % size, row = kq_first_state_row(warp);
    const int channel =
        (KQ_MIN(kind, 2) * args->key_heads + (kind < 2 ? head % args->key_heads : head)) * size + within;
    float *state = kq_delta_state(args, entry.slot, head), *gains = kq_delta_gains(args, entry.slot, head);

    const kq_float_quad taps = ((const kq_float_quad *)args->filter)[channel];
    if (kind == 3) vectors[4][within] = args->norm[within];
    float inputs[KQ_CONV_TAPS];
    KQ_UNROLL
    for (int i = 0; i < KQ_CONV_TAPS - 1; i++) {
        const int position = entry.position - (KQ_CONV_TAPS - 1) + i;
        inputs[i] = position >= 0 ? kq_delta_history(args, entry.slot, position)[channel] : 0;
    }
    const float old_gain = entry.position ? gains[0] : 1, bias = args->alpha_bias[head],
                decay_rate = args->decay_rate[head];
    kq_state_rows rows = kq_load_state(state, size, row, entry.position == 0);
    kq_await_previous();

    if (kind < 3) {
        inputs[KQ_CONV_TAPS - 1] = kq_row(args->qkv, token)[channel];
        vectors[kind][within] = kq_convolve(inputs, taps.value);
        if (kind == 2 || head < args->key_heads)
            kq_delta_history(args, entry.slot, entry.position)[channel] = inputs[KQ_CONV_TAPS - 1];
    } else {
        const float alpha = kq_row(args->alpha, token)[head], beta = kq_row(args->beta, token)[head];
        vectors[5][within] = kq_row(args->gate, token)[head * size + within];
        if (within == 0) scalars = kq_scalars_of(old_gain * kq_decay(alpha, bias, decay_rate), beta, size);
    }
    kq_sync_block();

    float factors[2];
    KQ_UNROLL
    for (int which = 0; which < 2; which++)
        factors[which] = kq_l2_factor(kq_sum_of_squares(kq_load_four(vectors[which], size).value, 4), args->epsilon);
    const float gain = scalars.gain, rate = scalars.rate, output_gain = scalars.output_gain;
    if (scalars.fold != 1) kq_fold_state(&rows, size, scalars.fold);
    const kq_chain key = scaled_chain(vectors[1], size, factors[1]);
    kq_delta_update(&rows, size, &key, *(const kq_float_pair *)&vectors[2][row], kq_whole_dots(&rows, size, &key), gain,
                    rate);
    const kq_chain query = scaled_chain(vectors[0], size, factors[0]);
    const kq_float_pair dots = kq_whole_dots(&rows, size, &query);
    const kq_float_pair outputs = {{dots.value[0] * output_gain, dots.value[1] * output_gain}};
    if (kq_lane_id() < 4) *(kq_float_pair *)&vectors[3][row] = outputs;
    kq_store_state(state, size, row, &rows);
    kq_sync_block();
    if (warp == 0)
        kq_store_four(kq_row(args->output, token) + (size_t)head * size, size,
                      kq_gated_norm(args, kq_load_four(vectors[3], size), kq_load_four(vectors[4], size),
                                    kq_load_four(vectors[5], size)));
    if (kq_thread() < KQ_DELTA_GAINS) gains[kq_thread()] = gain;
}

KQ_KERNEL(kq_delta_token, kq_delta_args, 4 * KQ_DELTA_MAX_SIZE, 2) {
    if (args->head_size == KQ_DELTA_MAX_SIZE) take_token(args, KQ_DELTA_MAX_SIZE);
    else take_token(args, args->head_size);
}

KQ_INLINE void convolve_token(const kq_delta_args *args, int head, int token, const kq_float_quad window[KQ_CONV_TAPS],
                              const kq_float_quad taps[4]) {
    kq_float_quad mixed;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const float inputs[KQ_CONV_TAPS] = {window[0].value[i], window[1].value[i], window[2].value[i],
                                            window[3].value[i]};
        mixed.value[i] = kq_convolve(inputs, taps[i].value);
    }
    if (head < 2 * args->key_heads) {
        const float factor = kq_l2_factor(kq_sum_of_squares(mixed.value, 4), args->epsilon);
        KQ_UNROLL
        for (int i = 0; i < 4; i++) mixed.value[i] *= factor;
    }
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
                    window[tap] = kq_load_four(kq_delta_history(args, slot, position - BACK + tap) + channel,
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
    for (int channel = head * size; channel < kq_delta_channels(args); channel += args->value_heads * size)
        kq_store_four(kq_delta_history(args, entry->slot, entry->position) + channel, size,
                      kq_load_four(kq_row(args->qkv, (size_t)token) + channel, size));
}
