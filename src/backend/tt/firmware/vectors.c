/* Short vectors of floats on the scalar core. */
#include "backend/tt/firmware/firmware.h"

BUFFER float scratch[KQ_TT_UNIT];

float tree_sum(float *x, int count) {
    for (int width = 1; width < count; width *= 2)
        for (int i = 0; i + width < count; i += 2 * width) x[i] += x[i + width];
    return x[0];
}

float sum_of_squares(const float *x, int count) {
    for (int i = 0; i < count; i++) scratch[i] = x[i] * x[i];
    return tree_sum(scratch, count);
}

void apply_norm(float *x, int count, float factor, kq_tt_address weight) {
    load(scratch, weight, count * sizeof *scratch);
    for (int i = 0; i < count; i++) x[i] = x[i] * factor * scratch[i];
}

void rms_norm(float *x, int count, kq_tt_address weight, float epsilon) {
    apply_norm(x, count, kq_rms_factor(sum_of_squares(x, count), count, epsilon), weight);
}

void load_elements(float *to, kq_element element, kq_tt_address row, int first, int count) {
    const size_t size = element == KQ_F32 ? 4 : 2;
    const uint16_t *halves = (const uint16_t *)scratch;
    load(element == KQ_F32 ? to : scratch, row + (uint64_t)first * size, count * size);
    for (int i = 0; element != KQ_F32 && i < count; i++)
        to[i] = element == KQ_F16 ? kq_from_f16(halves[i]) : kq_from_bf16(halves[i]);
}
