#include "engine/forecast.h"

#include <stdlib.h>
#include <string.h>

#include "base/range.h"
#include "model/model.h"
#include "program/admit.h"
#include "program/operands.h"

enum {
    MAX_CONTEXT = 1 << 24,
    MAX_BATCH = 1 << 15,
    MAX_SEQUENCES = 1 << 10,
    MAX_CHECKPOINTS = 1 << 12,
    CHECKPOINTS_PER_SEQUENCE = 4,
    DEFAULT_BATCH = 512,
    DEFAULT_CONTEXT = 32768,
    SHORT_CONTEXT = 512,
    PLANNED_OUTPUTS = 32,     /* rows of logits, at a megabyte each for a large vocabulary */
    MAX_HEADROOM = 512 << 20, /* what a default context leaves free, for the driver and other programs */
};

static kq_plan plan_at(kq_forecast *forecast, const kq_device *device, int context) {
    const kq_model_info *info = &forecast->info;
    const int tokens = (int)KQ_MIN(info->batch, (int64_t)context * info->sequences);
    const kq_limits limits = {tokens, KQ_MIN(tokens, KQ_MAX(info->sequences, PLANNED_OUTPUTS)), context,
                              info->sequences};
    return kq_plan_memory(&forecast->program, device, limits, info->checkpoints);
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

/* `reserved` bytes are wanted for something that can do with less. */
static int default_context(kq_forecast *forecast, const kq_device *device, bool budget_given, uint64_t reserved) {
    const kq_model_info *info = &forecast->info;
    if (!info->max_context) return KQ_MIN(info->trained_context, SHORT_CONTEXT);
    const uint64_t headroom = budget_given ? 0 : KQ_MIN(info->budget_bytes / 16, MAX_HEADROOM);
    const int roomy = longest_context(forecast, device, info->budget_bytes - headroom - reserved,
                                      KQ_MIN(info->max_context, DEFAULT_CONTEXT));
    return KQ_MAX(roomy, KQ_MIN(info->max_context, SHORT_CONTEXT));
}

static void count_token_work(const kq_program *program, kq_model_info *info) {
    const kq_stage *model = &program->stages[KQ_STAGE_MODEL];
    for (int i = 0; i < model->end; i++) {
        const kq_op *op = &program->ops[i];
        if (op->kind != KQ_OP_MATMUL) continue;
        const uint64_t matrices = op->matmul.expert_ids ? (uint64_t)op->matmul.slots : 1;
        const kq_operands operands = kq_operands_of(op);
        for (const kq_weight *const *weight = operands.weights; *weight; weight++) {
            info->token_bytes += kq_constant_of(*weight)->size / (size_t)(*weight)->experts * matrices;
            if (i < model->head) info->token_ops += 2 * matrices * (*weight)->rows * (*weight)->columns;
        }
    }
}

/* How many states fit in a share of what a plan leaves of the budget, up to `most`. */
static int fitting_states(const kq_plan *plan, uint64_t budget, int share, int most) {
    if (!plan->state || plan->total > budget) return 0;
    return (int)KQ_MIN((budget - plan->total) / share / (plan->state / plan->limits.sequences), (uint64_t)most);
}

/* Automatic checkpoints take at most a quarter of what the weights leave, and never make a context not fit. */
static void choose_sizes(kq_forecast *forecast, const kq_device *device, const kq_model_options *options) {
    kq_model_info *info = &forecast->info;
    const kq_plan least = plan_at(forecast, device, 1);
    const bool automatic = options->checkpoints == KQ_AUTOMATIC;
    const int wanted =
        automatic ? fitting_states(&least, info->budget_bytes, 4, CHECKPOINTS_PER_SEQUENCE * info->sequences) : 0;
    if (!automatic && least.state) info->checkpoints = options->checkpoints;
    info->max_context =
        longest_context(forecast, device, info->budget_bytes, KQ_MAX(info->trained_context, options->context));
    const uint64_t reserved = least.state / info->sequences * wanted;
    info->context =
        options->context ? options->context : default_context(forecast, device, options->memory_budget, reserved);
    if (!wanted) return;
    const kq_plan chosen = plan_at(forecast, device, info->context);
    info->checkpoints = fitting_states(&chosen, info->budget_bytes, 1, wanted);
}

static void plan(kq_forecast *forecast, const kq_device *device, const kq_model_options *options) {
    kq_model_info *info = &forecast->info;
    info->batch = options->batch ? options->batch : DEFAULT_BATCH;
    info->sequences = options->sequences ? options->sequences : 1;
    info->budget_bytes = options->memory_budget ? options->memory_budget : device->backend->free_bytes(device);
    info->speculation = options->speculation;
    info->cache_bits = options->cache_bits ? options->cache_bits : 16;
    choose_sizes(forecast, device, options);

    forecast->plan = plan_at(forecast, device, info->context);
    info->batch = forecast->plan.limits.tokens;
    info->weight_bytes = forecast->plan.constants;
    info->cache_bytes = forecast->plan.cache;
    info->state_bytes = forecast->plan.state;
    info->checkpoint_bytes = forecast->plan.saved_states;
    info->scratch_bytes = forecast->plan.values + forecast->plan.workspace;
    info->total_bytes = forecast->plan.total;
    info->fits = !forecast->refusal && info->total_bytes <= info->budget_bytes;
    if (forecast->refusal) info->max_context = 0;
    count_token_work(&forecast->program, info);
}

/* An MTP block that cannot run is no reason to refuse a model. */
static kq_status build_with_mtp(const kq_file *file, const kq_device *device, kq_forecast *forecast) {
    const kq_program empty = forecast->program;
    forecast->program.wants_mtp = true;
    kq_status status = kq_model_build(file, &forecast->program, &forecast->info);
    if (!status) status = kq_admit(&forecast->program, device);
    if (!status) return KQ_OK;
    kq_program_clear(&forecast->program);
    *forecast = (kq_forecast){.program = empty};
    return status;
}

static kq_status build(const kq_file *file, const kq_device *device, bool speculation, kq_forecast *forecast) {
    if (speculation) {
        const kq_status status = build_with_mtp(file, device, forecast);
        if (status == KQ_OK || status == KQ_ERROR_MEMORY) return status;
    }
    KQ_TRY(kq_model_build(file, &forecast->program, &forecast->info));
    const kq_status admission = kq_admit(&forecast->program, device);
    if (admission == KQ_ERROR_UNSUPPORTED) forecast->refusal = strdup(kq_last_error());
    return admission && !forecast->refusal ? kq_out_of_memory() : KQ_OK;
}

kq_status kq_forecast_model(const kq_file *file, const kq_device *device, const kq_model_options *options,
                            kq_forecast *forecast) {
    KQ_TRY(kq_check_range("the context", options->context, 0, MAX_CONTEXT));
    KQ_TRY(kq_check_range("the batch", options->batch, 0, MAX_BATCH));
    KQ_TRY(kq_check_range("the number of sequences", options->sequences, 0, MAX_SEQUENCES));
    if (options->checkpoints != KQ_AUTOMATIC)
        KQ_TRY(kq_check_range("the number of checkpoints", options->checkpoints, 0, MAX_CHECKPOINTS));
    if (options->cache_bits && options->cache_bits != 8 && options->cache_bits != 16)
        return kq_fail(KQ_ERROR_ARGUMENT, "the cache has 8 or 16 bits, not %d", options->cache_bits);
    forecast->program.expand = options->expand;
    forecast->program.byte_cache = options->cache_bits == 8;
    forecast->program.journals = options->speculation && device->backend->can_journal;
    KQ_TRY(build(file, device, options->speculation, forecast));
    forecast->info.inexact_op = kq_inexact_op(&forecast->program, device);
    plan(forecast, device, options);
    return KQ_OK;
}

void kq_forecast_clear(kq_forecast *forecast) {
    kq_program_clear(&forecast->program);
    free(forecast->refusal);
}
