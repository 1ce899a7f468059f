/* The route, combine and pick ops, and the shortlists that a pick leads to. */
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

static kq_pick_args lay_out_pick(const kq_pick_op *op, const kq_limits *limits, kq_carving *carving) {
    kq_pick_args args = {kq_gpu_rows_of(op->logits), kq_gpu_rows_of(op->output), .width = op->logits->width};
    args.ranks = kq_carve(carving, sizeof *args.ranks * KQ_PICK_PARTS * limits->outputs);
    args.shortlists = kq_carve(carving, sizeof *args.shortlists * limits->outputs);
    return args;
}

static size_t pick_workspace(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits) {
    (void)gpu;
    kq_carving carving = {0};
    lay_out_pick(&op->pick, limits, &carving);
    return carving.used;
}

static kq_status launch_pick(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_pick_args args = lay_out_pick(&whole->pick, queue->limits, &(kq_carving){queue->workspace});
    const int rows = queue->batch->outputs;
    KQ_TRY(kq_gpu_launch(queue, KQ_KERNEL_rank_parts, kq_blocks_for_warps(rows * KQ_PICK_PARTS, KQ_CHOOSE_THREADS),
                         KQ_CHOOSE_THREADS, 0, &args));
    return kq_gpu_launch(queue, KQ_KERNEL_pick, rows, KQ_WARP, 0, &args);
}

/* The pick's ranks are still in the workspace. */
kq_status kq_gpu_read_shortlists(kq_device *device, const kq_schedule *schedule, int outputs, kq_shortlist *host) {
    kq_gpu *gpu = kq_gpu_of(device);
    kq_gpu_queue queue = {gpu, gpu->stream};
    const kq_pick_args args = lay_out_pick(&schedule->ops[schedule->op_count - 1].pick, &schedule->limits,
                                           &(kq_carving){kq_gpu_op_workspace(schedule)});
    KQ_TRY(KQ_IN_CONTEXT(gpu, kq_gpu_launch(&queue, KQ_KERNEL_shortlist_rows, outputs, KQ_PICK_PARTS, 0, &args)));
    return kq_gpu_read(device, host, args.shortlists, sizeof *host * outputs);
}

const kq_gpu_op kq_gpu_route = {launch_route}, kq_gpu_combine = {launch_combine},
                kq_gpu_pick = {launch_pick, pick_workspace};
