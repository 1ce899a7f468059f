#include "program/print.h"

#include <stdio.h>
#include <stdlib.h>

#include "program/bind.h"
#include "program/operands.h"

static void print_values(FILE *out, const kq_value *const *values) {
    for (; *values; values++) fprintf(out, " v%d[%d]", kq_buffer_of(*values)->number, (*values)->width);
}

static void print_op(FILE *out, const kq_op *op) {
    const kq_operands operands = kq_operands_of(op);
    const bool adds = op->kind == KQ_OP_COMBINE || (op->kind == KQ_OP_MATMUL && op->matmul.products[0].add);
    fprintf(out, "%-9s", kq_op_name(op->kind));
    print_values(out, operands.outputs);
    fputs(adds ? " +=" : " =", out);
    print_values(out, operands.inputs);
    for (const kq_vector *const *vector = operands.vectors; *vector; vector++) fprintf(out, " %s", (*vector)->name);
    for (const kq_weight *const *weight = operands.weights; *weight; weight++)
        fprintf(out, " %s:%s", (*weight)->name, (*weight)->format ? (*weight)->format->type.name : "?");
    if (kq_has_byte_cache(op)) fputs(" (8-bit cache)", out);
    fputc('\n', out);
}

kq_status kq_program_print(const kq_program *program, char **text) {
    size_t size = 0;
    *text = NULL;
    FILE *out = open_memstream(text, &size);
    if (!out) return kq_out_of_memory();
    for (int i = 0; i < program->op_count; i++) print_op(out, &program->ops[i]);
    if (!fclose(out) && *text) return KQ_OK;
    free(*text);
    *text = NULL;
    return kq_out_of_memory();
}
