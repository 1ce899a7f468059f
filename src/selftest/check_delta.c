/* The checks of the delta rule. */
#include "selftest/mixers.h"

typedef struct {
    const char *name;
    int head_size, key_heads, value_heads;
    float decay_rate; /* the heads' rates run from 0 to twice this */
    const int *lengths;
    bool extreme;
    kq_device_class needs;
} delta_case;

static const delta_case delta_cases[] = {
    {"", KQ_SMALLEST_HEAD, 2, 2, -0.5f, kq_short_sequences, .needs = KQ_SIMULATOR},
    {", extreme, strong decay", 40, 1, 2, -30, KQ_SIZES(27, 3), true, KQ_SIMULATOR},
    {"", 128, 1, 2, -0.5f, KQ_SIZES(5, 2), .needs = KQ_SIMULATOR},
    {", weak decay", KQ_SMALLEST_HEAD, 2, 6, -0.002f, KQ_SIZES(300, 7)},
    {", strong decay", 64, 2, 4, -40, kq_short_sequences},
    {", extreme", 64, 1, 2, -8, KQ_SIZES(70, 9), true},
    {"", 128, 2, 4, -0.5f, kq_short_sequences},
    {", weak decay", 128, 1, 3, -0.01f, KQ_SIZES(131, 2), .needs = KQ_PROCESSOR},
    {", extreme, strong decay", 128, 1, 1, -30, KQ_SIZES(40, 3), true},
    {"", 256, 1, 1, -0.5f, KQ_SIZES(18, 2)},
    {"", 128, 16, 48, -0.5f, KQ_SIZES(35, 2), .needs = KQ_ACCELERATOR},
    {", weak decay", 128, 1, 2, -0.01f, KQ_SIZES(600), .needs = KQ_ACCELERATOR},
};

static void check_delta_case(kq_suite *suite, const kq_kernel *kernel, const delta_case *with, int size,
                             bool journals) {
    const int tokens = kq_sizes_sum(with->lengths), heads = with->value_heads;
    const int channels = (2 * with->key_heads + heads) * size;
    kq_trial trial;
    kq_trial_begin(&trial, suite, kernel, tokens, KQ_MIN(tokens, KQ_TRIAL_TOKENS), "%d on %d heads of %d, depth %d%s%s",
                   heads, with->key_heads, size, kq_sizes_max(with->lengths), with->name, journals ? ", journal" : "");
    trial.lengths = with->lengths;
    kq_rig *rig = &trial.rig;
    if (kernel->inexact) trial.tolerance = 1e-5f;
    const kq_port *qkv = kq_mixer_input(rig, channels);
    const kq_port *gate = kq_mixer_input(rig, heads * size);
    const kq_port *alpha = kq_mixer_input(rig, heads);
    const kq_port *beta = kq_mixer_input(rig, heads);
    kq_delta_op *op = &rig->op.delta;
    *op =
        (kq_delta_op){&qkv->value,     &gate->value, &alpha->value, &beta->value,    kq_mixer_output(rig, heads * size),
                      with->key_heads, heads,        size,          .epsilon = 1e-6f};
    op->journals = journals;
    op->filter = kq_rig_vector(rig, channels * KQ_CONV_TAPS, 0, 0.75f);
    op->decay_rate = kq_rig_vector(rig, heads, with->decay_rate, with->decay_rate);
    op->alpha_bias = kq_rig_vector(rig, heads, 0, 1);
    op->norm = kq_rig_vector(rig, size, 1, 0.5f);
    if (with->extreme && rig->status == KQ_OK) {
        kq_extreme_heads(rig, qkv, size, KQ_MODERATE_ROWS);
        kq_extreme_heads(rig, gate, size, KQ_MODERATE_ROWS);
        kq_scale_port(rig, alpha, 60);
        kq_scale_port(rig, beta, 60);
        /* A stretch with no input, over which the state decays to nothing. */
        for (float *x = kq_port_token(qkv, 10); x < kq_port_token(qkv, 25); x++) *x = 0;
        /* A NaN at the end of the first sequence, which the next one in its slot must not inherit. */
        kq_extreme_row(KQ_ROW_NAN, kq_port_token(qkv, with->lengths[0] - 2), channels, &rig->random);
    }
    kq_check_batchings(&trial);
    kq_trial_end(&trial);
}

void kq_check_delta(kq_suite *suite, const kq_kernel *kernel) {
    for (const delta_case *with = delta_cases; with < delta_cases + KQ_COUNT(delta_cases); with++) {
        const int size = kq_mixer_head_size(suite, kernel, with->head_size);
        if (!size || suite->device_class < with->needs) continue;
        check_delta_case(suite, kernel, with, size, false);
        if (suite->device->backend->can_journal) check_delta_case(suite, kernel, with, size, true);
    }
}
