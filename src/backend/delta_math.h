/* The scalar steps of the gated delta rule. ref/delta.c puts them together.
 *
 * A head's state is gain * S. Decay changes only the gain, which saves a multiplication for each element and token.
 * When the gain gets small it is folded into S, and that is when elements on their way to subnormal become zero. */
#pragma once

#include "base/exact.h"

enum {
    KQ_DELTA_CHAINS = 8, /* a dot over key channels is this many fma chains, which end in the pairwise tree */
    KQ_DELTA_RUN = 4,    /* channel c is in chain c / KQ_DELTA_RUN mod KQ_DELTA_CHAINS */
    KQ_MAX_DELTA_HEAD_SIZE = 256,
};

#define KQ_LEAST_GAIN 0x1p-64f
#define KQ_LEAST_DECAY 0x1p-40f

/* From the oldest input to the current one, with their taps. */
KQ_INLINE kq_float_lane kq_convolve(const kq_float_lane input[4], const kq_float_lane tap[4]) {
    return kq_silu(kq_fma(input[3], tap[3], kq_fma(input[2], tap[2], kq_fma(input[1], tap[1], input[0] * tap[0]))));
}

KQ_INLINE float kq_l2_factor(float squares, float epsilon) { return kq_inverse_root(squares + epsilon); }

/* At least KQ_LEAST_DECAY, so that its product with a gain is a normal number. A NaN in alpha stays one. */
KQ_INLINE kq_float_lane kq_decay(kq_float_lane alpha, kq_float_lane bias, kq_float_lane rate) {
    const kq_float_lane exponent = rate * kq_softplus(alpha + bias);
    return kq_max(kq_exp(exponent), KQ_SPLAT(KQ_LEAST_DECAY)) + exponent * 0.0f;
}

/* An element of S times a gain below KQ_LEAST_GAIN. Adding and taking away 2^-60 rounds it to a multiple of 2^-84. */
KQ_INLINE kq_float_lane kq_fold_gain(kq_float_lane element, float gain) {
    return kq_fma(element, KQ_SPLAT(gain), KQ_SPLAT(0x1p-60f)) - 0x1p-60f;
}

/* What a row of S gains, times the key. `recalled` is that row's dot with the key, and `rate` is beta / gain. */
KQ_INLINE kq_float_lane kq_delta_step(kq_float_lane value, kq_float_lane recalled, float gain, float rate) {
    return kq_fma(recalled, KQ_SPLAT(-gain), value) * rate;
}
