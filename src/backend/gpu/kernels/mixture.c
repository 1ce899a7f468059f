/* The end of a mixture of experts, for a few tokens: the down products and their weighted sum, in one kernel.
 *
 * A block makes some tiles of one token's output. An item is one step of one expert, and the shared expert comes last.
 * A warp quantizes an item's input for itself, so the block first meets when all the terms are there. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/ring.h"
#include "backend/gpu/kernels/route.h"
#include "backend/gpu/kernels/vector_step.h"

typedef struct {
    const kq_mixture_part *part;
    int slot, step;
    const uint8_t *weights;
} item;

KQ_INLINE const kq_mixture_part *part_of(const kq_mixture_args *args, int slot) {
    return &args->parts[slot == args->route.slots];
}

typedef struct {
    int32_t ids[KQ_MAX_SLOTS];
    float weights[KQ_MAX_SLOTS + 1];
} choices;

/* The kernel before lets this one start only once the router's product has ended. */
KQ_INLINE void route(const kq_mixture_args *args, int token, choices *chosen) {
    const int lane = kq_lane_id(), slots = args->route.slots;
    kq_see_earlier();
    const float gate = args->shared_gate.data ? *kq_row(args->shared_gate, (size_t)token) : 0;
    const int id = kq_route_ids(&args->route, token, slots);
    const float weight = kq_route_weights(&args->route, token, id);
    if (lane < slots) chosen->ids[lane] = id, chosen->weights[lane] = weight;
    if (lane == 0) chosen->weights[slots] = kq_sigmoid(gate);
}

KQ_INLINE item find_item(const kq_mixture_args *args, const choices *chosen, int tile, int index) {
    const int slots = args->route.slots, steps = args->parts->input.steps;
    const int slot = KQ_MIN((int)((unsigned)index / (unsigned)steps), slots), step = index - slot * steps;
    const kq_gpu_job job = {slot < slots ? kq_uniform(chosen->ids[slot]) : 0, 0, 0};
    const kq_mixture_part *part = part_of(args, slot);
    const item found = {part, slot, step,
                        kq_tile_of(&part->matrix, job, tile) + (size_t)(step * part->matrix.step_bytes)};
    return found;
}

/* A warp takes each of its items through the block's tiles. */
typedef struct {
    int index, tile;
    const uint8_t *weights;
    int tile_bytes, bytes;
} cursor;

typedef struct {
    const kq_mixture_args *args;
    const choices *chosen;
    int first_tile, tiles;
} block_work;

KQ_INLINE void fetch(const block_work *work, cursor *at, const kq_ring *ring, int slot) {
    if (!KQ_STAGES(ring->depth) || at->index >= work->args->items) return;
    if (!at->tile) {
        const item next = find_item(work->args, work->chosen, work->first_tile, at->index);
        at->weights = next.weights, at->tile_bytes = next.part->matrix.tile_bytes;
        at->bytes = kq_step_bytes(&next.part->matrix, next.step);
    }
    kq_ring_fill(ring, slot, at->weights + (size_t)(at->tile * at->tile_bytes), at->bytes, true);
    if (++at->tile == work->tiles) at->tile = 0, at->index += kq_warps();
}

/* The areas go by [slot][tile]. */
KQ_INLINE float *terms_of(const kq_mixture_args *args, int area) {
    return (float *)(kq_shared() + (args->terms_at + area * args->area_bytes));
}

/* Returns the slot that it has read. */
KQ_INLINE int multiply(const kq_codec *codec, const kq_mixture_args *args, const item *work, int tile, float *terms,
                       const kq_eight *x, kq_ring *ring) {
    const kq_family family = codec->format.family;
    uint8_t *record = kq_shared() + (args->records_at + kq_warp_id() * kq_record_bytes(family));
    if (!tile) {
        const kq_quantized quantized = kq_quantize_step(x, family);
        kq_store_record(record, &quantized, family, false);
        kq_sync_warp();
    }
    const int slot = kq_ring_read(ring);
    const uint8_t *weights = KQ_STAGES(ring->depth) ? kq_ring_slot(ring, slot)
                                                    : work->weights + (size_t)(tile * work->part->matrix.tile_bytes);
    kq_vector_step(codec, KQ_STAGES(ring->depth), weights,
                   kq_staged_codebooks(args->codebooks, kq_shared() + KQ_RING_BARRIER_BYTES),
                   kq_step_slabs(&work->part->input, work->step), record,
                   terms + (size_t)(work->step * kq_step_terms(&codec->format) * KQ_TILE_ROWS));
    kq_sync_warp();
    return slot;
}

KQ_INLINE void mix(const kq_mixture_args *args, int block_tiles, choices *chosen) {
    float *results = (float *)(kq_shared() + args->results_at); /* [area][row] */
    kq_release_next();
    const int block = KQ_MIN(kq_block(), args->blocks - 1), token = (int)((unsigned)block / (unsigned)args->row_blocks);
    const int first_tile = (block - token * args->row_blocks) * block_tiles;
    const block_work work = {args, chosen, first_tile,
                             block_tiles > 1 ? KQ_MIN(block_tiles, args->tiles - first_tile) : 1};
    const int warp = kq_uniform(kq_warp_id()), slots = args->route.slots,
              all_slots = slots + !!args->parts[1].matrix.data;
    kq_ring ring = kq_ring_open(args->ring_at, args->ring_depth, args->slot_bytes);
    kq_stage_codebooks(args->codebooks, 0, kq_shared() + KQ_RING_BARRIER_BYTES);
    if (warp == 0) route(args, token, chosen);
    kq_sync_block();
    cursor fetched = {warp, 0, NULL, 0, 0};
    KQ_NO_UNROLL
    for (int slot = 0; slot < ring.depth; slot++) fetch(&work, &fetched, &ring, slot);

    const int row = first_tile * KQ_TILE_ROWS + kq_thread(), slot_rows = block_tiles * KQ_TILE_ROWS;
    float *output = kq_row(args->output, (size_t)token) + row;
    const bool stores = block == kq_block() && kq_thread() < slot_rows && row < args->width;
    const float before = stores ? *output : 0;
    item own = find_item(args, chosen, first_tile, warp);
    kq_await_previous();

    KQ_NO_UNROLL
    for (int index = warp, tile = 0;;) {
        const kq_row_work input =
            kq_row_work_of(&own.part->input, own.slot < slots ? token * slots + own.slot : token, true);
        const kq_eight x = kq_load_eight(input.data, true, KQ_F32, tile ? 0 : input.columns, own.step);
        float *terms = terms_of(args, own.slot * block_tiles + tile);
        int slot = 0;
#define KQ_FORMAT_CASE(codec) slot = multiply(codec, args, &own, tile, terms, &x, &ring)
#define KQ_FLOAT_CASE(element) (void)(element) /* the host keeps floats from this kernel */
        KQ_SWITCH_FORMAT(own.part->matrix.format)
        if (block_tiles > 1) fetch(&work, &fetched, &ring, slot); /* or the ring holds it all */
        if (++tile < work.tiles) continue;
        if ((index += kq_warps()) >= args->items) break;
        tile = 0, own = find_item(args, chosen, first_tile, index);
    }
    kq_sync_block();
    KQ_NO_UNROLL
    for (int at = kq_thread(); at < all_slots * slot_rows; at += kq_threads())
        results[at] = kq_add_terms(terms_of(args, at / KQ_TILE_ROWS) + at % KQ_TILE_ROWS, 0,
                                   args->parts[at >= slots * slot_rows].terms, 0);
    kq_sync_block();
    if (!stores) return;
    float sum = 0;
    results += kq_thread();
    KQ_UNROLL_BY(3)
    for (int i = 0; i < all_slots; i++) sum = kq_fma(chosen->weights[i], results[(size_t)(i * slot_rows)], sum);
    *output = before + sum;
}

/* Bounded as if they had 20 warps, so that their registers fit beside those of a matvec. One tile is all latency. */
#define KERNEL(name, block_tiles)                       \
    KQ_KERNEL(name, kq_mixture_args, 20 * KQ_WARP, 2) { \
        KQ_SHARED choices chosen;                       \
        mix(args, block_tiles, &chosen);                \
    }
KERNEL(kq_mixture, 1)
KERNEL(kq_mixture_tiles, args->block_tiles)
