/* Sequences: a slot of each op's memory, and the tokens that led to it. */
#include <string.h>

#include "engine/engine.h"

kq_sequence *kq_model_sequence(kq_model *model, int index) {
    return index >= 0 && index < kq_limits_of(model)->sequences ? &model->sequences[index] : NULL;
}

int kq_sequence_length(const kq_sequence *sequence) { return sequence->length; }

const kq_token *kq_sequence_tokens(const kq_sequence *sequence) { return sequence->tokens; }

/* The device has nothing to do: a run from position 0 ignores what its slot holds. */
void kq_sequence_clear(kq_sequence *sequence) { sequence->length = 0; }

kq_status kq_copy_slot(kq_model *model, kq_op_kind kind, int to, int from) {
    kq_device *device = model->device;
    const kq_program *program = &model->forecast.program;
    for (const kq_op *op = program->ops; op < program->ops + program->op_count && to != from; op++) {
        uint8_t *slots = op->memory;
        const size_t size = op->memory_stride;
        if (op->kind == kind) KQ_TRY(device->backend->copy(device, slots + to * size, slots + from * size, size));
    }
    return KQ_OK;
}

kq_status kq_sequence_copy(kq_sequence *to, const kq_sequence *from) {
    if (to->model != from->model) return kq_fail(KQ_ERROR_ARGUMENT, "the sequences belong to different models");
    if (to == from) return KQ_OK;
    kq_sequence_clear(to);
    KQ_TRY(kq_copy_slot(to->model, KQ_OP_ATTENTION, to->slot, from->slot));
    KQ_TRY(kq_copy_slot(to->model, KQ_OP_DELTA, to->slot, from->slot));
    memcpy(to->tokens, from->tokens, (size_t)from->length * sizeof *to->tokens);
    to->length = from->length;
    return KQ_OK;
}
