#include "program/admit.h"

#include <stdio.h>
#include <stdlib.h>

#include "program/bind.h"
#include "program/operands.h"

/* The kernel that reads a weight in this format, or NULL if one of its uses has none. */
static const kq_kernel *weight_kernel(const kq_device *device, const kq_constant *constant, const kq_format *format) {
    if (!format) return NULL;
    const kq_kernel *embed = kq_find_kernel(device, KQ_OP_EMBED, format, constant->weight.columns);
    if (constant->embedded && !embed) return NULL;
    return constant->multiplied ? kq_find_kernel(device, KQ_OP_MATMUL, format, constant->weight.columns) : embed;
}

static void bind_constants(kq_program *program, const kq_device *device) {
    for (kq_constant *constant = program->constants; constant; constant = constant->next) {
        if (constant->is_vector) {
            constant->refused = !constant->derive && !constant->origin.format;
        } else {
            constant->kernel = weight_kernel(device, constant, constant->weight.format);
            constant->refused = !constant->kernel;
        }
    }
}

/* Lists the refused tensors from `first` on that have its type. */
static void explain_type(FILE *message, const kq_program *program, const kq_constant *first) {
    const kq_type *type = kq_type_find(first->origin.type);
    if (type) fprintf(message, "\n  %s:", type->name);
    else fprintf(message, "\n  type %u:", first->origin.type);
    for (const kq_constant *constant = first; constant; constant = constant->next)
        if (constant->refused && constant->origin.type == first->origin.type &&
            constant == kq_program_find(program, kq_constant_name(constant)))
            fprintf(message, " %s", kq_constant_name(constant));
    if (!first->origin.format) fprintf(message, "\n    %s", kq_type_remedy(first->origin.type));
}

static bool is_first_refusal_of_type(const kq_program *program, const kq_constant *refused) {
    const kq_constant *first = program->constants;
    while (first != refused && !(first->refused && first->origin.type == refused->origin.type)) first = first->next;
    return first == refused;
}

/* Lists each kind and size of op without weights that has no row, and returns whether there is one. Sets
 * *cache_at_fault if one of them has a row for the 16-bit cache. */
static bool explain_ops(FILE *message, const kq_program *program, const kq_device *device, bool *cache_at_fault) {
    bool missing[KQ_OP_KINDS] = {0}, any = false;
    for (const kq_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const kq_operands operands = kq_operands_of(op);
        if (operands.weights[0] || missing[op->kind] || kq_find_op_kernel(device, op)) continue;
        any = missing[op->kind] = true;
        fprintf(message, "\n  the %s op", kq_op_name(op->kind));
        if (operands.size)
            fprintf(message, op->kind == KQ_OP_ROUTE ? " with %d experts" : " with heads of size %d", operands.size);
        if (kq_has_byte_cache(op)) fputs(" and an 8-bit cache", message);
        if (kq_find_kernel(device, op->kind, NULL, operands.size)) *cache_at_fault = true;
    }
    return any;
}

/* Writes the refusal, and returns whether there is cause for one. */
static bool explain(FILE *message, const kq_program *program, const kq_device *device) {
    fprintf(message, "device %s has no kernel for:", device->info.name);
    bool cache_at_fault = false;
    const bool ops_missing = explain_ops(message, program, device, &cache_at_fault);
    bool tensors_missing = false, types_known = true, expandable = !ops_missing && !program->expand;
    for (const kq_constant *constant = program->constants; constant; constant = constant->next) {
        if (!constant->refused) continue;
        tensors_missing = true;
        if (is_first_refusal_of_type(program, constant)) explain_type(message, program, constant);
        types_known = types_known && constant->origin.format;
        expandable = expandable && types_known && constant->origin.format->family != KQ_FAMILY_FLOAT &&
                     weight_kernel(device, constant, kq_format_of_element(KQ_BF16));
    }
    fputs("\nWays out:", message);
    if (cache_at_fault) fputs("\n  use the 16-bit cache (--cache-bits 16)", message);
    if (types_known) fputs("\n  choose another --device (`keepquant devices` shows what each admits)", message);
    if (expandable) fputs("\n  pass --expand, which decodes the weights to bf16 and takes more memory", message);
    if (tensors_missing) fputs("\n  use a file of this model in other types, such as Q4_K_M or Q8_0", message);
    return ops_missing || tensors_missing;
}

kq_status kq_admit(kq_program *program, const kq_device *device) {
    bind_constants(program, device);
    char *text = NULL;
    size_t size = 0;
    FILE *message = open_memstream(&text, &size);
    if (!message) return kq_out_of_memory();
    const bool refused = explain(message, program, device);
    kq_status status = fclose(message) || !text ? kq_out_of_memory() : KQ_OK;
    if (!status && refused) status = kq_fail(KQ_ERROR_UNSUPPORTED, "%s", text);
    free(text);
    return status;
}

const char *kq_inexact_op(const kq_program *program, const kq_device *device) {
    for (const kq_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const kq_kernel *kernel = kq_find_op_kernel(device, op);
        if (kernel && kernel->inexact) return kq_op_name(op->kind);
    }
    return NULL;
}
