/* Any op's operands as plain lists, so that admission, planning and printing need no case for each kind. */
#pragma once

#include "program/op.h"

/* Each list ends with NULL. */
typedef struct {
    const kq_weight *weights[2 * KQ_MAX_PRODUCTS + 1];
    const kq_vector *vectors[KQ_MAX_PRODUCTS + 2];
    const kq_value *inputs[5];
    const kq_value *outputs[KQ_MAX_PRODUCTS + 1];
    int size; /* as kq_kernel bounds it */
} kq_operands;

kq_operands kq_operands_of(const kq_op *op);

static inline bool kq_has_byte_cache(const kq_op *op) {
    return op->kind == KQ_OP_ATTENTION && op->attention.byte_cache;
}
