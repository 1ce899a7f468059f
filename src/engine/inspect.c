/* A forecast, told tensor by tensor. */
#include <stdlib.h>

#include "engine/forecast.h"
#include "gguf/gguf.h"
#include "program/print.h"

typedef struct {
    kq_inspection shown;
    kq_forecast forecast;
    char *program;
    kq_tensor_info tensors[];
} whole_inspection;

static const char *role_of(const kq_constant *constant) {
    if (!constant) return "unused";
    if (constant->is_vector) return "vector";
    if (constant->embedded) return constant->multiplied ? "tied" : "embedding";
    return constant->weight.experts > 1 ? "experts" : "matrix";
}

static const char *route_of(const kq_constant *constant) {
    if (!constant) return "skipped";
    if (constant->refused) return "refused";
    const kq_format *format = constant->origin.format;
    if (constant->is_vector) return format == kq_format_of_element(KQ_F32) ? "float" : "decoded";
    if (constant->weight.format != format) return "expanded";
    return format->family == KQ_FAMILY_FLOAT ? "float" : "quantized";
}

static kq_tensor_info describe_tensor(const kq_program *program, const kq_gguf_tensor *tensor) {
    const kq_constant *constant = kq_program_find(program, tensor->name);
    const kq_type *type = kq_type_find(tensor->type);
    kq_tensor_info info = {
        .name = tensor->name,
        .type = type ? type->name : "unknown",
        .role = role_of(constant),
        .route = route_of(constant),
        .kernel = constant && constant->kernel ? constant->kernel->name : NULL,
        .file_bytes = tensor->size,
    };
    for (int i = 0; i < KQ_GGUF_MAX_DIMENSIONS; i++) info.shape[i] = tensor->shape[i];
    for (; constant; constant = constant->next_part) info.resident_bytes += constant->size;
    return info;
}

kq_status kq_inspect(const kq_file *file, const kq_device *device, const kq_model_options *options,
                     kq_inspection **inspection) {
    *inspection = NULL;
    size_t count = 0;
    while (kq_gguf_tensor_at(file, count)) count++;
    whole_inspection *whole = calloc(1, sizeof *whole + count * sizeof *whole->tensors);
    if (!whole) return kq_out_of_memory();
    kq_forecast *forecast = &whole->forecast;
    kq_status status = kq_forecast_model(file, device, options ? options : &(kq_model_options){0}, forecast);
    if (!status) status = kq_program_print(&forecast->program, &whole->program);
    if (status) {
        kq_inspection_free(&whole->shown);
        return status;
    }
    for (size_t i = 0; i < count; i++)
        whole->tensors[i] = describe_tensor(&forecast->program, kq_gguf_tensor_at(file, i));
    whole->shown = (kq_inspection){forecast->info, count, whole->tensors, forecast->refusal, whole->program};
    *inspection = &whole->shown;
    return KQ_OK;
}

void kq_inspection_free(kq_inspection *inspection) {
    whole_inspection *whole = (whole_inspection *)inspection;
    if (!whole) return;
    kq_forecast_clear(&whole->forecast);
    free(whole->program);
    free(whole);
}
