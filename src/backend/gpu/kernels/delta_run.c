/* The delta rule over runs of many tokens. Four warps of a block keep 32 rows of one head's state in registers. A fifth
 * stays a chunk of tokens ahead of them: it fetches the convolved vectors, and works out the gains. */
#include "backend/gpu/kernels/delta_steps.h"

enum { CHUNK = KQ_DELTA_CHUNK, ROWS = KQ_DELTA_PART_ROWS, WARPS = ROWS / KQ_DELTA_WARP_ROWS };

typedef struct {
    kq_barrier filled[2];
    kq_delta_scalars scalars[2][CHUNK + 2]; /* those past the last token do not fold */
} block_memory;

typedef struct {
    kq_run run;
    int head, part, size;
    block_memory *shared;
} block_work;

/* Two of [query, key, value][token][channel], and then each warp's chains of its outputs: [token][pair][chain][row]. */
KQ_INLINE float *buffer_at(int size, int index) { return (float *)kq_shared() + (size_t)(index * 3 * CHUNK * size); }

KQ_INLINE int kept_tokens(const block_work *work) { return work->run.count - work->run.tentative; }

/* The tokens of the chunk that starts at token `done` of the run. One ends where the remembered tokens do. */
KQ_INLINE int chunk_tokens(const block_work *work, int done) {
    return KQ_MIN(CHUNK, (done < kept_tokens(work) ? kept_tokens(work) : work->run.count) - done);
}

KQ_INLINE void feed(const kq_delta_args *args, const block_work *work) {
    const int lane = kq_lane_id(), head = work->head, size = work->size;
    float *kept_gain = kq_delta_gains(args, work->run.slot, head) + work->part,
          gain = work->run.position ? *kept_gain : 1;
    const float bias = args->alpha_bias[head], decay_rate = args->decay_rate[head];
    kq_await_previous();
    for (int chunk = 0, done = 0; done < work->run.count; chunk++) {
        const int tokens = chunk_tokens(work, done), first = work->run.first + done;
        const size_t own = (size_t)first + KQ_MIN(lane, tokens - 1);
        const float alpha = kq_row(args->alpha, own)[head], beta = kq_row(args->beta, own)[head];
        const int key_head = head % args->key_heads,
                  sources[3] = {key_head, args->key_heads + key_head, 2 * args->key_heads + head};
        KQ_UNROLL
        for (int kind = 0; kind < 3; kind++)
            kq_copy_start(work->shared->filled + chunk % 2, buffer_at(size, chunk % 2) + (size_t)(kind * CHUNK * size),
                          args->mixed + ((size_t)sources[kind] * args->tokens + first) * size, tokens * size * 4,
                          false);
        const float decay = kq_decay(alpha, bias, decay_rate);
        float decayed = 1;
        KQ_UNROLL
        for (int i = 0; i < CHUNK; i++) {
            const float next = gain * kq_shuffle_float(decay, i);
            if (i < tokens && lane == i) decayed = next;
            if (i < tokens) gain = next < KQ_LEAST_GAIN ? 1 : next;
        }
        if (lane < CHUNK + 2) work->shared->scalars[chunk % 2][lane] = kq_scalars_of(decayed, beta, size);
        kq_sync_block();
        done += tokens;
        if (lane == 0 && done == kept_tokens(work)) *kept_gain = gain;
    }
}

typedef struct {
    kq_state_rows rows;
    kq_float_pair recalled; /* with the current token's key */
} carried;

/* The next token's dots are started before this one's outputs, which then fill the wait for their sums. A fold has to
 * come between the two. */
KQ_INLINE kq_float_pair take_token(carried *state, int size, const float *query_at, const kq_chain *key,
                                   const kq_chain *next_key, kq_float_pair value, kq_delta_scalars scalars,
                                   float next_fold, bool folds) {
    kq_chain query;
    kq_load_chain(query_at, size, query.quad);
    kq_delta_update(&state->rows, size, key, value, state->recalled, scalars.gain, scalars.rate);
    if (!folds) state->recalled = kq_whole_dots(&state->rows, size, next_key);
    const kq_float_pair outputs = kq_chain_dots(&state->rows, size, &query);
    if (folds) {
        kq_fold_state(&state->rows, size, next_fold);
        state->recalled = kq_whole_dots(&state->rows, size, next_key);
    }
    return outputs;
}

KQ_INLINE void take_chunk(const block_work *work, int chunk, int tokens, int row, carried *state,
                          kq_float_pair *chains) {
    const int size = work->size;
    const float *queries = buffer_at(size, chunk % 2), *keys = queries + (size_t)CHUNK * size,
                *values = keys + (CHUNK * size + row);
    const kq_delta_scalars *scalars = work->shared->scalars[chunk % 2];
    kq_chain key[2];
    kq_load_chain(keys, size, key[0].quad);
    kq_delta_scalars own = scalars[0], next = scalars[1];
    kq_float_pair value = *(const kq_float_pair *)values;
    if (own.fold != 1) kq_fold_state(&state->rows, size, own.fold);
    state->recalled = kq_whole_dots(&state->rows, size, &key[0]);
    KQ_NO_UNROLL
    for (int first = 0; first < tokens; first += 2) {
        KQ_UNROLL
        for (int i = 0; i < 2; i++) {
            const int token = first + i;
            const size_t at = (size_t)token * size;
            if (token >= tokens) continue;
            /* Past the chunk's end these read whatever follows, and nothing uses it. */
            kq_load_chain(keys + at + size, size, key[1 - i].quad);
            const kq_delta_scalars after = scalars[token + 2];
            const kq_float_pair next_value = *(const kq_float_pair *)(values + at + size);
            chains[(size_t)token * KQ_WARP] =
                next.fold != 1
                    ? take_token(state, size, queries + at, &key[i], &key[1 - i], value, own, next.fold, true)
                    : take_token(state, size, queries + at, &key[i], &key[1 - i], value, own, 1, false);
            own = next, next = after, value = next_value;
        }
    }
}

/* Lane 4i + p adds up the chains of the warp's pair of rows p, for tokens i and 8 + i. */
KQ_INLINE void store_outputs(const kq_delta_args *args, const block_work *work, int chunk, int done,
                             const kq_float_pair *chains) {
    const int pair = kq_lane_id() % 4, row = work->part * ROWS + kq_warp_id() * KQ_DELTA_WARP_ROWS + 2 * pair;
    KQ_UNROLL
    for (int first = 0; first < CHUNK; first += 8) {
        const int token = first + kq_lane_id() / 4;
        if (token >= chunk_tokens(work, done)) continue;
        const kq_float_quad *quads = (const kq_float_quad *)(chains + (token * KQ_WARP + pair * KQ_DELTA_CHAINS));
        const kq_float_quad a = quads[0], b = quads[1], c = quads[2], d = quads[3];
        kq_float_pair outputs;
        KQ_UNROLL
        for (int r = 0; r < 2; r++)
            outputs.value[r] = (((a.value[r] + a.value[2 + r]) + (b.value[r] + b.value[2 + r])) +
                                ((c.value[r] + c.value[2 + r]) + (d.value[r] + d.value[2 + r]))) *
                               work->shared->scalars[chunk % 2][token].output_gain;
        *(kq_float_pair *)(kq_row(args->output, (size_t)work->run.first + (done + token)) +
                           (work->head * work->size + row)) = outputs;
    }
}

KQ_INLINE void carry_run(const kq_delta_args *args, int size) {
    KQ_SHARED block_memory shared;
    const int parts = size / ROWS, warp = kq_uniform(kq_warp_id());
    const block_work work = {kq_step_entry(args->step, kq_block() / parts / args->value_heads)->run,
                             kq_block() / parts % args->value_heads, kq_block() % parts, size, &shared};
    if (kq_thread() < 2) kq_copy_barrier_init(shared.filled + kq_thread(), 3);
    kq_sync_block();
    if (warp == WARPS) {
        feed(args, &work);
        return;
    }
    const int row = kq_first_state_row(work.part * WARPS + warp);
    float *kept = kq_delta_state(args, work.run.slot, work.head);
    kq_float_pair *chains = (kq_float_pair *)buffer_at(size, 2) + (size_t)warp * CHUNK * KQ_WARP;
    carried state = {kq_load_state(kept, size, row, work.run.position == 0), {{0, 0}}};
    kq_await_previous();
    kq_release_next();
    for (int chunk = 0, done = 0; done < work.run.count; chunk++) {
        kq_sync_block();
        kq_barrier_wait(shared.filled + chunk % 2, chunk / 2 % 2);
        take_chunk(&work, chunk, chunk_tokens(&work, done), row, &state,
                   chains + (kq_lane_id() % 4 * KQ_DELTA_CHAINS + kq_lane_id() / 4));
        kq_sync_warp();
        store_outputs(args, &work, chunk, done, chains);
        done += chunk_tokens(&work, done);
        if (done == kept_tokens(&work)) kq_store_state(kept, size, row, &state.rows);
    }
}

#define KERNEL(size) KQ_KERNEL(kq_delta_run_##size, kq_delta_args, KQ_DELTA_RUN_THREADS, 2)
KERNEL(32) { carry_run(args, 32); }
KERNEL(64) { carry_run(args, 64); }
KERNEL(96) { carry_run(args, 96); }
KERNEL(128) { carry_run(args, 128); }
