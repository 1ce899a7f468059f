/* The route, combine and pick ops. */
#include "backend/gpu/matrices.h"

kq_route_args kq_route_args_of(const kq_route_op *op, int tokens) {
    return (kq_route_args){kq_gpu_rows_of(op->logits),  kq_gpu_rows_of(op->expert_ids),
                           kq_gpu_rows_of(op->weights), tokens,
                           op->logits->width,           op->slots};
}

static kq_status launch_route(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_route_args args = kq_route_args_of(&whole->route, queue->batch->tokens);
    return kq_gpu_launch(queue, KQ_KERNEL_route, kq_blocks_for_warps(args.tokens, KQ_CHOOSE_THREADS), KQ_CHOOSE_THREADS,
                         0, &args);
}

static kq_status launch_combine(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_combine_op *op = &whole->combine;
    const kq_combine_args args = {kq_gpu_rows_of(op->experts), kq_gpu_rows_of(op->weights),
                                  kq_gpu_rows_of(op->shared),  kq_gpu_rows_of(op->shared_gate),
                                  kq_gpu_rows_of(op->output),  queue->batch->tokens,
                                  op->output->width,           op->slots};
    return kq_gpu_launch(queue, KQ_KERNEL_combine,
                         args.tokens * KQ_DIVIDE_UP(args.width, KQ_COMBINED_COLUMNS * KQ_CHOOSE_THREADS),
                         KQ_CHOOSE_THREADS, 0, &args);
}

static size_t pick_workspace(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits) {
    (void)gpu, (void)op;
    return sizeof(uint64_t) * KQ_PICK_PARTS * limits->outputs;
}

static kq_status launch_pick(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_pick_op *op = &whole->pick;
    const kq_pick_args args = {kq_gpu_rows_of(op->logits), kq_gpu_rows_of(op->output), (uint64_t *)queue->workspace,
                               op->logits->width};
    const int rows = queue->batch->outputs;
    KQ_TRY(kq_gpu_launch(queue, KQ_KERNEL_rank_parts, kq_blocks_for_warps(rows * KQ_PICK_PARTS, KQ_CHOOSE_THREADS),
                         KQ_CHOOSE_THREADS, 0, &args));
    return kq_gpu_launch(queue, KQ_KERNEL_pick, rows, KQ_WARP, 0, &args);
}

const kq_gpu_op kq_gpu_route = {launch_route}, kq_gpu_combine = {launch_combine},
                kq_gpu_pick = {launch_pick, pick_workspace};
