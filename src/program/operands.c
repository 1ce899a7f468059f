#include "program/operands.h"

/* Appends an operand, unless it is absent. */
#define APPEND(list, operand)      \
    do {                           \
        size_t end = 0;            \
        while ((list)[end]) end++; \
        (list)[end] = (operand);   \
    } while (0)

static kq_operands matmul_operands(const kq_matmul_op *op) {
    kq_operands operands = {.vectors = {op->norm}, .inputs = {op->input, op->expert_ids}, .size = op->input->width};
    for (int i = 0; i < op->product_count; i++) {
        APPEND(operands.weights, op->products[i].weight);
        APPEND(operands.weights, op->products[i].gate);
        APPEND(operands.vectors, op->products[i].bias);
        APPEND(operands.outputs, op->products[i].output);
    }
    return operands;
}

static kq_operands attention_operands(const kq_attention_op *op) {
    kq_operands operands = {.inputs = {op->query, op->key, op->value}, .outputs = {op->output}, .size = op->head_size};
    APPEND(operands.vectors, op->query_norm);
    APPEND(operands.vectors, op->key_norm);
    APPEND(operands.vectors, op->rope_steps);
    APPEND(operands.vectors, op->balance);
    return operands;
}

kq_operands kq_operands_of(const kq_op *op) {
    switch (op->kind) {
    case KQ_OP_EMBED:
        return (kq_operands){
            .weights = {op->embed.table}, .outputs = {op->embed.output}, .size = op->embed.table->columns};
    case KQ_OP_MATMUL: return matmul_operands(&op->matmul);
    case KQ_OP_ATTENTION: return attention_operands(&op->attention);
    case KQ_OP_DELTA:
        return (kq_operands){
            .vectors = {op->delta.filter, op->delta.decay_rate, op->delta.alpha_bias, op->delta.norm},
            .inputs = {op->delta.qkv, op->delta.gate, op->delta.alpha, op->delta.beta},
            .outputs = {op->delta.output},
            .size = op->delta.head_size,
        };
    case KQ_OP_ROUTE:
        return (kq_operands){
            .inputs = {op->route.logits},
            .outputs = {op->route.expert_ids, op->route.weights},
            .size = op->route.logits->width,
        };
    case KQ_OP_COMBINE:
        return (kq_operands){
            .inputs = {op->combine.experts, op->combine.weights, op->combine.shared, op->combine.shared_gate},
            .outputs = {op->combine.output},
        };
    default: return (kq_operands){.inputs = {op->pick.logits}, .outputs = {op->pick.output}};
    }
}
