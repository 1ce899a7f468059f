/* Running a schedule: decode steps replay a captured graph, and other batches launch their kernels one by one. */

#include <stdlib.h>

#include "backend/gpu/matrices.h"
#include "backend/gpu/mixer_args.h"

enum { MOST_COLUMNS = KQ_MAX_STEPS * KQ_STEP, MOST_GRAPHS = 64 };

const kq_kernel kq_gpu_op_kernels[KQ_OP_KINDS] = {
    {KQ_OP_EMBED, NULL, "tiles", 0, MOST_COLUMNS, &kq_gpu_embed},
    {KQ_OP_MATMUL, NULL, "dp4a, mma", 0, MOST_COLUMNS, &kq_gpu_matmul},
    {KQ_OP_ATTENTION, NULL, "mma", KQ_MERGE_CHANNELS, KQ_MAX_HEAD_SIZE, &kq_gpu_attention},
    {KQ_OP_DELTA, NULL, "registers", KQ_DELTA_PART_ROWS, KQ_DELTA_MAX_SIZE, &kq_gpu_delta},
    {KQ_OP_ROUTE, NULL, "warp", 0, 0, &kq_gpu_route},
    {KQ_OP_COMBINE, NULL, "columns", 0, 0, &kq_gpu_combine},
    {KQ_OP_PICK, NULL, "warps", 0, 0, &kq_gpu_pick},
};

typedef struct {
    void *replays[MOST_GRAPHS]; /* [n - 1] decodes n sequences */
    kq_gpu_step step;           /* the host's copy, and its entries */
    kq_gpu_entry entries[];
} prepared;

static const kq_gpu_op *entry_of(const kq_op *op) { return kq_gpu_op_kernels[op->kind].entry; }

static size_t step_bytes(int tokens) { return sizeof(kq_gpu_step) + (size_t)tokens * sizeof(kq_gpu_entry); }

/* The workspace opens with the step. */
static size_t step_room(const kq_limits *limits) {
    return KQ_ROUND_UP(step_bytes(KQ_MAX(limits->tokens, limits->outputs)), KQ_ALIGNMENT);
}

uint8_t *kq_gpu_op_workspace(const kq_schedule *schedule) {
    return (uint8_t *)schedule->workspace + step_room(&schedule->limits);
}

size_t kq_gpu_workspace_bytes(const kq_device *device, const kq_op *op, const kq_limits *limits) {
    const kq_gpu_op *entry = entry_of(op);
    return step_room(limits) + (entry->workspace_bytes ? entry->workspace_bytes(kq_gpu_of(device), op, limits) : 0);
}

size_t kq_gpu_memory_bytes(const kq_device *device, const kq_op *op, int context) {
    (void)device;
    return entry_of(op)->memory_bytes ? entry_of(op)->memory_bytes(op, context) : 0;
}

kq_status kq_gpu_launch(kq_gpu_queue *queue, kq_gpu_kernel kernel, int blocks, int threads, int shared_bytes,
                        const void *args) {
    const kq_gpu *gpu = queue->gpu;
    kq_cu_launch_attribute early = {KQ_CU_LAUNCH_EARLY, {.flag = 1}};
    const kq_cu_launch launch = {
        {(unsigned)blocks, 1, 1},      {(unsigned)threads, 1, 1}, (unsigned)shared_bytes, queue->stream, &early,
        gpu->hopper && queue->overlaps};
    queue->overlaps = true;
    queue->follows_wait = false;
    queue->room_beside = 0;
    void *parameters[] = {(void *)args, &queue->stamp};
    return kq_driver_check(&gpu->driver, gpu->driver.launch(&launch, gpu->modules.functions[kernel], parameters, NULL),
                           kq_gpu_kernel_name(kernel));
}

kq_status kq_gpu_launch_evenly(kq_gpu_queue *queue, kq_gpu_kernel kernel, int blocks, int threads, int shared_bytes,
                               const void *args) {
    const kq_gpu *gpu = queue->gpu;
    if (blocks > gpu->multiprocessors) return kq_gpu_launch(queue, kernel, blocks, threads, shared_bytes, args);
    if (shared_bytes > queue->room_beside) shared_bytes = kq_spreading_shared(gpu, blocks, shared_bytes);
    KQ_TRY(kq_gpu_launch(queue, kernel, kq_padded_blocks(gpu, blocks), threads, shared_bytes, args));
    queue->room_beside = gpu->shared_bytes - shared_bytes - 2 * KQ_RESERVED_SHARED;
    return KQ_OK;
}

static kq_status launch_ops(kq_gpu *gpu, const kq_schedule *schedule, int first, int end, const kq_batch *batch,
                            void *stream) {
    kq_gpu_queue queue = {
        gpu, stream, batch, &schedule->limits, schedule->workspace, kq_gpu_op_workspace(schedule), schedule->ops + end};

    kq_status status = KQ_OK;
    gpu->in_step = true;
    for (const kq_op *op = schedule->ops + first; op < queue.end && status == KQ_OK; op++) {
        kq_mixture_launch mixture;
        const bool as_one = kq_gpu_plan_mixture(&queue, op, &mixture);
        if (schedule->timeline) queue.stamp = (uint64_t *)gpu->staging + (op - schedule->ops);
        status = as_one ? kq_gpu_launch_mixture(&queue, &mixture, op) : entry_of(op)->launch(&queue, op);
        if (as_one) op += op->route.mixture_ops - 1;
    }
    gpu->in_step = false;
    return status;
}

static kq_status capture(kq_gpu *gpu, const kq_schedule *schedule, const kq_batch *batch, int first, void **replay) {
    void *graph = NULL;
    KQ_TRY(KQ_DRIVE(gpu, capture_begin, gpu->stream, KQ_CU_CAPTURE_THIS_THREAD));
    kq_status status =
        launch_ops(gpu, schedule, first, batch->outputs ? schedule->op_count : schedule->head, batch, gpu->stream);
    const int ended = gpu->driver.capture_end(gpu->stream, &graph);
    if (status == KQ_OK) status = kq_driver_check(&gpu->driver, ended, "capture_end");
    if (status == KQ_OK) status = KQ_DRIVE(gpu, replay_create, replay, graph, 0);
    if (graph) gpu->driver.graph_destroy(graph);
    return status == KQ_OK ? KQ_DRIVE(gpu, replay_upload, *replay, gpu->stream) : status;
}

kq_status kq_gpu_prepare(kq_device *device, kq_schedule *schedule) {
    kq_gpu *gpu = kq_gpu_of(device);
    const kq_limits *limits = &schedule->limits;
    prepared *own = schedule->prepared = calloc(1, sizeof *own + step_room(limits));
    if (!own) return kq_out_of_memory();
    const int graphs = KQ_MIN(KQ_MIN(limits->sequences, MOST_GRAPHS), KQ_MIN(limits->tokens, limits->outputs));
    kq_status status = KQ_OK;
    for (int count = 1; count <= graphs && status == KQ_OK; count++)
        status =
            KQ_IN_CONTEXT(gpu, capture(gpu, schedule, &(kq_batch){count, count, count}, 0, own->replays + count - 1));
    if (status != KQ_OK) kq_gpu_forget(device, schedule);
    return status;
}

void kq_gpu_forget(kq_device *device, kq_schedule *schedule) {
    const kq_gpu *gpu = kq_gpu_of(device);
    prepared *own = schedule->prepared;
    for (int i = 0; own && i < MOST_GRAPHS && own->replays[i]; i++) gpu->driver.replay_destroy(own->replays[i]);
    free(own);
    schedule->prepared = NULL;
}

static void describe_step(const kq_batch *batch, prepared *own) {
    own->step.last_position = 0;
    for (int index = 0; index < batch->run_count; index++) {
        const kq_run run = own->entries[index].run = batch->runs[index];
        for (int i = 0; i < run.count; i++) {
            kq_gpu_entry *entry = own->entries + run.first + i;
            entry->id = batch->ids ? batch->ids[run.first + i] : 0, entry->slot = run.slot,
            entry->position = run.position + i;
            entry->kept_after = run.count - run.tentative - 1 - i;
        }
        own->step.last_position = KQ_MAX(own->step.last_position, run.position + run.count - 1);
    }
    for (int i = 0; i < batch->outputs; i++) own->entries[i].output_token = batch->output_tokens[i];
}

/* Runs the batch as a graph, so that launching takes no time, with each op's kernels noting when they end. The first op
 * has no op before it, and counts as zero. So does an op that runs within another. */
static kq_status time_ops(kq_gpu *gpu, const kq_schedule *schedule, int first, const kq_batch *batch, uint64_t *ends) {
    const size_t size = schedule->op_count * sizeof *ends;
    void *replay = NULL;
    kq_status status = capture(gpu, schedule, batch, first, &replay);
    if (status == KQ_OK) status = kq_gpu_write(&gpu->base, gpu->staging, ends, size);
    if (status == KQ_OK) status = KQ_DRIVE(gpu, replay_launch, replay, gpu->stream);
    if (status == KQ_OK) status = kq_gpu_read(&gpu->base, ends, gpu->staging, size);
    if (replay) gpu->driver.replay_destroy(replay);
    for (int i = 0; i < schedule->op_count; i++) {
        if (i > first) ends[i] = KQ_MAX(ends[i], ends[i - 1]);
        schedule->timeline[i] = i > first ? 1e-9 * (double)(ends[i] - ends[i - 1]) : 0;
    }
    return status;
}

static kq_status run(kq_gpu *gpu, const kq_schedule *schedule, int first, const kq_batch *batch) {
    prepared *own = schedule->prepared;
    describe_step(batch, own);
    kq_gpu_count_transfer(gpu);
    /* A copy from pageable memory has taken its bytes when the call returns. */
    KQ_TRY(KQ_DRIVE(gpu, write, schedule->workspace, &own->step, step_bytes(KQ_MAX(batch->tokens, batch->outputs)),
                    gpu->stream));
    if (schedule->timeline) {
        uint64_t *ends = calloc((size_t)schedule->op_count, sizeof *ends);
        const kq_status status = ends ? time_ops(gpu, schedule, first, batch, ends) : kq_out_of_memory();
        free(ends);
        return status;
    }

    const bool captured =
        first == 0 && kq_is_decode(batch) && batch->outputs == batch->tokens && batch->tokens <= MOST_GRAPHS;
    if (captured && own->replays[batch->tokens - 1])
        return KQ_DRIVE(gpu, replay_launch, own->replays[batch->tokens - 1], gpu->stream);
    return launch_ops(gpu, schedule, first, batch->outputs ? schedule->op_count : schedule->head, batch, gpu->stream);
}

kq_status kq_gpu_run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    kq_gpu *gpu = kq_gpu_of(device);
    return KQ_IN_CONTEXT(gpu, run(gpu, schedule, first, batch));
}

kq_status kq_gpu_enqueue(kq_device *device, const kq_schedule *schedule, int tokens, void *stream) {
    kq_gpu *gpu = kq_gpu_of(device);
    return KQ_IN_CONTEXT(gpu, launch_ops(gpu, schedule, 0, schedule->op_count, &(kq_batch){tokens}, stream));
}
