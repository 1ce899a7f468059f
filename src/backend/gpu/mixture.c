/* Launching the kernel that ends a mixture of experts for a few tokens. */
#include "backend/gpu/matrices.h"

enum { MOST_TOKENS = 4, MOST_WARPS = KQ_MIXTURE_THREADS / KQ_WARP, STATIC_SHARED = 8 * KQ_MIXTURE_THREADS };

static bool add_part(kq_mixture_args *args, kq_mixture_part *part, const kq_matmul_op *op, int tokens) {
    const kq_weight *weight = op->products->weight;
    const int slots = op->expert_ids ? op->slots : 1;
    *part = (kq_mixture_part){kq_gpu_matrix_of(weight), kq_gpu_input_of(op, tokens * slots)};
    kq_add_codebook(&args->codebooks, weight);
    args->items += slots * part->input.steps;
    args->slot_bytes = KQ_MAX(args->slot_bytes, part->matrix.step_bytes);
    args->area_bytes = KQ_MAX(args->area_bytes, part->input.steps * part->matrix.step_terms * KQ_TERM_BYTES);
    return part->input.plain && part->matrix.family != KQ_FAMILY_FLOAT;
}

bool kq_gpu_plan_mixture(const kq_gpu_queue *queue, const kq_op *first, kq_mixture_launch *launch) {
    const kq_gpu *gpu = queue->gpu;
    const kq_op *combine = first + first->mixture_ops - 1;
    const int tokens = queue->batch->tokens;
    if (!first->mixture_ops || combine >= queue->end || tokens > MOST_TOKENS) return false;
    const kq_matmul_op *routed = &combine[-1].matmul;
    kq_mixture_args *args = &launch->args;
    *args = (kq_mixture_args){.combine = kq_combine_args_of(&combine->combine, tokens),
                              .ids = kq_gpu_rows_of(routed->expert_ids),
                              .codebooks = {gpu->codebooks},
                              .tiles = KQ_DIVIDE_UP(combine->combine.output->width, KQ_TILE_ROWS),
                              .awaits_routing = kq_awaits_routing(queue)};
    if (!add_part(args, args->parts, routed, tokens)) return false;
    if (combine->combine.shared && !add_part(args, args->parts + 1, &first->matmul, tokens)) return false;

    const int turns = KQ_DIVIDE_UP(args->items, MOST_WARPS);
    launch->blocks = tokens * args->tiles;
    launch->warps = KQ_MAX(KQ_DIVIDE_UP(args->items, turns), routed->slots / 2 + 1);
    args->ring_depth = gpu->hopper ? turns : 0;
    args->records_at = kq_codebooks_end(args->codebooks);
    args->ring_at = KQ_ROUND_UP(args->records_at + launch->warps * kq_record_bytes(KQ_FAMILY_WIDE), 128);
    args->terms_at = args->ring_at + launch->warps * args->ring_depth * args->slot_bytes;
    launch->shared_bytes = args->terms_at + (routed->slots + 1) * args->area_bytes;

    kq_gpu_prefetch upcoming[2] = {{0}};
    kq_find_upcoming(queue, combine, upcoming);
    kq_divide_prefetch(upcoming, launch->blocks, args->upcoming);
    return turns <= KQ_MAX_RING_DEPTH && launch->shared_bytes + STATIC_SHARED <= gpu->shared_bytes;
}
