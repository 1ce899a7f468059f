/* Formats numbered densely, so that a kernel can switch on them. */
#pragma once

#include "format/codecs.h"

#define KQ_GPU_FORMAT_INDEX(name) KQ_GPU_FORMAT_##name,
/* A float format is KQ_GPU_FLOAT_FORMATS plus its element. */
enum { KQ_FORMATS(KQ_GPU_FORMAT_INDEX) KQ_GPU_FLOAT_FORMATS, KQ_GPU_NO_FORMAT = KQ_GPU_FLOAT_FORMATS + 3 };
