/* Everything about a model on a device that its header decides. Inspecting and loading share it, so they agree. */
#pragma once

#include "program/plan.h"

typedef struct {
    kq_program program;
    kq_plan plan;
    kq_model_info info;
    char *refusal; /* admission's message, or NULL */
} kq_forecast;

/* Fills a zeroed forecast, which must be cleared even after a failure. */
kq_status kq_forecast_model(const kq_file *file, const kq_device *device, const kq_model_options *options,
                            kq_forecast *forecast);
void kq_forecast_clear(kq_forecast *forecast);
