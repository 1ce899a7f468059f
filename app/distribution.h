/* A row of logits as a probability distribution. These are statistics about results, so libm will do. */
#pragma once

#include "keepquant.h"

typedef struct {
    const float *logits;
    int size;
    kq_token top;   /* the lowest on a tie */
    double log_sum; /* of the exponentials */
} distribution;

distribution distribution_of(const float *logits, int size);

static inline double log_probability(const distribution *over, kq_token token) {
    return over->logits[token] - over->log_sum;
}

/* KL(base || other), in nats. */
double divergence(const distribution *base, const distribution *other);
