/* A whole mixture of experts for a few tokens, as two kernels that each route for themselves. */
#include "backend/gpu/matrices.h"

enum { MOST_TOKENS = 16, MOST_AREA_BYTES = 32 << 10, MOST_WARPS = KQ_MIXTURE_THREADS / KQ_WARP };

static bool add_part(kq_mixture_args *args, kq_mixture_part *part, const kq_matmul_op *op, int tokens) {
    const kq_weight *weight = op->products->weight;
    const int slots = op->expert_ids ? op->slots : 1;
    *part = (kq_mixture_part){kq_gpu_matrix_of(weight), kq_gpu_input_of(op, tokens)};
    part->terms = part->input.slabs * part->matrix.step_terms / KQ_STEP_SLABS;
    kq_add_codebook(&args->codebooks, weight);
    args->items += slots * part->input.steps;
    args->slot_bytes = KQ_MAX(args->slot_bytes, part->matrix.step_bytes);
    args->area_bytes = KQ_MAX(args->area_bytes, part->input.steps * part->matrix.step_terms * KQ_TERM_BYTES);
    return part->input.plain && part->matrix.family != KQ_FAMILY_FLOAT;
}

bool kq_gpu_plan_mixture(const kq_gpu_queue *queue, const kq_op *op, kq_mixture_launch *launch) {
    const kq_gpu *gpu = queue->gpu;
    const int tokens = queue->batch->tokens, count = op->kind == KQ_OP_ROUTE ? op->route.mixture_ops : 0;
    if (!count || count > queue->end - op || tokens > MOST_TOKENS) return false;
    if (!kq_gpu_plan_matvec(gpu, &op[count - 3].matmul, tokens, &launch->first)) return false;
    const kq_matmul_op *routed = &op[count - 2].matmul;
    const kq_combine_op *combine = &op[count - 1].combine;
    kq_mixture_args *args = &launch->args;
    *args = (kq_mixture_args){.route = kq_route_args_of(&op->route, tokens),
                              .shared_gate = kq_gpu_rows_of(combine->shared_gate),
                              .output = kq_gpu_rows_of(combine->output),
                              .codebooks = {gpu->codebooks},
                              .width = combine->output->width,
                              .tiles = KQ_DIVIDE_UP(combine->output->width, KQ_TILE_ROWS)};
    launch->first.args.route = args->route;
    if (!add_part(args, args->parts, routed, tokens)) return false;
    if (combine->shared && !add_part(args, args->parts + 1, &op[1].matmul, tokens)) return false;

    const int turns = KQ_DIVIDE_UP(args->items, MOST_WARPS);
    launch->warps = KQ_DIVIDE_UP(args->items, turns);
    /* A block must route before it can fetch, so all of them should start at once. */
    const int tile_bytes = (routed->slots + 1) * args->area_bytes, blocks = 2 * gpu->multiprocessors;
    const int most_tiles = KQ_MIN(MOST_AREA_BYTES / tile_bytes, launch->warps * KQ_WARP / KQ_TILE_ROWS);
    args->block_tiles = KQ_MAX(KQ_MIN(KQ_DIVIDE_UP(args->tiles, KQ_MAX(blocks / tokens, 1)), most_tiles), 1);
    args->row_blocks = KQ_DIVIDE_UP(args->tiles, args->block_tiles);
    args->blocks = tokens * args->row_blocks;
    args->ring_depth = gpu->hopper ? KQ_MAX(turns, KQ_MIN(args->block_tiles, 2)) : 0;
    args->records_at = kq_codebooks_end(args->codebooks);
    args->ring_at = KQ_ROUND_UP(args->records_at + launch->warps * kq_record_bytes(KQ_FAMILY_WIDE), 128);
    args->terms_at = args->ring_at + launch->warps * args->ring_depth * args->slot_bytes;
    args->results_at = args->terms_at + args->block_tiles * tile_bytes;
    launch->shared_bytes = args->results_at + args->block_tiles * (routed->slots + 1) * KQ_TERM_BYTES;
    return turns <= KQ_MAX_RING_DEPTH && launch->shared_bytes + KQ_RESERVED_SHARED <= gpu->shared_bytes;
}

kq_status kq_gpu_launch_mixture(kq_gpu_queue *queue, kq_mixture_launch *launch, const kq_op *op) {
    kq_mixture_args *args = &launch->args;
    const int first = op->route.mixture_ops - 3;
    if (queue->stamp) queue->stamp += first;
    KQ_TRY(kq_gpu_launch_matvec(queue, &launch->first, op + first));
    if (queue->stamp) queue->stamp++;
    return kq_gpu_launch_evenly(queue, args->block_tiles > 1 ? KQ_KERNEL_mixture_tiles : KQ_KERNEL_mixture,
                                args->blocks, launch->warps * KQ_WARP, launch->shared_bytes, args);
}
