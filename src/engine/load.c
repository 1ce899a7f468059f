/* Loading: admit, check the fit, allocate once, and only then read the weights. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/engine.h"
#include "gguf/mapping.h"
#include "program/upload.h"

static double mebibytes(uint64_t bytes) { return (double)bytes / (1 << 20); }

static kq_status check_fit(const kq_model_info *info, const kq_device *device, const kq_model_options *options) {
    if (info->fits) return KQ_OK;
    char shorter[64] = "", checkpoints[64] = "";
    if (info->checkpoints)
        snprintf(checkpoints, sizeof checkpoints, ", checkpoints %.1f", mebibytes(info->checkpoint_bytes));
    if (info->max_context) snprintf(shorter, sizeof shorter, "a context of at most %d (-c), ", info->max_context);
    return kq_fail(
        KQ_ERROR_MEMORY,
        "the model does not fit on device %s: at a context of %d it needs %.1f MiB (weights %.1f, cache %.1f, "
        "state %.1f%s, scratch %.1f), but %s %.1f MiB. Ways out: %s%s%s%sa smaller batch (-b), a smaller "
        "quantization, or another --device",
        device->info.name, info->context, mebibytes(info->total_bytes), mebibytes(info->weight_bytes),
        mebibytes(info->cache_bytes), mebibytes(info->state_bytes), checkpoints, mebibytes(info->scratch_bytes),
        options->memory_budget ? "the memory budget is" : "the free memory is", mebibytes(info->budget_bytes), shorter,
        info->cache_bits == 16 && info->cache_bytes ? "--cache-bits 8, " : "",
        options->expand ? "leaving out --expand, " : "", info->mtp_loaded ? "--no-speculation, " : "");
}

static kq_status allocate_host_memory(kq_model *model) {
    const kq_limits *limits = &model->forecast.plan.limits;
    const size_t sequences = (size_t)limits->sequences, tokens = (size_t)limits->tokens;
    model->sequences = calloc(sequences, sizeof *model->sequences);
    model->histories = calloc(sequences * (size_t)limits->context, sizeof *model->histories);
    model->ids = calloc(tokens, sizeof *model->ids);
    model->output_tokens = calloc(tokens, sizeof *model->output_tokens);
    model->runs = calloc(sequences, sizeof *model->runs);
    model->destinations = calloc(tokens, sizeof *model->destinations);
    model->picks = calloc((size_t)limits->outputs, sizeof *model->picks);
    if (!model->sequences || !model->histories || !model->ids || !model->output_tokens || !model->runs ||
        !model->destinations || !model->picks)
        return kq_out_of_memory();
    for (int i = 0; i < limits->sequences; i++)
        model->sequences[i] = (kq_sequence){model, i, .tokens = model->histories + (size_t)i * (size_t)limits->context};
    return KQ_OK;
}

static kq_status upload_vector(kq_device *device, const kq_constant *constant) {
    void *elements;
    KQ_TRY(kq_vector_elements(&constant->vector, &elements));
    const kq_status status = device->backend->write(device, constant->vector.data, elements, constant->size);
    free(elements);
    return status;
}

typedef struct {
    const kq_model_options *options;
    uint64_t done, total;
} upload_progress;

static void release_blocks(void *user, const void *blocks, size_t size) {
    upload_progress *progress = user;
    kq_gguf_release(blocks, size);
    progress->done += size;
    if (progress->options->progress)
        progress->options->progress(progress->options->progress_user, progress->done, progress->total);
}

static kq_weight_source source_of(const kq_file *file, const kq_constant *constant) {
    const kq_weight *weight = &constant->weight;
    const kq_origin *origin = &constant->origin;
    kq_weight_source source = {origin->format, kq_weight_blocks(weight), .skipped_rows = origin->skipped_rows};
    if (origin->expert_rows != weight->rows)
        source.expert_stride = (size_t)origin->expert_rows * kq_row_bytes(origin->format, weight->columns);
    const kq_mapping *mapping = source.file = kq_gguf_mapping_of(file, source.blocks);
    if (mapping->descriptor >= 0) source.read = kq_mapping_read;
    return source;
}

static kq_status defer_weights(kq_model *model, const kq_file *file) {
    for (kq_constant *constant = model->forecast.program.constants; constant; constant = constant->next) {
        if (constant->is_vector) continue;
        const kq_weight_source source = source_of(file, constant);
        KQ_TRY(kq_defer_weight(model->device, &constant->weight, &source));
    }
    return KQ_OK;
}

static kq_status upload_weight(kq_device *device, const kq_file *file, const kq_constant *constant,
                               upload_progress *progress) {
    kq_weight_source source = source_of(file, constant);
    source.sent = release_blocks;
    source.user = progress;
    return constant->weight.deferred ? KQ_OK : kq_upload_weight(device, &constant->weight, &source);
}

static kq_status upload_constants(kq_model *model, const kq_file *file, const kq_model_options *options) {
    const kq_constant *constants = model->forecast.program.constants;
    upload_progress progress = {options};
    for (const kq_constant *constant = constants; constant; constant = constant->next)
        if (!constant->is_vector && !constant->weight.deferred)
            progress.total += kq_row_bytes(constant->origin.format, constant->weight.columns) * constant->weight.rows *
                              constant->weight.experts;
    /* Vectors go first, because writing one waits for all the weights on their way. */
    for (const kq_constant *constant = constants; constant; constant = constant->next) {
        if (!constant->is_vector) continue;
        const bool resident = constant->size; /* a vector that only a derivation reads is not */
        if (resident) KQ_TRY(upload_vector(model->device, constant));
        if (!constant->derive) kq_gguf_release(constant->origin.data, constant->origin.size);
    }
    for (const kq_constant *constant = constants; constant; constant = constant->next) {
        if (constant->is_vector) continue;
        KQ_TRY(upload_weight(model->device, file, constant, &progress));
        kq_gguf_release(constant->origin.data, constant->origin.size);
    }
    return KQ_OK;
}

static kq_status load(kq_model *model, const kq_file *file, kq_model_options options) {
    kq_device *device = model->device;
    const kq_backend *backend = device->backend;
    kq_forecast *forecast = &model->forecast;
    const uint64_t free_before = backend->free_bytes(device);
    if (options.memory_budget > free_before) options.memory_budget = 0;

    KQ_TRY(kq_forecast_model(file, device, &options, forecast));
    if (forecast->refusal) return kq_fail(KQ_ERROR_UNSUPPORTED, "%s: %s", kq_gguf_path(file), forecast->refusal);
    KQ_TRY(check_fit(&forecast->info, device, &options));

    KQ_TRY(allocate_host_memory(model));
    KQ_TRY(backend->allocate(device, forecast->plan.total, false, &model->memory));
    if (options.lazy) KQ_TRY(defer_weights(model, file));
    kq_plan_place(&forecast->program, &forecast->plan, model->memory, model->schedules);
    KQ_TRY(upload_constants(model, file, &options));
    for (; backend->prepare && model->prepared < forecast->program.stage_count; model->prepared++)
        KQ_TRY(backend->prepare(device, &model->schedules[model->prepared]));

    const uint64_t free_after = backend->free_bytes(device);
    if (!device->host_memory && free_after < free_before) forecast->info.measured_bytes = free_before - free_after;
    return KQ_OK;
}

kq_status kq_model_load(const kq_file *file, kq_device *device, const kq_model_options *options, kq_model **model) {
    *model = calloc(1, sizeof **model);
    if (!*model) return kq_out_of_memory();
    (*model)->device = device;
    const kq_status status = load(*model, file, options ? *options : (kq_model_options){0});
    if (status) {
        kq_model_free(*model);
        *model = NULL;
    }
    return status;
}

void kq_model_free(kq_model *model) {
    if (!model) return;
    const kq_backend *backend = model->device->backend;
    for (int i = 0; i < model->prepared && backend->forget; i++) backend->forget(model->device, &model->schedules[i]);
    if (model->memory) backend->release(model->device, model->memory, model->forecast.plan.total, false);
    for (const kq_constant *constant = model->forecast.program.constants; constant; constant = constant->next)
        if (!constant->is_vector) free(constant->weight.deferred);
    kq_forecast_clear(&model->forecast);
    free(model->sequences);
    free(model->histories);
    free(model->ids);
    free(model->output_tokens);
    free(model->runs);
    free(model->destinations);
    free(model->picks);
    free(model);
}

const kq_model_info *kq_model_describe(const kq_model *model) { return &model->forecast.info; }
