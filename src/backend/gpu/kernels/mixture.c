/* The end of a mixture of experts, for a few tokens: the down products and their weighted sum, in one kernel.
 *
 * A block makes one tile of one token's output. An item is one step of one expert, and the shared expert comes last. A
 * warp quantizes an item's input for itself, so the block first meets when all the terms are there. */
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

KQ_INLINE float *terms_of(const kq_mixture_args *args, int slot) {
    return (float *)(kq_shared() + (args->terms_at + slot * args->area_bytes));
}

KQ_INLINE void multiply(const kq_codec *codec, const kq_mixture_args *args, const item *work, const kq_eight *x,
                        kq_ring *ring) {
    const kq_family family = codec->format.family;
    uint8_t *record = kq_shared() + (args->records_at + kq_warp_id() * kq_record_bytes(family));
    const kq_quantized quantized = kq_quantize_step(x, family);
    kq_store_record(record, &quantized, family, false);
    kq_sync_warp();
    const int slot = kq_ring_read(ring);
    kq_vector_step(codec, KQ_STAGES(ring->depth), KQ_STAGES(ring->depth) ? kq_ring_slot(ring, slot) : work->weights,
                   kq_staged_codebooks(args->codebooks, kq_shared() + KQ_RING_BARRIER_BYTES),
                   kq_step_slabs(&work->part->input, work->step), record,
                   terms_of(args, work->slot) + (size_t)(work->step * kq_step_terms(&codec->format) * KQ_TILE_ROWS));
    kq_sync_warp();
}

/* Bounded as if it had 20 warps, so that its registers fit beside those of a matvec. */
KQ_KERNEL(kq_mixture, kq_mixture_args, 20 * KQ_WARP, 2) {
    KQ_SHARED choices chosen;
    float *results = (float *)(kq_shared() + args->results_at); /* [slot][row] */
    kq_release_next();
    const int block = KQ_MIN(kq_block(), args->blocks - 1);
    const int token = (int)((unsigned)block / (unsigned)args->tiles), tile = block - token * args->tiles;
    const int warp = kq_uniform(kq_warp_id()), slots = args->route.slots,
              all_slots = slots + !!args->parts[1].matrix.data;
    kq_ring ring = kq_ring_open(args->ring_at, args->ring_depth, args->slot_bytes);
    kq_stage_codebooks(args->codebooks, 0, kq_shared() + KQ_RING_BARRIER_BYTES);
    if (warp == 0) route(args, token, &chosen);
    kq_sync_block();
    item work = find_item(args, &chosen, tile, warp);
    KQ_NO_UNROLL
    for (int turn = 0; KQ_STAGES(ring.depth) && warp + turn * kq_warps() < args->items; turn++) {
        const item later = turn ? find_item(args, &chosen, tile, warp + turn * kq_warps()) : work;
        kq_ring_fill(&ring, turn, later.weights, kq_step_bytes(&later.part->matrix, later.step), true);
    }

    const int slot = kq_thread() / KQ_TILE_ROWS, row = tile * KQ_TILE_ROWS + kq_thread() % KQ_TILE_ROWS;
    float *output = kq_row(args->output, (size_t)token) + row;
    const bool stores = block == kq_block() && slot == 0 && row < args->width;
    const float before = stores ? *output : 0;
    const kq_mixture_part *own = part_of(args, slot);
    const int terms = (int)((unsigned)own->input.slabs * own->matrix.step_terms / KQ_STEP_SLABS);
    kq_await_previous();

    KQ_NO_UNROLL
    for (int index = warp;;) {
        const kq_row_work input =
            kq_row_work_of(&work.part->input, work.slot < slots ? token * slots + work.slot : token, true);
        const kq_eight x = kq_load_eight(input.data, true, KQ_F32, input.columns, work.step);
#define KQ_FORMAT_CASE(codec) multiply(codec, args, &work, &x, &ring)
#define KQ_FLOAT_CASE(element) (void)(element) /* the host keeps floats from this kernel */
        KQ_SWITCH_FORMAT(work.part->matrix.format)
        if ((index += kq_warps()) >= args->items) break;
        work = find_item(args, &chosen, tile, index);
    }
    kq_sync_block();
    if (slot < all_slots)
        results[kq_thread()] = kq_add_terms(terms_of(args, slot) + kq_thread() % KQ_TILE_ROWS, 0, terms, 0);
    kq_sync_block();
    if (!stores) return;
    float sum = 0;
    results += kq_thread();
    KQ_UNROLL_BY(3)
    for (int i = 0; i < all_slots; i++) sum = kq_fma(chosen.weights[i], results[(size_t)i * KQ_TILE_ROWS], sum);
    *output = before + sum;
}
