#include "bench_support.h"

#include <string.h>

static int compare_samples(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median_of(double *samples, int count) {
    qsort(samples, (size_t)count, sizeof *samples, compare_samples);
    return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}

int largest(integer_list list) {
    int most = 0;
    for (int i = 0; i < list.count; i++) most = MAX(most, list.items[i]);
    return most;
}

bool wants_json(const options *flags) {
    const bool json = !strcmp(flags->format, "json");
    if (!json && strcmp(flags->format, "md") != 0) fail_usage("-o takes md or json, not '%s'", flags->format);
    return json;
}
