#include "program/program.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "program/operands.h"

typedef struct allocation {
    struct allocation *next;
    max_align_t data[];
} allocation;

static const kq_constant placeholder_weight = {.weight = {"", NULL, 1, 1, 1}};
static const kq_constant placeholder_vector = {.vector = {"", 1}, .is_vector = true};
static const kq_buffer placeholder_value = {.value = {1, 1}};

/* The tree does not own its constants. */
static void keep_constant(void *constant) { (void)constant; }

void kq_program_clear(kq_program *program) {
    tdestroy(program->tensors, keep_constant);
    for (allocation *next, *kept = program->allocations; kept; kept = next) {
        next = kept->next;
        free(kept);
    }
    free(program->ops);
    *program = (kq_program){0};
}

static void *out_of_memory(kq_program *program) {
    program->status = kq_out_of_memory();
    return NULL;
}

void *kq_program_keep(kq_program *program, const void *data, size_t size) {
    if (program->status) return NULL;
    allocation *kept = malloc(sizeof *kept + size);
    if (!kept) return out_of_memory(program);
    kept->next = program->allocations;
    program->allocations = kept;
    return memcpy(kept->data, data, size);
}

static int compare_names(const void *a, const void *b) { return strcmp(kq_constant_name(a), kq_constant_name(b)); }

const kq_constant *kq_program_find(const kq_program *program, const char *name) {
    const kq_constant key = {.weight.name = name};
    kq_constant **found = tfind(&key, &program->tensors, compare_names);
    return found ? *found : NULL;
}

static kq_constant *add_constant(kq_program *program, kq_constant contents) {
    kq_constant *constant = kq_program_keep(program, &contents, sizeof contents);
    if (!constant) return NULL;
    if (program->last_constant) program->last_constant->next = constant;
    else program->constants = constant;
    program->last_constant = constant;
    if (constant->derive) return constant;

    kq_constant **first = tsearch(constant, &program->tensors, compare_names);
    if (!first) return out_of_memory(program);
    if (*first != constant) {
        constant->next_part = (*first)->next_part;
        (*first)->next_part = constant;
    }
    return constant;
}

const kq_weight *kq_program_weight(kq_program *program, const char *name, kq_origin origin, int columns, int rows,
                                   int experts) {
    const bool expanded = program->expand && origin.format && origin.format->family != KQ_FAMILY_FLOAT;
    const kq_weight weight = {name, expanded ? kq_format_of_element(KQ_BF16) : origin.format, columns, rows, experts};
    const kq_constant *constant = add_constant(program, (kq_constant){.weight = weight, .origin = origin});
    return constant ? &constant->weight : &placeholder_weight.weight;
}

const kq_weight *kq_program_first_rows(kq_program *program, const kq_weight *whole, int rows) {
    kq_constant contents = {.weight = *whole, .whole = whole};
    contents.weight.rows = rows;
    const kq_constant *view = kq_program_keep(program, &contents, sizeof contents);
    return view ? &view->weight : &placeholder_weight.weight;
}

static const kq_vector *add_vector(kq_program *program, kq_constant contents) {
    contents.is_vector = true;
    const kq_constant *constant = add_constant(program, contents);
    return constant ? &constant->vector : &placeholder_vector.vector;
}

const kq_vector *kq_program_vector(kq_program *program, const char *name, kq_origin origin, int length) {
    return add_vector(program, (kq_constant){.vector = {name, length}, .origin = origin});
}

const kq_vector *kq_program_derived(kq_program *program, const char *name, int length, kq_derivation *derive,
                                    const void *recipe, size_t recipe_size) {
    const void *kept = kq_program_keep(program, recipe, recipe_size);
    return add_vector(program, (kq_constant){.vector = {name, length}, .derive = derive, .recipe = kept});
}

const kq_value *kq_program_value(kq_program *program, int width, int rows) {
    const kq_buffer contents = {
        .value = {width, (size_t)width, KQ_F32},
        .number = program->last_buffer ? program->last_buffer->number + 1 : 0,
        .rows = rows,
        .first_op = program->op_count,
    };
    kq_buffer *buffer = kq_program_keep(program, &contents, sizeof contents);
    if (!buffer) return &placeholder_value.value;
    if (program->last_buffer) program->last_buffer->next = buffer;
    else program->buffers = buffer;
    program->last_buffer = buffer;
    return &buffer->value;
}

void kq_program_add(kq_program *program, kq_op op) {
    if (program->status) return;
    if (program->op_count == program->op_room) {
        program->op_room = KQ_MAX(64, 2 * program->op_room);
        kq_op *ops = reallocarray(program->ops, (size_t)program->op_room, sizeof op);
        if (!ops) {
            out_of_memory(program);
            return;
        }
        program->ops = ops;
    }
    const kq_operands operands = kq_operands_of(&op);
    for (const kq_value *const *value = operands.inputs; *value; value++)
        kq_buffer_of(*value)->last_op = program->op_count;
    for (const kq_value *const *value = operands.outputs; *value; value++)
        kq_buffer_of(*value)->last_op = program->op_count;
    for (const kq_weight *const *weight = operands.weights; *weight; weight++) {
        if (op.kind == KQ_OP_EMBED) kq_constant_of(*weight)->embedded = true;
        else kq_constant_of(*weight)->multiplied = true;
    }
    program->ops[program->op_count++] = op;
}

void kq_program_end_mixture(kq_program *program, int first) {
    if (program->status) return;
    program->ops[first].route.mixture_ops = program->op_count - first;
    for (const kq_op *op = program->ops + first; op < program->ops + program->op_count; op++) {
        const kq_operands operands = kq_operands_of(op);
        for (const kq_value *const *value = operands.inputs; *value; value++)
            kq_buffer_of(*value)->last_op = program->op_count - 1;
    }
}

void kq_program_end_stage(kq_program *program, kq_stage stage) {
    stage.first = program->stage_count ? program->stages[program->stage_count - 1].end : 0;
    stage.end = program->op_count;
    program->stages[program->stage_count++] = stage;
}

const uint8_t *kq_weight_blocks(const kq_weight *weight) {
    const kq_origin *origin = &kq_constant_of(weight)->origin;
    return origin->data + (size_t)origin->first * kq_row_bytes(origin->format, weight->columns);
}

kq_status kq_vector_elements(const kq_vector *vector, void **elements) {
    *elements = NULL;
    if (!vector) return KQ_OK;
    const kq_constant *constant = kq_constant_of(vector);
    const kq_origin *origin = &constant->origin;
    float *floats = calloc((size_t)KQ_MAX(origin->elements, vector->length), sizeof *floats);
    if (!floats) return kq_out_of_memory();
    if (constant->derive) {
        const kq_status status = constant->derive(constant->recipe, vector->length, floats);
        if (status) {
            free(floats);
            return status;
        }
    } else {
        /* The whole tensor, since a part may start inside a block. */
        kq_decode_row(origin->format, origin->data, origin->elements, floats);
        memmove(floats, floats + origin->first, (size_t)vector->length * sizeof *floats);
    }
    *elements = floats;
    return KQ_OK;
}
