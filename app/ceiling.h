/* A device's measured ceilings, and how near a benchmark comes to them. */
#pragma once

#include "support.h"

/* Both are 0 if the device cannot measure them. */
typedef struct {
    double bytes_per_second, ops_per_second;
} ceiling;

ceiling measure_ceiling(kq_device *device);

/* Prints a table cell with the share of whichever ceiling is nearer. */
void print_share(ceiling limit, double bytes_per_second, double ops_per_second);
