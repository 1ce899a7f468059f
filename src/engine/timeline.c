/* The time of each op in a step, and the work that it cannot do without. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/median.h"
#include "engine/engine.h"
#include "program/bind.h"
#include "program/operands.h"

#define APPEND(op, ...) \
    snprintf((op)->shape + strlen((op)->shape), sizeof(op)->shape - strlen((op)->shape), __VA_ARGS__)

/* Tokens are taken to choose their experts evenly and independently. */
static void count_matmul(const kq_op *whole, const kq_batch *batch, kq_op_time *time) {
    const kq_matmul_op *op = &whole->matmul;
    const int tokens = op->outputs_only ? batch->outputs : batch->tokens, slots = op->expert_ids ? op->slots : 1;
    const kq_operands operands = kq_operands_of(whole);
    for (const kq_weight *const *each = operands.weights; *each; each++) {
        const kq_weight *weight = *each;
        const double share_read = 1 - pow(1 - (double)slots / weight->experts, tokens);
        time->bytes += (uint64_t)(share_read * (double)kq_constant_of(weight)->size);
        time->operations += 2ull * tokens * slots * weight->rows * weight->columns;
        APPEND(time, " %s %dx%d", weight->format->type.name, weight->rows, weight->columns);
        if (op->expert_ids) APPEND(time, "x%d", weight->experts);
    }
}

static void count_attention(const kq_attention_op *op, const kq_batch *batch, kq_op_time *time) {
    for (const kq_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        const uint64_t pairs = (uint64_t)run->count * (2ull * run->position + run->count + 1) / 2;
        time->bytes += 2 * kq_cached_code_bytes(op) * (run->position + run->count) * op->kv_heads * op->head_size;
        time->operations += 4 * pairs * op->heads * op->head_size;
    }
    APPEND(time, " %d/%d heads of %d", op->heads, op->kv_heads, op->head_size);
}

static void count_delta(const kq_op *whole, const kq_batch *batch, kq_op_time *time) {
    const kq_delta_op *op = &whole->delta;
    time->bytes = 2 * whole->memory_stride * batch->run_count;
    time->operations = 6ull * batch->tokens * op->value_heads * op->head_size * op->head_size;
    APPEND(time, " %d/%d heads of %d", op->value_heads, op->key_heads, op->head_size);
}

/* The other ops only stream their values. */
static void count_values(const kq_op *op, const kq_batch *batch, kq_op_time *time) {
    const kq_operands operands = kq_operands_of(op);
    const kq_value *widest = operands.inputs[0] ? operands.inputs[0] : operands.outputs[0];
    const int rows = kq_buffer_of(widest)->rows;
    time->bytes = sizeof(float) * widest->width * (rows ? rows * batch->tokens : batch->outputs);
    APPEND(time, " %d", widest->width);
}

static kq_op_time describe(const kq_op *op, const kq_batch *batch) {
    kq_op_time time = {0};
    APPEND(&time, "%s", kq_op_name(op->kind));
    switch (op->kind) {
    case KQ_OP_MATMUL: count_matmul(op, batch, &time); break;
    case KQ_OP_ATTENTION: count_attention(&op->attention, batch, &time); break;
    case KQ_OP_DELTA: count_delta(op, batch, &time); break;
    default: count_values(op, batch, &time); break;
    }
    return time;
}

/* Each op alone, with a wait for its end. */
static kq_status time_in_turn(kq_model *model, const kq_batch *batch, double *seconds) {
    const kq_schedule *whole = &model->schedules[KQ_STAGE_MODEL];
    for (int i = 0; i < whole->op_count; i++) {
        kq_schedule one = *whole;
        one.ops += i;
        one.op_count = one.head = 1;
        const double start = kq_seconds_now();
        KQ_TRY(model->device->backend->run(model->device, &one, 0, batch));
        KQ_TRY(kq_read_rows(model, kq_stage_of(model, KQ_STAGE_MODEL)->picks, 0, 1, model->picks));
        seconds[i] = kq_seconds_now() - start;
    }
    return KQ_OK;
}

/* Fills seconds[repetition][op]. A first run warms the device up, and shows whether it keeps a timeline itself. */
static kq_status time_steps(kq_model *model, const kq_batch *batch, int repetitions, double *seconds) {
    kq_schedule timed = model->schedules[KQ_STAGE_MODEL];
    timed.timeline = seconds;
    *seconds = NAN;
    KQ_TRY(model->device->backend->run(model->device, &timed, 0, batch));
    const bool in_turn = isnan(*seconds);
    for (int i = 0; i < repetitions; i++, timed.timeline += timed.op_count)
        KQ_TRY(in_turn ? time_in_turn(model, batch, timed.timeline)
                       : model->device->backend->run(model->device, &timed, 0, batch));
    return KQ_OK;
}

static kq_status measure(kq_model *model, const kq_batch *batch, int repetitions, kq_op_time *times) {
    const kq_schedule *schedule = &model->schedules[KQ_STAGE_MODEL];
    const size_t ops = (size_t)schedule->op_count, count = (size_t)repetitions;
    double *seconds = calloc((ops + 1) * count, sizeof *seconds);
    if (!seconds) return kq_out_of_memory();
    double *samples = seconds + ops * count;
    const kq_status status = time_steps(model, batch, repetitions, seconds);
    for (size_t op = 0; op < ops; op++) {
        for (size_t i = 0; i < count; i++) samples[i] = seconds[i * ops + op];
        times[op] = describe(&schedule->ops[op], batch);
        times[op].seconds = kq_median(samples, count);
    }
    free(seconds);
    return status;
}

static kq_status check_size(const kq_limits *limits, const kq_feed *feeds, int count, int repetitions) {
    int64_t tokens = 0, outputs = 0;
    for (int i = 0; i < count; i++) {
        tokens += feeds[i].count;
        outputs += feeds[i].outputs;
    }
    if (repetitions > 0 && outputs > 0 && tokens <= limits->tokens && outputs <= limits->outputs) return KQ_OK;
    return kq_fail(KQ_ERROR_ARGUMENT, "a timeline repeats one batch of at most %d tokens, with 1 to %d outputs",
                   limits->tokens, limits->outputs);
}

kq_status kq_model_timeline(kq_model *model, const kq_feed *feeds, int count, int repetitions, kq_op_time **ops,
                            int *op_count) {
    *ops = NULL;
    *op_count = model->schedules[KQ_STAGE_MODEL].op_count;
    KQ_TRY(kq_check_feeds(model, feeds, count));
    KQ_TRY(check_size(kq_limits_of(model), feeds, count, repetitions));
    kq_op_time *times = calloc((size_t)*op_count, sizeof *times);
    if (!times) return kq_out_of_memory();
    kq_batch batch = kq_empty_batch(model);
    for (const kq_feed *feed = feeds; feed < feeds + count; feed++) {
        if (feed->count) kq_extend(feed->sequence, &batch, feed->tokens, feed->count, feed->outputs, 0);
        kq_sequence_clear(feed->sequence);
    }
    const kq_status status = measure(model, &batch, repetitions, times);
    if (status) free(times);
    else *ops = times;
    return status;
}
