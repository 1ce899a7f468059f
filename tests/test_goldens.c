/* Decoding, activation quantization and dots against ggml's own results, which tools/goldens.py recorded. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "base/random.h"
#include "format/activation.h"
#include "support/devices.h"
#include "support/digest.h"
#include "support/products.h"
#include "support/test.h"

enum { COLUMNS = 1536, ROWS = 4, TOKENS = 6, SHOWN = 256, NOISE_WEIGHTS = 1 << 19 };
enum { FIRST_FORK_TYPE = 64 }; /* every quantized type below it is ggml's, and must have a file */

/* activations.bin */
static struct {
    float input[TOKENS][COLUMNS];
    struct {
        float d;
        int8_t code[256];
        int16_t sums[16];
    } q8_k[TOKENS][COLUMNS / 256];
    struct {
        uint16_t d;
        int8_t code[32];
    } q8_0[TOKENS][COLUMNS / 32];
    struct {
        uint16_t d, sum;
        int8_t code[32];
    } q8_1[TOKENS][COLUMNS / 32];
} activations;

/* A format's file. Three rows are from a real checkpoint, and the last has random codes. */
typedef struct {
    uint64_t rows_digest;  /* of all rows, decoded */
    uint64_t noise_digest; /* of blocks of any bytes, decoded: kq_random's, from the type's id */
    float decoded[ROWS][SHOWN];
    float dots[TOKENS][ROWS];
    uint8_t blocks[2 * ROWS * COLUMNS];
} golden;

static const kq_format *formats[FIRST_FORK_TYPE];
static golden goldens[FIRST_FORK_TYPE];
static size_t format_count;

static void load(const char *name, void *data, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, TEST_DATA "/ggml/%s.bin", name);
    FILE *file = fopen(path, "rb");
    if (!file) fail_msg("%s is missing: record it with tools/goldens.py", path);
    assert_int_equal(fread(data, 1, size, file), size);
    assert_int_equal(fgetc(file), EOF);
    fclose(file);
}

static int load_all(void **state) {
    (void)state;
    load("activations", &activations, sizeof activations);
    const kq_format *format;
    for (size_t i = 0; (format = kq_format_at(i)); i++) {
        if (format->family == KQ_FAMILY_FLOAT || format->type.id >= FIRST_FORK_TYPE) continue;
        const size_t size = offsetof(golden, blocks) + ROWS * kq_row_bytes(format, COLUMNS);
        load(format->type.name, &goldens[format_count], size);
        formats[format_count++] = format;
    }
    return format_count == 0;
}

static void check_digest(const kq_format *format, const void *blocks, size_t weights, uint64_t expected) {
    static float decoded[NOISE_WEIGHTS];
    kq_decode_row(format, blocks, (int64_t)weights, decoded);
    for (size_t i = 0; i < weights; i++)
        if (isnan(decoded[i])) decoded[i] = kq_float_of(KQ_NAN_BITS);
    if (fnv1a(decoded, weights * sizeof *decoded) != expected)
        fail_msg("%s: %zu decoded weights are not ggml's", format->type.name, weights);
}

static void blocks_decode_as_in_ggml(void **state) {
    (void)state;
    for (size_t f = 0; f < format_count; f++) {
        for (size_t row = 0; row < ROWS; row++) {
            float decoded[SHOWN];
            kq_decode_row(formats[f], goldens[f].blocks + row * kq_row_bytes(formats[f], COLUMNS), SHOWN, decoded);
            check_same_bits(decoded, goldens[f].decoded[row], SHOWN, formats[f]->type.name, "decoded");
        }
        check_digest(formats[f], goldens[f].blocks, (size_t)ROWS * COLUMNS, goldens[f].rows_digest);
    }
}

/* That includes zero, subnormal and non-finite factors. */
static void any_bytes_decode_as_in_ggml(void **state) {
    (void)state;
    static uint64_t noise[NOISE_WEIGHTS / 4];
    for (size_t f = 0; f < format_count; f++) {
        uint64_t random = formats[f]->type.id;
        for (size_t i = 0; i < KQ_COUNT(noise); i++) noise[i] = kq_random(&random);
        check_digest(formats[f], noise, NOISE_WEIGHTS, goldens[f].noise_digest);
    }
}

static void activations_quantize_as_in_ggml(void **state) {
    (void)state;
    kq_activation_block block;
    for (size_t token = 0; token < TOKENS; token++) {
        for (size_t i = 0; i < COLUMNS / 256; i++) {
            kq_quantize_wide(activations.input[token] + 256 * i, &block);
            assert_memory_equal(block.code, activations.q8_k[token][i].code, 256);
            check_same_bits(&block.d, &activations.q8_k[token][i].d, 1, "Q8_K", "d");
        }
        for (size_t i = 0; i < COLUMNS / 32; i++) {
            kq_quantize_narrow(activations.input[token] + 32 * i, &block);
            assert_memory_equal(block.code, activations.q8_0[token][i].code, 32);
            assert_memory_equal(block.code, activations.q8_1[token][i].code, 32);
            const float expected[] = {kq_from_f16(activations.q8_0[token][i].d),
                                      kq_from_f16(activations.q8_1[token][i].d),
                                      kq_from_f16(activations.q8_1[token][i].sum)};
            check_same_bits((float[]){block.d, block.d, block.sum}, expected, 3, "Q8_0 and Q8_1", "factors");
        }
    }
}

/* ---- ggml's float orders, where they are not the contract's, over our decoders ---- */

typedef float ordered_dot(const kq_format *format, const void *row, size_t token);

static int32_t group_dot(const kq_format *format, const void *row, size_t index, const int8_t *codes,
                         kq_plain_group *group) {
    kq_unpack_group(format, row, (int64_t)index, group);
    int32_t dot = 0;
    for (int i = 0; i < KQ_GROUP; i++) dot += group->value[i] * codes[i];
    return dot;
}

static float weight_factor_first(const kq_format *format, const void *row, size_t token) {
    float sum = 0;
    for (size_t i = 0; i < COLUMNS / KQ_GROUP; i++) {
        kq_plain_group group;
        const int32_t dot = group_dot(format, row, i, activations.q8_0[token][i].code, &group);
        sum += (float)dot * group.d[0] * kq_from_f16(activations.q8_0[token][i].d);
    }
    return sum;
}

static float weight_factor_last(const kq_format *format, const void *row, size_t token) {
    float sum = 0, block = 0;
    for (size_t i = 0; i < COLUMNS / KQ_GROUP; i++) {
        kq_plain_group group;
        const int32_t dot = group_dot(format, row, i, activations.q8_0[token][i].code, &group);
        block += kq_from_f16(activations.q8_0[token][i].d) * (float)dot;
        if ((i + 1) * KQ_GROUP % format->type.block_weights) continue;
        sum += group.d[0] * block;
        block = 0;
    }
    return sum;
}

static float step_for_each_group(const kq_format *format, const void *row, size_t token) {
    float sum = 0;
    for (size_t i = 0; i < COLUMNS / KQ_GROUP; i++) {
        kq_plain_group group;
        const int32_t dot = group_dot(format, row, i, activations.q8_k[token][i / 8].code + i % 8 * KQ_GROUP, &group);
        sum += group.d[0] * activations.q8_k[token][i / 8].d * (float)group.scale[0] * (float)dot;
    }
    return sum;
}

static float eight_lanes(const kq_format *format, const void *row, size_t token) {
    float sum = 0, lanes[8] = {0};
    for (int64_t block = 0; block < COLUMNS / 256; block++) {
        int32_t dots[8] = {0}, mins = 0;
        kq_plain_group group;
        for (int i = 0; i < 256; i++) {
            if (i % KQ_GROUP == 0) kq_unpack_group(format, row, 8 * block + i / KQ_GROUP, &group);
            const int32_t code = (int32_t)activations.q8_k[token][block].code[i];
            dots[i % 8] += group.scale[i / 16 % 2] * group.value[i % KQ_GROUP] * code;
            mins += group.min[i / 16 % 2] * code;
        }
        const float d = activations.q8_k[token][block].d;
        for (int lane = 0; lane < 8; lane++) lanes[lane] += group.d[0] * d * (float)dots[lane];
        if (format->has_min) sum -= group.dmin[0] * d * (float)mins;
    }
    for (int lane = 0; lane < 8; lane++) sum += lanes[lane];
    return sum;
}

/* NULL where ggml's order is ours. */
static ordered_dot *ggml_order(const kq_format *format) {
    static const struct {
        const char *name;
        ordered_dot *dot;
    } orders[] = {{"Q4_0", weight_factor_first},   {"Q1_0", weight_factor_last}, {"Q2_0", weight_factor_last},
                  {"IQ4_XS", step_for_each_group}, {"Q3_K", eight_lanes},        {"Q4_K", eight_lanes},
                  {"Q5_K", eight_lanes},           {"Q6_K", eight_lanes}};
    for (size_t i = 0; i < KQ_COUNT(orders); i++)
        if (!strcmp(orders[i].name, format->type.name)) return orders[i].dot;
    return NULL;
}

/* The exact dot of a decoded row, and the sum of its products' magnitudes. */
static double exact_dot(const kq_format *format, const void *row, size_t token, double *magnitude) {
    float weights[COLUMNS];
    kq_decode_row(format, row, COLUMNS, weights);
    double sum = *magnitude = 0;
    for (int i = 0; i < COLUMNS; i++) {
        sum += (double)weights[i] * activations.input[token][i];
        *magnitude += fabs((double)weights[i] * activations.input[token][i]);
    }
    return sum;
}

static void whole_row_dots_are_ggmls(void **state) {
    (void)state;
    for (size_t f = 0; f < format_count; f++) {
        const kq_format *format = formats[f];
        float *dots =
            multiply(reference_device(), format, COLUMNS, ROWS, goldens[f].blocks, TOKENS, *activations.input);
        ordered_dot *reordered = ggml_order(format);
        for (size_t i = 0; reordered && i < (size_t)TOKENS * ROWS; i++) {
            const uint8_t *row = goldens[f].blocks + i % ROWS * kq_row_bytes(format, COLUMNS);
            const float ours = dots[i];
            dots[i] = reordered(format, row, i / ROWS);
            /* The reference's own order may differ from that by roundings alone. */
            double magnitude;
            exact_dot(format, row, i / ROWS, &magnitude);
            assert_true(fabsf(ours - dots[i]) <= magnitude * 0x1p-20);
        }
        check_same_bits(dots, (const float *)goldens[f].dots, (size_t)TOKENS * ROWS, format->type.name, "ggml's dots");
        free(dots);
    }
}

/* ggml rounds the activations for these formats, and we do not. */
static void float_dots_are_exact_but_for_rounding(void **state) {
    (void)state;
    for (kq_element element = KQ_F32; element <= KQ_BF16; element++) {
        const kq_format *format = kq_format_of_element(element);
        void *row = random_blocks(format, COLUMNS, element);
        float *dots = multiply(reference_device(), format, COLUMNS, 1, row, TOKENS, *activations.input);
        for (size_t token = 0; token < TOKENS; token++) {
            double magnitude;
            const double exact = exact_dot(format, row, token, &magnitude);
            assert_true(fabs(dots[token] - exact) <= magnitude * 0x1p-21);
        }
        free(dots);
        free(row);
    }
}

static void every_device_gives_the_references_bits_on_real_blocks(void **state) {
    (void)state;
    if (*test_devices() == reference_device()) skip();
    static float input[MOST_SWITCHING_TOKENS][COLUMNS];
    for (size_t i = 0; i < KQ_COUNT(input); i++) memcpy(input[i], activations.input[i % TOKENS], sizeof *input);
    for (size_t f = 0; f < format_count; f++) {
        const uint8_t *blocks = goldens[f].blocks;
        float *expected = multiply(reference_device(), formats[f], COLUMNS, ROWS, blocks, KQ_COUNT(input), *input);
        for (kq_device *const *device = test_devices(); *device != reference_device(); device++)
            for (const int *tokens = switching_counts(*device); *tokens; tokens++) {
                float *got = multiply(*device, formats[f], COLUMNS, ROWS, blocks, *tokens, *input);
                check_same_bits(got, expected, (size_t)*tokens * ROWS, formats[f]->type.name, (*device)->info.name);
                free(got);
            }
        free(expected);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_decode_as_in_ggml),
        cmocka_unit_test(any_bytes_decode_as_in_ggml),
        cmocka_unit_test(activations_quantize_as_in_ggml),
        cmocka_unit_test(whole_row_dots_are_ggmls),
        cmocka_unit_test(float_dots_are_exact_but_for_rounding),
        cmocka_unit_test(every_device_gives_the_references_bits_on_real_blocks),
    };
    return cmocka_run_group_tests(tests, load_all, NULL);
}
