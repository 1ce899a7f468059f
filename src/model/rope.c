#include "model/rope.h"

#include <math.h>
#include <stdlib.h>

#include "base/series.h"

typedef struct {
    double log_base;
    double factor;              /* positions are divided by it */
    double ramp_low, ramp_high; /* YaRN: pairs up to the first escape the factor, and pairs from the second take it */
    const kq_vector *divisors;
} rope_recipe;

static kq_status derive_steps(const void *recipe, int pairs, void *elements) {
    const rope_recipe *rope = recipe;
    uint32_t *steps = elements;
    void *divisors;
    KQ_TRY(kq_vector_elements(rope->divisors, &divisors));
    kq_status status = KQ_OK;
    for (int i = 0; i < pairs && !status; i++) {
        const double ramp = (i - rope->ramp_low) / KQ_MAX(rope->ramp_high - rope->ramp_low, 0.001);
        const double scaled = KQ_MIN(KQ_MAX(ramp, 0), 1);
        double turns =
            kq_exponential(-rope->log_base * i / pairs) * (scaled / rope->factor + (1 - scaled)) / (2 * M_PI);
        if (divisors) turns /= ((const float *)divisors)[i];
        if (isfinite(turns)) steps[i] = (uint32_t)(uint64_t)((turns - floor(turns)) * 0x1p32 + 0.5);
        else
            status = kq_fail(KQ_ERROR_FORMAT, "rope_freqs.weight or the RoPE keys give pair %d no finite frequency", i);
    }
    free(divisors);
    return status;
}

/* The pair, as a real number, that turns this many times over the original context. */
static double pair_that_turns(kq_net *net, const rope_recipe *rope, int pairs, double turns) {
    const int context = kq_net_size(net, "rope.scaling.original_context_length", net->trained_context);
    return pairs * kq_logarithm(context / (2 * M_PI * turns)) / rope->log_base;
}

/* Writers put 0 for "not set". */
static double setting(kq_net *net, const char *key, double fallback) {
    const double value = kq_net_real(net, key, fallback);
    return value > 0 ? value : fallback;
}

/* The divisors are one tensor for all layers. */
static const kq_vector *divisors_of(kq_net *net, int pairs) {
    if (net->rope_divisors && net->rope_divisors->length == pairs) return net->rope_divisors;
    kq_net outside = *net;
    outside.layer = KQ_NO_LAYER;
    return net->rope_divisors = kq_net_optional(&outside, "rope_freqs.weight", kq_whole(pairs));
}

const kq_vector *kq_rope(kq_net *net, int head_size, float *gain) {
    const int rotated = kq_net_size(net, "rope.dimension_count", head_size), pairs = rotated / 2;
    if (rotated % 2 || rotated > head_size)
        kq_net_fail(net, KQ_ERROR_FORMAT, "RoPE covers %d elements, which must be even and at most the head size, %d",
                    rotated, head_size);
    const double base = setting(net, "rope.freq_base", 10000);
    if (base <= 1) kq_net_fail(net, KQ_ERROR_FORMAT, "%s.rope.freq_base must be above 1", net->architecture);

    rope_recipe rope = {kq_logarithm(base), .ramp_low = -2, .ramp_high = -1, .divisors = divisors_of(net, pairs)};
    rope.factor = setting(net, "rope.scaling.factor", setting(net, "rope.scale_linear", 1));
    double amplitude = setting(net, "rope.scaling.attn_factor", 1);
    const kq_string scaling = kq_net_string(net, "rope.scaling.type", "linear");
    if (kq_string_is(scaling, "yarn")) {
        const double low = floor(pair_that_turns(net, &rope, pairs, setting(net, "rope.scaling.yarn_beta_fast", 32)));
        const double high = ceil(pair_that_turns(net, &rope, pairs, setting(net, "rope.scaling.yarn_beta_slow", 1)));
        rope.ramp_low = KQ_MAX(low, 0);
        rope.ramp_high = KQ_MIN(high, rotated - 1);
        if (rope.factor > 1) amplitude *= 1 + 0.1 * kq_logarithm(rope.factor);
    } else if (kq_string_is(scaling, "none")) {
        rope.factor = 1;
    } else if (!kq_string_is(scaling, "linear")) {
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED, "RoPE scaling '%.*s' is not supported; linear and yarn are",
                    kq_string_shown(scaling), scaling.data);
    }
    *gain = (float)amplitude;
    return kq_program_derived(net->program, "rope_steps", pairs, derive_steps, &rope, sizeof rope);
}
