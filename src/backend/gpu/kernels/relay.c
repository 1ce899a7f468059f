/* Products of a few tokens for each matrix, on Hopper. It is compiled once for each KQ_FORMAT.
 *
 * An item is one step of one tile. Sixteen warps take a block's items by turns, so that even a panel of three tiles
 * keeps them all busy. A tile's sums are relayed through shared memory: a warp computes its terms, waits until the step
 * before has been added, and adds its own. */
#include "backend/gpu/kernels/relay_stages.h"

#define FORMAT (&KQ_CODEC->format)

/* Its phase ends when the stage's step has been added to the tile's sums. */
KQ_INLINE kq_barrier *added(const kq_relay_args *args, int stage, int tile) {
    return (kq_barrier *)(kq_shared() + args->added_at) + (stage * args->tiles + tile);
}

KQ_INLINE kq_float_quad *sums_of(const kq_relay_args *args, int tile) {
    return (kq_float_quad *)(kq_shared() + (args->sums_at + tile * args->sum_bytes)) + kq_lane_id();
}

/* Waits until the step before has been added to this tile, or to `all`. */
KQ_INLINE void await_sums(const kq_relay_args *args, const kq_relay_cursor *at, int tile, bool all) {
    const int stage = (at->stage ? at->stage : args->stages) - 1;
    kq_barrier_wait(all ? kq_stage_emptied(stage) : added(args, stage, tile), at->parity ^ !at->stage);
}

/* A gate's last sums are read by its weight's last item, so its next piece waits for that. The weight's own barrier
 * would not do: it can go on to its next phase without the gate. */
KQ_INLINE void receive(const kq_relay_args *args, const kq_relay_cursor *at, int tile, int groups,
                       kq_float_quad *sums) {
    await_sums(args, at, tile, !at->step && tile < args->gate_tiles);
    const kq_float_quad zero = {{0, 0, 0, 0}};
    KQ_UNROLL
    for (size_t group = 0; group < (size_t)groups; group++)
        sums[group] = at->step ? sums_of(args, tile)[group * KQ_WARP] : zero;
}

/* Adds an item to the sums, which are `relayed` or else the warp's own. */
KQ_INLINE void add_item(const kq_relay_args *args, const kq_relay_cursor *at, int tile, int groups, bool relayed,
                        kq_float_quad *sums) {
    const uint8_t *records = kq_relay_stage(args, at->stage);
    const uint8_t *weights = (const uint8_t *)__builtin_assume_aligned(
        records + (args->weights_at + tile * kq_tile_bytes(FORMAT, KQ_STEP)), 16);
    const kq_codebook codebooks = kq_staged_codebooks(args->work.codebooks, kq_shared() + KQ_HOPPER_CODEBOOK_AT);
    const bool holds = kq_holds_terms(FORMAT, groups);
    kq_float_quad terms[16];
    kq_barrier_wait(kq_stage_filled(at->stage), at->parity);
    if (holds) kq_relay_step(KQ_CODEC, weights, codebooks, records, groups, terms);
    if (relayed) receive(args, at, tile, groups, sums);
    if (!holds) kq_relay_step(KQ_CODEC, weights, codebooks, records, groups, sums);
    KQ_UNROLL
    for (int i = 0; holds && i < 4 * groups * kq_step_terms(FORMAT); i++)
        sums[i / 4 % groups].value[i % 4] += terms[i / 4].value[i % 4];
}

KQ_INLINE void release(const kq_relay_args *args, const kq_relay_cursor *at, int tile) {
    kq_barrier_arrive(kq_stage_emptied(at->stage));
    kq_barrier_arrive(added(args, at->stage, tile));
}

/* Storing the sums also shows that all loads from the stage have ended. */
KQ_INLINE void pass_on(const kq_relay_args *args, const kq_piece *piece, const kq_relay_cursor *at, int tile,
                       int groups, const kq_float_quad *sums) {
    KQ_UNROLL
    for (size_t group = 0; group < (size_t)groups; group++) sums_of(args, tile)[group * KQ_WARP] = sums[group];
    const int own = tile - args->gate_tiles;
    const bool ends = at->step == args->work.steps - 1 && own >= 0;
    float results[4 * KQ_MAX_TOKEN_GROUPS];
    KQ_UNROLL
    for (int i = 0; i < 4 * groups; i++) results[i] = sums[i / 4].value[i % 4];
    if (ends && args->gate_tiles) {
        kq_barrier_wait(added(args, at->stage, own), at->parity);
        KQ_UNROLL
        for (int i = 0; i < 4 * groups; i++)
            results[i] = kq_silu(sums_of(args, own)[(size_t)i / 4 * KQ_WARP].value[i % 4]) * results[i];
    }
    release(args, at, tile);
    if (ends)
        kq_finish_tile(&args->work, piece, own, kq_is_rehearsal(piece) ? 0 : piece->job.count, groups * KQ_TOKEN_GROUP,
                       results);
}

/* With a tile for each warp there is nothing to relay. */
KQ_INLINE void take_whole_tile(const kq_relay_args *args, kq_relay_cursor *at, int tile, int groups,
                               kq_float_quad *sums) {
    const kq_float_quad zero = {{0, 0, 0, 0}};
    KQ_UNROLL
    for (int group = 0; group < groups; group++) sums[group] = zero;
    KQ_NO_UNROLL
    for (;; kq_advance_cursor(args, at, 1)) {
        add_item(args, at, tile, groups, false, sums);
        if (at->step == args->work.steps - 1) break;
        kq_yield_shared();
        release(args, at, tile);
    }
    if (tile < args->gate_tiles) await_sums(args, at, tile + args->gate_tiles, false);
}

KQ_INLINE void take_items(const kq_relay_args *args, const kq_piece *piece, kq_relay_cursor *at, int *tile,
                          int groups) {
    KQ_NO_UNROLL
    do {
        kq_float_quad sums[KQ_MAX_TOKEN_GROUPS];
        if (args->tiles == args->consumers) take_whole_tile(args, at, *tile, groups, sums);
        else add_item(args, at, *tile, groups, true, sums);
        pass_on(args, piece, at, *tile, groups, sums);
        const bool wraps = *tile + args->tile_advance >= args->tiles;
        *tile += args->tile_advance - (wraps ? args->tiles : 0);
        kq_advance_cursor(args, at, args->step_advance + wraps);
    } while (at->step < args->work.steps);
}

KQ_INLINE void consume(const kq_relay_args *args, int warp, int most_groups) {
    if (warp >= args->consumers) return;
    const int step = (int)((unsigned)warp / (unsigned)args->tiles);
    int tile = warp - step * args->tiles;
    kq_relay_cursor at = {args->work.steps - 1 + step, step, 0};
    for (const kq_piece *piece = kq_pieces();; piece++, at.step -= args->work.steps) {
        const int tokens = kq_uniform(piece->job.count);
        if (!tokens) return;
        if (at.step >= args->work.steps) continue;
        if (!kq_is_rehearsal(piece)) kq_await_previous();
        if (most_groups == 1 || tokens <= KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 1);
        else if (tokens <= 2 * KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 2);
        else if (tokens <= 3 * KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 3);
        else take_items(args, piece, &at, &tile, 4);
    }
}

/* A matrix's jobs run at the same time, and share its weights in the cache. Experts' jobs come largest first, so that
 * taking them in order gives all blocks alike. */
KQ_INLINE kq_piece find_piece(const kq_hopper_work *work, int index) {
    const int jobs = kq_job_count(&work->routing, work->most_jobs),
              patch = kq_block() + KQ_MAX(index - 1, 0) * kq_blocks();
    const kq_piece none = {{0}};
    if (patch >= jobs * work->panels) return none;
    const unsigned run = work->routing.ids ? work->panels : jobs, major = patch / run, minor = patch % run;
    kq_piece piece =
        kq_whole_piece(work, (int)(work->routing.ids ? minor : major), (int)(work->routing.ids ? major : minor));
    piece.first_step = !index;
    return piece;
}

/* A warp sets up one barrier at a time, so neighbouring ones go to different warps. */
KQ_INLINE void set_up_barriers(const kq_relay_args *args, int warp, int warps) {
    const int own = kq_lane_id() * warps + warp;
    if (own < args->stages) {
        kq_copy_barrier_init(kq_stage_filled(own), KQ_WARP + 1 + (args->gate_tiles > 0));
        kq_copy_barrier_init(kq_stage_emptied(own), args->tiles * KQ_WARP);
    }
    for (int i = own; i < args->stages * args->tiles; i += KQ_WARP * warps)
        kq_copy_barrier_init(added(args, 0, i), KQ_WARP);
}

KQ_INLINE void multiply(const kq_relay_args *args, int most_groups) {
    const kq_hopper_work *work = &args->work;
    const uint32_t codebook_word = kq_codebook_word(work->codebooks);
    enum { LISTERS = KQ_MAX_PIECES / KQ_WARP };
    const int warp = kq_uniform(kq_warp_id()), producer = warp - KQ_RELAY_CONSUMERS;
    if (warp >= LISTERS) set_up_barriers(args, warp - LISTERS, KQ_RELAY_THREADS / KQ_WARP - LISTERS);
    kq_await_jobs(work);
    if (warp < LISTERS) kq_pieces()[kq_thread()] = find_piece(work, kq_thread());
    kq_sync_warp();
    if (warp == 0) kq_lead_off(args, kq_pieces());
    kq_stage_codebooks(work->codebooks, codebook_word, kq_shared() + KQ_HOPPER_CODEBOOK_AT);
    kq_sync_block();
    if (producer >= 0) {
        KQ_KEEP_REGISTERS(32);
        kq_fill_stages(args, producer < KQ_RELAY_PRODUCERS, producer % KQ_RELAY_PRODUCERS);
    } else {
        KQ_TAKE_REGISTERS(112);
        consume(args, warp, most_groups);
    }
}

/* With one group of tokens at most, there are registers for all that the loop needs. */
KQ_KERNEL(KQ_JOIN(kq_relay_1_, KQ_FORMAT), kq_relay_args, KQ_RELAY_THREADS, 1) { multiply(args, 1); }
KQ_KERNEL(KQ_JOIN(kq_relay_4_, KQ_FORMAT), kq_relay_args, KQ_RELAY_THREADS, 1) { multiply(args, KQ_MAX_TOKEN_GROUPS); }
