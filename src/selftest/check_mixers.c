/* The checks of the ops with memory: attention and the delta rule. */
#include "base/half.h"
#include "base/random.h"
#include "selftest/extremes.h"
#include "selftest/trial.h"

enum { GAP = 8, SMALLEST = 0 };

/* SMALLEST stands for the least size that the kernel takes. 0 if it does not take this one. */
static int head_size_for(const kq_suite *suite, const kq_kernel *kernel, int size) {
    if (size == SMALLEST) size = kernel->size_step ? KQ_ROUND_UP(8, kernel->size_step) : 8;
    return kq_kernel_takes(suite->device, kernel, size) ? size : 0;
}

static kq_port *input(kq_rig *rig, int width) {
    return kq_rig_port(rig, (kq_port){"input", width, .gap = GAP, .input = true});
}

static const kq_value *output(kq_rig *rig, int width) {
    return &kq_rig_port(rig, (kq_port){"output", width, .gap = GAP, .output = true})->value;
}

static void scale_port(const kq_rig *rig, const kq_port *port, float factor) {
    for (size_t i = 0; i < (size_t)rig->pool_tokens * port->width; i++) port->pool[i] *= factor;
}

/* Gives each head of each token one of the first `kinds` kinds of row. */
static void extreme_heads(kq_rig *rig, const kq_port *port, int head_size, int kinds) {
    for (size_t i = 0; i < (size_t)rig->pool_tokens * port->width; i += head_size)
        kq_extreme_row(kq_random(&rig->random) % kinds, port->pool + i, head_size, &rig->random);
}

static void check_batchings(kq_trial *trial) {
    if (trial->suite->device_class > KQ_EMULATOR)
        kq_check_sequences(trial, "whole runs", 1, KQ_SIZES(KQ_TRIAL_TOKENS), false);
    /* These add up to a span, so single tokens fall on both sides of every boundary. */
    kq_check_sequences(trial, "single tokens at the spans' ends", 1, KQ_SIZES(1, 1, 123, 1, 1, 1), false);
    if (trial->suite->device_class == KQ_SIMULATOR && trial->rig.pool_tokens > 100) return;
    kq_check_sequences(trial, "uneven runs in 3 slots", 3, KQ_SIZES(2, 29, 1, 77, 3, 10, 8, 17, 1, 65), false);
    if (kq_sizes_max(trial->lengths) <= 40)
        kq_check_sequences(trial, "single tokens in 8 slots", 8, KQ_SIZES(1), false);
    if (trial->suite->device_class > KQ_EMULATOR || trial->rig.pool_tokens < 100)
        kq_check_sequences(trial, "tentative tokens in 2 slots", 2, KQ_SIZES(4, 2, 9, 1, 70, 3, 24), true);
}

static const int short_sequences[] = {19, 1, 2, 33, 3, 5, 4, 9, 1, 12, 0};

/* ---- Attention ---- */

typedef enum {
    GATED = 1 << 0,
    NORMS = 1 << 1,
    ADJACENT = 1 << 2,
    PARTIAL = 1 << 3, /* RoPE turns a quarter of each head, with a gain */
    BALANCE = 1 << 4,
    SHARP = 1 << 5, /* logits so far apart that most weights vanish */
    EXTREME = 1 << 6,
    NOT_FINITE = 1 << 7,
    NO_ROPE = 1 << 8,
} feature;

typedef struct {
    const char *name;
    int head_size, heads, kv_heads;
    unsigned features;
    const int *lengths;
    kq_device_class needs;
} attention_case;

static const attention_case attention_cases[] = {
    {"", SMALLEST, 2, 2, 0, short_sequences},
    {", gated, norms, partial RoPE", SMALLEST, 4, 2, GATED | NORMS | PARTIAL, KQ_SIZES(140, 7)},
    {", adjacent RoPE, balance", 64, 9, 3, ADJACENT | BALANCE, short_sequences},
    {", adjacent partial RoPE, sharp", 64, 5, 1, ADJACENT | PARTIAL | SHARP, KQ_SIZES(140, 30)},
    {", balance", 64, 14, 2, BALANCE, KQ_SIZES(40, 3)},
    {", extreme", 64, 2, 1, EXTREME, KQ_SIZES(260, 20)},
    {", not finite", 64, 4, 2, NOT_FINITE, KQ_SIZES(40, 9)},
    {", no RoPE, extreme", 64, 1, 1, NO_ROPE | EXTREME, KQ_SIZES(131)},
    {"", 96, 2, 1, 0, KQ_SIZES(131, 5)},
    {", norms, balance", 128, 4, 2, NORMS | BALANCE, KQ_SIZES(129, 257, 9)},
    {", gated", 128, 8, 1, GATED, short_sequences},
    {", gated, norms, extreme", 128, 3, 1, GATED | NORMS | EXTREME, KQ_SIZES(70, 20)},
    {", gated, norms, partial RoPE, balance", 256, 8, 2, GATED | NORMS | PARTIAL | BALANCE, short_sequences},
    {", gated, norms, partial RoPE", 256, 6, 1, GATED | NORMS | PARTIAL, KQ_SIZES(135, 2)},
    {", extreme", 256, 2, 2, EXTREME, KQ_SIZES(135)},
    {"", 64, 16, 1, 0, KQ_SIZES(20, 3)},
    {", 2 groups", SMALLEST, 1, 1, 0, KQ_SIZES(1030), KQ_SIMULATOR},
    {", gated, norms, partial RoPE, balance", 256, 2, 1, GATED | NORMS | PARTIAL | BALANCE, KQ_SIZES(5, 2),
     KQ_SIMULATOR},
    {", adjacent RoPE, sharp", 96, 1, 1, ADJACENT | SHARP, KQ_SIZES(131), KQ_SIMULATOR},
    {", extreme", SMALLEST, 4, 2, EXTREME, KQ_SIZES(30, 4), KQ_SIMULATOR},
    {", not finite", SMALLEST, 4, 2, NOT_FINITE, KQ_SIZES(40, 3), KQ_SIMULATOR},
    {", 3 groups, sharp", 64, 1, 1, SHARP, KQ_SIZES(2180), KQ_PROCESSOR},
    {", 2 groups, norms", 128, 2, 1, NORMS, KQ_SIZES(1100, 130), KQ_ACCELERATOR},
    {", 2 groups, gated, norms, partial RoPE", 256, 4, 1, GATED | NORMS | PARTIAL, KQ_SIZES(1060), KQ_ACCELERATOR},
    {", gated, norms, partial RoPE", 256, 24, 4, GATED | NORMS | PARTIAL, KQ_SIZES(200, 20), KQ_ACCELERATOR},
};

static void fill_attention(kq_rig *rig, unsigned features, kq_port *const inputs[3]) {
    const kq_attention_op *op = &rig->op.attention;
    for (int i = 0; op->rope_steps && i < op->rope_steps->length; i++)
        ((uint32_t *)kq_rig_elements(rig, op->rope_steps))[i] = (uint32_t)kq_random(&rig->random) >> (2 + i % 24);
    for (int i = 0; op->balance && i < op->balance->length; i++)
        kq_rig_elements(rig, op->balance)[i] = (float)(1 << kq_random(&rig->random) % 7) / 8;
    for (int i = 0; features & NOT_FINITE && i < 9; i++)
        kq_extreme_row(KQ_ROW_HUGE + i / 3, kq_port_token(inputs[i % 3], 5 * i), op->head_size, &rig->random);
    if (features & SHARP) scale_port(rig, inputs[0], 40);
    if (!(features & EXTREME)) return;
    extreme_heads(rig, inputs[0], op->head_size, KQ_MODERATE_ROWS);
    extreme_heads(rig, inputs[1], op->head_size, KQ_MODERATE_ROWS);
    extreme_heads(rig, inputs[2], op->head_size, KQ_ROW_HUGE);
}

static void check_attention_case(kq_suite *suite, const kq_kernel *kernel, const attention_case *with, int size) {
    const unsigned features = with->features;
    const int tokens = kq_sizes_sum(with->lengths);
    kq_trial trial;
    kq_trial_begin(&trial, suite, kernel, tokens, KQ_MIN(tokens, KQ_TRIAL_TOKENS), "%d on %d heads of %d, depth %d%s",
                   with->heads, with->kv_heads, size, kq_sizes_max(with->lengths), with->name);
    trial.lengths = with->lengths;
    kq_rig *rig = &trial.rig;
    kq_port *inputs[3];
    inputs[0] = input(rig, with->heads * size * (features & GATED ? 2 : 1));
    inputs[1] = input(rig, with->kv_heads * size);
    inputs[2] = input(rig, with->kv_heads * size);
    kq_attention_op *op = &rig->op.attention;
    *op = (kq_attention_op){.query = &inputs[0]->value,
                            .key = &inputs[1]->value,
                            .value = &inputs[2]->value,
                            .output = output(rig, with->heads * size),
                            .heads = with->heads,
                            .kv_heads = with->kv_heads,
                            .head_size = size,
                            .gated = features & GATED,
                            .epsilon = 1e-6f,
                            .rope_adjacent = features & ADJACENT,
                            .rope_gain = features & PARTIAL ? 1.125f : 1,
                            .scale = 1 / __builtin_sqrtf((float)size),
                            .byte_cache = kernel->byte_cache};
    if (!(features & NO_ROPE)) op->rope_steps = kq_rig_vector(rig, features & PARTIAL ? size / 8 : size / 2, 0, 0);
    if (features & BALANCE) op->balance = kq_rig_vector(rig, with->kv_heads * size, 1, 0);
    if (features & NORMS) {
        op->query_norm = kq_rig_vector(rig, size, 1.5f, 1);
        op->key_norm = kq_rig_vector(rig, size, 1, 0.5f);
    }
    if (rig->status == KQ_OK) fill_attention(rig, features, inputs);
    check_batchings(&trial);
    kq_trial_end(&trial);
}

void kq_check_attention(kq_suite *suite, const kq_kernel *kernel) {
    for (const attention_case *with = attention_cases; with < attention_cases + KQ_COUNT(attention_cases); with++) {
        const int size = head_size_for(suite, kernel, with->head_size);
        if (size && suite->device_class >= with->needs) check_attention_case(suite, kernel, with, size);
    }
}

/* ---- The delta rule ---- */

typedef struct {
    const char *name;
    int head_size, key_heads, value_heads;
    float decay_rate; /* the heads' rates run from 0 to twice this */
    const int *lengths;
    bool extreme;
    kq_device_class needs;
} delta_case;

static const delta_case delta_cases[] = {
    {"", SMALLEST, 2, 2, -0.5f, short_sequences, .needs = KQ_SIMULATOR},
    {", extreme, strong decay", 40, 1, 2, -30, KQ_SIZES(27, 3), true, KQ_SIMULATOR},
    {"", 128, 1, 2, -0.5f, KQ_SIZES(5, 2), .needs = KQ_SIMULATOR},
    {", weak decay", SMALLEST, 2, 6, -0.002f, KQ_SIZES(300, 7)},
    {", strong decay", 64, 2, 4, -40, short_sequences},
    {", extreme", 64, 1, 2, -8, KQ_SIZES(70, 9), true},
    {"", 128, 2, 4, -0.5f, short_sequences},
    {", weak decay", 128, 1, 3, -0.01f, KQ_SIZES(131, 2), .needs = KQ_PROCESSOR},
    {", extreme, strong decay", 128, 1, 1, -30, KQ_SIZES(40, 3), true},
    {"", 256, 1, 1, -0.5f, KQ_SIZES(18, 2)},
    {"", 128, 16, 48, -0.5f, KQ_SIZES(35, 2), .needs = KQ_ACCELERATOR},
    {", weak decay", 128, 1, 2, -0.01f, KQ_SIZES(600), .needs = KQ_ACCELERATOR},
};

static void check_delta_case(kq_suite *suite, const kq_kernel *kernel, const delta_case *with, int size) {
    const int tokens = kq_sizes_sum(with->lengths), heads = with->value_heads;
    const int channels = (2 * with->key_heads + heads) * size;
    kq_trial trial;
    kq_trial_begin(&trial, suite, kernel, tokens, KQ_MIN(tokens, KQ_TRIAL_TOKENS), "%d on %d heads of %d, depth %d%s",
                   heads, with->key_heads, size, kq_sizes_max(with->lengths), with->name);
    trial.lengths = with->lengths;
    kq_rig *rig = &trial.rig;
    if (kernel->inexact) trial.tolerance = 1e-5f;
    const kq_port *qkv = input(rig, channels);
    const kq_port *gate = input(rig, heads * size);
    const kq_port *alpha = input(rig, heads);
    const kq_port *beta = input(rig, heads);
    kq_delta_op *op = &rig->op.delta;
    *op = (kq_delta_op){&qkv->value,     &gate->value, &alpha->value, &beta->value,    output(rig, heads * size),
                        with->key_heads, heads,        size,          .epsilon = 1e-6f};
    op->filter = kq_rig_vector(rig, channels * KQ_CONV_TAPS, 0, 0.75f);
    op->decay_rate = kq_rig_vector(rig, heads, with->decay_rate, with->decay_rate);
    op->alpha_bias = kq_rig_vector(rig, heads, 0, 1);
    op->norm = kq_rig_vector(rig, size, 1, 0.5f);
    if (with->extreme && rig->status == KQ_OK) {
        extreme_heads(rig, qkv, size, KQ_MODERATE_ROWS);
        extreme_heads(rig, gate, size, KQ_MODERATE_ROWS);
        scale_port(rig, alpha, 60);
        scale_port(rig, beta, 60);
        /* A stretch with no input, over which the state decays to nothing. */
        for (float *x = kq_port_token(qkv, 10); x < kq_port_token(qkv, 25); x++) *x = 0;
        /* A NaN at the end of the first sequence, which the next one in its slot must not inherit. */
        kq_extreme_row(KQ_ROW_NAN, kq_port_token(qkv, with->lengths[0] - 2), channels, &rig->random);
    }
    check_batchings(&trial);
    kq_trial_end(&trial);
}

void kq_check_delta(kq_suite *suite, const kq_kernel *kernel) {
    for (const delta_case *with = delta_cases; with < delta_cases + KQ_COUNT(delta_cases); with++) {
        const int size = head_size_for(suite, kernel, with->head_size);
        if (size && suite->device_class >= with->needs) check_delta_case(suite, kernel, with, size);
    }
}
