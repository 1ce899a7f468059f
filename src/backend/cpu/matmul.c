/* Cuts a matmul into items. A plain matrix is one expert that every token chose. */
#include <string.h>

#include "backend/carve.h"
#include "backend/cpu/cpu.h"
#include "backend/cpu/layout.h"
#include "base/half.h"

enum {
    ITEMS_PER_THREAD = 12,         /* so that threads of uneven speed end together */
    STREAMED_ITEMS_PER_THREAD = 6, /* with one token an item is so short that claiming it counts */
    INPUTS_PER_ITEM = 4,
    EXPECTED_BYTES = 192 << 10, /* the most that a waiting thread fetches: it stays in the second-level cache */
};

static void add_form(const kq_cpu *cpu, kq_matmul_job *job, const kq_weight *weight, kq_carving *workspace) {
    if (!weight || kq_find_form(job, weight->format)) return;
    const bool is_float = weight->format->family == KQ_FAMILY_FLOAT;
    const size_t slab_bytes = is_float ? KQ_FLOAT_SPAN * sizeof(float) : cpu->tier->input_slab_bytes;
    const size_t slabs = KQ_DIVIDE_UP((size_t)weight->columns, kq_slab_columns(weight->format));
    job->forms[job->form_count++] = (kq_input_form){
        weight->format, slab_bytes, kq_carve(workspace, (slabs * job->inputs + KQ_INPUT_OVERHANG) * slab_bytes)};
}

static int output_rows(const kq_matmul_op *op, int tokens, int outputs) {
    return op->outputs_only ? outputs : tokens * (op->expert_ids ? op->slots : 1);
}

static bool slots_share_input(const kq_matmul_op *op) {
    return op->expert_ids && !op->input_per_slot && !op->outputs_only;
}

/* Places the job's arrays, and returns room for a counter for each expert. */
static int32_t *lay_out(const kq_cpu *cpu, const kq_matmul_op *op, int rows, kq_carving *workspace,
                        kq_matmul_job *job) {
    const size_t experts = (size_t)op->products[0].weight->experts;
    *job = (kq_matmul_job){op, .inputs = slots_share_input(op) ? rows / op->slots : rows, .strip_rows = KQ_ITEM_ROWS};
    for (const kq_product *product = op->products; product < op->products + op->product_count; product++) {
        add_form(cpu, job, product->weight, workspace);
        add_form(cpu, job, product->gate, workspace);
    }
    job->input_rows = kq_carve(workspace, rows * sizeof *job->input_rows);
    job->output_rows = kq_carve(workspace, rows * sizeof *job->output_rows);
    job->sets = kq_carve(workspace, rows * sizeof *job->sets);
    return kq_carve(workspace, experts * sizeof(int32_t));
}

size_t kq_cpu_matmul_workspace(const kq_cpu *cpu, const kq_matmul_op *op, const kq_limits *limits) {
    kq_carving workspace = {0};
    kq_matmul_job job;
    lay_out(cpu, op, output_rows(op, limits->tokens, limits->outputs), &workspace, &job);
    return workspace.used;
}

/* -1 for an id out of range. */
static int expert_of(const kq_matmul_op *op, int row) {
    if (!op->expert_ids) return 0;
    const int32_t id = ((const int32_t *)kq_row(op->expert_ids, (size_t)(row / op->slots)))[row % op->slots];
    return id >= 0 && id < op->products[0].weight->experts ? id : -1;
}

static void refuse_row(const kq_matmul_op *op, int row) {
    const kq_product *product = op->products;
    float *output = kq_row(product->output, (size_t)row);
    for (int i = 0; i < product->weight->rows; i++) output[i] = kq_float_of(KQ_NAN_BITS);
    if (op->bad_id) *op->bad_id = 1;
}

/* Sorts the rows by expert, cuts each expert's into even sets of whole tiles, and returns how many sets there are. */
static int make_sets(const kq_cpu *cpu, kq_matmul_job *job, int rows, int32_t *places) {
    const kq_matmul_op *op = job->op;
    const int experts = op->products[0].weight->experts;
    memset(places, 0, (size_t)experts * sizeof *places);
    for (int row = 0; row < rows; row++) {
        const int expert = expert_of(op, row);
        if (expert >= 0) places[expert]++;
    }
    int sets = 0;
    for (int expert = 0, first = 0; expert < experts; expert++) {
        const int count = places[expert];
        if (!count) continue;
        const int even = KQ_DIVIDE_UP(count, KQ_DIVIDE_UP(count, KQ_ITEM_TOKENS));
        const int size = KQ_ROUND_UP(even, cpu->tier->tile_tokens);
        for (int done = 0; done < count; done += size)
            job->sets[sets++] = (kq_row_set){expert, first + done, KQ_MIN(size, count - done)};
        places[expert] = first;
        first += count;
    }
    for (int row = 0; row < rows; row++) {
        const int expert = expert_of(op, row);
        if (expert < 0) {
            refuse_row(op, row);
            continue;
        }
        job->input_rows[places[expert]] = slots_share_input(op) ? row / op->slots : row;
        job->output_rows[places[expert]++] = row;
    }
    return sets;
}

/* Tall strips reuse the inputs best, so they shrink only until there are enough items. */
static void choose_strips(const kq_cpu *cpu, kq_matmul_job *job, int sets) {
    const int least = job->inputs == 1 ? cpu->tier->lanes : cpu->tier->tile_rows, threads = cpu->device.info.threads;
    const int enough = threads * (job->inputs == 1 ? STREAMED_ITEMS_PER_THREAD : ITEMS_PER_THREAD);
    for (;; job->strip_rows /= 2) {
        job->strips = 0;
        for (int i = 0; i < job->op->product_count; i++)
            job->strips += (job->op->products[i].weight->rows - 1) / job->strip_rows + 1;
        if (threads == 1 || job->strip_rows == least || job->strips * sets >= enough) return;
    }
}

/* Tells each thread where it will start on the weights of the matmul after `op`. Experts are not chosen yet. */
static void expect_next(const kq_cpu *cpu, const kq_op *op, const kq_batch *batch, const kq_schedule *schedule) {
    const kq_op *end = schedule->ops + (batch->outputs ? schedule->op_count : schedule->head);
    while (++op < end && op->kind != KQ_OP_MATMUL) continue;
    if (op >= end || op->matmul.expert_ids) return;
    kq_matmul_job job = {&op->matmul, .inputs = output_rows(&op->matmul, batch->tokens, batch->outputs),
                         .strip_rows = KQ_ITEM_ROWS};
    if (job.inputs > KQ_ITEM_TOKENS) return;
    choose_strips(cpu, &job, 1);
    for (int thread = 0, first = 0, last; first < job.strips; thread++, first = last) {
        last = kq_pool_stretch(cpu->pool, job.strips, thread + 1);
        size_t row;
        const kq_weight *weight = kq_find_strip(&job, first, &row)->weight;
        const size_t rows = KQ_MIN((size_t)(last - first) * job.strip_rows, weight->rows - row);
        kq_pool_expect(cpu->pool, thread, kq_panel(weight, 0, row),
                       KQ_MIN(rows * kq_row_bytes(weight->format, weight->columns), EXPECTED_BYTES));
    }
    /* The caller normalizes a lone token while the others wait. */
    const size_t norm_bytes = op->matmul.norm ? op->matmul.products[0].weight->columns * sizeof(float) : 0;
    for (size_t at = 0; at < norm_bytes; at += KQ_LINE)
        __builtin_prefetch((const char *)op->matmul.norm->data + at, 0, 2);
}

kq_status kq_cpu_matmul(const kq_cpu *cpu, const kq_op *whole, const kq_batch *batch, const kq_schedule *schedule) {
    const kq_matmul_op *op = &whole->matmul;
    const int rows = output_rows(op, batch->tokens, batch->outputs);
    kq_matmul_job job;
    int32_t *counters = lay_out(cpu, op, rows, &(kq_carving){schedule->workspace}, &job);
    job.sources = op->outputs_only ? batch->output_tokens : NULL;
    job.inputs_per_item = job.inputs < INPUTS_PER_ITEM * cpu->device.info.threads ? 1 : INPUTS_PER_ITEM;
    kq_pool_run(cpu->pool, cpu->tier->quantize, &job, KQ_DIVIDE_UP(job.inputs, job.inputs_per_item));

    const int sets = make_sets(cpu, &job, rows, counters);
    const kq_product *const end = op->products + op->product_count;
    for (const kq_product *product = op->products; product < end; product++) {
        KQ_TRY(kq_cpu_settle(cpu, product->weight, job.sets, sets, &job.strip_rows));
        KQ_TRY(kq_cpu_settle(cpu, product->gate, job.sets, sets, &job.strip_rows));
    }
    choose_strips(cpu, &job, sets);
    expect_next(cpu, whole, batch, schedule);
    kq_pool_run(cpu->pool, cpu->tier->multiply, &job, job.strips * sets);
    kq_status status = KQ_OK;
    for (const kq_product *product = op->products; product < end; product++)
        if (kq_cpu_check_reads(product->weight) | kq_cpu_check_reads(product->gate)) status = KQ_ERROR_IO;
    return status;
}
