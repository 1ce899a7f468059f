/* Products through the public matrix calls, for tests that compare their results. */
#pragma once

#include "format/format.h"

/* Token counts at which back ends change kernels, ending with 0. The slowest devices get fewer. */
const int *switching_counts(const kq_device *device);
enum { MOST_SWITCHING_TOKENS = 65 };

/* `size` is that of the shape. */
kq_matrix *make_matrix(kq_device *device, kq_matrix_shape shape, const void *blocks);

/* Dense f32 rows by a plain matrix. The caller frees the result. */
float *multiply(kq_device *device, const kq_format *format, int columns, int rows, const void *blocks, int tokens,
                const float *input);

/* The caller frees these. */
void *random_blocks(const kq_format *format, int64_t weights, uint64_t seed);
float *random_floats(int64_t count, uint64_t seed);

/* Fails unless the floats have the same bits, and says where. */
void check_same_bits(const float *got, const float *expected, size_t count, const char *subject, const char *place);
