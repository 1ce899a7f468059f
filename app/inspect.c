/* `inspect`: what loading would do, from the header alone. */
#include <inttypes.h>

#include "arm.h"
#include "commands.h"

static int dimensions_of(const kq_tensor_info *tensor) {
    int dimensions = COUNT(tensor->shape);
    while (dimensions > 1 && tensor->shape[dimensions - 1] == 1) dimensions--;
    return dimensions;
}

static const char *mtp_state(const kq_model_info *info) {
    return info->mtp_loaded ? "loaded" : info->mtp_present ? "skipped" : info->mtp_blocks ? "unavailable" : "none";
}

static json_t *tensor_json(const kq_tensor_info *tensor) {
    json_t *shape = json_array();
    for (int i = 0; i < dimensions_of(tensor); i++) json_array_append_new(shape, json_integer(tensor->shape[i]));
    return json_pack("{so ss so ss ss ss? sI sI}", "name", json_text(tensor->name), "type", tensor->type, "shape",
                     shape, "role", tensor->role, "route", tensor->route, "kernel", tensor->kernel, "file_bytes",
                     (json_int_t)tensor->file_bytes, "resident_bytes", (json_int_t)tensor->resident_bytes);
}

static void print_as_json(const kq_inspection *inspection, const char *device) {
    const kq_model_info *info = &inspection->model;
    json_t *result = json_pack("{ss ss ss sb sb so}", "architecture", info->architecture, "device", device, "mtp",
                               mtp_state(info), "fits", info->fits, "admitted", !inspection->refusal, "refusal",
                               inspection->refusal ? json_text(inspection->refusal) : json_null());
#define SET(field) json_object_set_new(result, #field, json_integer((json_int_t)info->field))
    SET(layers);
    SET(vocabulary);
    SET(parameters);
    SET(trained_context);
    SET(context);
    SET(max_context);
    SET(batch);
    SET(sequences);
    SET(checkpoints);
    SET(cache_bits);
    SET(weight_bytes);
    SET(cache_bytes);
    SET(state_bytes);
    SET(checkpoint_bytes);
    SET(scratch_bytes);
    SET(total_bytes);
    SET(budget_bytes);
    SET(token_bytes);
    json_t *tensors = json_array();
    for (size_t i = 0; i < inspection->tensor_count; i++)
        json_array_append_new(tensors, tensor_json(&inspection->tensors[i]));
    json_object_set_new(result, "tensors", tensors);
    print_json(result, JSON_INDENT(2));
}

static void print_tensors(const kq_inspection *inspection) {
    printf("%-36s %-9s %-18s %-9s %-9s %10s  %s\n", "tensor", "type", "shape", "role", "route", "MiB", "kernel");
    for (size_t i = 0; i < inspection->tensor_count; i++) {
        const kq_tensor_info *tensor = &inspection->tensors[i];
        printf("%-36s %-9s ", tensor->name, tensor->type);
        int width = 0;
        for (int d = 0; d < dimensions_of(tensor); d++) width += printf("%s%" PRId64, d ? "x" : "", tensor->shape[d]);
        printf("%*s %-9s %-9s %10.2f  %s\n", MAX(18 - width, 0), "", tensor->role, tensor->route,
               mebibytes(tensor->resident_bytes), tensor->kernel ? tensor->kernel : "-");
    }
}

static void print_summary(const kq_inspection *inspection, const char *device) {
    const kq_model_info *info = &inspection->model;
    printf("\n%s: %d layers, %.2f billion parameters, vocabulary %d, trained context %d\n", info->architecture,
           info->layers, (double)info->parameters / 1e9, info->vocabulary, info->trained_context);
    if (info->mtp_blocks || info->mtp_present)
        printf("MTP is %s: the file %s\n", mtp_state(info),
               info->mtp_present ? "holds it" : "declares it but lacks it");
    if (inspection->refusal) return;
    printf("\nOn %s, for %d x %d tokens in steps of %d, with a cache of %d bits:\n", device, info->sequences,
           info->context, info->batch, info->cache_bits);
    const char *names[] = {"weights", "cache", "state", "checkpoints", "scratch", "total", "budget"};
    const uint64_t bytes[] = {info->weight_bytes,  info->cache_bytes, info->state_bytes, info->checkpoint_bytes,
                              info->scratch_bytes, info->total_bytes, info->budget_bytes};
    for (size_t i = 0; i < COUNT(names); i++) printf("  %-11s %12.1f MiB\n", names[i], mebibytes(bytes[i]));
    if (!info->max_context) puts("It does not fit, with any context.");
    else
        printf("It %s. The longest context that fits is %d.\n", info->fits ? "fits" : "does not fit",
               info->max_context);
}

int inspect_command(const options *flags) {
    arm model = arm_open(flags);
    arm_open_device(&model);
    const kq_device_info device = kq_device_describe(model.device);
    kq_inspection *inspection;
    kq_model_options load = generator_options(flags);
    if (!load.sequences) load.checkpoints = MAX(load.checkpoints, 0); /* as `run` has it; else as `serve` does */
    check(kq_inspect(model.file, model.device, &load, &inspection));
    if (flags->json) {
        print_as_json(inspection, device.name);
    } else {
        if (flags->list_ops) fputs(inspection->program, stdout);
        else print_tensors(inspection);
        print_summary(inspection, device.name);
    }
    if (inspection->refusal) fail("%s: %s", model.path, inspection->refusal);
    kq_inspection_free(inspection);
    arm_close(&model);
    return EXIT_SUCCESS;
}
