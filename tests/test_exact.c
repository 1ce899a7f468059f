/* The project's own float functions against double precision, and the compiler's obedience to the contract. */
#include <math.h>

#include "backend/attention_math.h"
#include "base/exact.h"
#include "format/activation.h"
#include "support/test.h"

#ifdef __x86_64__
#define CAN_FUSE __attribute__((target("fma")))
#define can_fuse() __builtin_cpu_supports("fma")
#else
#define CAN_FUSE
#define can_fuse() true
#endif

static __attribute__((noinline)) CAN_FUSE float multiply_add(float a, float b, float c) { return a * b + c; }

static void contraction_is_off(void **state) {
    (void)state;
    if (!can_fuse()) skip();
    /* The square is 1 + 2^-12 + 2^-26, whose last bit only a fused operation keeps. */
    volatile float root = 1 + 0x1p-13f, rounded_square = 1 + 0x1p-12f;
    assert_true(multiply_add(root, root, -rounded_square) == 0);
    assert_true(kq_fma(root, root, -rounded_square) == 0x1p-26f);
}

static void subnormals_are_not_flushed(void **state) {
    (void)state;
    volatile float least = 0x1p-149f;
    assert_int_equal(kq_bits_of(least * 3), 3);
}

/* ---- 16-bit floats: every value, and both sides of every rounding boundary ---- */

typedef struct {
    int fraction_bits, bias;
    uint32_t infinity;
    float (*from)(uint32_t half);
    uint16_t (*to)(float x);
} half_kind;

/* Infinity counts as the next power of two. */
static double value_of(const half_kind *kind, uint32_t half) {
    const int exponent = (int)(half >> kind->fraction_bits), one = 1 << kind->fraction_bits;
    return ldexp(half % one + (exponent ? one : 0), KQ_MAX(exponent, 1) - kind->bias - kind->fraction_bits);
}

static void check_halves(const half_kind *kind) {
    for (uint32_t negative = 0; negative <= 0x8000; negative += 0x8000) {
        const float sign = negative ? -1 : 1;
        for (uint32_t half = 0; half < kind->infinity; half++) {
            const float x = sign * (float)value_of(kind, half);
            const float midpoint = sign * (float)((value_of(kind, half) + value_of(kind, half + 1)) / 2);
            assert_int_equal(kq_bits_of(kind->from(negative | half)), kq_bits_of(x));
            assert_int_equal(kind->to(x), negative | half);
            assert_int_equal(kind->to(nextafterf(midpoint, 0)), negative | half);
            assert_int_equal(kind->to(midpoint), negative | (half + half % 2));
            assert_int_equal(kind->to(nextafterf(midpoint, sign * INFINITY)), negative | (half + 1));
        }
        assert_true(kind->from(negative | kind->infinity) == sign * INFINITY);
        assert_int_equal(kind->to(sign * INFINITY), negative | kind->infinity);
        assert_int_equal(kind->to(sign * 3.4028235e38f), negative | kind->infinity);
        for (uint32_t half = kind->infinity + 1; half < 0x8000; half++) assert_true(isnan(kind->from(negative | half)));
        for (int bit = 0; bit < 23; bit++)
            assert_true(isnan(kind->from(kind->to(kq_float_of(negative << 16 | KQ_INFINITY_BITS | 1u << bit)))));
    }
}

static void f16_converts_exactly(void **state) {
    (void)state;
    check_halves(&(half_kind){10, 15, 0x7c00, kq_from_f16, kq_to_f16});
}

static void bf16_converts_exactly(void **state) {
    (void)state;
    check_halves(&(half_kind){7, 127, 0x7f80, kq_from_bf16, kq_to_bf16});
}

/* ---- Functions ---- */

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu(double x) { return x * sigmoid(x); }
static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }
static double exp2_below_zero(double x) { return exp2(-fabs(x)); }
static float softmax_exp2_below_zero(float x) { return kq_softmax_exp2(-fabsf(x)); }

/* Over a million floats from 2^-30 to `limit` in magnitude. */
static void check_relative(const char *name, float (*ours)(float), double (*exact)(double), float limit, double bound) {
    for (uint32_t bits = kq_bits_of(limit); bits > kq_bits_of(0x1p-30f); bits -= 509)
        for (int sign = -1; sign <= 1; sign += 2) {
            const float x = (float)sign * kq_float_of(bits);
            const double error = fabs(ours(x) / exact(x) - 1);
            if (!(error <= bound)) fail_msg("%s(%.9g) is off by %.3g", name, x, error);
        }
}

static void exponentials_are_accurate(void **state) {
    (void)state;
    check_relative("exp", kq_exp, exp, 87, 2e-7);
    check_relative("sigmoid", kq_sigmoid, sigmoid, 87, 4e-7);
    check_relative("silu", kq_silu, silu, 87, 4e-7);
    check_relative("softplus", kq_softplus, softplus, 86, 5e-7);
    check_relative("softmax's exp2", softmax_exp2_below_zero, exp2_below_zero, 125, 4e-6);
    assert_true(kq_exp(0) == 1 && kq_softmax_exp2(-127) == 0);
}

static void exponentials_saturate_and_pass_on_what_is_not_finite(void **state) {
    (void)state;
    assert_true(kq_exp(1e30f) == kq_exp(87) && kq_exp(-INFINITY) == kq_exp(-87) && kq_exp(NAN) == kq_exp(-87));
    assert_true(isnormal(kq_exp(87)) && isnormal(kq_exp(-87)));
    assert_true(kq_sigmoid(1e30f) == 1 && kq_silu(1e30f) == 1e30f && kq_softplus(1e30f) == 1e30f);
    assert_true(fabsf(kq_sigmoid(-1e30f)) < 1e-37f && fabsf(kq_softplus(-1e30f)) < 1e-37f);
    const float bad[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < KQ_COUNT(bad); i++)
        assert_false(kq_is_finite(kq_sigmoid(bad[i])) || kq_is_finite(kq_silu(bad[i])) ||
                     kq_is_finite(kq_softplus(bad[i])));
}

static void sine_and_cosine_are_accurate(void **state) {
    (void)state;
    for (uint64_t step = 0; step < 1 << 20; step++) {
        /* The second phase lies near a quarter turn, where the argument is folded. */
        const uint32_t phases[] = {(uint32_t)(step * 4099), (uint32_t)((step << 30) + step / 4 - (1 << 17))};
        for (size_t i = 0; i < KQ_COUNT(phases); i++) {
            const double angle = phases[i] * (2 * M_PI * 0x1p-32);
            if (!(fabs(kq_sine(phases[i]) - sin(angle)) <= 3e-7 && fabs(kq_cosine(phases[i]) - cos(angle)) <= 3e-7))
                fail_msg("phase 0x%08x", phases[i]);
        }
    }
    assert_true(kq_sine(0) == 0);
}

static void order_keys_sort_as_floats_do(void **state) {
    (void)state;
    const float rising[] = {-INFINITY, -3e38f, -1, -0x1p-149f, 0, 0x1p-149f, 1, 1 + 0x1p-23f, 3e38f, INFINITY, NAN};
    for (size_t i = 1; i < KQ_COUNT(rising); i++) assert_true(kq_order_key(rising[i - 1]) < kq_order_key(rising[i]));
    assert_int_equal(kq_order_key(-0.0f), kq_order_key(0));
    assert_int_equal(kq_order_key(-NAN), kq_order_key(NAN));
}

static void a_nudge_and_a_truncation_round_ties_outward(void **state) {
    (void)state;
    for (int halves = -255; halves <= 255; halves++) {
        const float x = (float)halves / 2, near[] = {nextafterf(x, -INFINITY), x, nextafterf(x, INFINITY)};
        for (size_t i = 0; i < KQ_COUNT(near); i++) assert_true(truncf(kq_nudge_outward(near[i])) == roundf(near[i]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(contraction_is_off),
        cmocka_unit_test(subnormals_are_not_flushed),
        cmocka_unit_test(f16_converts_exactly),
        cmocka_unit_test(bf16_converts_exactly),
        cmocka_unit_test(exponentials_are_accurate),
        cmocka_unit_test(exponentials_saturate_and_pass_on_what_is_not_finite),
        cmocka_unit_test(sine_and_cosine_are_accurate),
        cmocka_unit_test(order_keys_sort_as_floats_do),
        cmocka_unit_test(a_nudge_and_a_truncation_round_ties_outward),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
