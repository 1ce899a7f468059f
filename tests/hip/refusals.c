/* Every call that cards.c does not answer fails. */
#include "backend/gpu/hip.h"

enum { NOT_SUPPORTED = 801 };

#define REFUSE(name, symbol, ...) \
    __attribute__((weak)) int symbol(void) { return NOT_SUPPORTED; }
KQ_HIP_SAME_CALLS(REFUSE)
KQ_HIP_OWN_CALLS(REFUSE)
