/* A device's measured ceilings, and how near a benchmark comes to them. */
#pragma once

#include "options.h"

/* Both are 0 if the device cannot measure them. */
typedef struct {
    double bytes_per_second, ops_per_second;
} ceiling;

ceiling measure_ceiling(kq_device *device);

/* Prints a table cell with the share of whichever ceiling is nearer. */
void print_share(ceiling limit, double bytes_per_second, double ops_per_second);

/* Sorts the samples. */
double median_of(double *samples, int count);
int largest(integer_list list);

/* Whether -o asks for JSON. */
bool wants_json(const options *flags);

static inline integer_list list_or(integer_list given, integer_list fallback) { return given.items ? given : fallback; }
