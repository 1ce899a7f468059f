/* For tests that run a part of the selftest. */
#pragma once

#include "support/test.h"

static inline void fail_on_failure(void *user, const char *check, const char *failure) {
    (void)user;
    if (failure) fail_msg("%s: %s", check, failure);
}
