/* The checks of attention. */
#include "base/random.h"
#include "selftest/mixers.h"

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
    {"", KQ_SMALLEST_HEAD, 2, 2, 0, kq_short_sequences},
    {", gated, norms, partial RoPE", KQ_SMALLEST_HEAD, 4, 2, GATED | NORMS | PARTIAL, KQ_SIZES(140, 7)},
    {", adjacent RoPE, balance", 64, 9, 3, ADJACENT | BALANCE, kq_short_sequences},
    {", adjacent partial RoPE, sharp", 64, 5, 1, ADJACENT | PARTIAL | SHARP, KQ_SIZES(140, 30)},
    {", balance", 64, 14, 2, BALANCE, KQ_SIZES(40, 3)},
    {", extreme", 64, 2, 1, EXTREME, KQ_SIZES(260, 20)},
    {", not finite", 64, 4, 2, NOT_FINITE, KQ_SIZES(40, 9)},
    {", no RoPE, extreme", 64, 1, 1, NO_ROPE | EXTREME, KQ_SIZES(131)},
    {"", 96, 2, 1, 0, KQ_SIZES(131, 5)},
    {", norms, balance", 128, 4, 2, NORMS | BALANCE, KQ_SIZES(129, 257, 9)},
    {", gated", 128, 8, 1, GATED, kq_short_sequences},
    {", gated, norms, extreme", 128, 3, 1, GATED | NORMS | EXTREME, KQ_SIZES(70, 20)},
    {", gated, norms, partial RoPE, balance", 256, 8, 2, GATED | NORMS | PARTIAL | BALANCE, kq_short_sequences},
    {", gated, norms, partial RoPE", 256, 6, 1, GATED | NORMS | PARTIAL, KQ_SIZES(135, 2)},
    {", extreme", 256, 2, 2, EXTREME, KQ_SIZES(135)},
    {"", 64, 16, 1, 0, KQ_SIZES(20, 3)},
    {", 2 groups", KQ_SMALLEST_HEAD, 1, 1, 0, KQ_SIZES(1030), KQ_SIMULATOR},
    {", gated, norms, partial RoPE, balance", 256, 2, 1, GATED | NORMS | PARTIAL | BALANCE, KQ_SIZES(5, 2),
     KQ_SIMULATOR},
    {", adjacent RoPE, sharp", 96, 1, 1, ADJACENT | SHARP, KQ_SIZES(131), KQ_SIMULATOR},
    {", extreme", KQ_SMALLEST_HEAD, 4, 2, EXTREME, KQ_SIZES(30, 4), KQ_SIMULATOR},
    {", not finite", KQ_SMALLEST_HEAD, 4, 2, NOT_FINITE, KQ_SIZES(40, 3), KQ_SIMULATOR},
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
    if (features & SHARP) kq_scale_port(rig, inputs[0], 40);
    if (!(features & EXTREME)) return;
    kq_extreme_heads(rig, inputs[0], op->head_size, KQ_MODERATE_ROWS);
    kq_extreme_heads(rig, inputs[1], op->head_size, KQ_MODERATE_ROWS);
    kq_extreme_heads(rig, inputs[2], op->head_size, KQ_ROW_HUGE);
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
    inputs[0] = kq_mixer_input(rig, with->heads * size * (features & GATED ? 2 : 1));
    inputs[1] = kq_mixer_input(rig, with->kv_heads * size);
    inputs[2] = kq_mixer_input(rig, with->kv_heads * size);
    kq_attention_op *op = &rig->op.attention;
    *op = (kq_attention_op){.query = &inputs[0]->value,
                            .key = &inputs[1]->value,
                            .value = &inputs[2]->value,
                            .output = kq_mixer_output(rig, with->heads * size),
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
    kq_check_batchings(&trial);
    kq_trial_end(&trial);
}

void kq_check_attention(kq_suite *suite, const kq_kernel *kernel) {
    for (const attention_case *with = attention_cases; with < attention_cases + KQ_COUNT(attention_cases); with++) {
        const int size = kq_mixer_head_size(suite, kernel, with->head_size);
        if (size && suite->device_class >= with->needs) check_attention_case(suite, kernel, with, size);
    }
}
