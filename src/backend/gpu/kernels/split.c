/* Products of a few tokens, or with too few tiles to give every warp its own: the warps of a block split the columns.
 * It is compiled once for each KQ_GROUPS.
 *
 * A block takes every kq_blocks()-th unit, in rounds of as many tiles and steps as shared memory has room for. An item
 * is one step of one tile. The warps compute the items' terms in any order, and then add them up in the file's. Lane i
 * of a warp describes its item i. */
#include "backend/gpu/kernels/batch_step.h"
#include "backend/gpu/kernels/ring.h"

enum { TERM_QUADS = KQ_GROUPS * KQ_WARP, WARPS = KQ_SPLIT_THREADS / KQ_WARP, CACHED_BYTES = 8 << 20 };

typedef struct {
    int first_unit; /* of the block's own */
    int first_step;
} round_start;

typedef struct {
    const kq_gpu_product *product;
    const kq_gpu_matrix *matrix;
    int job, tile;
} round_tile;

typedef struct {
    const uint8_t *source;
    int staged_bytes;
    uint32_t summary; /* the format, the slabs and the step: a byte, a byte and two */
    int terms_at;
    uint32_t rows; /* the job's first, under its count in the top byte */
} item;

/* A tile's area opens with the sums of earlier rounds. */
KQ_INLINE int area_at(const kq_matmul_args *args, int tile) { return args->terms_at + tile * args->area_bytes; }

KQ_INLINE bool is_last(const kq_matmul_args *args, round_start round) {
    return round.first_step + args->round_steps >= args->input.steps;
}

KQ_INLINE round_tile locate_tile(const kq_matmul_args *args, round_start round, int index) {
    const int paired = args->sides - 1;
    int unit = kq_block() + (round.first_unit + (index >> paired)) * kq_blocks(), job = unit >= args->units;
    if (args->most_jobs > 1) job = (int)((unsigned)unit / (unsigned)args->units), unit -= job * args->units;
    const kq_gpu_product *product = &args->products[kq_product_of(args, unit)];
    const round_tile tile = {product, &product->side[index & paired], job, unit - product->first_unit};
    return tile;
}

KQ_INLINE int count_items(const kq_matmul_args *args, round_start round) {
    const int steps = KQ_MIN(args->round_steps, args->input.steps - round.first_step);
    return (int)((unsigned)(args->round_tiles * steps - kq_uniform(kq_warp_id()) + WARPS - 1) / WARPS);
}

/* Neighbouring warps take the same step of different tiles, so that they share its activations in the cache. */
KQ_INLINE item plan_item(const kq_matmul_args *args, round_start round, int jobs) {
    const int number = kq_warp_id() + kq_lane_id() * WARPS, within = number * args->tile_reciprocal >> 16;
    const int index = number - within * args->round_tiles, step = round.first_step + within;
    const round_tile tile = locate_tile(args, round, index);
    const kq_gpu_matrix *matrix = tile.matrix;
    const item none = {NULL, 0, KQ_GPU_NO_FORMAT, 0, 0};
    if (tile.job >= jobs) return none;
    const kq_gpu_job job = kq_job_at(&args->routing, tile.job);
    const uint8_t *source = kq_tile_of(matrix, job, tile.tile) + (unsigned)(step * matrix->step_bytes);
    /* Floats are too large for a slot. A router's can at least wait in the cache. */
    if (matrix->family == KQ_FAMILY_FLOAT && matrix->expert_bytes <= CACHED_BYTES && !args->routing.ids &&
        step < args->input.steps)
        kq_prefetch(source, kq_step_bytes(matrix, step));
    const item planned = {source, matrix->family == KQ_FAMILY_FLOAT ? 0 : kq_step_bytes(matrix, step),
                          matrix->format | (uint32_t)kq_step_slabs(&args->input, step) << 8 | (uint32_t)step << 16,
                          area_at(args, index) + (1 + within * matrix->step_terms) * TERM_QUADS * (int)sizeof(kq_quad),
                          (uint32_t)job.first | (uint32_t)job.count << 24};
    return planned;
}

KQ_INLINE void fetch(const kq_ring *ring, int slot, const item *items, int index) {
    if (KQ_STAGES(ring->depth))
        kq_ring_fill(ring, slot, kq_shuffle_pointer(items->source, index), kq_shuffle_int(items->staged_bytes, index),
                     true);
}

/* Plans a round, and starts the warp's first fetches. Returns the number of its items. */
KQ_INLINE int open_round(const kq_matmul_args *args, round_start round, int jobs, item *items, kq_ring *ring) {
    const int count = count_items(args, round);
    *items = plan_item(args, round, jobs);
    ring->next = 0;
    KQ_NO_UNROLL
    for (int index = 0; index < KQ_MIN(count, ring->depth); index++) fetch(ring, index, items, index);
    return count;
}

KQ_INLINE void compute_item(const kq_matmul_args *args, const item *items, int index, const uint8_t *staged) {
    const uint32_t summary = kq_shuffle(items->summary, index), rows = kq_shuffle(items->rows, index);
    if ((summary & 255) == KQ_GPU_NO_FORMAT) return;
    kq_codebook codebooks = kq_staged_codebooks(args->codebooks, kq_shared() + KQ_RING_BARRIER_BYTES);
    const uint8_t *weights = KQ_STAGES(args->ring_depth) ? staged : kq_shuffle_pointer(items->source, index);
    const kq_gpu_job job = {0, (int)(rows & 0xffffff), (int)(rows >> 24)};
    kq_batch_work work;
    kq_batch_take_job(&work, args, job);
    work.step = (int)(summary >> 16);
    work.slabs = (int)(summary >> 8 & 255);
    work.terms = (kq_float_quad *)(kq_shared() + kq_shuffle_int(items->terms_at, index));
#define KQ_FORMAT_CASE(codec) kq_quantized_batch_step(codec, weights, codebooks, args, &work, true)
#define KQ_FLOAT_CASE(element) kq_float_batch_step(element, kq_shuffle_pointer(items->source, index), args, &work, true)
    KQ_SWITCH_FORMAT(summary & 255)
}

KQ_INLINE kq_float_quad add_terms(const kq_matmul_args *args, round_start round, int tile, const kq_gpu_matrix *matrix,
                                  int group) {
    kq_float_quad *area = (kq_float_quad *)(kq_shared() + area_at(args, tile)) + (group * KQ_WARP + kq_lane_id());
    const int slabs = KQ_MIN(args->round_steps * KQ_STEP_SLABS, args->input.slabs - round.first_step * KQ_STEP_SLABS);
    const int terms = (int)((unsigned)slabs * matrix->step_terms / KQ_STEP_SLABS);
    kq_float_quad sums = {{0, 0, 0, 0}};
    if (round.first_step) sums = *area;
    KQ_UNROLL_BY(4)
    for (int term = 1; term <= terms; term++) {
        const kq_float_quad next = area[(size_t)term * TERM_QUADS];
        KQ_UNROLL
        for (int i = 0; i < 4; i++) sums.value[i] += next.value[i];
    }
    if (!is_last(args, round)) *area = sums;
    return sums;
}

/* A warp adds up one group of tokens of one unit. It finds where they go before it waits for the other warps. */
KQ_INLINE void end_round(const kq_matmul_args *args, round_start round, int jobs) {
    const int first = kq_uniform(kq_warp_id());
    KQ_NO_UNROLL
    for (int task = first; task == first || task / KQ_GROUPS * args->sides < args->round_tiles; task += WARPS) {
        const int index = task / KQ_GROUPS * args->sides, group = task % KQ_GROUPS;
        const round_tile tile = locate_tile(args, round, index);
        kq_gpu_job job = {0, 0, 0};
        if (index < args->round_tiles && tile.job < jobs) job = kq_job_at(&args->routing, tile.job);
        const bool present = group * KQ_TOKEN_GROUP < job.count;
        kq_group_ending ends;
        if (present && is_last(args, round)) ends = kq_plan_group(args, tile.product, job, group, tile.tile);
        if (task == first) kq_sync_block();
        if (!present) continue;
        const kq_float_quad sums = add_terms(args, round, index, tile.matrix, group);
        const kq_float_quad gates = args->sides == 2 ? add_terms(args, round, index + 1, tile.matrix + 1, group) : sums;
        if (is_last(args, round)) kq_finish_group(args, tile.product, job, &ends, sums, gates);
    }
}

KQ_KERNEL(KQ_JOIN(kq_split_, KQ_GROUPS), kq_matmul_args, KQ_SPLIT_THREADS, 1) {
    kq_ring ring = kq_ring_open(args->ring_at, args->ring_depth, args->slot_bytes);
    kq_stage_codebooks(args->codebooks, kq_codebook_word(args->codebooks), kq_shared() + KQ_RING_BARRIER_BYTES);
    if (args->routing.ids) kq_await_previous(); /* only routed weights have to wait to be fetched */
    const int jobs = kq_job_count(&args->routing, args->most_jobs);
    round_start round = {0, 0};
    item items;
    int count = open_round(args, round, jobs, &items, &ring);
    kq_await_previous();
    kq_release_next();
    for (;;) {
        kq_sync_block();
        KQ_NO_UNROLL
        for (int index = 0; index < count; index++) {
            const int slot = kq_ring_read(&ring);
            compute_item(args, &items, index, kq_ring_slot(&ring, slot));
            if (index + ring.depth < count) fetch(&ring, slot, &items, index + ring.depth);
        }
        round_start next = {round.first_unit, round.first_step + args->round_steps};
        if (is_last(args, round)) next.first_unit += args->round_tiles >> (args->sides - 1), next.first_step = 0;
        const bool ends = kq_block() + next.first_unit * kq_blocks() >= jobs * args->units;
        if (!ends) count = open_round(args, next, jobs, &items, &ring);
        else if (kq_warp_id() == WARPS - 1) kq_prefetch_upcoming(args->upcoming);

        end_round(args, round, jobs);
        if (ends) return;
        round = next;
    }
}
