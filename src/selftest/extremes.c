/* Extreme activations and weights. */
#include "selftest/extremes.h"

#include "base/half.h"
#include "base/random.h"
#include "format/activation.h"
#include "format/element.h"

static float power_of_two(int exponent) { return kq_float_of((uint32_t)(exponent + 127) << 23); }

/* `x` is uniform in [-1, 1), and `place` is one chosen index. */
static float extreme_element(kq_row_kind kind, int index, int place, float x) {
    switch (kind) {
    case KQ_ROW_ZERO: return 0;
    case KQ_ROW_HIGHEST: return 127;
    case KQ_ROW_LOWEST: return -127;
    case KQ_ROW_BOTH_SIGNS: return x < -0.75f ? -3 : x > 0.75f ? 3 : x;
    case KQ_ROW_HALFWAY: return index % KQ_GROUP == 5 ? 127 : (float)(int)(x * 126) + 0.5f;
    case KQ_ROW_ONE_TINY: return index ? 0 : 1e-37f;
    case KQ_ROW_SUBNORMAL: return index % 8 ? 0 : x * 1e-39f; /* sparse, since they are slow */
    case KQ_ROW_OUTLIERS: return index % 61 == place % 61 ? x * 100 : x / 16;
    case KQ_ROW_ZERO_BLOCKS: return index / KQ_WIDE_BLOCK % 2 || index / KQ_GROUP % 3 == 1 ? x * 0 : x;
    case KQ_ROW_SMALL: return x * power_of_two(-((index / KQ_GROUP * 7 + place) % 40));
    case KQ_ROW_THRESHOLD: return KQ_TINY * (index % KQ_GROUP ? x / 2 : index / KQ_WIDE_BLOCK % 2 ? 1 - 0x1p-24f : 1);
    case KQ_ROW_SUM_PAST_F16: return 4064;
    case KQ_ROW_SCALE_PAST_F16: return x * 127 * 0x1p18f;
    case KQ_ROW_HUGE: return x * 1e30f;
    case KQ_ROW_INFINITY: return index == place ? __builtin_copysignf(__builtin_inff(), x) : x;
    case KQ_ROW_NAN: return index == place ? kq_float_of(KQ_NAN_BITS) : x;
    default: return x;
    }
}

void kq_extreme_row(kq_row_kind kind, float *row, int width, uint64_t *random) {
    const int place = (int)(kq_random(random) % width);
    for (int i = 0; i < width; i++) row[i] = extreme_element(kind, i, place, kq_random_signed(random));
}

static void extreme_floats(kq_element element, uint8_t *row, int columns, float size, uint64_t *random) {
    for (size_t i = 0; i < (size_t)columns; i++) {
        const float x = size * kq_random_signed(random);
        kq_store_element(element, row, i, element == KQ_F16 ? KQ_MAX(KQ_MIN(x, 65504), -65504) : x);
    }
}

void kq_extreme_blocks(const kq_format *format, uint8_t *blocks, int columns, int rows, uint64_t *random) {
    /* Their lengths have no common divisor, so the rows go through every pair. */
    static const uint8_t bytes[] = {0xff, 0x00, 0x80, 0x7f, 0x88, 0x77, 0xaa, 0x55};
    static const float factors[] = {1, 65504, 0x1p-24f, -65504, 0, -0x1p-14f, 0x1p-3f};
    const size_t row_bytes = kq_row_bytes(format, columns), block_bytes = format->type.block_bytes;
    for (size_t r = 0; r < (size_t)rows; r++) {
        uint8_t *row = blocks + r * row_bytes;
        const float d = factors[r % KQ_COUNT(factors)], dmin = factors[r / 2 % KQ_COUNT(factors)];
        if (format->family == KQ_FAMILY_FLOAT) {
            extreme_floats(format->element, row, columns, r == 8 ? 1e-39f : r == 9 ? 1e38f : d, random);
            continue;
        }
        /* Further rows mix the bytes, so that the highest codes meet the lowest scales too. After those the bytes make
         * the factors as well, which then overflow, underflow or are NaN. */
        const size_t pass = r / (KQ_COUNT(bytes) * KQ_COUNT(factors));
        const bool mixed = pass == 1;
        for (size_t i = 0; i < row_bytes; i++) row[i] = bytes[(mixed ? kq_random(random) : r) % KQ_COUNT(bytes)];
        for (size_t i = 0; i < row_bytes && pass < 2; i += block_bytes) kq_set_factors(format, row + i, d, dmin);
    }
}
