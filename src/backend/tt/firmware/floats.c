/* IEEE 754 arithmetic, rounded to nearest even, under the names that the compiler calls.
 *
 * The core's float unit has no division or root, treats subnormals as zero, and keeps only part of a product when it
 * adds to it. So the rest of the firmware is compiled without it. These functions use it where the exponents show that
 * its result is the right one, and integers elsewhere. */
#include "base/half.h"

#define SIGN 0x80000000u
#define ONE 0x3f800000u

#ifdef __riscv
#define EXPORTED(name) name
static inline float unit_add(float a, float b) { return a + b; }
static inline float unit_multiply(float a, float b) { return a * b; }
static inline float unit_multiply_add(float a, float b, float c) {
    __asm__("fmadd.s %0, %1, %2, %3" : "=f"(a) : "f"(a), "f"(b), "f"(c));
    return a;
}
#endif /* A test on the host brings its own. */

static inline int exponent_of(float x) { return (int)(kq_bits_of(x) >> 23 & 255); }
static inline bool is_nan(float x) { return kq_magnitude_bits(x) > KQ_INFINITY_BITS; }

/* magnitude * 2^exponent */
typedef struct {
    uint64_t magnitude;
    int exponent;
} number;

/* Of a finite x other than zero, with the leading one at bit 23. */
static inline number unpack(float x) {
    const uint32_t fraction = kq_bits_of(x) & 0x7fffff;
    if (exponent_of(x)) return (number){fraction | 0x800000, exponent_of(x) - 150};
    const int shift = __builtin_clz(fraction) - 8;
    return (number){fraction << shift, -149 - shift};
}

/* The lowest bit of the result says whether anything was lost. */
static inline uint64_t shift_right(uint64_t x, int count) {
    if (count > 63) return x != 0;
    return x >> count | (x >> count << count != x);
}

static float round_to_float(uint32_t sign, number x) {
    const int top = 63 - __builtin_clzll(x.magnitude), biased = x.exponent + top + 127;
    if (biased > 254) return kq_float_of(sign | KQ_INFINITY_BITS);
    const int shift = top - 25 + KQ_MAX(1 - biased, 0); /* two bits more than are kept */
    const uint32_t bits = (uint32_t)(shift > 0 ? shift_right(x.magnitude, shift) : x.magnitude << -shift);
    return kq_float_of(sign | (((uint32_t)KQ_MAX(biased - 1, 0) << 23) + ((bits + 1 + (bits >> 2 & 1)) >> 2)));
}

static __attribute__((noinline)) float exact_multiply_add(float a, float b, float c) {
    uint32_t sign = (kq_bits_of(a) ^ kq_bits_of(b)) & SIGN;
    const uint32_t addend_sign = kq_bits_of(c) & SIGN;
    const bool zero = !kq_magnitude_bits(a) || !kq_magnitude_bits(b);
    if (!kq_is_finite(a) || !kq_is_finite(b)) {
        const bool undefined = zero || (!kq_is_finite(c) && sign != addend_sign);
        return kq_float_of(undefined || is_nan(a) || is_nan(b) || is_nan(c) ? KQ_NAN_BITS : sign | KQ_INFINITY_BITS);
    }
    if (!kq_is_finite(c)) return c;
    if (zero) return kq_magnitude_bits(c) ? c : kq_float_of(sign & addend_sign);

    const number x = unpack(a), y = unpack(b);
    number sum = {x.magnitude * y.magnitude << 14, x.exponent + y.exponent - 14};
    if (!kq_magnitude_bits(c)) return round_to_float(sign, sum);
    const number z = unpack(c);
    uint64_t addend = z.magnitude << 37;
    const int excess = z.exponent - 37 - sum.exponent;
    if (excess > 0) sum = (number){shift_right(sum.magnitude, excess), sum.exponent + excess};
    else addend = shift_right(addend, -excess);
    if (sign == addend_sign) {
        sum.magnitude += addend;
    } else if (sum.magnitude >= addend) {
        sum.magnitude -= addend;
    } else {
        sum.magnitude = addend - sum.magnitude;
        sign = addend_sign;
    }
    return sum.magnitude ? round_to_float(sign, sum) : 0;
}

/* From here up, a subnormal that was dropped on the way would not have changed a sum. */
enum { LEAST_SUM_EXPONENT = 28 };
static inline bool is_between(int exponent, int least) { return (unsigned)(exponent - least) < 255u - least; }

float EXPORTED(__addsf3)(float a, float b) {
    const float sum = unit_add(a, b);
    return is_between(exponent_of(sum), LEAST_SUM_EXPONENT) ? sum : exact_multiply_add(a, kq_float_of(ONE), b);
}

float EXPORTED(__subsf3)(float a, float b) { return EXPORTED(__addsf3)(a, kq_float_of(kq_bits_of(b) ^ SIGN)); }

float EXPORTED(__mulsf3)(float a, float b) {
    const float product = unit_multiply(a, b);
    return is_between(exponent_of(product), 2) ? product : exact_multiply_add(a, b, kq_float_of(SIGN));
}

/* The unit keeps three more bits of the product, the last of them sticky. That is enough if the addend is not shifted
 * and at most one bit cancels. */
float EXPORTED(fmaf)(float a, float b, float c) {
    const float result = unit_multiply_add(a, b, c);
    const int addend = exponent_of(c);
    if (exponent_of(a) && exponent_of(b) && addend > LEAST_SUM_EXPONENT &&
        exponent_of(a) + exponent_of(b) - 127 <= addend && is_between(exponent_of(result), addend - 1))
        return result;
    return exact_multiply_add(a, b, c);
}

float EXPORTED(__divsf3)(float a, float b) {
    const uint32_t sign = (kq_bits_of(a) ^ kq_bits_of(b)) & SIGN, top = kq_magnitude_bits(a);
    const uint32_t bottom = kq_magnitude_bits(b);
    if (is_nan(a) || is_nan(b) || (top == bottom && (!top || top == KQ_INFINITY_BITS))) return kq_float_of(KQ_NAN_BITS);
    if (top == KQ_INFINITY_BITS || !bottom) return kq_float_of(sign | KQ_INFINITY_BITS);
    if (bottom == KQ_INFINITY_BITS || !top) return kq_float_of(sign);
    const number x = unpack(a), y = unpack(b);
    uint32_t quotient = 0, rest = (uint32_t)x.magnitude;
    for (int i = 0; i < 4; i++) {
        quotient = (quotient << 7) + (rest << 7) / (uint32_t)y.magnitude;
        rest = (rest << 7) % (uint32_t)y.magnitude;
    }
    return round_to_float(sign, (number){quotient | (rest != 0), x.exponent - y.exponent - 28});
}

float EXPORTED(sqrtf)(float a) {
    if (!kq_magnitude_bits(a) || kq_bits_of(a) == KQ_INFINITY_BITS) return a;
    if (kq_bits_of(a) > KQ_INFINITY_BITS) return kq_float_of(KQ_NAN_BITS);
    const number x = unpack(a);
    const int shift = 30 + (x.exponent & 1);
    const uint64_t square = x.magnitude << shift;
    uint32_t root = 0;
    for (uint32_t bit = 1 << 27; bit; bit >>= 1)
        if ((uint64_t)(root | bit) * (root | bit) <= square) root |= bit;
    return round_to_float(0, (number){root | ((uint64_t)root * root != square), (x.exponent - shift) / 2});
}

/* -1, 0 or 1. */
static inline int compare(float a, float b, int unordered) {
    if (is_nan(a) || is_nan(b)) return unordered;
    const int32_t x = kq_bits_of(a) & SIGN ? -(int32_t)kq_magnitude_bits(a) : (int32_t)kq_bits_of(a);
    const int32_t y = kq_bits_of(b) & SIGN ? -(int32_t)kq_magnitude_bits(b) : (int32_t)kq_bits_of(b);
    return (x > y) - (x < y);
}

int EXPORTED(__eqsf2)(float a, float b) { return compare(a, b, 1); }
int EXPORTED(__nesf2)(float a, float b) { return compare(a, b, 1); }
int EXPORTED(__ltsf2)(float a, float b) { return compare(a, b, 1); }
int EXPORTED(__lesf2)(float a, float b) { return compare(a, b, 1); }
int EXPORTED(__gtsf2)(float a, float b) { return compare(a, b, -1); }
int EXPORTED(__gesf2)(float a, float b) { return compare(a, b, -1); }

float EXPORTED(__floatsisf)(int32_t x) { return (float)x; }
float EXPORTED(__floatunsisf)(uint32_t x) { return (float)x; }

/* For x below 2^31. */
int32_t EXPORTED(__fixsfsi)(float x) {
    if (exponent_of(x) < 127) return 0;
    const uint32_t magnitude = (kq_bits_of(x) << 8 | SIGN) >> ((158 - exponent_of(x)) & 31);
    return (int32_t)(kq_bits_of(x) & SIGN ? -magnitude : magnitude);
}

float EXPORTED(rintf)(float x) {
    if (exponent_of(x) >= 150) return x;
    const float whole = unit_add(unit_add(kq_float_of(kq_magnitude_bits(x)), 0x1p23f), -0x1p23f);
    return kq_float_of(kq_bits_of(whole) | (kq_bits_of(x) & SIGN));
}

float EXPORTED(ceilf)(float x) {
    const float nearest = EXPORTED(rintf)(x);
    if (compare(nearest, x, 0) >= 0) return nearest;
    return kq_float_of(kq_bits_of(unit_add(nearest, 1)) | (kq_bits_of(x) & SIGN));
}
