/* The delta op: its memory and its launches. */
#include "backend/gpu/mixer_args.h"
#include "backend/gpu/queue.h"

/* A warp that convolves several tokens reads each input once, but takes them one after another. */
enum { RESIDENT_WARPS = 24 };

static int all_heads(const kq_delta_op *op) { return 2 * op->key_heads + op->value_heads; }

static size_t memory_bytes(const kq_op *whole, int context) {
    (void)context;
    const kq_delta_op *op = &whole->delta;
    const size_t size = (size_t)op->head_size;
    return sizeof(float) * op->value_heads * (size * (size + (size_t)3 * KQ_CONV_TAPS) + KQ_DELTA_GAINS);
}

static size_t workspace_bytes(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits) {
    (void)gpu;
    return sizeof(float) * limits->tokens * all_heads(&op->delta) * op->delta.head_size;
}

static int longest_run(const kq_batch *batch) {
    int longest = 1;
    for (int i = 0; i < batch->run_count && !kq_is_decode(batch); i++) longest = KQ_MAX(longest, batch->runs[i].count);
    return longest;
}

static kq_status launch(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_delta_op *op = &whole->delta;
    const int tokens = queue->batch->tokens, size = op->head_size, parts = size / KQ_DELTA_PART_ROWS;
    const kq_delta_args args = {
        .step = queue->step,
        .qkv = kq_gpu_rows_of(op->qkv),
        .gate = kq_gpu_rows_of(op->gate),
        .alpha = kq_gpu_rows_of(op->alpha),
        .beta = kq_gpu_rows_of(op->beta),
        .output = kq_gpu_rows_of(op->output),
        .memory = whole->memory,
        .slot_bytes = whole->memory_stride,
        .filter = op->filter->data,
        .decay_rate = op->decay_rate->data,
        .alpha_bias = op->alpha_bias->data,
        .norm = op->norm->data,
        .mixed = (float *)queue->workspace,
        .epsilon = op->epsilon,
        .tokens = tokens,
        .key_heads = op->key_heads,
        .value_heads = op->value_heads,
        .head_size = size,
        .warp_tokens = KQ_MIN(KQ_DIVIDE_UP(tokens * all_heads(op), queue->gpu->multiprocessors * RESIDENT_WARPS),
                              KQ_DELTA_WARP_TOKENS),
    };
    const int longest = longest_run(queue->batch);
    if (longest <= KQ_DELTA_FEW)
        return kq_gpu_launch(queue, longest == 1 ? KQ_KERNEL_delta_token : KQ_KERNEL_delta_few,
                             queue->batch->run_count * op->value_heads, 4 * size, 0, &args);

    const int carrying = queue->batch->run_count * op->value_heads * parts;
    const int shared_floats = KQ_DELTA_CHUNK * 2 * (2 * size + KQ_DELTA_PART_ROWS) +
                              (KQ_DELTA_CHUNK + 1) * KQ_DELTA_PART_ROWS * KQ_DELTA_CHAINS;
    const int convolving =
        kq_blocks_for_warps(KQ_DIVIDE_UP(tokens, args.warp_tokens) * all_heads(op), KQ_DELTA_THREADS);
    KQ_TRY(kq_gpu_launch(queue, KQ_KERNEL_delta_convolve, convolving, KQ_DELTA_THREADS, 0, &args));
    KQ_TRY(kq_gpu_launch(queue, (kq_gpu_kernel)(KQ_KERNEL_delta_run_32 + parts - 1), carrying, KQ_DELTA_RUN_THREADS,
                         kq_spreading_shared(queue->gpu, carrying, shared_floats * (int)sizeof(float)), &args));
    return kq_gpu_launch(queue, KQ_KERNEL_delta_finish, kq_blocks_for_warps(tokens * op->value_heads, KQ_DELTA_THREADS),
                         KQ_DELTA_THREADS, 0, &args);
}

const kq_gpu_op kq_gpu_delta = {launch, workspace_bytes, memory_bytes};
