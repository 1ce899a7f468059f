#include "keepquant.h"

const char *kq_version(void) { return KEEPQUANT_VERSION; }
