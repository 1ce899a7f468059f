#include "engine/forecast.h"

#include <stdlib.h>
#include <string.h>

#include "model/model.h"
#include "program/admit.h"
#include "program/operands.h"

enum {
    MAX_CONTEXT = 1 << 24,
    MAX_BATCH = 1 << 15,
    MAX_SEQUENCES = 1 << 10,
    DEFAULT_BATCH = 512,
    DEFAULT_CONTEXT = 32768,
    SHORT_CONTEXT = 512,
    PLANNED_OUTPUTS = 32,     /* rows of logits, at a megabyte each for a large vocabulary */
    MAX_HEADROOM = 512 << 20, /* what a default context leaves free, for the driver and other programs */
};

static kq_status check_option(const char *name, int value, int most) {
    if (value >= 0 && value <= most) return KQ_OK;
    return kq_fail(KQ_ERROR_ARGUMENT, "the %s is %d, but must be from 1 to %d", name, value, most);
}

static kq_plan plan_at(kq_forecast *forecast, const kq_device *device, int context) {
    const kq_model_info *info = &forecast->info;
    const int tokens = (int)KQ_MIN(info->batch, (int64_t)context * info->sequences);
    const kq_limits limits = {tokens, KQ_MIN(tokens, KQ_MAX(info->sequences, PLANNED_OUTPUTS)), context,
                              info->sequences};
    return kq_plan_memory(&forecast->program, device, limits);
}

/* The longest context up to `most` that fits in `budget`; 0 if none does. */
static int longest_context(kq_forecast *forecast, const kq_device *device, uint64_t budget, int most) {
    int fitting = 0;
    for (int probe = most; fitting < most; probe = fitting + (most - fitting + 1) / 2) {
        if (plan_at(forecast, device, probe).total <= budget) fitting = probe;
        else most = probe - 1;
    }
    return fitting;
}

static int default_context(kq_forecast *forecast, const kq_device *device, bool budget_given) {
    const kq_model_info *info = &forecast->info;
    if (!info->max_context) return KQ_MIN(info->trained_context, SHORT_CONTEXT);
    const uint64_t headroom = budget_given ? 0 : KQ_MIN(info->budget_bytes / 16, MAX_HEADROOM);
    const int roomy =
        longest_context(forecast, device, info->budget_bytes - headroom, KQ_MIN(info->max_context, DEFAULT_CONTEXT));
    return KQ_MAX(roomy, KQ_MIN(info->max_context, SHORT_CONTEXT));
}

static void count_token_work(const kq_program *program, kq_model_info *info) {
    for (int i = 0; i < program->op_count; i++) {
        const kq_op *op = &program->ops[i];
        if (op->kind != KQ_OP_MATMUL) continue;
        const uint64_t matrices = op->matmul.expert_ids ? (uint64_t)op->matmul.slots : 1;
        const kq_operands operands = kq_operands_of(op);
        for (const kq_weight *const *weight = operands.weights; *weight; weight++) {
            info->token_bytes += kq_constant_of(*weight)->size / (size_t)(*weight)->experts * matrices;
            if (i < program->head) info->token_ops += 2 * matrices * (*weight)->rows * (*weight)->columns;
        }
    }
}

static void plan(kq_forecast *forecast, const kq_device *device, const kq_model_options *options) {
    kq_model_info *info = &forecast->info;
    info->batch = options->batch ? options->batch : DEFAULT_BATCH;
    info->sequences = options->sequences ? options->sequences : 1;
    info->budget_bytes = options->memory_budget ? options->memory_budget : device->backend->free_bytes(device);
    info->max_context =
        longest_context(forecast, device, info->budget_bytes, KQ_MAX(info->trained_context, options->context));
    info->context = options->context ? options->context : default_context(forecast, device, options->memory_budget);

    forecast->plan = plan_at(forecast, device, info->context);
    info->batch = forecast->plan.limits.tokens;
    info->weight_bytes = forecast->plan.constants;
    info->cache_bytes = forecast->plan.cache;
    info->state_bytes = forecast->plan.state;
    info->scratch_bytes = forecast->plan.values + forecast->plan.workspace;
    info->total_bytes = forecast->plan.total;
    info->fits = !forecast->refusal && info->total_bytes <= info->budget_bytes;
    if (forecast->refusal) info->max_context = 0;
    count_token_work(&forecast->program, info);
}

kq_status kq_forecast_model(const kq_file *file, const kq_device *device, const kq_model_options *options,
                            kq_forecast *forecast) {
    KQ_TRY(check_option("context", options->context, MAX_CONTEXT));
    KQ_TRY(check_option("batch", options->batch, MAX_BATCH));
    KQ_TRY(check_option("number of sequences", options->sequences, MAX_SEQUENCES));
    forecast->program.expand = options->expand;
    KQ_TRY(kq_model_build(file, &forecast->program, &forecast->info));

    const kq_status admission = kq_admit(&forecast->program, device);
    if (admission == KQ_ERROR_UNSUPPORTED) forecast->refusal = strdup(kq_last_error());
    if (admission && !forecast->refusal) return kq_out_of_memory();
    plan(forecast, device, options);
    return KQ_OK;
}

void kq_forecast_clear(kq_forecast *forecast) {
    kq_program_clear(&forecast->program);
    free(forecast->refusal);
}
