/* What the kinds of `bench` share: their samples, and their lists of sizes. */
#pragma once

#include "options.h"

/* Sorts the samples. */
double median_of(double *samples, int count);
int largest(integer_list list);

/* Whether -o asks for JSON. */
bool wants_json(const options *flags);

static inline integer_list list_or(integer_list given, integer_list fallback) { return given.items ? given : fallback; }
