#include "distribution.h"

#include <math.h>

distribution distribution_of(const float *logits, int size) {
    kq_token top = 0;
    for (int i = 1; i < size; i++)
        if (logits[i] > logits[top]) top = i;
    double sum = 0;
    for (int i = 0; i < size; i++) sum += exp((double)logits[i] - logits[top]);
    return (distribution){logits, size, top, logits[top] + log(sum)};
}

double divergence(const distribution *base, const distribution *other) {
    double sum = 0;
    for (int i = 0; i < base->size; i++) {
        const double log_base = log_probability(base, i);
        sum += exp(log_base) * (log_base - log_probability(other, i));
    }
    return sum;
}
