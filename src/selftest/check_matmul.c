/* The checks of a format's products and embedding rows. */
#include <limits.h>
#include <stdio.h>

#include "base/random.h"
#include "program/bind.h"
#include "selftest/extremes.h"
#include "selftest/trial.h"

typedef enum {
    NORM = 1 << 0,
    GATE = 1 << 1,
    BIAS = 1 << 2,
    ADD = 1 << 3,
    MIXED = 1 << 4, /* the gate, or the further products, are in other formats */
    OUTPUTS_ONLY = 1 << 5,
    STRIDES = 1 << 6, /* odd ones, from unaligned pointers, as a caller of kq_matrix_multiply may pass */
    EXTREME = 1 << 7,
    PER_SLOT = 1 << 8,
    BAD_IDS = 1 << 9,
    LAST_EXPERT = 1 << 10, /* the counts are of the tokens that go to the last expert */
} feature;

typedef struct {
    const char *name;
    int rows, columns;
    const int *counts;
    unsigned features;
    int products; /* 0 for 1 */
    int distance; /* if not 0, the further products take the formats from this far on in the table */
    kq_element element;
    int experts, slots;
    int pool;                  /* 0 for DEFAULT_POOL */
    kq_device_class needs;     /* lesser devices leave the case out */
    kq_device_class needs_all; /* lesser devices try it on a sample of the formats */
} matmul_case;

enum { DEFAULT_POOL = 11, OTHER_TOKENS = 5, LAST_EXPERT_TOKENS = 4 };

static const int all_counts[] = {1, 2, 3, 8, 9, 16, 17, 32, 33, 64, 65, 130, 300, 0};
static const int some_counts[] = {1, 3, 8, 17, 65, 0};

#define SAMPLED .needs_all = KQ_PROCESSOR
#define LARGE .needs = KQ_ACCELERATOR
#define LARGE_SAMPLED LARGE, .needs_all = KQ_NO_DEVICE

static const matmul_case cases[] = {
    {"", 37, 512, all_counts, SAMPLED},
    {"", 29, 512, KQ_SIZES(1, 2, 8, 16, 32, 65)},
    {"", 1, 256, KQ_SIZES(1, 9, 65), SAMPLED},
    {"", 256, 1024, KQ_SIZES(1, 4, 64), .pool = 5, SAMPLED},
    {"", 19, 17408, KQ_SIZES(1, 3, 9, 33), .pool = 5, SAMPLED},
    {"", 531, 256, KQ_SIZES(1, 5, 70), .pool = 5, SAMPLED},
    {"", 133, 17408, KQ_SIZES(1, 2, 8, 16, 32, 65, 300), .pool = 3, LARGE},
    {"", 17003, 256, KQ_SIZES(1, 8, 32, 130), .pool = 3, LARGE},
    {", gate, norm", 4501, 1280, KQ_SIZES(1, 8, 32, 512), GATE | NORM, .pool = 3, LARGE_SAMPLED},
    {", extreme", 75, 512, some_counts, EXTREME, .pool = KQ_EXTREME_ROWS, SAMPLED},
    {", extreme", 64, 256, KQ_SIZES(8, 33), EXTREME, .pool = KQ_EXTREME_ROWS},
    {", extreme, norm, gate", 21, 256, some_counts, EXTREME | NORM | GATE, .pool = KQ_EXTREME_ROWS, SAMPLED},
    {", norm", 37, 1280, some_counts, NORM, SAMPLED},
    {", norm", 5, 17408, KQ_SIZES(1, 8, 33), NORM, .pool = 3, .needs_all = KQ_ACCELERATOR},
    {", bias, add", 70, 256, some_counts, BIAS | ADD, SAMPLED},
    {", gate", 133, 256, some_counts, GATE, SAMPLED},
    {", mixed gate, norm, add", 37, 512, some_counts, GATE | MIXED | NORM | ADD, SAMPLED},
    {", 3 products, bias", 37, 256, some_counts, BIAS, .products = 3, SAMPLED},
    {", 4 mixed products, norm", 37, 512, some_counts, MIXED | NORM, .products = 4, SAMPLED},
    {", outputs only, norm", 37, 256, KQ_SIZES(1, 2, 5, 13, 100), OUTPUTS_ONLY | NORM, SAMPLED},
    {", strides", 37, 256, some_counts, STRIDES, SAMPLED},
    {", f16 input, strides", 19, 512, KQ_SIZES(1, 8, 65), STRIDES, .element = KQ_F16, SAMPLED},
    {", bf16 input", 19, 512, KQ_SIZES(1, 8, 65), .element = KQ_BF16, SAMPLED},
    /* A GPU's fastest kernels want rows in pairs. */
    {"", 258, 768, KQ_SIZES(7, 9, 24, 32), .pool = 3},
    {", extreme", 258, 512, KQ_SIZES(8, 130), EXTREME, .pool = KQ_EXTREME_ROWS, SAMPLED},
    {", bias, add", 6310, 1280, KQ_SIZES(8), BIAS | ADD, .pool = 2, LARGE},
    {", gate", 4190, 768, KQ_SIZES(7), GATE, .pool = 2, LARGE},
    {", bias, add", 262, 4352, KQ_SIZES(8, 30), BIAS | ADD, .pool = 3, SAMPLED},
    {", gate, norm", 290, 512, KQ_SIZES(8, 16, 31, 130), GATE | NORM, .pool = 3, SAMPLED},
    {", gate", 432, 3072, KQ_SIZES(8), GATE, .pool = 2, SAMPLED},
    {", mixed gate", 256, 256, KQ_SIZES(9, 130), GATE | MIXED, .pool = 3, SAMPLED},
    {", 4 products, bias", 272, 256, KQ_SIZES(8, 20, 70), BIAS, .products = 4, .pool = 3, SAMPLED},
    {", 3 of 7 experts, gate", 70, 512, KQ_SIZES(3, 17, 50, 130, 400), GATE, .experts = 7, .slots = 3, SAMPLED},
    {", 4 of 5 experts, bad ids", 18, 256, KQ_SIZES(2, 20, 65), BAD_IDS, .experts = 5, .slots = 4, SAMPLED},

    {", 3 of 7 experts", 37, 256, KQ_SIZES(1, 2, 3, 9, 65, 130), .experts = 7, .slots = 3, SAMPLED},
    {", 2 of 3 experts", 13, 256, KQ_SIZES(1, 40), .experts = 3, .slots = 2, .pool = 5},
    {", 3 of 7 experts, gate, norm", 37, 256, some_counts, GATE | NORM, .experts = 7, .slots = 3, SAMPLED},
    {", 2 of 3 experts, mixed gate", 70, 256, some_counts, GATE | MIXED, .experts = 3, .slots = 2, SAMPLED},
    {", 2 of 5 experts, per slot, strides", 37, 512, some_counts, PER_SLOT | STRIDES, .experts = 5, .slots = 2,
     SAMPLED},
    {", 2 of 4 experts", 19, 256, KQ_SIZES(1, 2, 3, 9, 17, 33, 65, 129), LAST_EXPERT, .experts = 4, .slots = 2,
     SAMPLED},
    {", 2 of 4 experts, per slot", 19, 256, KQ_SIZES(1, 2, 3, 9, 17, 33, 65, 129), LAST_EXPERT | PER_SLOT, .experts = 4,
     .slots = 2, .needs_all = KQ_ACCELERATOR},
    {", 4 of 5 experts, bad ids", 19, 256, KQ_SIZES(1, 1, 2, 9, 65), BAD_IDS, .experts = 5, .slots = 4, SAMPLED},
    {", 8 of 300 experts", 5, 256, KQ_SIZES(1, 3, 40), .experts = 300, .slots = 8, .pool = 41, SAMPLED},
    {", 32 of 40 experts, bf16 input", 5, 256, KQ_SIZES(1, 9), .element = KQ_BF16, .experts = 40, .slots = KQ_MAX_SLOTS,
     .needs_all = KQ_ACCELERATOR},
    {", 8 of 64 experts, gate", 192, 512, KQ_SIZES(1, 8, 32, 512), GATE, .experts = 64, .slots = 8, .pool = 19,
     LARGE_SAMPLED},
};

/* A simulator of a whole chip takes these in place of all others. */
static const matmul_case simulator_cases[] = {
    {"", 67, 512, KQ_SIZES(1, 3), .pool = 4},
    {", extreme", 64, 256, KQ_SIZES(KQ_EXTREME_ROWS), EXTREME, .pool = KQ_EXTREME_ROWS},
    {"", 5, 288, KQ_SIZES(2), .pool = 2},
    {"", 5, 384, KQ_SIZES(1), .pool = 1},
    {"", 3, 4352, KQ_SIZES(1), .pool = 1, SAMPLED},
    {"", 200, 256, KQ_SIZES(35), .pool = 5, SAMPLED},
    {", extreme, norm, gate", 9, 512, KQ_SIZES(KQ_EXTREME_ROWS), EXTREME | NORM | GATE, .pool = KQ_EXTREME_ROWS,
     SAMPLED},
    {", mixed gate, norm, add", 37, 768, KQ_SIZES(2), GATE | MIXED | NORM | ADD, SAMPLED},
    {", 4 mixed products, bias", 5, 256, KQ_SIZES(2), MIXED | BIAS, .products = 4, SAMPLED},
    {", outputs only, norm", 5, 256, KQ_SIZES(1, 5), OUTPUTS_ONLY | NORM, SAMPLED},
    {", f16 input, strides, add", 19, 256, KQ_SIZES(3), STRIDES | ADD, .element = KQ_F16, SAMPLED},
    {", bf16 input, norm", 3, 1001, KQ_SIZES(2), NORM, .element = KQ_BF16},
    {", gate, norm", 19, 576, KQ_SIZES(2), GATE | NORM, SAMPLED},
};

/* Each format tries those that are whole blocks. */
static const int tail_columns[] = {1, 7, 32, 33, 96, 100, 128, 288, 576, 640, 768, 1001, 0};

/* The next product kernel in the table, after `kernel`, that takes these columns. With `other_family`, of another
 * family if there is one. */
static const kq_kernel *partner(const kq_device *device, const kq_kernel *kernel, int columns, bool other_family) {
    for (size_t i = 1; i < device->kernel_count; i++) {
        const kq_kernel *other = &device->kernels[(kernel - device->kernels + i) % device->kernel_count];
        if (other->op != KQ_OP_MATMUL || !kq_kernel_takes(device, other, columns)) continue;
        if (!other_family || other->format->family != kernel->format->family) return other;
    }
    return kernel;
}

/* The sample is the first format of each family, and one in eight of the others, which differs from case to case. */
static bool in_sample(const kq_device *device, const kq_kernel *kernel, size_t case_index) {
    size_t earlier = 0;
    for (const kq_kernel *other = device->kernels; other < kernel; other++)
        earlier += other->op == kernel->op && other->format->family == kernel->format->family;
    return !earlier || (earlier + case_index) % 8 == 0;
}

static void route_pool(kq_rig *rig, const kq_port *port, const matmul_case *with) {
    static const int32_t bad_ids[] = {-1, INT_MAX, INT_MIN, 1 << 16};
    const int last = with->experts - 1;
    for (int token = 0; token < rig->pool_tokens; token++) {
        int32_t *ids = (int32_t *)kq_port_token(port, token);
        const int choices = with->features & LAST_EXPERT ? last : with->experts;
        for (int slot = 0; slot < with->slots; slot++) ids[slot] = (int32_t)(kq_random(&rig->random) % choices);
        int32_t *chosen = &ids[token % with->slots];
        if (with->features & LAST_EXPERT) {
            if (token < LAST_EXPERT_TOKENS) *chosen = last;
        } else if (with->features & BAD_IDS) {
            if (token % 2) *chosen = token == 1 ? with->experts : bad_ids[token / 2 % KQ_COUNT(bad_ids)];
        } else if (token % 4 == 1) {
            ids[0] = ids[with->slots - 1] = last;
        }
    }
}

static void add_product(kq_trial *trial, const kq_kernel *kernel, const matmul_case *with, size_t case_index) {
    static const char *const names[KQ_MAX_PRODUCTS] = {"output", "output 1", "output 2", "output 3"};
    static const int further_rows[KQ_MAX_PRODUCTS] = {0, 130, 3, 16};
    kq_rig *rig = &trial->rig;
    const kq_device *device = trial->suite->device;
    const int index = rig->op.matmul.product_count++, rows = index ? further_rows[index] : with->rows;
    const int columns = with->columns, experts = KQ_MAX(with->experts, 1);
    const bool mixed = with->features & MIXED, strides = with->features & STRIDES;
    const int steps = mixed && index ? index + KQ_MAX(with->distance - 1, 0) : 0;
    for (int i = 0; i < steps; i++) kernel = partner(device, kernel, columns, i > 0 && !with->distance);

    kq_product *product = &rig->op.matmul.products[index];
    product->weight = kq_rig_weight(rig, kernel->format, columns, rows, experts);
    if (with->features & GATE) {
        const bool other_family = (kernel - device->kernels + case_index) % 3 == 0;
        const kq_kernel *gate = mixed ? partner(device, kernel, columns, other_family) : kernel;
        product->gate = kq_rig_weight(rig, gate->format, columns, rows, experts);
    }
    if (with->features & BIAS && index != 1) product->bias = kq_rig_vector(rig, rows, 0, 1);
    product->add = with->features & ADD;
    const kq_port output = {names[index], rows,   with->slots,  .gap = strides ? 5 : 0,
                            strides,      KQ_F32, product->add, .output = true};
    product->output = &kq_rig_port(rig, output)->value;
}

/* Batches that send exactly so many tokens to the last expert, among others that do not go there. */
static void check_last_expert(kq_trial *trial, const int *counts) {
    const int others = trial->rig.pool_tokens - LAST_EXPERT_TOKENS;
    for (int count = 0;; count = *counts++) {
        int sources[KQ_TRIAL_TOKENS];
        for (int i = 0; i < OTHER_TOKENS; i++) sources[i] = LAST_EXPERT_TOKENS + (count + i) % others;
        for (int i = 0; i < count; i++) sources[OTHER_TOKENS + i] = (count + i) % LAST_EXPERT_TOKENS;
        char label[48];
        snprintf(label, sizeof label, "%d tokens, %d on the last expert", OTHER_TOKENS + count, count);
        kq_check_batch(trial, label, OTHER_TOKENS + count, sources);
        if (!*counts) return;
    }
}

/* A back end may quantize in other code for each batch size, so each size meets every kind of row. */
static void check_every_row_kind(kq_trial *trial, const int *counts) {
    for (; *counts; counts++)
        for (int first = 0; first < KQ_EXTREME_ROWS; first += *counts) {
            int sources[KQ_TRIAL_TOKENS];
            for (int i = 0; i < *counts; i++) sources[i] = (first + i) % KQ_EXTREME_ROWS;
            char label[48];
            snprintf(label, sizeof label, "%d token%s from kind %d", *counts, *counts == 1 ? "" : "s", first);
            kq_check_batch(trial, label, *counts, sources);
        }
}

static void check_case(kq_suite *suite, const kq_kernel *kernel, const matmul_case *with, size_t case_index) {
    const kq_device_class device_class = KQ_MAX(suite->device_class, KQ_EMULATOR);
    if (device_class < with->needs || !kq_kernel_takes(suite->device, kernel, with->columns)) return;
    if (device_class < with->needs_all && !in_sample(suite->device, kernel, case_index)) return;
    /* A device that cannot route has no products of experts either. */
    if (with->experts && !kq_find_kernel(suite->device, KQ_OP_ROUTE, NULL, with->experts)) return;
    const unsigned features = with->features;
    kq_trial trial;
    kq_trial_begin(&trial, suite, kernel, with->pool ? with->pool : DEFAULT_POOL,
                   kq_sizes_max(with->counts) + (features & LAST_EXPERT ? OTHER_TOKENS : 0), "%dx%d%s", with->rows,
                   with->columns, with->name);
    kq_rig *rig = &trial.rig;
    kq_matmul_op *op = &rig->op.matmul;

    const bool strides = features & STRIDES;
    const kq_port *input = kq_rig_port(rig, (kq_port){"input", with->columns, features & PER_SLOT ? with->slots : 1,
                                                      .gap = strides ? 3 : 0, strides, with->element, .input = true});
    *op = (kq_matmul_op){.input = &input->value,
                         .epsilon = 1e-6f,
                         .outputs_only = features & OUTPUTS_ONLY,
                         .slots = with->slots,
                         .input_per_slot = features & PER_SLOT};
    if (features & NORM) op->norm = kq_rig_vector(rig, with->columns, 1, 0.5f);
    for (int i = 0; i < KQ_MAX(with->products, 1); i++) add_product(&trial, kernel, with, case_index);
    if (with->experts) {
        const kq_port *ids = kq_rig_port(rig, (kq_port){"ids", with->slots, .input = true, .integers = true});
        op->expert_ids = &ids->value;
        rig->watch_ids = features & (BAD_IDS | PER_SLOT);
        if (rig->status == KQ_OK) route_pool(rig, ids, with);
    }
    if (features & EXTREME && rig->status == KQ_OK) {
        uint8_t *blocks = kq_rig_blocks(rig, op->products[0].weight);
        kq_extreme_blocks(kernel->format, blocks, with->columns, with->rows - 5, &rig->random);
        for (int kind = 0; kind < KQ_EXTREME_ROWS; kind++)
            kq_extreme_row(kind, kq_port_token(input, kind), with->columns, &rig->random);
    }

    if (features & LAST_EXPERT) check_last_expert(&trial, with->counts);
    else if (features & EXTREME) check_every_row_kind(&trial, with->counts);
    else kq_check_counts(&trial, with->counts);
    kq_trial_end(&trial);
}

/* Formats may share one quantized input, so each is tried beside every other. */
static void check_pairs(kq_suite *suite, const kq_kernel *kernel) {
    for (int distance = 1; kq_format_at(distance); distance += KQ_MAX_PRODUCTS - 1) {
        char name[48];
        snprintf(name, sizeof name, ", beside the formats from %d on", distance);
        const matmul_case with = {name, 5, 256, KQ_SIZES(1, 9), MIXED, KQ_MAX_PRODUCTS, distance, .pool = 2, SAMPLED};
        check_case(suite, kernel, &with, distance);
    }
}

void kq_check_matmul(kq_suite *suite, const kq_kernel *kernel) {
    if (suite->device_class == KQ_SIMULATOR) {
        for (size_t i = 0; i < KQ_COUNT(simulator_cases); i++) check_case(suite, kernel, &simulator_cases[i], i);
        return;
    }
    for (size_t i = 0; i < KQ_COUNT(cases); i++) check_case(suite, kernel, &cases[i], i);
    check_pairs(suite, kernel);
    for (size_t i = 0; tail_columns[i]; i++) {
        const int columns = tail_columns[i];
        const matmul_case plain = {"", 19, columns, KQ_SIZES(1, 3, 9, 65), .pool = 5, SAMPLED};
        const matmul_case fused = {", gate, norm", 19, columns, KQ_SIZES(2, 33), GATE | NORM, .pool = 3, SAMPLED};
        const matmul_case grouped = {", 2 of 3 experts", 19,         columns,   KQ_SIZES(1, 33),
                                     .experts = 3,       .slots = 2, .pool = 3, SAMPLED};
        check_case(suite, kernel, &plain, i);
        check_case(suite, kernel, i % 2 ? &fused : &grouped, i);
        if (columns == 576) check_case(suite, kernel, i % 2 ? &grouped : &fused, i);
    }
}

static void check_table(kq_suite *suite, const kq_kernel *kernel, int rows, int columns) {
    enum { MOST_ROWS = 131 };
    if (!kq_kernel_takes(suite->device, kernel, columns)) return;
    kq_trial trial;
    kq_trial_begin(&trial, suite, kernel, rows, rows, "%dx%d", rows, columns);
    kq_rig *rig = &trial.rig;
    int32_t ids[MOST_ROWS];
    for (int i = 0; i < rows; i++) ids[i] = rows - 1 - i * 2 % rows;
    rig->ids = ids;
    rig->op.embed.table = kq_rig_weight(rig, kernel->format, columns, rows, 1);
    rig->op.embed.output = &kq_rig_port(rig, (kq_port){"output", columns, .gap = 8, .output = true})->value;
    if (rig->status == KQ_OK)
        kq_extreme_blocks(kernel->format, kq_rig_blocks(rig, rig->op.embed.table), columns, rows / 2, &rig->random);
    kq_check_counts(&trial, KQ_SIZES(1, rows));
    kq_trial_end(&trial);
}

void kq_check_embed(kq_suite *suite, const kq_kernel *kernel) {
    if (suite->device_class == KQ_SIMULATOR) {
        check_table(suite, kernel, 67, 256);
        for (const int *columns = KQ_SIZES(33, 288, 384, 512); *columns; columns++)
            check_table(suite, kernel, 3, *columns);
        return;
    }
    check_table(suite, kernel, 131, 512);
    check_table(suite, kernel, 3, 17408);
    for (const int *columns = tail_columns; *columns; columns++) check_table(suite, kernel, 5, *columns);
}
