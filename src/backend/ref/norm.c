/* The order of every sum of squares. */
#include "backend/ref/ref.h"
#include "base/exact.h"

static float tree(const float *x, int count, bool square) {
    if (count == 1) return square ? x[0] * x[0] : x[0];
    int half = 1;
    while (2 * half < count) half *= 2;
    return tree(x, half, square) + tree(x + half, count - half, square);
}

float kq_ref_tree_sum(const float *x, int count) { return tree(x, count, false); }

float kq_ref_sum_of_squares(const float *x, int count) { return tree(x, count, true); }

void kq_ref_rms_norm(float *x, int count, const kq_vector *weight, float epsilon) {
    const float factor = kq_rms_factor(kq_ref_sum_of_squares(x, count), count, epsilon);
    for (int i = 0; i < count; i++) x[i] = x[i] * factor * ((const float *)weight->data)[i];
}
