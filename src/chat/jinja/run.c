#include "chat/jinja/run.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
enum { BLOCK_BYTES = 0 }; /* a block for each allocation, so that a sanitizer sees where it ends */
#else
enum { BLOCK_BYTES = 32 << 10 };
#endif

struct kq_run_block {
    struct kq_run_block *next;
    max_align_t data[];
};

kq_status kq_run_protect(kq_run *run, void (*work)(kq_run *run, void *job), void *job) {
    if (setjmp(run->escape)) return run->status;
    work(run, job);
    return KQ_OK;
}

void kq_run_free(kq_run *run) {
    json_decref(run->held);
    for (struct kq_run_block *next; run->blocks; run->blocks = next) {
        next = run->blocks->next;
        free(run->blocks);
    }
}

void kq_run_fail(kq_run *run, kq_status status, const char *format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    run->status =
        run->line ? kq_fail(status, "the chat template, line %d: %s", run->line, cause) : kq_fail(status, "%s", cause);
    longjmp(run->escape, 1);
}

static char *add_block(kq_run *run, size_t size) {
    if (size > ((size_t)KQ_RUN_MAX_MEMORY_MIB << 20) - run->bytes)
        kq_run_raise(run, "it needs more than %d MiB", KQ_RUN_MAX_MEMORY_MIB);
    struct kq_run_block *block = calloc(1, sizeof *block + size);
    if (!block) kq_run_fail(run, KQ_ERROR_MEMORY, "out of host memory");
    block->next = run->blocks;
    run->blocks = block;
    run->bytes += size;
    return (char *)block->data;
}

void *kq_run_allocate(kq_run *run, size_t size) {
    if (size >= BLOCK_BYTES / 4) return add_block(run, size);
    size = KQ_ROUND_UP(KQ_MAX(size, 1), sizeof(int64_t));
    if (size > run->spare_size) {
        run->spare = add_block(run, BLOCK_BYTES);
        run->spare_size = BLOCK_BYTES;
    }
    run->spare_size -= size;
    return run->spare + run->spare_size;
}
