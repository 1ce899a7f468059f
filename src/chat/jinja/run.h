/* One parse or rendering of a template: its memory, its limits, and its way out. A failure jumps back to
 * kq_run_protect, and leaks nothing because all memory belongs to the run. */
#pragma once

#include <setjmp.h>

#include "base/compiler.h"
#include "base/error.h"

enum {
    KQ_RUN_MAX_STEPS = 20000000,
    KQ_RUN_BYTES_PER_STEP = 64, /* when text is searched, compared or copied */
    KQ_RUN_MAX_DEPTH = 400,
    KQ_RUN_MAX_TEXT_MIB = 16, /* in any one string, so in the output */
    KQ_RUN_MAX_MEMORY_MIB = 256,
};

/* A zeroed one is ready. */
typedef struct {
    jmp_buf escape;
    kq_status status;
    struct kq_run_block *blocks;
    struct json_t *held; /* while it is being copied */
    char *spare;
    size_t spare_size, bytes, steps;
    int depth, line;
} kq_run;

kq_status kq_run_protect(kq_run *run, void (*work)(kq_run *run, void *job), void *job);
void kq_run_free(kq_run *run);

/* The message gains the template's line. */
__attribute__((format(printf, 3, 4), noreturn)) void kq_run_fail(kq_run *run, kq_status status, const char *format,
                                                                 ...);
/* Where Python would raise an exception. */
#define kq_run_raise(run, ...) kq_run_fail(run, KQ_ERROR_ARGUMENT, __VA_ARGS__)

/* Zeroed, and never NULL. */
__attribute__((returns_nonnull)) void *kq_run_allocate(kq_run *run, size_t size);

static inline void kq_run_spend(kq_run *run, size_t steps) {
    if ((run->steps += steps) > KQ_RUN_MAX_STEPS) kq_run_raise(run, "it takes more than %d steps", KQ_RUN_MAX_STEPS);
}

static inline void kq_run_scan(kq_run *run, size_t bytes) { kq_run_spend(run, bytes / KQ_RUN_BYTES_PER_STEP); }

/* These bracket every recursion. */
static inline void kq_run_enter(kq_run *run) {
    kq_run_spend(run, 1);
    if (++run->depth > KQ_RUN_MAX_DEPTH) kq_run_raise(run, "it nests more than %d deep", KQ_RUN_MAX_DEPTH);
}

static inline void kq_run_leave(kq_run *run) { run->depth--; }
