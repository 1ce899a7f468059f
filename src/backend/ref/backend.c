/* The reference as a device. */
#include <stdlib.h>

#include "backend/attention_math.h"
#include "backend/delta_math.h"
#include "backend/host.h"
#include "backend/ref/ref.h"
#include "backend/table.h"
#include "base/error.h"

static const kq_kernel op_kernels[KQ_OP_KINDS] = {
    {KQ_OP_EMBED, NULL, "plain", 0, 0, kq_ref_embed},
    {KQ_OP_MATMUL, NULL, "plain", 0, 0, kq_ref_matmul},
    {KQ_OP_ATTENTION, NULL, "plain", 2, KQ_MAX_HEAD_SIZE, kq_ref_attention},
    {KQ_OP_DELTA, NULL, "plain", 0, KQ_MAX_DELTA_HEAD_SIZE, kq_ref_delta},
    {KQ_OP_ROUTE, NULL, "plain", 0, 0, kq_ref_route},
    {KQ_OP_COMBINE, NULL, "plain", 0, 0, kq_ref_combine},
    {KQ_OP_PICK, NULL, "plain", 0, 0, kq_ref_pick},
};

static size_t list(kq_device_info *devices, size_t room) {
    if (room)
        *devices = (kq_device_info){"ref",
                                    "the reference: slow, plain loops that define every result",
                                    true,
                                    kq_host_total_bytes(),
                                    kq_host_free_bytes(NULL),
                                    1};
    return 1;
}

static kq_status open_device(const char *variant, int threads, kq_device **opened) {
    (void)threads;
    if (variant) return kq_fail(KQ_ERROR_DEVICE, "there is no device ref:%s", variant);
    kq_device *device = calloc(1, sizeof *device + kq_table_rows() * sizeof(kq_kernel));
    if (!device) return kq_out_of_memory();
    kq_kernel *table = (kq_kernel *)(device + 1);
    kq_table_fill(table, op_kernels);
    *device = (kq_device){&kq_ref_backend, .kernels = table, .kernel_count = kq_table_rows(), .host_memory = true};
    list(&device->info, 1);
    *opened = device;
    return KQ_OK;
}

static void close_device(kq_device *device) { free(device); }

static size_t weight_bytes(const kq_device *device, const kq_weight *weight) {
    (void)device;
    return kq_row_bytes(weight->format, weight->columns) * weight->rows * weight->experts;
}

static size_t memory_bytes(const kq_device *device, const kq_op *op, int context) {
    (void)device;
    if (op->kind == KQ_OP_ATTENTION) return kq_ref_attention_memory(&op->attention, context);
    return op->kind == KQ_OP_DELTA ? kq_ref_delta_memory(&op->delta) : 0;
}

static size_t workspace_bytes(const kq_device *device, const kq_op *op, const kq_limits *limits) {
    (void)device, (void)limits;
    if (op->kind == KQ_OP_MATMUL) return kq_ref_matmul_workspace(&op->matmul);
    if (op->kind == KQ_OP_ATTENTION) return kq_ref_attention_memory(&op->attention, 1); /* room for a query */
    return op->kind == KQ_OP_DELTA ? kq_ref_delta_workspace(&op->delta) : 0;
}

static kq_status upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    return kq_host_copy(device, (void *)kq_ref_weight_row(weight, (size_t)part->expert, (size_t)part->first_row),
                        part->blocks, kq_row_bytes(weight->format, weight->columns) * part->rows * part->experts);
}

static kq_status run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    (void)device;
    for (int i = first; i < (batch->outputs ? schedule->op_count : schedule->head); i++)
        ((kq_ref_kernel *)op_kernels[schedule->ops[i].kind].entry)(schedule->ops + i, batch, schedule->workspace);
    return KQ_OK;
}

const kq_backend kq_ref_backend = {
    .name = "ref",
    .list = list,
    .open = open_device,
    .close = close_device,
    .free_bytes = kq_host_free_bytes,
    .weight_bytes = weight_bytes,
    .memory_bytes = memory_bytes,
    .workspace_bytes = workspace_bytes,
    .allocate = kq_host_allocate,
    .release = kq_host_release,
    .upload = upload,
    .write = kq_host_copy,
    .read = kq_host_copy,
    .copy = kq_host_copy,
    .read_codebooks = kq_host_read_codebooks,
    .run = run,
};
