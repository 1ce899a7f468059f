/* Products of a few tokens for each matrix, on Hopper. It is compiled once for each KQ_FORMAT.
 *
 * An item is one step of one tile. Sixteen warps take a block's items by turns, so that even a panel of three tiles
 * keeps them all busy. A tile's sums are relayed through shared memory: a warp computes its terms, waits until the step
 * before has been added, and adds its own. */
#include "backend/gpu/kernels/pieces.h"
#include "backend/gpu/kernels/relay_step.h"

#define FORMAT (&KQ_CODEC->format)

enum {
    MOST_CREDIT = 500,    /* nanoseconds that a block may catch up on */
    LONGEST_WAIT = 20000, /* for a turn, in case the clock is set back */
};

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

/* The first piece is one last step without weights, records or results. It brings the code into the instruction cache
 * while the input is not ready: behind the weights, each miss would take a microsecond. */
KQ_INLINE bool is_rehearsal(const kq_piece *piece) { return piece->first_step; }

/* Weights asked for faster than memory delivers them only make a queue, in which the kernels before this one wait too. */
KQ_INLINE void await_turn(const kq_relay_args *args, uint32_t *due) {
    uint32_t now = kq_nanoseconds();
    while (*due - now - 1 < LONGEST_WAIT) now = kq_nanoseconds();
    *due = (now - *due > MOST_CREDIT ? now - MOST_CREDIT : *due) + KQ_RELAY_PRODUCERS * args->step_nanoseconds;
}

KQ_INLINE void fetch_weights(const kq_relay_args *args, const kq_piece *piece, cursor *at, uint32_t *due) {
    const kq_hopper_work *work = &args->work;
    const kq_hopper_product *product = &work->products[piece->product];
    const int bytes = kq_tile_bytes(FORMAT, KQ_STEP), tiles = is_rehearsal(piece) ? 0 : kq_piece_tiles(work, piece);
    const size_t offset = kq_piece_offset(work, piece);
    for (; at->step < work->steps; advance(args, at, KQ_RELAY_PRODUCERS)) {
        kq_barrier_wait(kq_stage_emptied(at->stage), !at->parity);
        if (tiles) await_turn(args, due);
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
    const int rows = is_rehearsal(piece) ? 0 : job.count;
    if (rows) kq_await_previous();
    uint32_t first[KQ_MAX_TOKEN_GROUPS];
    KQ_UNROLL
    for (int group = 0; group < KQ_MAX_TOKEN_GROUPS; group++)
        first[group] = (uint32_t)kq_input_row(&work->routing, job, group * KQ_TOKEN_GROUP + row) * work->steps;
    for (; at->step < work->steps; advance(args, at, KQ_RELAY_PRODUCERS)) {
        kq_barrier_wait(kq_stage_emptied(at->stage), !at->parity);
        KQ_UNROLL
        for (int group = 0; group < KQ_MAX_TOKEN_GROUPS; group++) {
            if (group * KQ_TOKEN_GROUP + row >= rows) break;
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
    cursor at = {args->work.steps - 1 + producer, producer, 0};
    uint32_t due = kq_nanoseconds() + (producer ? 0 : args->step_nanoseconds) - MOST_CREDIT;
    for (const kq_piece *piece = kq_pieces(); piece->job.count; piece++, at.step -= args->work.steps) {
        if (at.step >= args->work.steps) continue;
        if (weights) fetch_weights(args, piece, &at, &due);
        else fetch_records(args, piece, &at);
    }
}

KQ_INLINE kq_float_quad *sums_of(const kq_relay_args *args, int tile) {
    return (kq_float_quad *)(kq_shared() + (args->sums_at + tile * args->sum_bytes)) + kq_lane_id();
}

/* Waits until the step before has been added to this tile, or to `all`. */
KQ_INLINE void await_sums(const kq_relay_args *args, const cursor *at, int tile, bool all) {
    const int stage = (at->stage ? at->stage : args->stages) - 1;
    kq_barrier_wait(all ? kq_stage_emptied(stage) : added(args, stage, tile), at->parity ^ !at->stage);
}

/* A gate's last sums are read by its weight's last item, so its next piece waits for that. The weight's own barrier
 * would not do: it can go on to its next phase without the gate. */
KQ_INLINE void receive(const kq_relay_args *args, const cursor *at, int tile, int groups, kq_float_quad *sums) {
    await_sums(args, at, tile, !at->step && tile < args->gate_tiles);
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
    kq_float_quad terms[16];
    kq_barrier_wait(kq_stage_filled(at->stage), at->parity);
    if (holds) kq_relay_step(KQ_CODEC, weights, codebooks, records, groups, terms);
    if (relayed) receive(args, at, tile, groups, sums);
    if (!holds) kq_relay_step(KQ_CODEC, weights, codebooks, records, groups, sums);
    KQ_UNROLL
    for (int i = 0; holds && i < 4 * groups * kq_step_terms(FORMAT); i++)
        sums[i / 4 % groups].value[i % 4] += terms[i / 4].value[i % 4];
}

KQ_INLINE void release(const kq_relay_args *args, const cursor *at, int tile) {
    kq_barrier_arrive(kq_stage_emptied(at->stage));
    kq_barrier_arrive(added(args, at->stage, tile));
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
    if (ends) kq_finish_tile(&args->work, piece, own, is_rehearsal(piece) ? 0 : piece->job.count, groups * KQ_TOKEN_GROUP, results);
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
    if (tile < args->gate_tiles) await_sums(args, at, tile + args->gate_tiles, false);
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

KQ_INLINE void consume(const kq_relay_args *args, int warp, int most_groups) {
    if (warp >= args->consumers) return;
    const int step = (int)((unsigned)warp / (unsigned)args->tiles);
    int tile = warp - step * args->tiles;
    cursor at = {args->work.steps - 1 + step, step, 0};
    for (const kq_piece *piece = kq_pieces();; piece++, at.step -= args->work.steps) {
        const int tokens = kq_uniform(piece->job.count);
        if (!tokens) return;
        if (at.step >= args->work.steps) continue;
        if (!is_rehearsal(piece)) kq_await_previous();
        if (most_groups == 1 || tokens <= KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 1);
        else if (tokens <= 2 * KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 2);
        else if (tokens <= 3 * KQ_TOKEN_GROUP) take_items(args, piece, &at, &tile, 3);
        else take_items(args, piece, &at, &tile, 4);
    }
}

/* A matrix's jobs run at the same time, and share its weights in the cache. Experts' jobs come largest first, so that
 * taking them in order gives all blocks alike. */
KQ_INLINE kq_piece find_piece(const kq_hopper_work *work, int index) {
    const int jobs = kq_job_count(&work->routing, work->most_jobs), patch = kq_block() + KQ_MAX(index - 1, 0) * kq_blocks();
    const kq_piece none = {{0}};
    if (patch >= jobs * work->panels) return none;
    const unsigned run = work->routing.ids ? work->panels : jobs, major = patch / run, minor = patch % run;
    kq_piece piece = kq_whole_piece(work, (int)(work->routing.ids ? minor : major), (int)(work->routing.ids ? major : minor));
    piece.first_step = !index;
    return piece;
}

/* Memory has been idle since the block before this one took its last step. Lane i asks for the start of tile i. */
KQ_INLINE void lead_off(const kq_relay_args *args, const kq_piece *piece) {
    const kq_hopper_work *work = &args->work;
    const int side = kq_lane_id() < args->gate_tiles, tile = kq_lane_id() - (side ? 0 : args->gate_tiles);
    if (args->lead_bytes && piece->job.count && tile < kq_piece_tiles(work, piece))
        kq_prefetch(work->products[piece->product].data[side] + kq_piece_offset(work, piece) +
                        (size_t)(tile * work->steps * kq_tile_bytes(FORMAT, KQ_STEP)), args->lead_bytes);
}

/* A warp sets up one barrier at a time, so each takes a few. */
KQ_INLINE void set_up_barriers(const kq_relay_args *args, int warp, int warps) {
    for (int i = kq_lane_id() * warps + warp; i < args->stages * (2 + args->tiles); i += KQ_WARP * warps) {
        const bool filled = i < args->stages, emptied = !filled && i < 2 * args->stages;
        kq_copy_barrier_init(filled ? kq_stage_filled(i) : emptied ? kq_stage_emptied(i - args->stages) : added(args, 0, i - 2 * args->stages),
                             filled ? KQ_WARP + 1 + (args->gate_tiles > 0) : emptied ? args->tiles * KQ_WARP : KQ_WARP);
    }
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
    if (warp == 0) lead_off(args, kq_pieces());
    kq_stage_codebooks(work->codebooks, codebook_word, kq_shared() + KQ_HOPPER_CODEBOOK_AT);
    kq_sync_block();
    if (producer >= 0) {
        KQ_KEEP_REGISTERS(32);
        produce(args, producer < KQ_RELAY_PRODUCERS, producer % KQ_RELAY_PRODUCERS);
    } else {
        KQ_TAKE_REGISTERS(112);
        consume(args, warp, most_groups);
    }
}

/* With one group of tokens at most, there are registers for all that the loop needs. */
KQ_KERNEL(KQ_JOIN(kq_relay_1_, KQ_FORMAT), kq_relay_args, KQ_RELAY_THREADS, 1) { multiply(args, 1); }
KQ_KERNEL(KQ_JOIN(kq_relay_4_, KQ_FORMAT), kq_relay_args, KQ_RELAY_THREADS, 1) { multiply(args, KQ_MAX_TOKEN_GROUPS); }
