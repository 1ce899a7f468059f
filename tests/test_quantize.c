/* The weight quantizers, through the decoders. */
#include <math.h>

#include "base/compiler.h"
#include "base/random.h"
#include "format/quantize/quantize.h"
#include "support/test.h"

enum { BELL_WEIGHTS = 65536 };

/* With ggml_quantize_chunk's relative error on the bell curve below (llama.cpp build 9222). */
static const struct {
    const char *name;
    double ggml_error;
} formats[] = {{"Q4_K", 0.070357}, {"Q5_K", 0.035510}, {"Q6_K", 0.017416}, {"Q8_0", 0.005252}};

static float weights[BELL_WEIGHTS], decoded[BELL_WEIGHTS];
static uint8_t blocks[sizeof weights];

static void fill_bell_curve(int count, float scale) {
    uint64_t random = 1;
    for (int i = 0; i < count; i++) {
        weights[i] = 0;
        for (int term = 0; term < 12; term++) weights[i] += kq_random_signed(&random) * scale;
    }
}

static void assert_error_within(const char *name, int count, double most) {
    assert_true(kq_quantize_row(kq_format_named(name), weights, count, blocks));
    kq_decode_row(kq_format_named(name), blocks, count, decoded);
    double error = 0, energy = 0;
    for (int i = 0; i < count; i++) error += pow(decoded[i] - weights[i], 2), energy += pow(weights[i], 2);
    if (!(error <= most * most * energy)) fail_msg("%s: relative error %g, over %g", name, sqrt(error / energy), most);
}

static void error_is_no_more_than_ggmls(void **state) {
    (void)state;
    fill_bell_curve(BELL_WEIGHTS, 0.01f);
    for (size_t i = 0; i < KQ_COUNT(formats); i++)
        assert_error_within(formats[i].name, BELL_WEIGHTS, formats[i].ggml_error);
}

static void any_magnitude_keeps_its_accuracy(void **state) {
    (void)state;
    for (int exponent = -14; exponent <= 10; exponent++) {
        fill_bell_curve(4096, ldexpf(1, exponent));
        for (size_t i = 0; i < KQ_COUNT(formats); i++)
            assert_error_within(formats[i].name, 4096, 1.1 * formats[i].ggml_error);
    }
}

static void flat_and_spiked_blocks(void **state) {
    (void)state;
    static const float backgrounds_and_spikes[][2] = {{0, 0}, {3, 3}, {-3, -3}, {0, 5}, {0, -5}, {1, 1.001f}};
    for (size_t shape = 0; shape < KQ_COUNT(backgrounds_and_spikes); shape++) {
        for (int i = 0; i < KQ_WIDE_BLOCK; i++) weights[i] = backgrounds_and_spikes[shape][i == 77];
        for (size_t i = 0; i < KQ_COUNT(formats); i++) assert_error_within(formats[i].name, KQ_WIDE_BLOCK, 0.002);
    }
    fill_bell_curve(KQ_WIDE_BLOCK, 1e-40f);
    for (size_t i = 0; i < KQ_COUNT(formats); i++) assert_error_within(formats[i].name, KQ_WIDE_BLOCK, 1.001);
}

static void what_a_format_cannot_hold_is_refused(void **state) {
    (void)state;
    static const float spikes[] = {NAN, INFINITY, -INFINITY, 1e12f, -3e38f};
    for (size_t index = 0; kq_format_at(index); index++) {
        const kq_format *format = kq_format_at(index);
        const bool wide_range = format->family == KQ_FAMILY_FLOAT && format->element != KQ_F16;
        for (size_t i = 0; kq_has_quantizer(format) && i < KQ_COUNT(spikes); i++) {
            fill_bell_curve(KQ_WIDE_BLOCK, 1);
            weights[200] = spikes[i];
            assert_int_equal(kq_quantize_row(format, weights, KQ_WIDE_BLOCK, blocks),
                             wide_range && isfinite(spikes[i]));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(error_is_no_more_than_ggmls),
        cmocka_unit_test(any_magnitude_keeps_its_accuracy),
        cmocka_unit_test(flat_and_spiked_blocks),
        cmocka_unit_test(what_a_format_cannot_hold_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
