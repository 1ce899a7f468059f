/* The attention op: its cache, its workspace, and how its work is split. */
#include "backend/gpu/mixer_args.h"
#include "backend/gpu/queue.h"

/* Parts for each query head: enough to split every decode step by span, and a few tokens at a moderate depth. */
static size_t part_room(const kq_limits *limits) {
    const size_t spans = (size_t)KQ_DIVIDE_UP(limits->context, KQ_SPAN);
    return KQ_MAX(limits->sequences * spans, KQ_MIN(limits->tokens * spans, 2048));
}

static size_t memory_bytes(const kq_op *op, int context) {
    const int span_bytes = kq_span_bytes(op->attention.head_size, (int)kq_cached_code_bytes(&op->attention));
    return (size_t)op->attention.kv_heads * KQ_DIVIDE_UP(context, KQ_SPAN) * span_bytes;
}

static void carve(const kq_attention_op *op, const kq_limits *limits, kq_carving *carving, kq_attention_args *args) {
    const size_t rows = (size_t)limits->tokens * op->heads, parts = part_room(limits) * op->heads;
    args->queries = kq_carve(carving, rows * 2 * op->head_size);
    args->logit_units = kq_carve(carving, rows * sizeof(float));
    args->parts = kq_carve(carving, KQ_MAX(parts, 4 * rows) * sizeof(kq_attention_part));
    args->part_values = kq_carve(carving, parts * op->head_size * sizeof(float));
    args->flags = kq_carve(carving, rows * (KQ_ATTENTION_THREADS / KQ_WARP) * sizeof(int32_t));
}

static size_t workspace_bytes(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits) {
    (void)gpu;
    kq_carving carving = {0};
    carve(&op->attention, limits, &carving, &(kq_attention_args){0});
    return carving.used;
}

static int count_row_tiles(const kq_batch *batch, int sharing, int tile_rows) {
    if (kq_is_decode(batch)) return batch->tokens * KQ_DIVIDE_UP(sharing, tile_rows);
    int tiles = 0;
    for (int i = 0; i < batch->run_count; i++) tiles += KQ_DIVIDE_UP(batch->runs[i].count * sharing, tile_rows);
    return tiles;
}

/* The positions that the deepest token sees; for a decode step, the most it could. */
static int deepest(const kq_gpu_queue *queue) {
    if (kq_is_decode(queue->batch)) return queue->limits->context;
    int visible = 0;
    for (int i = 0; i < queue->batch->run_count; i++)
        visible = KQ_MAX(visible, queue->batch->runs[i].position + queue->batch->runs[i].count);
    return visible;
}

typedef struct {
    kq_gpu_kernel kernel;
    int blocks, shared_bytes;
} choice;

#define FOR_CACHE(args, name) ((args)->planes == 1 ? KQ_KERNEL_##name##_8 : KQ_KERNEL_##name##_16)

/* A warp weighs its rows one after another, so tiles are as small as there are blocks for. */
static choice split_by_span(const kq_gpu_queue *queue, kq_attention_args *args, int spans) {
    enum { LEAST_ROWS = KQ_ATTENTION_THREADS / KQ_WARP };
    const int64_t most_blocks = 2 * (int64_t)queue->gpu->multiprocessors;
    args->part_spans = 1, args->row_parts = spans;
    for (args->tile_rows = LEAST_ROWS;; args->tile_rows *= 2) {
        args->row_tiles = count_row_tiles(queue->batch, args->sharing, args->tile_rows);
        const int64_t items = (int64_t)args->row_tiles * args->kv_heads * spans;
        if (items <= most_blocks || args->tile_rows == KQ_ATTENTION_ROWS)
            return (choice){FOR_CACHE(args, attend_spans), (int)KQ_MIN(items, most_blocks)};
    }
}

/* Splits the positions only as far as it takes to fill the GPU. */
static choice choose(const kq_gpu_queue *queue, kq_attention_args *args) {
    const kq_gpu *gpu = queue->gpu;
    const kq_batch *batch = queue->batch;
    const int spans = KQ_DIVIDE_UP(deepest(queue), KQ_SPAN), groups = KQ_DIVIDE_UP(deepest(queue), KQ_SPAN_GROUP);
    args->row_tiles = count_row_tiles(batch, args->sharing, KQ_ATTENTION_ROWS);
    const int tiles = args->row_tiles * args->kv_heads,
              large_row_tiles = count_row_tiles(batch, args->sharing, KQ_HOPPER_ATTENTION_ROWS);
    const int large_tiles = large_row_tiles * args->kv_heads;
    if (gpu->hopper && args->head_size == KQ_HOPPER_HEAD_SIZE && tiles >= 2 * large_tiles &&
        large_tiles * groups >= gpu->multiprocessors * 2 / 3) {
        args->row_tiles = large_row_tiles;
        args->flag_count = large_tiles * KQ_ATTENTION_THREADS / KQ_WARP;
        return (choice){FOR_CACHE(args, hopper_attend), large_tiles * groups, gpu->shared_bytes};
    }
    const size_t room = part_room(queue->limits) / (size_t)batch->tokens;
    if (kq_is_decode(batch) || (tiles < gpu->multiprocessors / 2 && (size_t)spans <= room))
        return split_by_span(queue, args, spans);
    if (groups == 1 || tiles >= 2 * gpu->multiprocessors || (size_t)groups > room)
        return (choice){FOR_CACHE(args, attend), tiles};
    args->part_spans = KQ_SPAN_GROUP / KQ_SPAN, args->row_parts = groups;
    return (choice){FOR_CACHE(args, attend), tiles * groups};
}

static kq_status attend(kq_gpu_queue *queue, choice chosen, kq_attention_args *args) {
    KQ_TRY(kq_gpu_launch(queue, chosen.kernel, chosen.blocks, KQ_ATTENTION_THREADS, chosen.shared_bytes, args));
    if (!args->part_spans) return KQ_OK;
    const int slices = args->tokens * args->kv_heads * args->sharing * (args->head_size / KQ_MERGE_CHANNELS);
    const int warps = KQ_MIN(KQ_DIVIDE_UP(deepest(queue), KQ_SPAN_GROUP), KQ_MERGE_THREADS / KQ_WARP);
    return kq_gpu_launch(queue, KQ_KERNEL_attention_merge, slices, warps * KQ_WARP, 0, args);
}

static kq_status launch(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_attention_op *op = &whole->attention;
    kq_attention_args args = {
        .step = queue->step,
        .query = kq_gpu_rows_of(op->query),
        .key = kq_gpu_rows_of(op->key),
        .value = kq_gpu_rows_of(op->value),
        .output = kq_gpu_rows_of(op->output),
        .cache = whole->memory,
        .slot_bytes = whole->memory_stride,
        .query_norm = kq_vector_data(op->query_norm),
        .key_norm = kq_vector_data(op->key_norm),
        .balance = kq_vector_data(op->balance),
        .rope_steps = kq_vector_data(op->rope_steps),
        .epsilon = op->epsilon,
        .rope_gain = op->rope_gain,
        .scale = op->scale,
        .tokens = queue->batch->tokens,
        .run_count = queue->batch->run_count,
        .kv_heads = op->kv_heads,
        .sharing = op->heads / op->kv_heads,
        .head_size = op->head_size,
        .planes = (int32_t)kq_cached_code_bytes(op),
        .context_spans = KQ_DIVIDE_UP(queue->limits->context, KQ_SPAN),
        .rope_pairs = op->rope_steps ? op->rope_steps->length : 0,
        .gated = op->gated,
        .rope_adjacent = op->rope_adjacent,
    };
    carve(op, queue->limits, &(kq_carving){queue->workspace}, &args);
    const choice chosen = choose(queue, &args);
    KQ_TRY(kq_gpu_launch(queue, KQ_KERNEL_attention_prepare, args.tokens * args.kv_heads,
                         KQ_MIN((args.sharing + 2) * KQ_WARP, KQ_ATTENTION_THREADS), 0, &args));
    if (!op->byte_cache) return attend(queue, chosen, &args);
    args.gated = false; /* the gate comes after the mixing */
    KQ_TRY(attend(queue, chosen, &args));
    args.gated = op->gated;
    const int blocks = kq_blocks_for_warps(args.tokens * op->heads, KQ_ATTENTION_THREADS);
    return kq_gpu_launch(queue, KQ_KERNEL_attention_mix, blocks, KQ_ATTENTION_THREADS, 0, &args);
}

const kq_gpu_op kq_gpu_attention = {launch, workspace_bytes, memory_bytes};
