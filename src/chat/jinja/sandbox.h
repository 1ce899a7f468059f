/* What one parse or rendering of a template runs in: its memory, its limits, and its way out. A failure jumps back to
 * kq_sandbox_protect, and leaks nothing because all memory belongs to the sandbox. */
#pragma once

#include <setjmp.h>

#include "base/compiler.h"
#include "base/error.h"

enum {
    KQ_SANDBOX_MAX_STEPS = 20000000,
    KQ_SANDBOX_BYTES_PER_STEP = 64, /* when text is searched, compared or copied */
    KQ_SANDBOX_MAX_DEPTH = 400,
    KQ_SANDBOX_MAX_TEXT_MIB = 16, /* in any one string, so in the output */
    KQ_SANDBOX_MAX_MEMORY_MIB = 256,
};

/* A zeroed one is ready. */
typedef struct {
    jmp_buf escape;
    kq_status status;
    struct kq_sandbox_block *blocks;
    struct json_t *held; /* while it is being copied */
    char *spare;
    size_t spare_size, bytes, steps;
    int depth, line;
} kq_sandbox;

kq_status kq_sandbox_protect(kq_sandbox *box, void (*work)(kq_sandbox *box, void *job), void *job);
void kq_sandbox_free(kq_sandbox *box);

/* The message gains the template's line. */
__attribute__((format(printf, 3, 4), noreturn)) void kq_sandbox_fail(kq_sandbox *box, kq_status status,
                                                                     const char *format, ...);
/* Where Python would raise an exception. */
#define kq_sandbox_raise(box, ...) kq_sandbox_fail(box, KQ_ERROR_ARGUMENT, __VA_ARGS__)

/* Zeroed, and never NULL. */
__attribute__((returns_nonnull)) void *kq_sandbox_allocate(kq_sandbox *box, size_t size);

static inline void kq_sandbox_spend(kq_sandbox *box, size_t steps) {
    if ((box->steps += steps) > KQ_SANDBOX_MAX_STEPS)
        kq_sandbox_raise(box, "it takes more than %d steps", KQ_SANDBOX_MAX_STEPS);
}

static inline void kq_sandbox_scan(kq_sandbox *box, size_t bytes) {
    kq_sandbox_spend(box, bytes / KQ_SANDBOX_BYTES_PER_STEP);
}

/* These bracket every recursion. */
static inline void kq_sandbox_enter(kq_sandbox *box) {
    kq_sandbox_spend(box, 1);
    if (++box->depth > KQ_SANDBOX_MAX_DEPTH) kq_sandbox_raise(box, "it nests more than %d deep", KQ_SANDBOX_MAX_DEPTH);
}

static inline void kq_sandbox_leave(kq_sandbox *box) { box->depth--; }
