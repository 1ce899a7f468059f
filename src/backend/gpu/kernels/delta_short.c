/* The whole delta op for short runs. A block takes one value head of one run, with four threads for each channel. The
 * first three quarters convolve a channel of its queries, keys or values. Only the run's own projections wait for the
 * kernel before. */
#include "backend/gpu/kernels/delta_steps.h"

enum { QUERY, KEY, VALUE, GATE, OUTPUT, KINDS, BACK = KQ_CONV_TAPS - 1 };

typedef struct {
    float vectors[KINDS][KQ_DELTA_MAX_SIZE];
    kq_delta_scalars scalars;
} token_memory;

typedef struct {
    kq_run run;
    int head, size;
    token_memory *tokens;
} block_work;

/* `window` opens with the channel's inputs before the run. */
KQ_INLINE void convolve(const kq_delta_args *args, const block_work *work, int kind, int within,
                        float window[KQ_CONV_TAPS], const kq_float_quad *taps) {
    const int kept = work->run.count - work->run.tentative;
    KQ_UNROLL_BY(2)
    for (int token = 0; token < work->run.count; token++) {
        float *own = &work->tokens[token].vectors[kind][within];
        window[BACK] = *own;
        *own = kq_convolve(window, taps->value);
        if (token < kept)
            kq_delta_history(args, work->run.slot, work->run.position + token, work->head, kind)[within] = window[BACK];
        KQ_UNROLL
        for (int i = 0; i < BACK; i++) window[i] = window[i + 1];
    }
}

KQ_INLINE void normalize(const kq_delta_args *args, const block_work *work) {
    KQ_NO_UNROLL
    for (int task = kq_uniform(kq_warp_id()); task < 2 * work->run.count; task += kq_warps()) {
        float *vector = work->tokens[task / 2].vectors[task % 2];
        kq_store_four(vector, work->size, kq_l2_normalized(args, kq_load_four(vector, work->size)));
    }
}

KQ_INLINE void take_token(token_memory *token, int size, int row, kq_state_rows *rows) {
    const kq_delta_scalars scalars = token->scalars;
    kq_chain key, query;
    kq_load_chain(token->vectors[KEY], size, key.quad);
    if (scalars.fold != 1) kq_fold_state(rows, size, scalars.fold);
    kq_delta_update(rows, size, &key, *(const kq_float_pair *)&token->vectors[VALUE][row],
                    kq_whole_dots(rows, size, &key), scalars.gain, scalars.rate);
    kq_load_chain(token->vectors[QUERY], size, query.quad);
    const kq_float_pair dots = kq_whole_dots(rows, size, &query);
    const kq_float_pair outputs = {{dots.value[0] * scalars.output_gain, dots.value[1] * scalars.output_gain}};
    if (kq_lane_id() < 4) *(kq_float_pair *)&token->vectors[OUTPUT][row] = outputs;
}

KQ_INLINE void take_run(const kq_delta_args *args, int size, int most, token_memory *tokens) {
    KQ_SHARED float norm[KQ_DELTA_MAX_SIZE];
    kq_release_next();
    block_work work = {kq_step_entry(args->step, kq_block() / args->value_heads)->run, kq_block() % args->value_heads,
                       size, tokens};
    if (most == 1) work.run.count = 1, work.run.tentative = 0;
    const kq_run run = work.run;
    const int head = work.head, last_kept = run.count - run.tentative - 1, warp = kq_warp_id();
    const int kind = kq_thread() / size, within = kq_thread() % size, row = kq_first_state_row(warp);
    const int channel = kq_delta_channel(args, head, KQ_MIN(kind, VALUE)) + within;
    float *state = kq_delta_state(args, run.slot, head), *gains = kq_delta_gains(args, run.slot, head);

    const kq_float_quad taps = ((const kq_float_quad *)args->filter)[channel];
    if (kind == GATE) norm[within] = args->norm[within];
    float window[KQ_CONV_TAPS];
    KQ_UNROLL
    for (int i = 0; i < BACK; i++) {
        const int position = run.position - BACK + i;
        window[i] = position >= 0 && kind != GATE ? kq_delta_history(args, run.slot, position, head, kind)[within] : 0;
    }
    float gain = run.position ? gains[0] : 1;
    const float bias = args->alpha_bias[head], decay_rate = args->decay_rate[head];
    kq_state_rows rows = kq_load_state(state, size, row, run.position == 0);
    const kq_gpu_rows source = kind == GATE ? args->gate : args->qkv;
    const float *input = kq_row(source, (size_t)run.first) + (kind == GATE ? head * size + within : channel);
    const size_t own_token = (size_t)run.first + KQ_MIN(kq_lane_id(), run.count - 1);
    const bool takes_gains = kq_uniform(warp) == GATE * size / KQ_WARP;
    kq_await_previous();

    const float alpha = takes_gains ? kq_row(args->alpha, own_token)[head] : 0;
    const float beta = takes_gains ? kq_row(args->beta, own_token)[head] : 0;
    float inputs[KQ_DELTA_FEW];
    KQ_UNROLL
    for (int token = 0; token < most; token++) inputs[token] = token < run.count ? input[token * source.stride] : 0;
    KQ_UNROLL
    for (int token = 0; token < most; token++) tokens[token].vectors[kind][within] = inputs[token];
    if (kind != GATE) convolve(args, &work, kind, within, window, &taps);
    if (takes_gains) {
        const float decayed = kq_decay_along(&gain, kq_decay(alpha, bias, decay_rate), run.count, most);
        if (within < run.count) tokens[within].scalars = kq_scalars_of(decayed, beta, size);
    }
    kq_sync_block();
    normalize(args, &work);
    kq_sync_block();
    KQ_NO_UNROLL
    for (int token = 0; token < run.count; token++) {
        take_token(tokens + token, size, row, &rows);
        if (token == last_kept) kq_store_state(state, size, row, &rows);
    }
    kq_sync_block();
    KQ_NO_UNROLL
    for (int token = kq_uniform(warp); token < run.count; token += kq_warps())
        kq_store_four(kq_row(args->output, (size_t)run.first + token) + (size_t)head * size, size,
                      kq_gated_norm(args, kq_load_four(tokens[token].vectors[OUTPUT], size), kq_load_four(norm, size),
                                    kq_load_four(tokens[token].vectors[GATE], size)));
    if (kq_thread() < KQ_DELTA_GAINS) gains[kq_thread()] = tokens[last_kept].scalars.gain;
}

KQ_INLINE void take_any_size(const kq_delta_args *args, int most, token_memory *tokens) {
    if (args->head_size == KQ_DELTA_MAX_SIZE) take_run(args, KQ_DELTA_MAX_SIZE, most, tokens);
    else take_run(args, args->head_size, most, tokens);
}

KQ_KERNEL(kq_delta_token, kq_delta_args, 4 * KQ_DELTA_MAX_SIZE, 2) {
    KQ_SHARED token_memory token;
    take_any_size(args, 1, &token);
}

KQ_KERNEL(kq_delta_few, kq_delta_args, 4 * KQ_DELTA_MAX_SIZE, 1) {
    KQ_SHARED token_memory tokens[KQ_DELTA_FEW];
    take_any_size(args, KQ_DELTA_FEW, tokens);
}
