/* Floats to GGUF blocks, for the converter. The result is the same on every machine. */
#pragma once

#include "format/format.h"

bool kq_has_quantizer(const kq_format *format);

/* Quantizes any whole number of blocks. False if a weight is not finite, or too large for the format. */
bool kq_quantize_row(const kq_format *format, const float *floats, int64_t weights, void *blocks);
