/* The CPU back end's table and entry points. */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/attention_math.h"
#include "backend/cores.h"
#include "backend/cpu/cpu.h"
#include "backend/delta_math.h"
#include "backend/host.h"
#include "backend/table.h"
#include "base/clock.h"

static kq_status run_items(const kq_cpu *cpu, const kq_op *op, const kq_batch *batch, const kq_schedule *schedule) {
    (void)schedule;
    const kq_tier *tier = cpu->tier;
    const kq_op_job job = {op, batch};
    switch (op->kind) {
    case KQ_OP_EMBED: kq_pool_run(cpu->pool, tier->embed, &job, batch->tokens); break;
    case KQ_OP_DELTA: kq_pool_run(cpu->pool, tier->delta, &job, batch->run_count * op->delta.value_heads); break;
    case KQ_OP_ROUTE: kq_pool_run(cpu->pool, tier->route, &job, batch->tokens); break;
    case KQ_OP_COMBINE: kq_pool_run(cpu->pool, tier->combine, &job, batch->tokens); break;
    default: kq_pool_run(cpu->pool, tier->pick, &job, batch->outputs); break;
    }
    return op->kind == KQ_OP_EMBED ? kq_cpu_check_reads(op->embed.table) : KQ_OK;
}

static const kq_kernel op_kernels[KQ_OP_KINDS] = {
    {KQ_OP_EMBED, NULL, "panel", 0, 0, run_items},
    {KQ_OP_MATMUL, NULL, "few+tile", 0, 0, kq_cpu_matmul},
    {KQ_OP_ATTENTION, NULL, "word-dots", 2, KQ_MAX_HEAD_SIZE, kq_cpu_attention},
    {KQ_OP_DELTA, NULL, "strips", KQ_DELTA_RUN, KQ_MAX_DELTA_HEAD_SIZE, run_items},
    {KQ_OP_ROUTE, NULL, "lanes", 0, KQ_MAX_ROUTED, run_items},
    {KQ_OP_COMBINE, NULL, "lanes", 0, 0, run_items},
    {KQ_OP_PICK, NULL, "lanes", 0, 0, run_items},
};

static kq_device_info describe(const kq_tier_choice *choice, int threads) {
    kq_device_info info = {.available = choice->tier,
                           .total_bytes = kq_host_total_bytes(),
                           .free_bytes = kq_host_free_bytes(NULL),
                           .threads = threads};
    snprintf(info.name, sizeof info.name, "cpu:%s", choice->name);
    snprintf(info.description, sizeof info.description, "%s%s", choice->tier ? "" : "this processor lacks ",
             choice->description);
    return info;
}

static size_t list(kq_device_info *devices, size_t room) {
    const int threads = room ? kq_usable_threads() : 0;
    size_t count = 0;
    for (kq_tier_choice choice; kq_tier_at(count, &choice); count++)
        if (count < room) devices[count] = describe(&choice, threads);
    return count;
}

static kq_status choose_tier(const char *name, kq_tier_choice *choice) {
    for (size_t i = 0; kq_tier_at(i, choice); i++) {
        if (name && strcmp(name, choice->name) != 0) continue;
        if (!choice->tier)
            return kq_fail(KQ_ERROR_DEVICE, "device cpu:%s is absent: this processor lacks %s", choice->name,
                           choice->description);
        const kq_status status = kq_start_tier(choice->tier);
        if (status == KQ_OK || name) return status;
    }
    return kq_fail(KQ_ERROR_DEVICE, "this build has no device 'cpu:%s'; `keepquant devices` lists those it has", name);
}

static kq_status open_device(const char *variant, int threads, kq_device **opened) {
    kq_tier_choice choice;
    KQ_TRY(choose_tier(variant, &choice));
    kq_cpu *cpu = malloc(sizeof *cpu + kq_table_rows() * sizeof *cpu->table);
    if (!cpu) return kq_out_of_memory();
    kq_table_fill(cpu->table, op_kernels);
    cpu->tier = choice.tier;
    cpu->device = (kq_device){&kq_cpu_backend, describe(&choice, threads ? threads : kq_usable_threads()), cpu->table,
                              kq_table_rows(), .host_memory = true};
    const kq_status status = kq_pool_create(cpu->device.info.threads, &cpu->pool);
    if (status == KQ_OK) *opened = &cpu->device;
    else free(cpu);
    return status;
}

static void close_device(kq_device *device) {
    kq_pool_free(kq_cpu_of(device)->pool);
    free(device);
}

static size_t memory_bytes(const kq_device *device, const kq_op *op, int context) {
    (void)device;
    if (op->kind == KQ_OP_ATTENTION) return kq_cpu_attention_memory(&op->attention, context);
    return op->kind == KQ_OP_DELTA ? op->delta.value_heads * kq_delta_head_stride(&op->delta) * sizeof(float) : 0;
}

static size_t workspace_bytes(const kq_device *device, const kq_op *op, const kq_limits *limits) {
    if (op->kind == KQ_OP_MATMUL) return kq_cpu_matmul_workspace(kq_cpu_of(device), &op->matmul, limits);
    return op->kind == KQ_OP_ATTENTION ? kq_cpu_attention_workspace(&op->attention, limits) : 0;
}

static kq_status run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    fenv_t callers; /* which may flush subnormals to zero, or round another way */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    kq_status status = KQ_OK;
    for (int i = first; i < (batch->outputs ? schedule->op_count : schedule->head) && !status; i++) {
        const kq_op *op = schedule->ops + i;
        const double start = schedule->timeline ? kq_seconds_now() : 0;
        status = ((kq_cpu_kernel *)op_kernels[op->kind].entry)(kq_cpu_of(device), op, batch, schedule);
        if (schedule->timeline) schedule->timeline[i] = kq_seconds_now() - start;
    }
    fesetenv(&callers);
    return status;
}

const kq_backend kq_cpu_backend = {
    .name = "cpu",
    .can_journal = true,
    .list = list,
    .open = open_device,
    .close = close_device,
    .free_bytes = kq_host_free_bytes,
    .measure = kq_cpu_measure,
    .weight_bytes = kq_cpu_weight_bytes,
    .memory_bytes = memory_bytes,
    .workspace_bytes = workspace_bytes,
    .allocate = kq_host_allocate,
    .release = kq_host_release,
    .upload = kq_cpu_upload,
    .write = kq_host_copy,
    .read = kq_host_copy,
    .copy = kq_host_copy,
    .read_codebooks = kq_host_read_codebooks,
    .run = run,
    .can_defer = kq_cpu_can_defer,
};
