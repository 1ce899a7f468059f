/* Failing with a message, which kq_last_error() hands to the caller. */
#pragma once

#include "keepquant.h"

/* The arguments may include kq_last_error(), to add context to it. */
__attribute__((format(printf, 1, 2))) void kq_set_error(const char *format, ...);

/* Sets the message and yields `status`. A macro, so that static analysis sees the value. */
#define kq_fail(status, ...) (kq_set_error(__VA_ARGS__), (status))
#define kq_out_of_memory() kq_fail(KQ_ERROR_MEMORY, "out of host memory")

#define KQ_TRY(call)                          \
    do {                                      \
        const kq_status status_ = (call);     \
        if (status_ != KQ_OK) return status_; \
    } while (0)
