/* Cuts attention into items. Many tokens go through the cache in blocks. A few are too few items, so their spans or
 * groups of spans become items too, whose results a further job merges. */
#include "backend/attention_math.h"
#include "backend/carve.h"
#include "backend/cpu/cpu.h"

enum {
    ITEMS_PER_THREAD = 4,
    STORED_TOGETHER = 16, /* positions whose keys share cache lines */
    SPLIT_TOKENS = 8,     /* that can be split at the full context */
    LEAST_PARTS = 64,     /* that there is room for, for each head */
};

static size_t padded_size(const kq_attention_op *op) { return KQ_ROUND_UP((size_t)op->head_size, KQ_HEAD_STEP); }
static size_t span_bytes(const kq_attention_op *op) {
    return (padded_size(op) * kq_cached_code_bytes(op) + sizeof(float)) * 2 * KQ_SPAN;
}

size_t kq_cpu_attention_memory(const kq_attention_op *op, int context) {
    return KQ_DIVIDE_UP((size_t)context, KQ_SPAN) * op->kv_heads * span_bytes(op);
}

static size_t room_for_parts(const kq_limits *limits) {
    const size_t groups = KQ_DIVIDE_UP((size_t)limits->context, KQ_SPAN_GROUP);
    return KQ_MAX(groups * KQ_MIN(limits->tokens, SPLIT_TOKENS), LEAST_PARTS);
}

static kq_attention_job lay_out(const kq_attention_op *op, const kq_limits *limits, kq_carving *workspace) {
    const size_t queries = (size_t)limits->tokens * op->heads;
    kq_attention_job job = {op, .size = padded_size(op), .span_bytes = span_bytes(op), .parts = 1};
    job.head_bytes = kq_cpu_attention_memory(op, limits->context) / op->kv_heads;
    job.part_bytes = sizeof(kq_attention_part) + job.size * sizeof(float);
    job.queries = kq_carve(workspace, queries * job.size * sizeof *job.queries);
    job.logit_units = kq_carve(workspace, queries * sizeof *job.logit_units);
    job.partials = kq_carve(workspace, room_for_parts(limits) * op->heads * job.part_bytes);
    job.blocks = kq_carve(workspace, limits->tokens * sizeof *job.blocks);
    return job;
}

size_t kq_cpu_attention_workspace(const kq_attention_op *op, const kq_limits *limits) {
    kq_carving workspace = {0};
    lay_out(op, limits, &workspace);
    return workspace.used;
}

/* Blocks of at most `tokens`, none of which crosses a multiple of `boundary` positions. Returns how many. */
static int cut_blocks(const kq_op *op, const kq_batch *batch, int tokens, int boundary, kq_token_block *blocks) {
    int made = 0;
    for (const kq_run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        for (int done = 0, count; done < run->count; done += count) {
            const int position = run->position + done;
            count = KQ_MIN(tokens, KQ_MIN(run->count - done, boundary - position % boundary));
            blocks[made++] = (kq_token_block){(uint8_t *)op->memory + run->slot * op->memory_stride, run->first + done,
                                              count, position};
        }
    return made;
}

/* The finest split whose partial results there is room for. */
static void split_positions(kq_attention_job *job, const kq_batch *batch, const kq_limits *limits) {
    int deepest = 0;
    for (const kq_run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        deepest = KQ_MAX(deepest, run->position + run->count);
    const int sizes[] = {KQ_SPAN_GROUP, KQ_SPAN};
    for (size_t i = 0; i < KQ_COUNT(sizes); i++) {
        const int parts = (deepest - 1) / sizes[i] + 1;
        if ((size_t)parts * batch->tokens > room_for_parts(limits)) return;
        job->parts = parts;
        job->part_positions = sizes[i];
        if (parts >= LEAST_PARTS / 4) return;
    }
}

kq_status kq_cpu_attention(const kq_cpu *cpu, const kq_op *whole, const kq_batch *batch, const kq_schedule *schedule) {
    const kq_attention_op *op = &whole->attention;
    kq_attention_job job = lay_out(op, &schedule->limits, &(kq_carving){schedule->workspace});
    job.tokens = batch->tokens;
    int blocks = cut_blocks(whole, batch, STORED_TOGETHER, STORED_TOGETHER, job.blocks);
    kq_pool_run(cpu->pool, cpu->tier->remember, &job, blocks);

    const int threads = cpu->device.info.threads, enough = threads > 1 ? ITEMS_PER_THREAD * threads : 1;
    int tokens = KQ_MAX(KQ_BLOCK_QUERIES / (op->heads / op->kv_heads), 1);
    blocks = cut_blocks(whole, batch, tokens, KQ_SPAN, job.blocks);
    if (blocks * op->kv_heads < enough) split_positions(&job, batch, &schedule->limits);
    while (tokens > 1 && job.parts == 1 && blocks * op->kv_heads < enough)
        blocks = cut_blocks(whole, batch, tokens /= 2, KQ_SPAN, job.blocks);
    job.block_count = blocks;
    kq_pool_run(cpu->pool, cpu->tier->attend, &job, blocks * op->kv_heads * job.parts);
    if (job.parts > 1) kq_pool_run(cpu->pool, cpu->tier->merge, &job, blocks * op->kv_heads);
    return KQ_OK;
}
