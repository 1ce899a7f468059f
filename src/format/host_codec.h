/* The codec behind a quantized format, for the plain host functions. Its lanes are scalars. */
#pragma once

#include "format/codec.h"

static inline const kq_codec *kq_codec_of(const kq_format *format) { return (const kq_codec *)format; }
