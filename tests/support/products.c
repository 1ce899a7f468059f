#include "support/products.h"

#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "support/devices.h"
#include "support/test.h"

const int *switching_counts(const kq_device *device) {
    static const int all[] = {1, 2, 3, 8, 9, 64, MOST_SWITCHING_TOKENS, 0}, fewer[] = {1, 9, MOST_SWITCHING_TOKENS, 0};
    return device_is_emulated(device) || device == reference_device() ? fewer : all;
}

kq_matrix *make_matrix(kq_device *device, kq_matrix_shape shape, const void *blocks) {
    const size_t size = kq_row_bytes(kq_format_find(shape.type), shape.columns) * shape.rows * KQ_MAX(shape.experts, 1);
    kq_matrix *matrix;
    assert_ok(kq_matrix_create(device, &shape, blocks, size, &matrix));
    return matrix;
}

static void *poisoned(size_t size) {
    void *data = malloc(size);
    if (!data) abort();
    return memset(data, 0xff, size);
}

float *multiply(kq_device *device, const kq_format *format, int columns, int rows, const void *blocks, int tokens,
                const float *input) {
    kq_matrix *matrix = make_matrix(device, (kq_matrix_shape){format->type.id, columns, rows, 0, tokens}, blocks);
    float *output = poisoned(sizeof *output * tokens * rows);
    assert_ok(kq_matrix_multiply(matrix, &(kq_product_args){tokens, input, .output = output}));
    kq_matrix_free(matrix);
    return output;
}

void *random_blocks(const kq_format *format, int64_t weights, uint64_t seed) {
    void *blocks = poisoned(kq_row_bytes(format, weights));
    kq_random_blocks(format, blocks, weights, 1, &seed);
    return blocks;
}

float *random_floats(int64_t count, uint64_t seed) { return random_blocks(kq_format_of_element(KQ_F32), count, seed); }

void check_same_bits(const float *got, const float *expected, size_t count, const char *subject, const char *place) {
    for (size_t i = 0; i < count; i++)
        if (kq_bits_of(got[i]) != kq_bits_of(expected[i]))
            fail_msg("%s, %s: element %zu is %.9g (%a), should be %.9g (%a)", subject, place, i, got[i], got[i],
                     expected[i], expected[i]);
}
