#include "program/plan.h"

#include "program/operands.h"

static size_t aligned(size_t size) { return KQ_ROUND_UP(size, KQ_ALIGNMENT); }

/* sum + count * size, held to the limit. */
static uint64_t add_bytes(uint64_t sum, uint64_t count, uint64_t size) {
    return count && size > (KQ_PLAN_LIMIT - sum) / count ? KQ_PLAN_LIMIT : sum + count * size;
}

static void place_constant(const kq_device *device, kq_constant *constant, uint64_t *end) {
    if (constant->size || constant->refused || constant->whole) return;
    constant->offset = *end;
    constant->size = constant->is_vector ? (size_t)constant->vector.length * sizeof(float)
                                         : device->backend->weight_bytes(device, &constant->weight);
    *end = add_bytes(*end, 1, aligned(constant->size));
}

static void place_vectors(const kq_device *device, const kq_op *op, uint64_t *end) {
    const kq_operands operands = kq_operands_of(op);
    for (const kq_vector *const *vector = operands.vectors; *vector; vector++)
        place_constant(device, kq_constant_of(*vector), end);
}

/* A GPU prefetches what follows the weight it reads. So a tied table lies where the head streams it. */
static uint64_t plan_constants(kq_program *program, const kq_device *device) {
    uint64_t end = 0;
    for (kq_constant *constant = program->constants; constant; constant = constant->next) constant->size = 0;
    /* Among weights that a lazy load leaves out, each vector would make it fill a huge page. */
    for (const kq_op *op = program->ops; device->backend->can_defer && op < program->ops + program->op_count; op++)
        place_vectors(device, op, &end);
    for (const kq_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const kq_operands operands = kq_operands_of(op);
        place_vectors(device, op, &end);
        for (const kq_weight *const *weight = operands.weights; *weight; weight++)
            if (op->kind == KQ_OP_MATMUL || !kq_constant_of(*weight)->multiplied)
                place_constant(device, kq_constant_of(*weight), &end);
    }
    return end;
}

/* The last op that must leave a value alone. A GPU may start an op while the one before still reads its inputs, and
 * the head may be run again. */
static int last_protected_op(const kq_program *program, const kq_buffer *buffer) {
    const kq_stage *model = &program->stages[KQ_STAGE_MODEL];
    return KQ_MAX(buffer->last_op + 1, buffer->last_op >= model->head ? model->end : 0);
}

/* Gives each value in turn the lowest gap between the live ones, which are listed by offset. */
static uint64_t plan_values(kq_program *program, const kq_limits *limits) {
    uint64_t end = 0;
    kq_buffer *live = NULL;
    for (kq_buffer *buffer = program->buffers; buffer; buffer = buffer->next) {
        for (kq_buffer **link = &live; *link;) {
            if (last_protected_op(program, *link) < buffer->first_op) *link = (*link)->next_live;
            else link = &(*link)->next_live;
        }
        const size_t rows = buffer->rows ? (size_t)buffer->rows * (size_t)limits->tokens : (size_t)limits->outputs;
        buffer->size = aligned(rows * buffer->value.stride * sizeof(float));
        buffer->offset = 0;
        kq_buffer **link = &live;
        for (; *link && (*link)->offset < buffer->offset + buffer->size; link = &(*link)->next_live)
            buffer->offset = (*link)->offset + (*link)->size;
        buffer->next_live = *link;
        *link = buffer;
        end = KQ_MAX(end, buffer->offset + buffer->size);
    }
    return end;
}

static bool has_refused_weight(const kq_op *op) {
    const kq_operands operands = kq_operands_of(op);
    for (const kq_weight *const *weight = operands.weights; *weight; weight++)
        if (kq_constant_of(*weight)->refused) return true;
    return false;
}

kq_plan kq_plan_memory(kq_program *program, const kq_device *device, kq_limits limits, int checkpoints) {
    kq_plan plan = {limits, checkpoints, .constants = plan_constants(program, device),
                    .values = plan_values(program, &limits)};
    for (kq_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == KQ_OP_ATTENTION || op->kind == KQ_OP_DELTA) {
            uint64_t *sum = op->kind == KQ_OP_ATTENTION ? &plan.cache : &plan.state;
            op->memory_stride = aligned(device->backend->memory_bytes(device, op, limits.context));
            *sum = add_bytes(*sum, (uint64_t)limits.sequences, op->memory_stride);
        }
        if (op->kind == KQ_OP_DELTA)
            plan.saved_states = add_bytes(plan.saved_states, (uint64_t)checkpoints, op->memory_stride);
        if (has_refused_weight(op)) continue;
        const size_t workspace = aligned(device->backend->workspace_bytes(device, op, &limits));
        plan.workspace = KQ_MAX(plan.workspace, workspace);
    }
    const uint64_t parts[] = {plan.constants, plan.cache, plan.state, plan.saved_states, plan.values, plan.workspace};
    for (size_t i = 0; i < KQ_COUNT(parts); i++) plan.total = add_bytes(plan.total, 1, parts[i]);
    return plan;
}

static void place_views(const kq_op *op) {
    const kq_operands operands = kq_operands_of(op);
    for (const kq_weight *const *weight = operands.weights; *weight; weight++) {
        kq_constant *view = kq_constant_of(*weight);
        if (!view->whole) continue;
        view->weight.data = view->whole->data;
        view->weight.deferred = view->whole->deferred;
    }
}

void kq_plan_place(kq_program *program, const kq_plan *plan, uint8_t *base, kq_schedule schedules[KQ_STAGES]) {
    for (kq_constant *constant = program->constants; constant; constant = constant->next) {
        if (constant->is_vector) constant->vector.data = base + constant->offset;
        else constant->weight.data = base + constant->offset;
    }
    uint8_t *next = base + plan->constants;
    for (kq_op *op = program->ops; op < program->ops + program->op_count; op++) {
        op->memory = op->memory_stride ? next : NULL;
        next +=
            op->memory_stride * (size_t)(plan->limits.sequences + (op->kind == KQ_OP_DELTA ? plan->checkpoints : 0));
        place_views(op);
    }
    for (kq_buffer *buffer = program->buffers; buffer; buffer = buffer->next)
        buffer->value.data = next + buffer->offset;
    for (const kq_stage *stage = program->stages; stage < program->stages + program->stage_count; stage++)
        *schedules++ = (kq_schedule){program->ops + stage->first, stage->end - stage->first, stage->head - stage->first,
                                     plan->limits, next + plan->values};
}
