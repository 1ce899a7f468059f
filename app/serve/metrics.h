/* The server's counts, which any thread may change, and their text for Prometheus. */
#pragma once

#include <stdatomic.h>

#include "buffer.h"

typedef enum {
    JOBS_RUNNING,
    JOBS_WAITING,
    JOBS_FAILED,
    CLIENTS_LOST,
    PROMPT_TOKENS,
    CACHED_TOKENS,
    GENERATED_TOKENS,
    DRAFTED_TOKENS,
    ACCEPTED_TOKENS,
    METRIC_COUNT,
} metric;

enum { STATUS_CODES = 600, LATENCY_BUCKETS = 12 };

typedef struct {
    _Atomic int64_t values[METRIC_COUNT];
    _Atomic int64_t responses[STATUS_CODES];
    _Atomic int64_t first_tokens[LATENCY_BUCKETS], first_token_microseconds;
} metrics;

void metrics_observe_first_token(metrics *counts, double seconds);
void metrics_print(const metrics *counts, buffer *out);
