/* The two choices in DeltaNet that other engines got wrong, on the reference. Every back end must match its bits. */
#include <math.h>

#include "backend/ref/ref.h"
#include "support/test.h"

enum { SIZE = 32, KEY_HEADS = 2, VALUE_HEADS = 4, CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * SIZE };

typedef struct {
    float of[VALUE_HEADS];
} head_outputs;

/* One token, with one channel in each head. The values are so small that the output's own norm is linear. */
static head_outputs first_outputs(const float queries[KEY_HEADS], const float keys[KEY_HEADS]) {
    float heads[2 * KEY_HEADS + VALUE_HEADS][SIZE] = {0}, output[VALUE_HEADS][SIZE], workspace[CHANNELS];
    for (int head = 0; head < KEY_HEADS; head++) {
        heads[head][0] = queries[head];
        heads[KEY_HEADS + head][0] = keys[head];
    }
    for (int head = 0; head < VALUE_HEADS; head++) heads[2 * KEY_HEADS + head][0] = 1e-6f;

    float filter[CHANNELS][KQ_CONV_TAPS] = {0}, ones[CHANNELS];
    for (int c = 0; c < CHANNELS; c++) filter[c][KQ_CONV_TAPS - 1] = ones[c] = 1;
    const kq_value row_of_ones = {.data = ones};
    const kq_vector vector_of_ones = {.length = SIZE, .data = ones};
    kq_op op = {.delta = {.qkv = &(kq_value){.data = heads},
                          .gate = &row_of_ones,
                          .alpha = &row_of_ones,
                          .beta = &row_of_ones,
                          .output = &(kq_value){.data = output},
                          .key_heads = KEY_HEADS,
                          .value_heads = VALUE_HEADS,
                          .head_size = SIZE,
                          .filter = &(kq_vector){.data = filter},
                          .decay_rate = &(kq_vector){.data = (float[]){-1, -1, -1, -1}},
                          .alpha_bias = &vector_of_ones,
                          .norm = &vector_of_ones,
                          .epsilon = 1e-6f}};
    op.memory = test_malloc(kq_ref_delta_memory(&op.delta));
    kq_ref_delta(&op, &(kq_batch){.run_count = 1, .runs = &(kq_run){.count = 1}}, workspace);
    test_free(op.memory);
    return (head_outputs){{output[0][0], output[1][0], output[2][0], output[3][0]}};
}

/* Queries and keys are divided by sqrt(sum of squares + epsilon), not by max(length, epsilon). */
static void a_length_of_a_thousandth_becomes_the_root_of_a_half(void **state) {
    (void)state;
    const float large[] = {10, 10}, small[] = {0.001998004f, 10}; /* its SiLU is 0.001 */
    const float whole = first_outputs(large, large).of[0];
    assert_true(fabsf(first_outputs(small, large).of[0] / whole - 0.70711f) < 1e-5f);
    assert_true(fabsf(first_outputs(large, small).of[0] / whole - 0.70711f) < 1e-5f);
}

/* That is GGUF's order. A checkpoint's is 0, 0, 1, 1, and the converter reorders it. */
static void value_heads_use_key_heads_0_1_0_1(void **state) {
    (void)state;
    const float both[] = {10, 10}, second_only[] = {0, 10};
    const head_outputs by_key = first_outputs(both, second_only), by_query = first_outputs(second_only, both);
    for (int head = 0; head < VALUE_HEADS; head++) {
        assert_int_equal(by_key.of[head] != 0, head % 2);
        assert_int_equal(by_query.of[head] != 0, head % 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_length_of_a_thousandth_becomes_the_root_of_a_half),
        cmocka_unit_test(value_heads_use_key_heads_0_1_0_1),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
