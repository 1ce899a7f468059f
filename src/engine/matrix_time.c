/* Timing a product as a model meets it: one of many in a schedule, each with weights that no cache holds. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/median.h"
#include "base/random.h"
#include "engine/matrix.h"
#include "program/upload.h"

enum {
    ROTATED_BYTES = 400 << 20,
    MOST_OPS = 8192,
    ACCELERATOR_OPS = 256,  /* at least, so that the wait at the end of a pass is a small part of it */
    ACCELERATOR_PASSES = 5, /* at least, since the first may load and capture kernels */
    MOST_PASSES = 15,
    MOST_DECODED = 32, /* up to this many tokens stand for as many sequences, whose step a GPU replays as a graph */
};

static const double enough_seconds = 0.2;

typedef struct {
    kq_weight weight;
    kq_matrix_values values;
} operands;

typedef struct {
    kq_matrix matrix; /* only planned */
    int tokens, slots;
    size_t weight_bytes, copies, op_count;
    uint64_t random;

    kq_matrix_memory memory;
    char *weights;
    float *input, *output;
    int32_t *ids; /* each op has its own, aligned */
    size_t id_step;

    void *scratch; /* on the host, large enough for the blocks, the input or the ids */
    kq_op *ops;
    operands *operands;
    kq_schedule schedule;
} timing;

static kq_status count_ops(timing *timed) {
    const kq_device *device = timed->matrix.device;
    const kq_weight *weight = &timed->matrix.weight;
    timed->weight_bytes = KQ_ROUND_UP(device->backend->weight_bytes(device, weight), KQ_ALIGNMENT);
    timed->copies = KQ_DIVIDE_UP(ROTATED_BYTES, timed->weight_bytes);
    /* A few tokens read only some experts of a stack, so each stack comes round again with other routes. */
    const size_t routes = (size_t)timed->tokens * timed->slots;
    size_t rounds = routes ? KQ_DIVIDE_UP(weight->experts, routes) : 1;
    if (!device->host_memory) rounds = KQ_MAX(rounds, KQ_DIVIDE_UP(ACCELERATOR_OPS, timed->copies));
    timed->op_count = timed->copies * rounds;
    timed->id_step = KQ_ROUND_UP(routes, KQ_ALIGNMENT / sizeof(int32_t));
    if (timed->op_count <= MOST_OPS) return KQ_OK;
    return kq_fail(KQ_ERROR_ARGUMENT, "this product is too small to time: it must read at least %d KiB of weights",
                   ROTATED_BYTES / MOST_OPS >> 10);
}

static size_t input_bytes(const timing *timed) { return sizeof(float) * timed->tokens * timed->matrix.weight.columns; }
static size_t id_bytes(const timing *timed) { return sizeof(int32_t) * timed->id_step * timed->op_count; }

static void lay_out(timing *timed) {
    kq_matrix_memory *memory = &timed->memory;
    timed->weights = kq_carve(&memory->pieces, timed->copies * timed->weight_bytes);
    timed->input = kq_carve(&memory->pieces, input_bytes(timed));
    timed->output =
        kq_carve(&memory->pieces, sizeof(float) * timed->tokens * KQ_MAX(timed->slots, 1) * timed->matrix.weight.rows);
    timed->ids = kq_carve(&memory->pieces, id_bytes(timed));
    const kq_device *device = timed->matrix.device;
    const kq_op op =
        kq_matrix_op(&timed->matrix.weight, &(kq_product_args){.slots = timed->slots}, &(kq_matrix_values){0});
    timed->schedule.workspace =
        kq_carve(&memory->pieces, device->backend->workspace_bytes(device, &op, &timed->schedule.limits));
}

static bool has_expert(const int32_t *ids, int count, int32_t id) {
    for (int i = 0; i < count; i++)
        if (ids[i] == id) return true;
    return false;
}

/* Each token takes distinct experts, uniformly. */
static void route(timing *timed, int32_t *ids) {
    for (int token = 0; token < timed->tokens; token++, ids += timed->slots)
        for (int slot = 0; slot < timed->slots; slot++) do
                ids[slot] = (int32_t)(kq_random(&timed->random) % timed->matrix.weight.experts);
            while (has_expert(ids, slot, ids[slot]));
}

static kq_status fill(timing *timed) {
    kq_device *device = timed->matrix.device;
    kq_weight *weight = &timed->matrix.weight;
    const int64_t weights = (int64_t)weight->columns * weight->rows * weight->experts;
    timed->scratch =
        calloc(KQ_MAX(kq_row_bytes(weight->format, weights), KQ_MAX(input_bytes(timed), id_bytes(timed))), 1);
    timed->ops = calloc(timed->op_count, sizeof *timed->ops);
    timed->operands = calloc(timed->op_count, sizeof *timed->operands);
    if (!timed->scratch || !timed->ops || !timed->operands) return kq_out_of_memory();

    weight->data = timed->weights;
    kq_random_blocks(weight->format, timed->scratch, weights, 0.02f, &timed->random);
    KQ_TRY(kq_upload_weight(device, weight, &(kq_weight_source){weight->format, timed->scratch}));
    for (size_t i = 1; i < timed->copies; i++)
        KQ_TRY(
            device->backend->copy(device, timed->weights + i * timed->weight_bytes, weight->data, timed->weight_bytes));

    kq_random_blocks(kq_format_of_element(KQ_F32), timed->scratch, (int64_t)timed->tokens * weight->columns, 1,
                     &timed->random);
    KQ_TRY(device->backend->write(device, timed->input, timed->scratch, input_bytes(timed)));

    for (size_t i = 0; i < timed->op_count; i++) {
        route(timed, (int32_t *)timed->scratch + i * timed->id_step);
        operands *own = &timed->operands[i];
        own->weight = *weight;
        own->weight.data = timed->weights + i % timed->copies * timed->weight_bytes;
        const kq_product_args args = {.input = timed->input,
                                      .output = timed->output,
                                      .expert_ids = timed->ids + i * timed->id_step,
                                      .slots = timed->slots};
        timed->ops[i] = kq_matrix_op(&own->weight, &args, &own->values);
    }
    timed->schedule.ops = timed->ops;
    timed->schedule.op_count = timed->schedule.head = (int)timed->op_count;
    return timed->slots ? device->backend->write(device, timed->ids, timed->scratch, id_bytes(timed)) : KQ_OK;
}

static kq_status time_passes(timing *timed, double *seconds) {
    kq_device *device = timed->matrix.device;
    const int sequences = timed->schedule.limits.sequences, length = timed->tokens / sequences;
    kq_run runs[MOST_DECODED];
    int32_t last_tokens[MOST_DECODED];
    for (int i = 0; i < sequences; i++) {
        runs[i] = (kq_run){.slot = i, .first = i * length, .count = length};
        last_tokens[i] = (i + 1) * length - 1;
    }
    /* No op reads the token ids, so any will do. */
    const kq_batch batch = {timed->tokens, sequences, sequences, timed->scratch, runs, last_tokens};
    const int least = device->host_memory ? 1 : ACCELERATOR_PASSES;
    double passes[MOST_PASSES], total = 0;
    int count = 0;
    for (; count < least || (count < MOST_PASSES && total < enough_seconds); total += passes[count++]) {
        const double start = kq_seconds_now();
        KQ_TRY(device->backend->run(device, &timed->schedule, 0, &batch));
        KQ_TRY(device->backend->read(device, &(float){0}, timed->output, sizeof(float)));
        passes[count] = kq_seconds_now() - start;
    }
    *seconds = kq_median(passes, (size_t)count) / (double)timed->op_count;
    return KQ_OK;
}

static kq_status run(timing *timed, double *seconds) {
    kq_device *device = timed->matrix.device;
    KQ_TRY(count_ops(timed));
    lay_out(timed);
    KQ_TRY(kq_matrix_allocate(device, &timed->memory));
    lay_out(timed);
    KQ_TRY(fill(timed));
    if (device->backend->prepare) KQ_TRY(device->backend->prepare(device, &timed->schedule));
    const kq_status status = time_passes(timed, seconds);
    if (device->backend->forget) device->backend->forget(device, &timed->schedule);
    return status;
}

kq_status kq_matrix_time(kq_device *device, const kq_matrix_shape *shape, int tokens, double *seconds) {
    if (!shape || tokens < 1)
        return kq_fail(KQ_ERROR_ARGUMENT, "timing a product needs a shape and at least one token");
    kq_matrix_shape exact = *shape;
    exact.max_tokens = tokens;
    timing timed = {.tokens = tokens};
    KQ_TRY(kq_matrix_plan(device, &exact, &timed.matrix));
    timed.slots = KQ_MIN(timed.matrix.max_slots, shape->experts);
    const int sequences = tokens <= MOST_DECODED ? tokens : 1;
    timed.schedule.limits = (kq_limits){tokens, sequences, tokens, sequences};

    const kq_status status = run(&timed, seconds);
    kq_matrix_release(device, &timed.memory);
    free(timed.scratch);
    free(timed.ops);
    free(timed.operands);
    return status;
}
