/* DeltaNet's queries and keys are divided by sqrt(sum of squares + epsilon), not by max(length, epsilon). */
#include <math.h>

#include "backend/ref/ref.h"
#include "support/test.h"

enum { SIZE = 32, CHANNELS = 3 * SIZE };

/* The output for one token whose query, key and value each have one channel. The value is so small that the output's
 * own norm is linear. */
static float first_output(float query, float key) {
    float qkv[CHANNELS] = {[0] = query, [SIZE] = key, [2 * SIZE] = 1e-6f}, ones[SIZE], output[SIZE],
          workspace[CHANNELS];
    float filter[CHANNELS][KQ_CONV_TAPS] = {0};
    for (int c = 0; c < CHANNELS; c++) filter[c][KQ_CONV_TAPS - 1] = ones[c % SIZE] = 1;
    const kq_value row_of_ones = {.data = ones};
    const kq_vector vector_of_ones = {.length = SIZE, .data = ones};
    kq_op op = {.delta = {.qkv = &(kq_value){.data = qkv},
                          .gate = &row_of_ones,
                          .alpha = &row_of_ones,
                          .beta = &row_of_ones,
                          .output = &(kq_value){.data = output},
                          .key_heads = 1,
                          .value_heads = 1,
                          .head_size = SIZE,
                          .filter = &(kq_vector){.data = filter},
                          .decay_rate = &(kq_vector){.data = (float[]){-1}},
                          .alpha_bias = &vector_of_ones,
                          .norm = &vector_of_ones,
                          .epsilon = 1e-6f}};
    op.memory = test_malloc(kq_ref_delta_memory(&op.delta));
    kq_ref_delta(&op, &(kq_batch){.run_count = 1, .runs = &(kq_run){.count = 1}}, workspace);
    test_free(op.memory);
    return output[0];
}

static void a_length_of_a_thousandth_becomes_the_root_of_a_half(void **state) {
    (void)state;
    const float small = 0.001998004f; /* its SiLU is 0.001 */
    assert_true(fabsf(first_output(small, 10) / first_output(10, 10) - 0.70711f) < 1e-5f);
    assert_true(fabsf(first_output(10, small) / first_output(10, 10) - 0.70711f) < 1e-5f);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_length_of_a_thousandth_becomes_the_root_of_a_half)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
