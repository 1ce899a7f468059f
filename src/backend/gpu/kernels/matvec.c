/* Products of one row at a time: of one token, of a few with small matrices, or of routed rows.
 *
 * A block works on one matrix, and takes every blocks-th tile of it; with a gate, half of its warps take that. It
 * normalizes and quantizes the input for itself while its weights arrive. The warps compute the terms of the tiles'
 * steps in any order, and each half-warp then adds up one tile's in the file's.
 *
 * For all but the largest matrices, the time goes on the chain of instructions from the input's arrival to the last
 * store, where a branch costs as much as ten others. So each format has a straight copy of that whole chain. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/ring.h"
#include "backend/gpu/kernels/route.h"
#include "backend/gpu/kernels/vector_step.h"

/* A step of the block's tile-th tile. */
typedef struct {
    int tile, step;
    const uint8_t *weights;
} cursor;

typedef struct {
    const kq_matvec_args *args;
    const kq_matvec_share *share;
    const kq_gpu_matrix *matrix; /* the warp's */
    int tiles, side;
    cursor next, fetched;
    kq_ring ring;
    kq_row_work input;
    kq_first_steps norm;

    /* What the thread adds up and stores in the first round. */
    const float *area;
    float *output;
    int row, terms;
    bool bad_expert;
} block_work;

KQ_INLINE void advance(const block_work *work, cursor *at) {
    const kq_matvec_share *share = work->share;
    const bool wraps = at->step + share->step_advance >= work->input.steps;
    at->step += share->step_advance - (wraps ? work->input.steps : 0);
    at->tile += share->tile_advance + wraps;
    at->weights += share->byte_advance[work->side][wraps];
}

/* Floats are too large for a slot, and come only as far as the L2 cache. */
KQ_INLINE void fetch(block_work *work, int slot, bool staged, int bytes) {
    if (!KQ_STAGES(work->ring.depth) || work->fetched.tile >= work->tiles) return;
    if (staged) kq_ring_fill(&work->ring, slot, work->fetched.weights, bytes, true);
    else if (kq_lane_id() == 0) kq_prefetch(work->fetched.weights, bytes);
    advance(work, &work->fetched);
}

/* Asking for a whole ring at once jams the way to memory, also for a kernel that still runs. So if the weights come
 * before they are needed, each slot is `paced` by the one before. */
KQ_INLINE void start_fetching(block_work *work, int expert, bool paced) {
    const bool staged = work->matrix->family != KQ_FAMILY_FLOAT;
    work->bad_expert = expert < 0;
    work->next.weights += KQ_MAX(expert, 0) * work->matrix->expert_bytes;
    work->fetched = work->next;
    KQ_NO_UNROLL
    for (int slot = 0; slot < work->ring.depth && work->fetched.tile < work->tiles; slot++) {
        if (KQ_STAGES(work->ring.depth) && paced && staged && slot) kq_barrier_wait(work->ring.barriers + slot - 1, 0);
        fetch(work, slot, staged, kq_step_bytes(work->matrix, work->fetched.step));
    }
    if (kq_warp_id() == 0) kq_prefetch_upcoming(work->args->upcoming);
}

KQ_INLINE void quantize(kq_family family, const block_work *work) {
    const kq_matvec_args *args = work->args;
    uint8_t *records = kq_shared() + args->records_at;
    const kq_activation_forms forms = {KQ_RECORD_FORM(family), {records, records, records}, {NULL}, false, 0, 0};
    kq_quantize_row(&args->input, &work->input, 0, &forms, (float *)(kq_shared() + args->squares_at), work->norm);
}

/* The router has the same input, so that is ready, and is quantized while the router runs. */
KQ_INLINE int route(block_work *work, int token, int slot) {
    const kq_matvec_args *args = work->args;
    if (work->matrix->family == KQ_FAMILY_WIDE) quantize(KQ_FAMILY_WIDE, work);
    else if (work->matrix->family == KQ_FAMILY_NARROW) quantize(KQ_FAMILY_NARROW, work);
    else quantize(KQ_FAMILY_FLOAT, work);
    const kq_first_steps spent = {{{{0}}}};
    work->norm = spent; /* frees its registers */
    kq_await_previous();
    kq_release_next();
    int32_t *expert = (int32_t *)(kq_shared() + args->squares_at) + args->input.steps;
    if (kq_uniform(kq_warp_id()) == 0) {
        const int id = kq_route_ids(&args->route, token, slot + 1);
        if (kq_lane_id() == slot) *expert = id;
    }
    kq_sync_block();
    return kq_uniform(*expert);
}

KQ_INLINE void begin(const kq_matvec_args *args, block_work *work) {
    const uint32_t codebook_word = kq_codebook_word(args->codebooks);
    const bool idle = kq_block() >= args->blocks;
    int index = 0, job = 0, input_row = 0, block = idle ? 0 : kq_block();
    if (args->routing.rows > 1) {
        job = (int)((unsigned)block / (unsigned)args->row_blocks), block -= job * args->row_blocks;
        input_row = kq_input_of(&args->routing, job);
    }
    KQ_UNROLL
    for (int i = 1; i < KQ_GPU_PRODUCTS; i++) index += block >= args->shares[i].first_block;
    const kq_matvec_share *share = &args->shares[index];
    const kq_gpu_product *product = &share->product;
    block -= share->first_block;
    const int warp = kq_uniform(kq_warp_id()), member = warp >> share->paired, steps = args->input.steps;
    work->args = args, work->share = share;
    work->side = warp & share->paired;
    work->matrix = &product->side[work->side];
    work->tiles = idle ? 0 : share->block_tiles - (block >= share->fuller_blocks);

    work->ring = kq_ring_open(args->ring_at, share->ring_depth, share->slot_bytes);
    work->input = kq_row_work_of(&args->input, input_row, true);
    work->norm = kq_first_norm(&args->input, true);

    const int tile = member * args->step_reciprocal >> 16, step = member - tile * steps;
    const kq_gpu_job unrouted = {0, 0, 0};
    const cursor first = {tile, step,
                          kq_tile_of(work->matrix, unrouted, block + tile * share->blocks) +
                              (size_t)(step * work->matrix->step_bytes)};
    work->next = first;
    if (!args->routing.ids) start_fetching(work, 0, true);
    kq_stage_codebooks(args->codebooks, codebook_word, kq_shared() + KQ_RING_BARRIER_BYTES);

    const int area = kq_thread() / KQ_TILE_ROWS, gate = area & share->paired, own = area >> share->paired;
    work->area =
        (const float *)(kq_shared() + (share->terms_at + area * share->area_bytes)) + kq_thread() % KQ_TILE_ROWS;
    work->terms = own < share->round_tiles
                      ? (int)((unsigned)args->input.slabs * product->side[gate].step_terms / KQ_STEP_SLABS)
                      : 0;
    work->row = work->terms && !gate ? (block + own * share->blocks) * KQ_TILE_ROWS + kq_thread() % KQ_TILE_ROWS
                                     : product->rows;
    work->output = kq_row(product->output, (size_t)job);
    if (!args->routing.ids) return;
    int expert;
    const int32_t *id = kq_id_of(&args->routing, job);
    if (args->follows_wait) kq_see_earlier();
    else kq_await_previous();
    if (args->route.logits.data) expert = route(work, input_row, job - input_row * args->routing.slots);
    else expert = kq_uniform(kq_checked_expert(&args->routing, *id));
    start_fetching(work, expert, false);
}

KQ_INLINE void multiply_step(kq_family family, const kq_codec *codec, kq_element element, block_work *work,
                             int first_tile) {
    const kq_matvec_args *args = work->args;

    const bool staged = family != KQ_FAMILY_FLOAT;
    const int step = work->next.step, slabs = kq_step_slabs(&args->input, step);
    const int area = ((work->next.tile - first_tile) << work->share->paired) + work->side;
    const int step_terms = staged ? kq_step_terms(&codec->format) : KQ_STEP_SLABS;
    float *terms = (float *)(kq_shared() + (work->share->terms_at + area * work->share->area_bytes)) +
                   (size_t)(step * step_terms * KQ_TILE_ROWS);
    const uint8_t *record = kq_shared() + (args->records_at + step * kq_record_bytes(family));
    const int slot = staged ? kq_ring_read(&work->ring) : 0;
    const uint8_t *weights =
        staged && KQ_STAGES(work->ring.depth) ? kq_ring_slot(&work->ring, slot) : work->next.weights;
    if (staged)
        kq_vector_step(codec, KQ_STAGES(work->ring.depth), weights,
                       kq_staged_codebooks(args->codebooks, kq_shared() + KQ_RING_BARRIER_BYTES), slabs, record, terms);
    else kq_float_vector_step(element, weights, slabs, record, terms);
    fetch(work, slot, staged,
          family == KQ_FAMILY_WIDE ? kq_tile_bytes(&codec->format, KQ_STEP)
                                   : kq_step_bytes(work->matrix, work->fetched.step));
    advance(work, &work->next);
}

/* A sum is never -0, so adding zero for a missing bias changes nothing. */
KQ_INLINE void finish(kq_family family, const block_work *work, float bias, float old) {
    enum { MANY = 32 };
    const kq_gpu_product *product = &work->share->product;
    float sum = 0;
    int first = 0;
    KQ_NO_UNROLL
    for (; family != KQ_FAMILY_WIDE && first + MANY <= work->terms; first += MANY) {
        KQ_UNROLL
        for (int i = 0; i < MANY; i++) sum += work->area[(size_t)(first + i) * KQ_TILE_ROWS];
    }
    if (family == KQ_FAMILY_WIDE || first < work->terms) sum = kq_add_terms(work->area, first, work->terms, sum);
    float result = sum + bias;
    if (work->share->paired) result = kq_silu(kq_swap_float(sum, KQ_TILE_ROWS)) * result;
    result = product->add ? old + result : result;
    if (work->row < product->rows) work->output[work->row] = work->bad_expert ? kq_float_of(KQ_NAN_BITS) : result;
}

/* `codec` is NULL for floats. */
KQ_INLINE void multiply(kq_family family, const kq_codec *codec, kq_element element, block_work *work) {
    const kq_matvec_args *args = work->args;
    const kq_gpu_product *product = &work->share->product;
    if (!args->route.logits.data) {
        kq_await_previous();
        kq_release_next();
        quantize(family, work);
    }
    KQ_NO_UNROLL
    for (int first = 0; first < work->tiles; first += work->share->round_tiles) {
        const bool stores = work->row < product->rows;
        const float bias = stores && product->bias ? product->bias[work->row] : 0;
        const float old = stores && product->add ? work->output[work->row] : 0;
        const int end = KQ_MIN(first + work->share->round_tiles, work->tiles);
        if (first || !args->route.logits.data) kq_sync_block();
        KQ_NO_UNROLL
        while (work->next.tile < end) multiply_step(family, codec, element, work, first);
        kq_sync_block();
        if (kq_uniform(work->terms)) finish(family, work, bias, old);
        work->row += stores ? work->share->round_tiles * work->share->blocks * KQ_TILE_ROWS : 0;
    }
}

KQ_KERNEL(kq_matvec, kq_matvec_args, KQ_SPLIT_THREADS, 2) {
    block_work work;
    if (!args->holds_next) kq_release_next();
    begin(args, &work);
#define KQ_FORMAT_CASE(codec) multiply((codec)->format.family, codec, KQ_F32, &work)
#define KQ_FLOAT_CASE(element) multiply(KQ_FAMILY_FLOAT, NULL, element, &work)
    KQ_SWITCH_FORMAT(work.matrix->format)
    if (!work.tiles && args->lingers) kq_linger();
    if (work.bad_expert) kq_bad_result(&args->routing);
}
