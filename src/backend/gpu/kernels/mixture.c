/* The end of a mixture of experts, for a few tokens: the down products and their weighted sum, in one kernel.
 *
 * A block makes one tile of one token's output. An item is one step of one expert, and the shared expert comes last. A
 * warp quantizes an item's input for itself, so the block first meets when all the terms are there. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/ring.h"
#include "backend/gpu/kernels/vector_step.h"

typedef struct {
    const kq_mixture_part *part;
    int slot, step;
    const uint8_t *weights;
} item;

KQ_INLINE const kq_mixture_part *part_of(const kq_mixture_args *args, int slot) {
    return &args->parts[slot == args->combine.slots];
}

KQ_INLINE item find_item(const kq_mixture_args *args, int token, int tile, int index) {
    const int slots = args->combine.slots, steps = args->parts->input.steps;
    const int slot = KQ_MIN((int)((unsigned)index / (unsigned)steps), slots), step = index - slot * steps;
    const kq_gpu_job job = {slot < slots ? ((const int32_t *)kq_row(args->ids, (size_t)token))[slot] : 0, 0, 0};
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

KQ_KERNEL(kq_mixture, kq_mixture_args, KQ_MIXTURE_THREADS, 2) {
    KQ_SHARED kq_float_pair weighted[KQ_MIXTURE_THREADS]; /* [slot][row]: the weight, the result */
    const kq_combine_args *combine = &args->combine;
    const int token = (int)((unsigned)kq_block() / (unsigned)args->tiles), tile = kq_block() - token * args->tiles;
    const int warp = kq_uniform(kq_warp_id()), slots = combine->slots, all_slots = slots + !!args->parts[1].matrix.data;
    kq_ring ring = kq_ring_open(args->ring_at, args->ring_depth, args->slot_bytes);
    kq_stage_codebooks(args->codebooks, kq_shared() + KQ_RING_BARRIER_BYTES);
    if (args->awaits_routing) kq_await_previous();
    item work = find_item(args, token, tile, warp);
    KQ_NO_UNROLL
    for (int turn = 0; KQ_STAGES(ring.depth) && warp + turn * kq_warps() < args->items; turn++) {
        const item later = turn ? find_item(args, token, tile, warp + turn * kq_warps()) : work;
        kq_ring_fill(&ring, turn, later.weights, kq_step_bytes(&later.part->matrix, later.step), true);
    }
    if (warp == 0) kq_prefetch_upcoming(args->upcoming);

    /* What came before the routing is ready too. */
    const int slot = kq_thread() / KQ_TILE_ROWS, row = tile * KQ_TILE_ROWS + kq_thread() % KQ_TILE_ROWS;
    float *output = kq_row(combine->output, (size_t)token) + row;
    const bool stores = slot == 0 && row < combine->width;
    const float before = stores ? *output : 0;
    const float weight = slot < slots       ? kq_row(combine->weights, (size_t)token)[slot]
                         : slot < all_slots ? kq_sigmoid(*kq_row(combine->shared_gate, (size_t)token))
                                            : 0;
    const kq_mixture_part *own = part_of(args, slot);
    const int terms = (int)((unsigned)own->input.slabs * own->matrix.step_terms / KQ_STEP_SLABS);
    kq_sync_block();
    kq_await_previous();
    kq_release_next();

    KQ_NO_UNROLL
    for (int index = warp;;) {
        const kq_row_work input =
            kq_row_work_of(&work.part->input, work.slot < slots ? token * slots + work.slot : token, true);
        const kq_eight x = kq_load_eight(input.data, true, KQ_F32, input.columns, work.step);
#define KQ_FORMAT_CASE(codec) multiply(codec, args, &work, &x, &ring)
#define KQ_FLOAT_CASE(element) (void)0 /* the host keeps floats from this kernel */
        KQ_SWITCH_FORMAT(work.part->matrix.format)
        if ((index += kq_warps()) >= args->items) break;
        work = find_item(args, token, tile, index);
    }
    kq_sync_block();
    if (slot < all_slots) {
        const kq_float_pair pair = {
            {weight, kq_add_terms(terms_of(args, slot) + kq_thread() % KQ_TILE_ROWS, 0, terms, 0)}};
        weighted[kq_thread()] = pair;
    }
    kq_sync_block();
    if (!stores) return;
    float sum = 0;
    KQ_UNROLL_BY(3)
    for (int i = 0; i < all_slots; i++) {
        const kq_float_pair pair = weighted[i * KQ_TILE_ROWS + kq_thread()];
        sum = kq_fma(pair.value[0], pair.value[1], sum);
    }
    *output = before + sum;
}
