/* Launching the kernel for one row at a time: how the blocks share out the products, and divide their shared memory. */
#include <limits.h>

#include "backend/gpu/matrices.h"

enum { MOST_WARPS = KQ_SPLIT_THREADS / KQ_WARP, MOST_DEPTH = 3, FEW_ITEMS = 4, MANY_TILES = 8 };

static int count_tiles(const kq_gpu_product *product) { return KQ_DIVIDE_UP(product->rows, KQ_TILE_ROWS); }

static int64_t block_bytes(const kq_matvec_share *share) {
    const kq_gpu_matrix *side = share->product.side;
    return (int64_t)KQ_DIVIDE_UP(count_tiles(&share->product), share->blocks) *
           (side[0].tile_bytes + side[1].tile_bytes);
}

/* Gives each further block to the product whose blocks have the most to read. Returns how many are used. */
static int share_out(kq_matvec_args *args, int count, int blocks) {
    for (int given = count; given < blocks; given++) {
        kq_matvec_share *busiest = NULL;
        for (kq_matvec_share *share = args->shares; share < args->shares + count; share++)
            if (share->blocks < count_tiles(&share->product) && (!busiest || block_bytes(share) > block_bytes(busiest)))
                busiest = share;
        if (busiest) busiest->blocks++;
    }
    int used = 0;
    for (kq_matvec_share *share = args->shares; share < args->shares + count; used += share++->blocks) {
        const int tiles = count_tiles(&share->product);
        share->block_tiles = KQ_DIVIDE_UP(tiles, share->blocks);
        const int fuller = tiles - (share->block_tiles - 1) * share->blocks;
        /* A few blocks alone cannot keep memory busy, which matters if their last tile is much of their work. */
        if (share->block_tiles < MANY_TILES && 8 * fuller < 3 * share->blocks)
            share->blocks = KQ_DIVIDE_UP(tiles, share->block_tiles);
        share->fuller_blocks = tiles - (share->block_tiles - 1) * share->blocks;
        share->first_block = used;
    }
    return used;
}

/* The blocks for each routed row that let the busiest multiprocessor end first. */
static int job_blocks(const kq_gpu *gpu, const kq_matvec_args *args, int jobs) {
    enum { STARTING_STEPS = 24 }; /* what a block's start costs */
    const int tiles = count_tiles(&args->shares->product), tile_steps = args->input.steps << args->shares->paired;
    int best = 1;
    int64_t least = INT64_MAX;
    for (int blocks = 1; blocks <= KQ_MIN(tiles, KQ_MAX(gpu->multiprocessors / jobs, 8)); blocks++) {
        const int64_t cost = KQ_DIVIDE_UP(jobs * blocks, gpu->multiprocessors) *
                             ((int64_t)KQ_DIVIDE_UP(tiles, blocks) * tile_steps + STARTING_STEPS);
        if (cost < least) least = cost, best = blocks;
    }
    return best;
}

/* Returns the shared memory that a block of this share takes, or INT_MAX if it cannot fit. */
static int plan_share(const kq_gpu *gpu, const kq_matvec_args *args, kq_matvec_share *share, int warps) {
    const kq_gpu_matrix *side = share->product.side;
    const int steps = args->input.steps, team = warps >> share->paired, room = gpu->shared_bytes - args->ring_at;
    share->tile_advance = team / steps;
    share->step_advance = team % steps;
    for (int i = 0; i < 4; i++) {
        const int wraps = i % 2;
        share->byte_advance[i / 2][wraps] =
            (int64_t)(share->tile_advance + wraps) * share->blocks * side[i / 2].tile_bytes +
            (int64_t)(share->step_advance - wraps * steps) * side[i / 2].step_bytes;
    }
    share->area_bytes = steps * KQ_MAX(side[0].step_terms, side[1].step_terms) * KQ_TERM_BYTES;
    const int unit_bytes = share->area_bytes << share->paired, wanted_tiles = KQ_MIN(share->block_tiles, 2 * team);
    share->slot_bytes = side->family == KQ_FAMILY_FLOAT ? 0 : KQ_MAX(side[0].step_bytes, side[1].step_bytes);
    const int ring_room = room - KQ_MAX(KQ_MIN(wanted_tiles * unit_bytes, room / 4), unit_bytes);
    /* Routed weights come late, and a warp with few of them would still be asking when the first were there. */
    const int warp_items = KQ_DIVIDE_UP(share->block_tiles * steps, team);
    const bool one_slot = !share->slot_bytes || (args->routing.ids && warp_items <= FEW_ITEMS);
    const int depth = one_slot ? 1 : KQ_MIN(warp_items, MOST_DEPTH);
    share->ring_depth = gpu->hopper ? KQ_MAX(KQ_MIN(depth, ring_room / KQ_MAX(warps * share->slot_bytes, 1)), 1) : 0;
    share->terms_at = args->ring_at + warps * share->ring_depth * share->slot_bytes;
    share->round_tiles = KQ_MIN(wanted_tiles, (gpu->shared_bytes - share->terms_at) / unit_bytes);
    return share->round_tiles > 0 ? share->terms_at + share->round_tiles * unit_bytes : INT_MAX;
}

/* Routed rows that seldom share an expert gain nothing from being sorted. Other rows each decode all the weights, which
 * for small matrices takes less than a kernel to quantize the rows first. */
static bool is_fastest(const kq_gpu *gpu, const kq_matmul_args *whole) {
    enum { SPARE_STEPS = 64 }; /* of each multiprocessor */
    const kq_gpu_routing *routing = &whole->routing;
    if (routing->ids) return routing->rows <= KQ_MAX(routing->experts / (gpu->hopper ? 2 : 1), routing->slots);
    const int64_t steps = (int64_t)whole->units * whole->sides * whole->input.steps;
    return routing->rows <= 2 * KQ_TOKEN_GROUP &&
           (routing->rows - 1) * steps <= (int64_t)SPARE_STEPS * gpu->multiprocessors;
}

bool kq_gpu_plan_matvec(const kq_gpu *gpu, const kq_matmul_op *op, int tokens, kq_matvec_launch *launch) {
    kq_matmul_args described = {
        .input = kq_gpu_input_of(op, tokens), .routing = kq_gpu_routing_of(op, tokens), .codebooks = {gpu->codebooks}};
    const kq_matmul_args *whole = &described;
    for (int i = 0; i < op->product_count; i++) kq_gpu_add_product(&described, op->products + i);
    if (!is_fastest(gpu, whole)) return false;
    const kq_gpu_input *input = &whole->input;
    const int count = whole->product_count, jobs = whole->routing.rows;
    kq_matvec_args *args = &launch->args;
    *args = (kq_matvec_args){.input = *input,
                             .routing = whole->routing,
                             .codebooks = whole->codebooks,
                             .step_reciprocal = KQ_DIVIDE_UP(1 << 16, input->steps)};
    int record_bytes = 0, items = input->steps;
    for (int i = 0; i < KQ_GPU_PRODUCTS; i++) {
        const kq_gpu_matrix *side = whole->products[i].side;
        args->shares[i] =
            (kq_matvec_share){whole->products[i], .first_block = INT_MAX, .blocks = 1, .paired = side[1].data != NULL};
        if (side[1].data && side[1].family != side[0].family) return false;
        if (i < count) record_bytes = KQ_MAX(record_bytes, kq_record_bytes(side->family));
    }
    args->row_blocks =
        share_out(args, count, op->expert_ids ? job_blocks(gpu, args, jobs) : gpu->multiprocessors / jobs);
    args->blocks = jobs * args->row_blocks;
    for (int i = 0; i < count; i++)
        items = KQ_MAX(items, (args->shares[i].block_tiles * input->steps) << args->shares[i].paired);
    launch->warps = KQ_MIN(KQ_ROUND_UP(items, 2), MOST_WARPS);

    kq_spread_codebooks(gpu, &args->codebooks, items);
    args->records_at = kq_codebooks_end(args->codebooks);
    args->squares_at = args->records_at + input->steps * record_bytes;
    args->ring_at = KQ_ROUND_UP(args->squares_at + (input->steps + 1) * (int)sizeof(float), 128);
    launch->shared_bytes = 0;
    for (int i = 0; i < count; i++) {
        const int bytes = plan_share(gpu, args, args->shares + i, launch->warps);
        launch->shared_bytes = KQ_MAX(launch->shared_bytes, bytes);
    }
    return input->plain && launch->shared_bytes <= gpu->shared_bytes;
}

kq_status kq_gpu_launch_matvec(kq_gpu_queue *queue, kq_matvec_launch *launch, const kq_op *op) {
    kq_matvec_args *args = &launch->args;
    if (op->matmul.outputs_only) args->input.gather = queue->step;
    /* If the rings hold nearly all the weights, memory would idle until the next kernel starts. */
    const kq_matvec_share *first = args->shares;
    const int items = (first->block_tiles * args->input.steps) << first->paired;
    if (!args->routing.ids && first->ring_depth * launch->warps * 3 / 2 >= items) {
        kq_find_upcoming(queue, op, args->upcoming);
        kq_divide_prefetch(args->upcoming, kq_padded_blocks(queue->gpu, args->blocks), args->upcoming);
    }
    args->follows_wait = queue->follows_wait;
    /* After a router or experts comes a kernel that reads early. Any other gains more from starting sooner. */
    args->holds_next = args->routing.ids || (op + 1 < queue->end && op[1].kind == KQ_OP_ROUTE);
    /* The shortest kernels would end later for it. A router's floats are few, but slow. */
    args->lingers = items >= FEW_ITEMS * MOST_WARPS || first->product.side->family == KQ_FAMILY_FLOAT;
    KQ_TRY(kq_gpu_launch_evenly(queue, KQ_KERNEL_matvec, args->blocks, launch->warps * KQ_WARP, launch->shared_bytes,
                                args));
    queue->follows_wait = args->holds_next;
    return KQ_OK;
}
