/* The delta rule over runs of many tokens. A block keeps 32 rows of one head's state in registers, while chunks of
 * convolved tokens pass through shared memory. */
#include "backend/gpu/kernels/delta_steps.h"

enum { CHUNK = KQ_DELTA_CHUNK, WARPS = KQ_DELTA_PART_ROWS / KQ_DELTA_WARP_ROWS };

/* Lane i has what token i of a chunk needs, apart from its vectors. */
typedef struct {
    float decayed, gain, rate;
    uint32_t folds; /* bit i: token i folds its decayed gain into the state */
} chunk_scalars;

KQ_INLINE chunk_scalars scan_gains(float decay, float beta, int tokens, float *gain) {
    chunk_scalars scalars = {1, 1, 0, 0};
    KQ_UNROLL
    for (int i = 0; i < CHUNK; i++) {
        const float decayed = *gain * kq_shuffle_float(decay, i);
        if (kq_lane_id() == i) scalars.decayed = decayed;
        if (i < tokens) *gain = decayed < KQ_LEAST_GAIN ? 1 : decayed;
    }
    scalars.folds = kq_ballot(scalars.decayed < KQ_LEAST_GAIN);
    scalars.gain = scalars.decayed < KQ_LEAST_GAIN ? 1 : scalars.decayed;
    scalars.rate = kq_sigmoid(beta) / scalars.gain;
    return scalars;
}

/* [query, key, value][token][channel] */
KQ_INLINE float *buffer_at(int size, int index) {
    return (float *)kq_shared() + (size_t)(index % 2 * 3 * CHUNK * size);
}

KQ_INLINE void fetch(const kq_delta_args *args, int size, const kq_run *run, int head, int chunk,
                     kq_barrier *barriers) {
    const int kind = kq_warp_id(), tokens = KQ_MIN(CHUNK, run->count - chunk * CHUNK);
    if (kind >= 3 || tokens <= 0) return;
    const size_t source = (size_t)kind * args->key_heads + (kind < 2 ? head % args->key_heads : head);
    kq_copy_start(barriers + chunk % 2, buffer_at(size, chunk) + (size_t)(kind * CHUNK * size),
                  args->mixed + (source * args->tokens + run->first + (size_t)chunk * CHUNK) * size, tokens * size * 4,
                  false);
}

KQ_INLINE void carry_run(const kq_delta_args *args, int size) {
    KQ_SHARED kq_barrier barriers[2];
    const int parts = size / KQ_DELTA_PART_ROWS, part = kq_block() % parts,
              head = kq_block() / parts % args->value_heads;
    const kq_run run = kq_step_entry(args->step, kq_block() / parts / args->value_heads)->run;
    const int row = kq_first_state_row(part * WARPS + kq_warp_id()), lane = kq_lane_id();
    float *state = kq_delta_state(args, run.slot, head), *kept_gain = kq_delta_gains(args, run.slot, head) + part;
    kq_state_rows rows = kq_load_state(state, size, row, run.position == 0);
    float gain = run.position ? *kept_gain : 1;
    if (kq_thread() < 2) kq_copy_barrier_init(barriers + kq_thread(), 3);
    kq_sync_block();
    kq_await_previous();
    fetch(args, size, &run, head, 0, barriers);

    float *output = kq_row(args->output, (size_t)run.first) + (head * size + row + lane % 2);
    size_t own = (size_t)run.first + KQ_MIN(lane, run.count - 1);
    float alpha = kq_row(args->alpha, own)[head], beta = kq_row(args->beta, own)[head];
    for (int chunk = 0; chunk * CHUNK < run.count; chunk++) {
        const int tokens = KQ_MIN(CHUNK, run.count - chunk * CHUNK);
        const chunk_scalars scalars =
            scan_gains(kq_decay(alpha, args->alpha_bias[head], args->decay_rate[head]), beta, tokens, &gain);
        own = (size_t)run.first + KQ_MIN((chunk + 1) * CHUNK + lane, run.count - 1);
        alpha = kq_row(args->alpha, own)[head], beta = kq_row(args->beta, own)[head];
        kq_sync_block();
        fetch(args, size, &run, head, chunk + 1, barriers);
        kq_barrier_wait(barriers + chunk % 2, chunk / 2 % 2);

        const float *queries = buffer_at(size, chunk), *keys = queries + (size_t)CHUNK * size,
                    *values = keys + (CHUNK * size + row);
        kq_chain key;
        kq_load_chain(keys, size, key.quad);
        KQ_UNROLL_BY(2)
        for (int token = 0; token < tokens; token++, output += args->output.stride) {
            const size_t at = (size_t)token * size;
            if (scalars.folds >> token & 1) kq_fold_state(&rows, size, kq_shuffle_float(scalars.decayed, token));
            const float own_gain = kq_shuffle_float(scalars.gain, token), rate = kq_shuffle_float(scalars.rate, token);
            kq_chain query, next_key;
            kq_load_chain(queries + at, size, query.quad);
            kq_load_chain(keys + at + size, size, next_key.quad);
            const float dot =
                kq_delta_update(&rows, size, &query, &key, *(const kq_float_pair *)(values + at), own_gain, rate);
            if (lane % KQ_DELTA_CHAINS < 2) *output = dot * kq_output_gain(own_gain, size);
            key = next_key;
        }
    }
    kq_release_next();
    kq_store_state(state, size, row, &rows);
    if (kq_thread() == 0) *kept_gain = gain;
}

#define KERNEL(size) KQ_KERNEL(kq_delta_run_##size, kq_delta_args, WARPS *KQ_WARP, 2)
KERNEL(32) { carry_run(args, 32); }
KERNEL(64) { carry_run(args, 64); }
KERNEL(96) { carry_run(args, 96); }
KERNEL(128) { carry_run(args, 128); }
