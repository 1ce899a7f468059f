/* Reading a weight's blocks from its file, and not through its mapping. */
#pragma once

#include <errno.h>
#include <string.h>

#include "base/error.h"

/* Copies some of a file's bytes, on any thread. Returns 0, or an errno: ESTALE if the file has changed. */
typedef int kq_block_reader(const void *file, const void *blocks, size_t size, void *to);

static inline kq_status kq_check_read(int error, const char *tensor) {
    if (!error) return KQ_OK;
    return kq_fail(KQ_ERROR_IO, "cannot read tensor %s: %s", tensor,
                   error == ESTALE ? "the model's file has changed since it was opened; start again" : strerror(error));
}
