/* Checking a caller's number. */
#pragma once

#include <inttypes.h>

#include "base/error.h"

/* `name` starts the message: "the context". */
static inline kq_status kq_check_range(const char *name, int64_t value, int least, int most) {
    if (value >= least && value <= most) return KQ_OK;
    return kq_fail(KQ_ERROR_ARGUMENT, "%s is %" PRId64 ", but must be from %d to %d", name, value, least, most);
}
