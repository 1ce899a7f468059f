/* The delta rule over runs of many tokens. Four warps of a block keep 32 rows of one head's state in registers. A fifth
 * stays a chunk of tokens ahead of them: it fetches the convolved vectors, and works out the gains. */
#include "backend/gpu/kernels/delta_steps.h"

enum { CHUNK = KQ_DELTA_CHUNK, ROWS = KQ_DELTA_PART_ROWS, WARPS = ROWS / KQ_DELTA_WARP_ROWS };

typedef struct {
    kq_barrier filled[2];
    kq_delta_scalars scalars[2][CHUNK + 1]; /* those past the last token do not fold */
} block_memory;

typedef struct {
    kq_run run;
    int head, part, size;
    block_memory *shared;
} block_work;

/* Two of a chunk's queries, keys and the block's part of its values, and then each warp's chains of its outputs. */
KQ_INLINE float *buffer_at(int size, int index) {
    return (float *)kq_shared() + (size_t)(index * CHUNK * (2 * size + ROWS));
}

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
        KQ_UNROLL
        for (int kind = 0; kind < 3; kind++) {
            const int key_head = kind * args->key_heads + head % args->key_heads, width = kind < 2 ? size : ROWS;
            const float *source =
                kind < 2 ? kq_mixed_key(args, key_head, first) : kq_mixed_value(args, head, work->part, first);
            kq_copy_start(work->shared->filled + chunk % 2, buffer_at(size, chunk % 2) + (size_t)(kind * CHUNK * size),
                          source, tokens * width * 4, false);
        }
        const float decayed = kq_decay_along(&gain, kq_decay(alpha, bias, decay_rate), tokens, CHUNK);
        if (lane <= CHUNK) work->shared->scalars[chunk % 2][lane] = kq_scalars_of(decayed, beta, size);
        kq_sync_block();
        done += tokens;
        if (lane == 0 && done == kept_tokens(work)) *kept_gain = gain;
    }
}

typedef struct {
    kq_state_rows rows;
    kq_chain keys[2];       /* the current token's and the next one's, by turns */
    kq_float_pair recalled; /* with the current key */
} carried;

/* Where the warp keeps a token's chain of a pair of rows. Two chains make a quad, and the padding spreads the banks. */
enum { CHAIN_QUADS = 4 * CHUNK + 4 };

KQ_INLINE int chain_quad(int chain, int token, int pair) { return chain / 2 * CHAIN_QUADS + 4 * token + pair; }

/* The next token's dots are started before this one's outputs, which then fill the wait for their sums. A fold has to
 * come between the two. */
KQ_INLINE void take_token(carried *state, int size, const float *buffer, int token, int key,
                          const kq_delta_scalars *scalars, bool folds, kq_float_pair *chains) {
    const float *query_at = buffer + (size_t)token * size, *key_at = query_at + (size_t)CHUNK * size;
    kq_chain query;
    kq_load_chain(key_at + size, size, state->keys[1 - key].quad); /* past the chunk's end, nothing uses it */
    kq_load_chain(query_at, size, query.quad);
    const kq_delta_scalars own = scalars[token];
    const kq_float_pair value =
        *(const kq_float_pair *)(buffer + (2 * CHUNK * size + token * ROWS + kq_first_state_row(kq_warp_id())));
    kq_delta_update(&state->rows, size, &state->keys[key], value, state->recalled, own.gain, own.rate);
    if (!folds) state->recalled = kq_whole_dots(&state->rows, size, &state->keys[1 - key]);
    chains[(size_t)8 * token] = kq_chain_dots(&state->rows, size, &query);
    if (!folds) return;
    if (scalars[token + 1].fold != 1) kq_fold_state(&state->rows, size, scalars[token + 1].fold);
    state->recalled = kq_whole_dots(&state->rows, size, &state->keys[1 - key]);
}

KQ_INLINE void take_chunk(const block_work *work, int chunk, int tokens, carried *state, kq_float_pair *chains) {
    enum { AT_ONCE = 4 };
    const int size = work->size;
    const float *queries = buffer_at(size, chunk % 2);
    const kq_delta_scalars *scalars = work->shared->scalars[chunk % 2];
    kq_load_chain(queries + (size_t)CHUNK * size, size, state->keys[0].quad);
    const uint32_t folds = kq_ballot(scalars[kq_lane_id() % CHUNK].fold != 1);
    if (folds & 1) kq_fold_state(&state->rows, size, scalars->fold);
    state->recalled = kq_whole_dots(&state->rows, size, &state->keys[0]);
    KQ_NO_UNROLL
    for (int token = 0; token < tokens;) {
        if (token + AT_ONCE <= tokens && !((folds & ((1u << CHUNK) - 1)) >> (token + 1) & ((1u << AT_ONCE) - 1))) {
            KQ_UNROLL
            for (int i = 0; i < AT_ONCE; i++, token++)
                take_token(state, size, queries, token, i % 2, scalars, false, chains);
            continue;
        }
        take_token(state, size, queries, token, 0, scalars, true, chains);
        state->keys[0] = state->keys[1];
        token++;
    }
}

/* Lane 4i + p adds up the chains of the warp's pair of rows p, for tokens i and 8 + i. */
KQ_INLINE void store_outputs(const kq_delta_args *args, const block_work *work, int chunk, int done,
                             const kq_float_quad *chains) {
    const int pair = kq_lane_id() % 4, row = work->part * ROWS + kq_warp_id() * KQ_DELTA_WARP_ROWS + 2 * pair;
    KQ_UNROLL
    for (int first = 0; first < CHUNK; first += 8) {
        const int token = first + kq_lane_id() / 4;
        if (token >= chunk_tokens(work, done)) continue;
        const kq_float_quad a = chains[chain_quad(0, token, pair)], b = chains[chain_quad(2, token, pair)];
        const kq_float_quad c = chains[chain_quad(4, token, pair)], d = chains[chain_quad(6, token, pair)];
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
    kq_float_quad *chains = (kq_float_quad *)buffer_at(size, 2) + chain_quad(warp * KQ_DELTA_CHAINS, 0, 0);
    kq_float_pair *own_chain =
        (kq_float_pair *)(chains + chain_quad(kq_lane_id() / 4, 0, kq_lane_id() % 4)) + kq_lane_id() / 4 % 2;
    carried state;
    state.rows = kq_load_state(kept, size, row, work.run.position == 0);
    kq_await_previous();
    kq_release_next();
    for (int chunk = 0, done = 0; done < work.run.count; chunk++) {
        kq_sync_block();
        kq_barrier_wait(shared.filled + chunk % 2, chunk / 2 % 2);
        take_chunk(&work, chunk, chunk_tokens(&work, done), &state, own_chain);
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
