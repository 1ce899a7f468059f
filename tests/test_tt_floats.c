/* The Tenstorrent firmware's IEEE arithmetic against the host's, over a model of the core's float unit. */
#include <math.h>

#include "base/half.h"
#include "base/random.h"
#include "support/test.h"

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

/* To a multiple of 2^exponent, and an odd one if anything is lost. */
static double jammed(double x, int exponent) {
    const double scaled = ldexp(x, -exponent), whole = trunc(scaled);
    return ldexp(whole != scaled && fmod(whole, 2) == 0 ? whole + copysign(1, x) : whole, exponent);
}

/* No subnormals, and 26 bits after the point of whichever operand has the higher exponent. */
static float unit_multiply_add(float a, float b, float c) {
    const double product = (double)flushed(a) * flushed(b), addend = flushed(c);
    if (!isnormal(product) || !isnormal(addend)) return flushed((float)(product + addend));
    const int exponent = KQ_MAX(ilogbf(a) + ilogbf(b), ilogbf(c)) - 26;
    return flushed((float)(jammed(ilogbf(a) + ilogbf(b) < -127 ? 0 : product, exponent) + jammed(addend, exponent)));
}

static float unit_add(float a, float b) { return unit_multiply_add(a, 1, b); }
static float unit_multiply(float a, float b) { return unit_multiply_add(a, b, 0); }

#define EXPORTED(name) firmware_##name
#include "backend/tt/firmware/floats.c" /* NOLINT(bugprone-suspicious-include) */

enum { TRIALS = 400000 };

static uint64_t random_state = 1;

/* Any exponent, or one near `near`, with many of the fractions that make ties and carries. */
static float draw(float near) {
    const uint64_t bits = kq_random(&random_state);
    static const uint32_t edges[] = {0, 0, 1, 2, 26, 27, 28, 127, 150, 253, 254, 255};
    const uint32_t choice = bits >> 32 & 3, spread = bits >> 34 & 255, low = (1u << (bits >> 42 & 31) % 24) - 1;
    const uint32_t exponent = choice == 0   ? spread
                              : choice == 1 ? edges[spread % KQ_COUNT(edges)]
                                            : (exponent_of(near) + (choice == 2 ? spread % 5 - 2 : spread % 55 - 27));
    const uint32_t fraction = bits >> 48 & 1 ? bits & ~low : bits >> 49 & 1 ? bits | low : bits;
    return kq_float_of((fraction & 0x807fffff) | (exponent & 255) << 23);
}

static void expect(const char *name, float got, float right, float a, float b, float c) {
    if (kq_bits_of(got) != kq_bits_of(right) && !(isnan(got) && isnan(right)))
        fail_msg("%s(%a, %a, %a) is %a, should be %a", name, a, b, c, got, right);
}

static void arithmetic_is_ieee(void **state) {
    (void)state;
    int unit_errors = 0;
    for (int i = 0; i < TRIALS; i++) {
        const float a = draw(1), b = draw(a), c = i % 8 ? draw(a * b) : -(a * b);
        expect("add", firmware___addsf3(a, b), a + b, a, b, 0);
        expect("subtract", firmware___subsf3(a, b), a - b, a, b, 0);
        expect("multiply", firmware___mulsf3(a, b), a * b, a, b, 0);
        expect("divide", firmware___divsf3(a, b), a / b, a, b, 0);
        expect("fma", firmware_fmaf(a, b, c), fmaf(a, b, c), a, b, c);
        expect("root", firmware_sqrtf(a), sqrtf(a), a, 0, 0);
        unit_errors += isnormal(fmaf(a, b, c)) && unit_multiply_add(a, b, c) != fmaf(a, b, c);
    }
    assert_true(unit_errors > TRIALS / 100); /* so the model does need correcting */
}

static void comparisons_and_roundings_are_ieee(void **state) {
    (void)state;
    for (int i = 0; i < TRIALS; i++) {
        const float a = draw(1), b = i % 8 ? draw(a) : a;
        assert_int_equal(firmware___eqsf2(a, b) == 0, a == b);
        assert_int_equal(firmware___ltsf2(a, b) < 0, a < b);
        assert_int_equal(firmware___gesf2(a, b) >= 0, a >= b);
        expect("rint", firmware_rintf(a), rintf(a), a, 0, 0);
        expect("ceil", firmware_ceilf(a), ceilf(a), a, 0, 0);
        if (fabsf(a) < 0x1p31f) assert_int_equal(firmware___fixsfsi(a), (int32_t)a);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(arithmetic_is_ieee),
                                       cmocka_unit_test(comparisons_and_roundings_are_ieee)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
