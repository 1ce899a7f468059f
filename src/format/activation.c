#include "format/activation.h"

#include <math.h>

static float find_peak(const float *x, int count) {
    float peak = 0;
    for (int i = 0; i < count; i++)
        if (kq_magnitude_bits(x[i]) > kq_magnitude_bits(peak)) peak = x[i];
    return peak;
}

void kq_quantize_wide(const float *x, kq_activation_block *block) {
    const kq_quantizer quantizer = kq_wide_quantizer(find_peak(x, KQ_WIDE_BLOCK));
    for (int i = 0; i < KQ_WIDE_BLOCK; i++)
        block->code[i] = (int8_t)(quantizer.multiplier != 0 ? rintf(x[i] * quantizer.multiplier) : 0);
    block->d = quantizer.d;
    block->sum = 0;
}

void kq_quantize_narrow(const float *x, kq_activation_block *block) {
    const kq_quantizer quantizer = kq_narrow_quantizer(fabsf(find_peak(x, KQ_GROUP)));
    int sum = 0;
    for (int i = 0; i < KQ_GROUP; i++) {
        block->code[i] = (int8_t)(quantizer.multiplier != 0 ? kq_nudge_outward(x[i] * quantizer.multiplier) : 0);
        sum += block->code[i];
    }
    block->d = kq_narrow_factor(quantizer.d);
    block->sum = kq_narrow_factor(quantizer.d * (float)sum);
}
