#include "chat/jinja/sandbox.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
enum { BLOCK_BYTES = 0 }; /* a block for each allocation, so that a sanitizer sees where it ends */
#else
enum { BLOCK_BYTES = 32 << 10 };
#endif

struct kq_sandbox_block {
    struct kq_sandbox_block *next;
    max_align_t data[];
};

kq_status kq_sandbox_protect(kq_sandbox *box, void (*work)(kq_sandbox *box, void *job), void *job) {
    if (setjmp(box->escape)) return box->status;
    work(box, job);
    return KQ_OK;
}

void kq_sandbox_free(kq_sandbox *box) {
    json_decref(box->held);
    for (struct kq_sandbox_block *next; box->blocks; box->blocks = next) {
        next = box->blocks->next;
        free(box->blocks);
    }
}

void kq_sandbox_fail(kq_sandbox *box, kq_status status, const char *format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    box->status =
        box->line ? kq_fail(status, "the chat template, line %d: %s", box->line, cause) : kq_fail(status, "%s", cause);
    longjmp(box->escape, 1);
}

static char *add_block(kq_sandbox *box, size_t size) {
    if (size > ((size_t)KQ_SANDBOX_MAX_MEMORY_MIB << 20) - box->bytes)
        kq_sandbox_raise(box, "it needs more than %d MiB", KQ_SANDBOX_MAX_MEMORY_MIB);
    struct kq_sandbox_block *block = calloc(1, sizeof *block + size);
    if (!block) kq_sandbox_fail(box, KQ_ERROR_MEMORY, "out of host memory");
    block->next = box->blocks;
    box->blocks = block;
    box->bytes += size;
    return (char *)block->data;
}

void *kq_sandbox_allocate(kq_sandbox *box, size_t size) {
    if (size >= BLOCK_BYTES / 4) return add_block(box, size);
    size = KQ_ROUND_UP(KQ_MAX(size, 1), sizeof(int64_t));
    if (size > box->spare_size) {
        box->spare = add_block(box, BLOCK_BYTES);
        box->spare_size = BLOCK_BYTES;
    }
    box->spare_size -= size;
    return box->spare + box->spare_size;
}
