/* A clock for measuring how long work takes. */
#pragma once

#include <time.h>

static inline double kq_seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
