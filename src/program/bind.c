#include "program/bind.h"

#include "program/operands.h"

const char *kq_op_name(kq_op_kind op) {
    static const char *const names[KQ_OP_KINDS] = {
        [KQ_OP_EMBED] = "embed", [KQ_OP_MATMUL] = "matmul",   [KQ_OP_ATTENTION] = "attention", [KQ_OP_DELTA] = "delta",
        [KQ_OP_ROUTE] = "route", [KQ_OP_COMBINE] = "combine", [KQ_OP_PICK] = "pick",
    };
    return names[op];
}

const kq_kernel *kq_find_row(const kq_device *device, const kq_kernel *wanted, int size) {
    for (size_t i = 0; i < device->kernel_count; i++) {
        const kq_kernel *row = &device->kernels[i];
        if (row->op != wanted->op || row->format != wanted->format || row->byte_cache != wanted->byte_cache) continue;
        if (row->size_step && size % row->size_step) continue;
        if (!row->size_limit || size <= row->size_limit) return row;
    }
    return NULL;
}

const kq_kernel *kq_find_kernel(const kq_device *device, kq_op_kind op, const kq_format *format, int size) {
    return kq_find_row(device, &(kq_kernel){op, format}, size);
}

const kq_kernel *kq_find_op_kernel(const kq_device *device, const kq_op *op) {
    const kq_kernel wanted = {op->kind, .byte_cache = kq_has_byte_cache(op)};
    return kq_find_row(device, &wanted, kq_operands_of(op).size);
}
