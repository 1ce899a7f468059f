/* The median of timings. */
#pragma once

#include <stdlib.h>

static inline int kq_compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the samples, of which there is at least one. */
static inline double kq_median(double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, kq_compare_doubles);
    return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}
