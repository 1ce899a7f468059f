/* Kinds of numerical fault that quantized kernels are known for, on every device. The right answers come from
 * arithmetic, not from the reference. Buffers are guarded, and all spare memory holds 0xff. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "program/bind.h"
#include "selftest/rig.h"
#include "support/devices.h"
#include "support/products.h"
#include "support/test.h"

enum { MOST_ROWS = 256, MOST_COLUMNS = 18 * 256, LONGEST_BATCH = 512 };

static uint8_t blocks[4 * MOST_ROWS * KQ_WIDE_BLOCK];

static void mount(kq_rig *rig, kq_device *device, int tokens, int context) {
    assert_ok(kq_rig_mount(rig, device, (kq_limits){tokens, 1, context, 1}));
}

static void step(kq_rig *rig, int position, int tokens, const int *sources) {
    const kq_batch batch = {tokens, 1, .runs = &(kq_run){.position = position, .count = tokens}};
    assert_ok(kq_rig_step(rig, batch, sources));
}

static const float *result(const kq_port *port, int row) { return (const float *)kq_port_result(port, row); }

static const int first_token[LONGEST_BATCH]; /* over and over */

/* `blocks` times a token of `first` and then `rest`s. Every token of every batch must give the same. */
static const float *times(kq_device *device, const kq_format *format, int columns, int rows, float first, float rest) {
    static float results[MOST_ROWS];
    kq_rig rig = {.pool_tokens = 1, .op.kind = KQ_OP_MATMUL};
    const kq_port *input = kq_rig_port(&rig, (kq_port){"input", columns, .gap = 8, .input = true});
    const kq_port *output = kq_rig_port(&rig, (kq_port){"output", rows, .output = true});
    const kq_weight *weight = kq_rig_weight(&rig, format, columns, rows, 1);
    rig.op.matmul = (kq_matmul_op){&input->value, .product_count = 1, .products = {{weight, .output = &output->value}}};
    memcpy(kq_rig_blocks(&rig, weight), blocks, rows * kq_row_bytes(format, columns));
    for (int i = 0; i < columns; i++) input->pool[i] = i ? rest : first;

    mount(&rig, device, MOST_SWITCHING_TOKENS, MOST_SWITCHING_TOKENS);
    for (const int *tokens = switching_counts(device); *tokens; tokens++) {
        step(&rig, 0, *tokens, first_token);
        if (*tokens == 1) memcpy(results, result(output, 0), rows * sizeof *results);
        for (int i = 0; i < *tokens; i++)
            check_same_bits(result(output, i), results, rows, format->type.name, device->info.name);
    }
    kq_rig_free(&rig);
    return results;
}

/* Three rows of blocks in which every byte but the factors is `byte`, and d = dmin = 1. */
static const kq_format *fill_blocks(const char *name, int columns, uint8_t byte) {
    const kq_format *format = kq_format_named(name);
    const size_t size = 3 * kq_row_bytes(format, columns);
    memset(blocks, byte, size);
    for (size_t at = 0; at < size; at += format->type.block_bytes) kq_set_factors(format, blocks + at, 1, 1);
    return format;
}

static void expect_everywhere(const kq_format *format, int columns, float x, float right) {
    for (kq_device *const *device = test_devices(); *device; device++)
        check_same_bits(times(*device, format, columns, 3, x, x), (float[]){right, right, right}, 3, format->type.name,
                        (*device)->info.name);
}

static void random_rows(const kq_format *format, int columns, int rows) {
    kq_random_blocks(format, blocks, (int64_t)columns * rows, 1, &(uint64_t){1});
}

/* A token of 127s or -127s is quantized exactly, so each row gives its sum but for a few roundings. */
static void expect_row_sums(const kq_format *format, int columns, int rows, float x, double largest_min) {
    for (kq_device *const *device = test_devices(); *device; device++) {
        const float *got = times(*device, format, columns, rows, x, x);
        for (int row = 0; row < rows; row++) {
            float weights[MOST_COLUMNS];
            kq_decode_row(format, blocks + row * kq_row_bytes(format, columns), columns, weights);
            double sum = 0, magnitude = format->has_min ? columns * largest_min : 0;
            for (int i = 0; i < columns; i++) sum += weights[i], magnitude += fabsf(weights[i]);
            if (!(fabs(got[row] - x * sum) <= 127 * magnitude * 0x1p-22))
                fail_msg("%s, %s: row %d of %d columns gives %.9g, not %.9g", format->type.name, (*device)->info.name,
                         row, columns, got[row], x * sum);
        }
    }
}

static void activation_sums_and_scales_may_pass_f16(void **state) {
    (void)state;
    const kq_format *format = fill_blocks("Q4_K", 256, 0x22);
    for (size_t row = 0; row < 3; row++) {
        memset(blocks + 144 * row + 4, 0x01, 8); /* every scale and min is 1, so every weight is 1 */
        memset(blocks + 144 * row + 12, 0x11, 4);
    }
    expect_everywhere(format, 256, 4064, 1040384);
    expect_everywhere(format, 256, 127 * 0x1p17f, 4261412864.0f);

    for (size_t f = 0; (format = kq_format_at(f)); f++) {
        random_rows(format, 256, 1);
        const float small = *times(reference_device(), format, 256, 1, 127, 127);
        for (kq_device *const *device = test_devices(); *device; device++) {
            assert_true(*times(*device, format, 256, 1, 4064, 4064) == small * 32);
            assert_true(*times(*device, format, 256, 1, 127 * 0x1p17f, 127 * 0x1p17f) == small * 0x1p17f);
        }
    }
}

static void attention_sums_may_pass_f16(void **state) {
    (void)state;
    for (kq_device *const *device = test_devices(); *device; device++) {
        const int depth = device_is_emulated(*device) ? 2048 : 4096; /* 2,048 times 32 is already past f16 */
        int size = 8;
        while (!kq_find_kernel(*device, KQ_OP_ATTENTION, NULL, size)) size *= 2;
        kq_rig rig = {.pool_tokens = 1, .op.kind = KQ_OP_ATTENTION};
        const kq_port *key = kq_rig_port(&rig, (kq_port){"query and key", size, .input = true});
        const kq_port *value = kq_rig_port(&rig, (kq_port){"value", size, .input = true});
        const kq_port *output = kq_rig_port(&rig, (kq_port){"output", size, .output = true});
        for (int i = 0; i < size; i++) value->pool[i] = 32;
        rig.op.attention =
            (kq_attention_op){&key->value, &key->value, &value->value, &output->value, 1, 1, size, .scale = 0.125f};
        mount(&rig, *device, LONGEST_BATCH, depth);
        for (int position = 0; position < depth; position += LONGEST_BATCH) {
            step(&rig, position, LONGEST_BATCH, first_token);
            /* A span's equal weights are codes of about 2,031, all rounded the same way. */
            for (int i = 0; i < LONGEST_BATCH * size; i++)
                assert_true(fabsf(result(output, 0)[i] - 32) <= 32 * 2.5e-4f);
        }
        kq_rig_free(&rig);
    }
}

/* A first token's output is its own value. Unmixed, the other channels would be rounded to multiples of 200 / 127, with
 * a root mean square error of about 0.45. Mixed, it is an eighth of that. */
static void a_byte_cache_keeps_small_channels_beside_a_large_one(void **state) {
    (void)state;
    enum { SIZE = 64 };
    for (kq_device *const *device = test_devices(); *device; device++) {
        if (!kq_find_row(*device, &(kq_kernel){KQ_OP_ATTENTION, .byte_cache = true}, SIZE)) continue;
        kq_rig rig = {.pool_tokens = 1, .op.kind = KQ_OP_ATTENTION};
        const kq_port *input = kq_rig_port(&rig, (kq_port){"query, key and value", SIZE, .input = true});
        const kq_port *output = kq_rig_port(&rig, (kq_port){"output", SIZE, .output = true});
        for (int i = 0; i < SIZE; i++) input->pool[i] = i == 5 ? 200 : sinf((float)(i * i));
        const kq_value *x = &input->value;
        rig.op.attention = (kq_attention_op){x, x, x, &output->value, 1, 1, SIZE, .scale = 0.125f, .byte_cache = true};
        mount(&rig, *device, 1, 1);
        step(&rig, 0, 1, first_token);
        double squares = 0;
        for (int i = 0; i < SIZE; i++) squares += pow(result(output, 0)[i] - input->pool[i], 2);
        assert_true(sqrt(squares / SIZE) < 0.07);
        kq_rig_free(&rig);
    }
}

static void byte_products_neither_saturate_nor_lose_a_sign(void **state) {
    (void)state;
    expect_everywhere(fill_blocks("IQ4_NL", 32, 0xff), 32, 127, 459232);
    expect_everywhere(fill_blocks("Q8_0", 32, 0x80), 32, -127, 520192);

    static const uint8_t bytes[] = {0x00, 0x0f, 0x1f, 0x55, 0x77, 0x7f, 0x80, 0x81, 0x88, 0xaa, 0xf0, 0xff};
    const kq_format *format;
    for (size_t f = 0; (format = kq_format_at(f)); f++) {
        if (format->family == KQ_FAMILY_FLOAT) continue;
        /* Each pair of bytes: one fills the middle of a block, where codes are, and the other its ends. */
        const size_t size = format->type.block_bytes, rows = KQ_COUNT(bytes) * KQ_COUNT(bytes);
        for (size_t row = 0; row < rows; row++) {
            memset(blocks + row * size, bytes[row / KQ_COUNT(bytes)], size);
            memset(blocks + row * size + size / 8, bytes[row % KQ_COUNT(bytes)], size * 3 / 4);
            kq_set_factors(format, blocks + row * size, 1, 1);
        }
        expect_row_sums(format, format->type.block_weights, (int)rows, 127, 63);
        expect_row_sums(format, format->type.block_weights, (int)rows, -127, 63);
    }
}

static void zero_and_nearly_zero_blocks_stay_finite(void **state) {
    (void)state;
    const kq_format *format;
    for (size_t f = 0; (format = kq_format_at(f)); f++) {
        random_rows(format, 256, 3);
        expect_everywhere(format, 256, 0, 0);
        const float tiny = *times(reference_device(), format, 256, 1, 1e-37f, 0);
        assert_true(fabsf(tiny) < 1e-35f);
        for (kq_device *const *device = test_devices(); *device; device++)
            check_same_bits(times(*device, format, 256, 1, 1e-37f, 0), &tiny, 1, format->type.name, "tiny");
    }
}

static void a_short_row_reads_no_padding(void **state) {
    (void)state;
    static const int block_counts[] = {1, 3, 9, 18};
    for (size_t i = 0; i < KQ_COUNT(block_counts); i++) {
        const int columns = 32 * block_counts[i];
        expect_everywhere(fill_blocks("Q8_0", columns, 1), columns, 127, 127 * (float)columns);
    }
    const kq_format *format;
    for (size_t f = 0; (format = kq_format_at(f)); f++) {
        const int odd_columns = format->type.block_weights * block_counts[1 + f % 2];
        random_rows(format, odd_columns, 3);
        expect_row_sums(format, odd_columns, 3, 127, 4);
    }
}

/* The pool has one token for each expert, which takes that expert in both of its slots or only in the first. */
static const kq_port *declare_stack(kq_rig *rig, const kq_format *format, int experts, int rows, bool twice) {
    *rig = (kq_rig){.pool_tokens = experts, .op.kind = KQ_OP_MATMUL};
    const kq_port *input = kq_rig_port(rig, (kq_port){"input", 256, .input = true});
    const kq_port *ids = kq_rig_port(rig, (kq_port){"ids", 2, .input = true, .integers = true});
    const kq_port *output = kq_rig_port(rig, (kq_port){"output", rows, 2, .output = true});
    for (int i = 0; i < experts; i++) memcpy(kq_port_token(ids, i), (int32_t[]){i, twice ? i : 0}, 2 * sizeof(int32_t));
    const kq_product product = {kq_rig_weight(rig, format, 256, rows, experts), .output = &output->value};
    rig->op.matmul =
        (kq_matmul_op){&input->value, .product_count = 1, .products = {product}, .expert_ids = &ids->value, .slots = 2};
    return output;
}

/* In buffers of exactly the batch's size, each token's first slot must give the plain product with its expert. */
static void check_stack(kq_rig *rig, const kq_port *output, kq_device *device, int tokens, const int *sources) {
    const kq_weight *weight = rig->weights;
    const size_t expert_bytes = weight->rows * kq_row_bytes(weight->format, 256);
    mount(rig, device, tokens, tokens);
    step(rig, 0, tokens, sources);
    float *alone = NULL;
    for (int i = 0; i < tokens; i++) {
        if (!i || sources[i] != sources[i - 1]) {
            free(alone);
            alone = multiply(reference_device(), weight->format, 256, weight->rows,
                             kq_rig_blocks(rig, weight) + sources[i] * expert_bytes, 1,
                             kq_port_token(rig->ports, sources[i]));
        }
        check_same_bits(result(output, 2 * i), alone, weight->rows, weight->format->type.name, device->info.name);
    }
    free(alone);
}

static void the_last_expert_takes_any_number_of_tokens(void **state) {
    (void)state;
    static const char *const names[] = {"Q4_K", "IQ3_XXS", "Q8_0", "F16"};
    static const int counts[] = {0, 1, 2, 3, 9, 17, 33, 65, 129};
    for (size_t n = 0; n < KQ_COUNT(names); n++) {
        kq_rig rig;
        const kq_port *output = declare_stack(&rig, kq_format_named(names[n]), 3, 19, false);
        int sources[LONGEST_BATCH] = {1};
        for (int i = 1; i < LONGEST_BATCH; i++) sources[i] = 2;
        for (kq_device *const *device = test_devices(); *device; device++)
            for (size_t i = 0; i < KQ_COUNT(counts); i++) check_stack(&rig, output, *device, 1 + counts[i], sources);
        kq_rig_free(&rig);
    }
}

static void high_and_repeated_expert_ids_are_multiplied(void **state) {
    (void)state;
    kq_rig rig;
    const kq_port *output = declare_stack(&rig, kq_format_named("IQ4_XS"), 1100, 5, true);
    int sources[MOST_SWITCHING_TOKENS] = {1099, 338, 511, 1, 256, 255, 1024};
    for (int i = 7; i < MOST_SWITCHING_TOKENS; i++) sources[i] = 16 * i;
    for (kq_device *const *device = test_devices(); *device; device++) {
        for (const int *tokens = switching_counts(*device); *tokens; tokens++) {
            check_stack(&rig, output, *device, *tokens, sources);
            for (int i = 0; i < *tokens; i++)
                check_same_bits(result(output, 2 * i + 1), result(output, 2 * i), 5, "a repeated id",
                                (*device)->info.name);
        }
    }
    kq_rig_free(&rig);
}

static void routing_reaches_every_expert_and_no_other(void **state) {
    (void)state;
    enum { EXPERTS = 512, PEAKS = 0, TIED, ONE_NAN, ALL_NAN, KINDS };
    static const int32_t chosen[KINDS][2] = {
        [PEAKS] = {511, 338}, [TIED] = {0, 1}, [ONE_NAN] = {400, 0}, [ALL_NAN] = {0, 1}};
    kq_rig rig = {.pool_tokens = KINDS, .op.kind = KQ_OP_ROUTE};
    const kq_port *logits = kq_rig_port(&rig, (kq_port){"logits", EXPERTS, .input = true});
    const kq_port *ids = kq_rig_port(&rig, (kq_port){"ids", 2, .output = true, .integers = true});
    const kq_port *weights = kq_rig_port(&rig, (kq_port){"weights", 2, .output = true});
    rig.op.route = (kq_route_op){&logits->value, &ids->value, &weights->value, 2};
    kq_port_token(logits, PEAKS)[338] = 5;
    kq_port_token(logits, PEAKS)[511] = 6;
    for (int i = 0; i < EXPERTS; i++) {
        kq_port_token(logits, TIED)[i] = -1;
        kq_port_token(logits, ONE_NAN)[i] = i == 400 ? NAN : 0;
        kq_port_token(logits, ALL_NAN)[i] = NAN;
    }
    for (kq_device *const *device = test_devices(); *device; device++) {
        mount(&rig, *device, KINDS, KINDS);
        step(&rig, 0, KINDS, (const int[]){PEAKS, TIED, ONE_NAN, ALL_NAN});
        assert_memory_equal(kq_port_result(ids, 0), chosen, sizeof chosen);
        assert_true(fabs(result(weights, PEAKS)[0] - 1 / (1 + exp(-1))) < 1e-6);
        assert_true(result(weights, TIED)[0] == 0.5f && result(weights, TIED)[1] == 0.5f);
        /* NaN weights reach the logits, where they are an error. */
        for (int i = 0; i < 4; i++) assert_true(isnan(result(weights, ONE_NAN)[i]));
    }
    kq_rig_free(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(activation_sums_and_scales_may_pass_f16),
        cmocka_unit_test(attention_sums_may_pass_f16),
        cmocka_unit_test(a_byte_cache_keeps_small_channels_beside_a_large_one),
        cmocka_unit_test(byte_products_neither_saturate_nor_lose_a_sign),
        cmocka_unit_test(zero_and_nearly_zero_blocks_stay_finite),
        cmocka_unit_test(a_short_row_reads_no_padding),
        cmocka_unit_test(the_last_expert_takes_any_number_of_tokens),
        cmocka_unit_test(high_and_repeated_expert_ids_are_multiplied),
        cmocka_unit_test(routing_reaches_every_expert_and_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
