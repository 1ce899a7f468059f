/* Attention's balance: what it reads from the weights, and that it cures the weak case of fixed-point attention. */
#include <math.h>
#include <stdlib.h>

#include "backend/ref/ref.h"
#include "base/half.h"
#include "base/random.h"
#include "model/balance.h"
#include "support/test.h"

enum { SIZE = 64, COLUMNS = 512, TOKENS = 200 };

static float queries[4][2 * SIZE][COLUMNS], keys[2][SIZE][COLUMNS], input_norm[COLUMNS], balance[2][SIZE];

static void fill(float *x, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) x[i] = 0.12f * kq_random_signed(&seed);
}

static void scale(float *x, size_t count, float factor) {
    for (size_t i = 0; i < count; i++) x[i] *= factor;
}

/* Four gated query heads over two key heads, all rows alike. */
static kq_balance_source plain_source(void) {
    const kq_format *f32 = kq_format_of_element(KQ_F32);
    fill(**queries, sizeof queries / sizeof(float), 1);
    fill(**keys, sizeof keys / sizeof(float), 2);
    for (int i = 0; i < COLUMNS; i++) input_norm[i] = 1;
    return (kq_balance_source){{f32, queries, 4, 2 * SIZE}, {f32, keys, 2, SIZE}, input_norm, COLUMNS, SIZE};
}

/* `expected` holds 0 for 1. */
static void check_balance(const kq_balance_source *source, const float expected[2][SIZE]) {
    assert_ok(kq_attention_balance(source, *balance));
    for (int head = 0; head < 2; head++)
        for (int c = 0; c < SIZE; c++) assert_true(balance[head][c] == (expected[head][c] ? expected[head][c] : 1));
}

static void rows_and_biases_count_but_gates_do_not(void **state) {
    (void)state;
    kq_balance_source source = plain_source();
    source.key.bias = (const float[2 * SIZE]){[SIZE + 9] = 512};
    scale(keys[0][3], COLUMNS, 16);
    scale(queries[2][5], COLUMNS, 90);
    scale(queries[0][SIZE + 7], COLUMNS, 1000);
    check_balance(&source, (const float[2][SIZE]){{[3] = 4}, {[5] = 0.125f, [9] = 16}});
}

static void only_fast_rope_pairs_share_a_factor(void **state) {
    (void)state;
    kq_balance_source source = plain_source();
    scale(keys[0][3], COLUMNS, 32);
    scale(keys[1][6], COLUMNS, 90);
    scale(keys[1][40], COLUMNS, 16);
    source.rope_pairs = 8;
    check_balance(&source, (const float[2][SIZE]){{[3] = 4, [11] = 4}, {[6] = 8, [14] = 4, [40] = 4}});
    source.rope_adjacent = true;
    check_balance(&source, (const float[2][SIZE]){{[2] = 4, [3] = 4}, {[6] = 8, [7] = 8, [40] = 4}});
}

static void a_byte_caches_pair_shares_a_factor_if_the_context_turns_it(void **state) {
    (void)state;
    kq_balance_source source = plain_source();
    scale(keys[1][6], COLUMNS, 90);
    source.rope_pairs = 8;
    source.rope_steps = (const uint32_t[8]){[6] = 1 << 16}; /* a whole turn in 65,536 positions */
    source.context = 1024;
    check_balance(&source, (const float[2][SIZE]){{0}, {[6] = 8, [14] = 4}});
    source.context = 8192;
    check_balance(&source, (const float[2][SIZE]){{0}, {[6] = 8, [14] = 8}});
}

static void head_norms_replace_the_rows_scale(void **state) {
    (void)state;
    kq_balance_source source = plain_source();
    float key_norm[SIZE];
    for (int c = 0; c < SIZE; c++) key_norm[c] = c == 6 ? -64 : 1;
    source.query.head_norm = input_norm;
    source.key.head_norm = key_norm;
    scale(**keys, sizeof keys / sizeof(float), 1000);
    check_balance(&source, (const float[2][SIZE]){{[6] = 8}, {[6] = 8}});
}

static void the_sample_follows_the_input_norm(void **state) {
    (void)state;
    const kq_balance_source source = plain_source();
    scale(input_norm, COLUMNS / 2, 0.001f);
    scale(keys[0][1], COLUMNS / 2, 16);
    scale(keys[0][2] + COLUMNS / 2, COLUMNS / 2, 16);
    check_balance(&source, (const float[2][SIZE]){{[2] = 4}});
}

static void dead_and_broken_weights_give_usable_factors(void **state) {
    (void)state;
    const kq_balance_source source = plain_source();
    scale(keys[0][1], COLUMNS, 0);
    scale(keys[1][1], COLUMNS, NAN);
    check_balance(&source, (const float[2][SIZE]){{[1] = 0x1p-6f}});
    scale(input_norm, COLUMNS, 0);
    check_balance(&source, (const float[2][SIZE]){{0}});
}

/* ---- The weak case: one head whose queries are small just where its keys are large ---- */

static float query_rows[TOKENS][SIZE], key_rows[TOKENS][SIZE], value_rows[TOKENS][SIZE], output_rows[TOKENS][SIZE];

static double stored(float x, bool as_f16) { return as_f16 ? kq_from_f16(kq_to_f16(x)) : x; }

static void attend_in_double(int token, bool f16_cache, double *output) {
    double total = 0;
    for (int c = 0; c < SIZE; c++) output[c] = 0;
    for (int seen = 0; seen <= token; seen++) {
        double score = 0;
        for (int c = 0; c < SIZE; c++) score += query_rows[token][c] * stored(key_rows[seen][c], f16_cache);
        const double weight = exp(score / sqrt(SIZE));
        total += weight;
        for (int c = 0; c < SIZE; c++) output[c] += weight * stored(value_rows[seen][c], f16_cache);
    }
    for (int c = 0; c < SIZE; c++) output[c] /= total;
}

/* The reference kernel's error, as a multiple of an f16 cache's. */
static double error_against_f16(const kq_vector *factors) {
    kq_op op = {
        .attention = {&(kq_value){.stride = SIZE, .data = query_rows}, &(kq_value){.stride = SIZE, .data = key_rows},
                      &(kq_value){.stride = SIZE, .data = value_rows}, &(kq_value){.stride = SIZE, .data = output_rows},
                      .heads = 1, .kv_heads = 1, .head_size = SIZE, .balance = factors, .scale = 1 / sqrtf(SIZE)}};
    float workspace[SIZE];
    op.memory = test_malloc(kq_ref_attention_memory(&op.attention, TOKENS));
    kq_ref_attention(&op, &(kq_batch){.run_count = 1, .runs = &(kq_run){.count = TOKENS}}, workspace);
    test_free(op.memory);

    double own = 0, f16 = 0, exact[SIZE], rounded[SIZE];
    for (int token = 0; token < TOKENS; token++) {
        attend_in_double(token, false, exact);
        attend_in_double(token, true, rounded);
        for (int c = 0; c < SIZE; c++) {
            own += pow(output_rows[token][c] - exact[c], 2);
            f16 += pow(rounded[c] - exact[c], 2);
        }
    }
    return sqrt(own / f16);
}

static void balance_cures_the_weak_case(void **state) {
    (void)state;
    kq_balance_source source = plain_source();
    source.query.heads = source.key.heads = 1;
    for (int c = 5; c < SIZE; c += 16) {
        scale(keys[0][c], COLUMNS, 100);
        scale(queries[0][c], COLUMNS, 0.01f);
    }
    for (int token = 0; token < TOKENS; token++) {
        float input[COLUMNS];
        fill(input, COLUMNS, 100 + token);
        scale(input, COLUMNS, 14);
        fill(value_rows[token], SIZE, 1000 + token);
        for (int c = 0; c < SIZE; c++)
            for (int i = 0; i < COLUMNS; i++) {
                query_rows[token][c] += queries[0][c][i] * input[i];
                key_rows[token][c] += keys[0][c][i] * input[i];
            }
    }
    assert_ok(kq_attention_balance(&source, *balance));
    assert_true(error_against_f16(NULL) > 3);
    assert_true(error_against_f16(&(kq_vector){.data = balance}) < 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_and_biases_count_but_gates_do_not),
        cmocka_unit_test(only_fast_rope_pairs_share_a_factor),
        cmocka_unit_test(a_byte_caches_pair_shares_a_factor_if_the_context_turns_it),
        cmocka_unit_test(head_norms_replace_the_rows_scale),
        cmocka_unit_test(the_sample_follows_the_input_norm),
        cmocka_unit_test(dead_and_broken_weights_give_usable_factors),
        cmocka_unit_test(balance_cures_the_weak_case),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
