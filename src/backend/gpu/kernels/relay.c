/* Products of a few tokens for each matrix, on Hopper. It is compiled once for each KQ_FORMAT.
 *
 * An item is one step of one tile. Sixteen warps take a block's items by turns, so that even a panel of three tiles
 * keeps them all busy. A tile's sums are relayed through shared memory: a warp computes its terms, waits until the step
 * before has been added, and adds its own. */
#include "backend/gpu/kernels/pieces.h"
#include "backend/gpu/kernels/relay_step.h"

#define FORMAT (&KQ_CODEC->format)

/* A step of the current piece, or of one to come, and its stage. */
typedef struct {
    int step, stage, parity;
} cursor;

KQ_INLINE void advance(const kq_relay_args *args, cursor *at, int steps) {
    at->step += steps, at->stage += steps;
    if (at->stage >= args->stages) at->stage -= args->stages, at->parity ^= 1;
}

KQ_INLINE uint8_t *stage_at(const kq_relay_args *args, int stage) {
    return (uint8_t *)__builtin_assume_aligned(kq_shared() + (args->stages_at + stage * args->stage_bytes), 16);
}

/* Its phase ends when the stage's step has been added to the tile's sums. */
KQ_INLINE kq_barrier *added(const kq_relay_args *args, int stage, int tile) {
    return (kq_barrier *)(kq_shared() + args->added_at) + (stage * args->tiles + tile);
}

KQ_INLINE void fetch_weights(const kq_relay_args *args, const kq_piece *piece, cursor *at) {
    const kq_hopper_work *work = &args->work;
    const kq_hopper_product *product = &work->products[piece->product];
    const int bytes = kq_tile_bytes(FORMAT, KQ_STEP), tiles = kq_piece_tiles(work, piece);
    const size_t offset = kq_piece_offset(work, piece);
    for (; at->step < work->steps; advance(args, at, KQ_RELAY_PRODUCERS)) {
        kq_barrier_wait(kq_stage_emptied(at->stage), !at->parity);
        KQ_NO_UNROLL
        for (int side = args->gate_tiles > 0; side >= 0; side--)
            kq_copy_pieces_start(kq_stage_filled(at->stage),
                                 stage_at(args, at->stage) + (args->weights_at + (side ? 0 : args->gate_tiles * bytes)),
                                 product->data[side] + offset + (size_t)(at->step * bytes), bytes, tiles,
                                 work->steps * bytes, work->streams);
    }
}

KQ_INLINE void fetch_records(const kq_relay_args *args, const kq_piece *piece, cursor *at) {
    const kq_hopper_work *work = &args->work;
    const int row = kq_lane_id() / 4, byte = kq_lane_id() % 4 * 16, bytes = kq_record_bytes(FORMAT->family);
    const kq_gpu_job job = piece->job;
    uint32_t first[KQ_MAX_TOKEN_GROUPS];
    KQ_UNROLL
    for (int group = 0; group < KQ_MAX_TOKEN_GROUPS; group++)
        first[group] = (uint32_t)kq_input_row(&work->routing, job, group * KQ_TOKEN_GROUP + row) * work->steps;
    for (; at->step < work->steps; advance(args, at, KQ_RELAY_PRODUCERS)) {
        kq_barrier_wait(kq_stage_emptied(at->stage), !at->parity);
        KQ_UNROLL
        for (int group = 0; group < KQ_MAX_TOKEN_GROUPS; group++) {
            if (group * KQ_TOKEN_GROUP + row >= job.count) break;
            const uint8_t *record = work->input + (size_t)(first[group] + at->step) * bytes;
            KQ_UNROLL
            for (int line = 0; line < bytes / 64; line++)
                kq_copy_quad((void *)kq_staged_byte(stage_at(args, at->stage), group, row, line, byte),
                             record + kq_record_byte_at(false, row, line, byte));
        }
        kq_arrive_after_copies(kq_stage_filled(at->stage));
    }
}

/* Those of a kind take the steps by turns. */
KQ_INLINE void produce(const kq_relay_args *args, bool weights, int producer) {
    if (!weights) kq_await_previous();
    cursor at = {producer, producer, 0};
    for (const kq_piece *piece = kq_pieces(); piece->job.count; piece++, at.step -= args->work.steps) {
        if (at.step >= args->work.steps) continue;
        if (weights) fetch_weights(args, piece, &at);
        else fetch_records(args, piece, &at);
    }
}

KQ_INLINE kq_float_quad *sums_of(const kq_relay_args *args, int tile) {
    return (kq_float_quad *)(kq_shared() + (args->sums_at + tile * args->sum_bytes)) + kq_lane_id();
}

/* Waits until the step before has been added to this tile. */
KQ_INLINE void await_sums(const kq_relay_args *args, const cursor *at, int tile) {
    kq_barrier_wait(added(args, (at->stage ? at->stage : args->stages) - 1, tile), at->parity ^ !at->stage);
}

/* A gate's last sums are read by its weight's last item, so its next piece waits for that. */
KQ_INLINE void receive(const kq_relay_args *args, const cursor *at, int tile, int groups, kq_float_quad *sums) {
    await_sums(args, at, !at->step && tile < args->gate_tiles ? tile + args->gate_tiles : tile);
    const kq_float_quad zero = {{0, 0, 0, 0}};
    KQ_UNROLL
    for (size_t group = 0; group < (size_t)groups; group++)
        sums[group] = at->step ? sums_of(args, tile)[group * KQ_WARP] : zero;
}

/* Adds an item to the sums, which are `relayed` or else the warp's own. */
KQ_INLINE void add_item(const kq_relay_args *args, const cursor *at, int tile, int groups, bool relayed,
                        kq_float_quad *sums) {
    const uint8_t *records = stage_at(args, at->stage);
    const uint8_t *weights = (const uint8_t *)__builtin_assume_aligned(
        records + (args->weights_at + tile * kq_tile_bytes(FORMAT, KQ_STEP)), 16);
    const kq_codebook codebooks = kq_staged_codebooks(args->work.codebooks, kq_shared() + KQ_HOPPER_CODEBOOK_AT);
    const bool holds = kq_holds_terms(FORMAT, groups);
    kq_float_quad terms[8];
    kq_barrier_wait(kq_stage_filled(at->stage), at->parity);
    if (holds) kq_relay_step(KQ_CODEC, weights, codebooks, records, groups, terms);
    if (relayed) receive(args, at, tile, groups, sums);
    if (!holds) kq_relay_step(KQ_CODEC, weights, codebooks, records, groups, sums);
    KQ_UNROLL
    for (int i = 0; holds && i < 4 * groups * kq_step_terms(FORMAT); i++)
        sums[i / 4 % groups].value[i % 4] += terms[i / 4].value[i % 4];
}

KQ_INLINE void release(const kq_relay_args *args, const cursor *at, int tile) {
    kq_barrier_arrive(added(args, at->stage, tile));
    kq_barrier_arrive(kq_stage_emptied(at->stage));
}

/* Storing the sums also shows that all loads from the stage have ended. */
KQ_INLINE void pass_on(const kq_relay_args *args, const kq_piece *piece, const cursor *at, int tile, int groups,
                       const kq_float_quad *sums) {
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
    if (ends) kq_finish_tile(&args->work, piece, own, groups * KQ_TOKEN_GROUP, results);
}

/* With a tile for each warp there is nothing to relay. */
KQ_INLINE void take_whole_tile(const kq_relay_args *args, cursor *at, int tile, int groups, kq_float_quad *sums) {
    const kq_float_quad zero = {{0, 0, 0, 0}};
    KQ_UNROLL
    for (int group = 0; group < groups; group++) sums[group] = zero;
    KQ_NO_UNROLL
    for (;; advance(args, at, 1)) {
        add_item(args, at, tile, groups, false, sums);
        if (at->step == args->work.steps - 1) break;
        kq_yield_shared();
        release(args, at, tile);
    }
    if (tile < args->gate_tiles) await_sums(args, at, tile + args->gate_tiles);
}

KQ_INLINE void take_items(const kq_relay_args *args, const kq_piece *piece, cursor *at, int *tile, int groups) {
    KQ_NO_UNROLL
    do {
        kq_float_quad sums[KQ_MAX_TOKEN_GROUPS];
        if (args->tiles == args->consumers) take_whole_tile(args, at, *tile, groups, sums);
        else add_item(args, at, *tile, groups, true, sums);
        pass_on(args, piece, at, *tile, groups, sums);
        const bool wraps = *tile + args->tile_advance >= args->tiles;
        *tile += args->tile_advance - (wraps ? args->tiles : 0);
        advance(args, at, args->step_advance + wraps);
    } while (at->step < args->work.steps);
}

KQ_INLINE void consume(const kq_relay_args *args, int warp) {
    if (warp >= args->consumers) return;
    const int step = (int)((unsigned)warp / (unsigned)args->tiles);
    int tile = warp - step * args->tiles;
    cursor at = {step, step, 0};
    kq_await_previous();
    for (const kq_piece *piece = kq_pieces();; piece++, at.step -= args->work.steps) {
        const int tokens = kq_uniform(piece->job.count);
        if (!tokens) return;
        if (at.step >= args->work.steps) continue;
        if (tokens <= KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 1);
        else if (tokens <= 2 * KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 2);
        else if (tokens <= 3 * KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 3);
        else take_items(args, piece, &at, &tile, 4);
    }
}

/* A matrix's jobs run at the same time, and share its weights in the cache. Experts' jobs come largest first, so that
 * taking them in order gives all blocks alike. */
KQ_INLINE kq_piece find_piece(const kq_hopper_work *work, int index) {
    const int jobs = kq_job_count(&work->routing, work->most_jobs), patch = kq_block() + index * kq_blocks();
    const kq_piece none = {{0}};
    if (patch >= jobs * work->panels) return none;
    const unsigned run = work->routing.ids ? work->panels : jobs, major = patch / run, minor = patch % run;
    return kq_whole_piece(work, (int)(work->routing.ids ? minor : major), (int)(work->routing.ids ? major : minor));
}

KQ_KERNEL(KQ_JOIN(kq_relay_, KQ_FORMAT), kq_relay_args, KQ_RELAY_THREADS, 1) {
    const kq_hopper_work *work = &args->work;
    const uint32_t codebook_word = kq_codebook_word(work->codebooks);
    if (kq_thread() < args->stages) {
        kq_copy_barrier_init(kq_stage_filled(kq_thread()), KQ_WARP + 1 + (args->gate_tiles > 0));
        kq_copy_barrier_init(kq_stage_emptied(kq_thread()), args->tiles * KQ_WARP);
    }
    if (kq_thread() < args->stages * args->tiles) kq_copy_barrier_init(added(args, 0, kq_thread()), KQ_WARP);
    kq_stage_codebooks(work->codebooks, codebook_word, kq_shared() + KQ_HOPPER_CODEBOOK_AT);
    kq_await_jobs(work);
    if (kq_thread() < KQ_MAX_PIECES) kq_pieces()[kq_thread()] = find_piece(work, kq_thread());
    kq_sync_block();
    const int warp = kq_uniform(kq_warp_id()), producer = warp - KQ_RELAY_CONSUMERS;
    if (producer >= 0) {
        KQ_KEEP_REGISTERS(32);
        produce(args, producer < KQ_RELAY_PRODUCERS, producer % KQ_RELAY_PRODUCERS);
    } else {
        KQ_TAKE_REGISTERS(112);
        consume(args, warp);
    }
}
