/* Products with too few tiles to give every warp its own: the warps of a block split the columns.
 *
 * A block takes every kq_blocks()-th unit, in rounds of as many tiles and steps as shared memory has room for. An item
 * is one step of one tile. The warps compute the items' terms in any order, and then add them up in the file's. Lane i
 * of each warp describes tile i of the round, and item i of that warp.
 *
 * The including file defines KQ_TERM_FLOATS, compute_item and finish_round. */
#pragma once

#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/ring.h"

typedef struct {
    int first_unit, tiles; /* the block's first_unit-th unit opens the round */
    int first_step, steps;
    int items; /* of this warp */

    /* The lane's tile. Its area of terms opens with the sums of earlier rounds. */
    int matrix; /* 2 * product + side */
    int tile, area;
    kq_gpu_job job;

    /* The lane's item. */
    const uint8_t *source;
    int bytes, owner, step, terms;
} kq_round;

typedef struct {
    const kq_gpu_matrix *matrix;
    const uint8_t *staged;
    int index, owner, step, slabs;
    float *terms;
} kq_item;

KQ_INLINE void compute_item(const kq_matmul_args *args, const kq_round *round, const kq_item *item,
                            const uint32_t *codebooks);
KQ_INLINE void finish_round(const kq_matmul_args *args, const kq_round *round);

KQ_INLINE const kq_gpu_matrix *kq_matrix_at(const kq_matmul_args *args, int index) {
    return &args->products[index / 2].side[index % 2];
}

KQ_INLINE float *kq_terms_at(const kq_matmul_args *args, int term) {
    return (float *)(kq_shared() + args->terms_at) + (size_t)(term * KQ_TERM_FLOATS);
}

KQ_INLINE kq_gpu_job kq_job_of_tile(const kq_round *round, int tile) {
    const kq_gpu_job job = {kq_shuffle_int(round->job.expert, tile), kq_shuffle_int(round->job.first, tile),
                            kq_shuffle_int(round->job.count, tile)};
    return job;
}

/* The terms that this round adds to a tile's sums. */
KQ_INLINE int kq_round_terms(const kq_matmul_args *args, const kq_round *round, const kq_gpu_matrix *matrix) {
    const int slabs = KQ_DIVIDE_UP(args->input.columns, KQ_SLAB) - round->first_step * KQ_STEP_SLABS;
    return KQ_MIN(round->steps * KQ_STEP_SLABS, slabs) * matrix->step_terms / KQ_STEP_SLABS;
}

KQ_INLINE bool kq_round_is_last(const kq_matmul_args *args, const kq_round *round) {
    return round->first_step + round->steps == args->input.steps;
}

KQ_INLINE void kq_plan_tiles(const kq_matmul_args *args, int jobs, kq_round *round) {
    const int lane = kq_lane_id(), paired = args->sides - 1;
    const int index = kq_block() + (round->first_unit + (lane >> paired)) * kq_blocks();
    const int job = jobs == 1 ? index >= args->units : index / args->units, unit = index - job * args->units;
    const int product = kq_product_of(args, unit);
    round->matrix = 2 * product + (lane & paired);
    round->tile = unit - args->products[product].first_unit;
    if (job < jobs) round->job = kq_job_at(&args->routing, job);

    const int size = 1 + args->round_steps * kq_matrix_at(args, round->matrix)->step_terms;
    int end = size;
    KQ_UNROLL
    for (int distance = 1; distance < KQ_WARP; distance *= 2) {
        const int before = kq_shuffle_int(end, (lane - distance) & (KQ_WARP - 1));
        if (lane >= distance) end += before;
    }
    round->area = end - size;
    const uint32_t left_out =
        kq_ballot(job >= jobs || end > args->term_capacity || (lane + 1) * args->round_steps > kq_threads());
    round->tiles = left_out ? kq_lowest_bit(left_out) & ~paired : KQ_WARP;
}

/* Neighbouring warps take the same step of different tiles, so that they share its activations in the cache. */
KQ_INLINE void kq_plan_items(const kq_matmul_args *args, kq_round *round) {
    const int item = kq_warp_id() + kq_lane_id() * kq_warps(), tiles = KQ_MAX(round->tiles, 1), step = item / tiles;
    round->steps = KQ_MIN(args->round_steps, args->input.steps - round->first_step);
    const uint32_t beyond = kq_ballot(item >= round->tiles * round->steps);
    round->items = beyond ? kq_lowest_bit(beyond) : KQ_WARP;
    round->owner = item - step * tiles;
    round->step = round->first_step + step;

    const kq_gpu_matrix *matrix = kq_matrix_at(args, kq_shuffle_int(round->matrix, round->owner));
    const kq_gpu_job job = {kq_shuffle_int(round->job.expert, round->owner), 0, 0};
    round->source =
        kq_tile_of(matrix, job, kq_shuffle_int(round->tile, round->owner)) + (size_t)round->step * matrix->step_bytes;
    round->bytes = kq_staged_bytes(matrix, round->step);
    round->terms = kq_shuffle_int(round->area, round->owner) + 1 + step * matrix->step_terms;
}

KQ_INLINE void kq_fetch_item(const kq_round *round, kq_ring *ring, int index) {
    kq_ring_fill(ring, kq_shuffle_pointer(round->source, index), kq_shuffle_int(round->bytes, index), true);
}

/* Plans the round at first_unit and first_step, and starts to fetch its weights. */
KQ_INLINE void kq_open_round(const kq_matmul_args *args, int jobs, kq_round *round, kq_ring *ring) {
    if (round->first_step == 0) kq_plan_tiles(args, jobs, round);
    kq_plan_items(args, round);
    for (int index = 0; index < KQ_MIN(round->items, ring->depth); index++) kq_fetch_item(round, ring, index);
}

/* Memory would idle between this kernel's last load and the next one's first. */
KQ_INLINE void kq_prefetch_upcoming(const kq_matmul_args *args) {
    const size_t warp = (size_t)kq_block() * kq_warps() + kq_warp_id();
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const kq_gpu_prefetch *range = &args->upcoming[i];
        if (range->warp_bytes && kq_lane_id() == 0)
            kq_prefetch(range->data + warp * range->warp_bytes, range->warp_bytes);
    }
}

typedef struct {
    kq_ring ring;
    kq_round round;
    const uint32_t *codebooks;
    int jobs;
} kq_split_state;

/* Returns once the kernel before has finished. Only routed weights have to wait for that to be fetched. */
KQ_INLINE void kq_split_begin(const kq_matmul_args *args, kq_split_state *state) {
    const kq_round first = {0};
    if (args->early) kq_release_next();
    state->ring = kq_ring_open(args);
    state->round = first;
    state->codebooks = kq_stage_codebooks(args->codebooks, args->codebook_first, args->codebook_words,
                                          kq_shared() + args->codebooks_at);
    if (args->routing.ids) kq_await_previous();
    state->jobs = kq_job_count(&args->routing);
    kq_open_round(args, state->jobs, &state->round, &state->ring);
    kq_await_previous();
    kq_release_next();
}

KQ_INLINE void kq_split_run(const kq_matmul_args *args, kq_split_state *state) {
    kq_round *round = &state->round;
    kq_sync_block();
    while (round->tiles) {
        const bool moves_on = kq_round_is_last(args, round);
        const int next_unit = moves_on ? round->first_unit + (round->tiles >> (args->sides - 1)) : round->first_unit;
        const bool ends = kq_block() + next_unit * kq_blocks() >= state->jobs * args->units;
        const int fetched_all = KQ_MAX(round->items - state->ring.depth, 0);
        KQ_NO_UNROLL
        for (int index = 0;; index++) {
            if (ends && index == fetched_all) kq_prefetch_upcoming(args);
            if (index == round->items) break;
            kq_item item;
            item.index = index;
            item.owner = kq_shuffle_int(round->owner, index);
            item.matrix = kq_matrix_at(args, kq_shuffle_int(round->matrix, item.owner));
            item.step = kq_shuffle_int(round->step, index);
            item.slabs = kq_step_slabs(args->input.columns, item.step);
            item.terms = kq_terms_at(args, kq_shuffle_int(round->terms, index));
            item.staged = kq_ring_read(&state->ring);
            compute_item(args, round, &item, state->codebooks);
            if (index < fetched_all) kq_fetch_item(round, &state->ring, index + state->ring.depth);
        }
        const kq_round done = *round;
        round->first_unit = next_unit;
        round->first_step = moves_on ? 0 : round->first_step + round->steps;
        if (!ends) kq_open_round(args, state->jobs, round, &state->ring);
        kq_sync_block();
        finish_round(args, &done);
        if (ends) break;
        kq_sync_block();
    }
}
