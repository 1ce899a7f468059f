/* Making a matrix: its shape is checked, and all the memory that its products will need is allocated at once. */
#include "engine/matrix.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/range.h"
#include "program/bind.h"
#include "program/upload.h"

enum {
    DEFAULT_TOKENS = 512,
    DEFAULT_SLOTS = 8,
    MOST_COLUMNS = 1 << 20,
    MOST_ROWS = 1 << 24,
    MOST_EXPERTS = 1 << 16,
    MOST_TOKENS = 1 << 16,
    STAGING_BYTES = 32 << 20,
};

kq_status kq_matrix_allocate(kq_device *device, kq_matrix_memory *memory) {
    const uint64_t available = device->backend->free_bytes(device);
    if (memory->pieces.used > available)
        return kq_fail(KQ_ERROR_MEMORY, "the matrix and its buffers need %zu MiB, but %s has %" PRIu64 " MiB free",
                       memory->pieces.used >> 20, device->info.name, available >> 20);
    void *data;
    KQ_TRY(device->backend->allocate(device, memory->pieces.used, false, &data));
    *memory = (kq_matrix_memory){.pieces = {data}, .size = memory->pieces.used};
    return KQ_OK;
}

void kq_matrix_release(kq_device *device, kq_matrix_memory *memory) {
    if (memory->pieces.memory) device->backend->release(device, memory->pieces.memory, memory->size, false);
}

kq_op kq_matrix_op(const kq_weight *weight, const kq_product_args *args, kq_matrix_values *values) {
    const size_t input_stride = args->input_stride ? args->input_stride : (size_t)weight->columns;
    const size_t output_stride = args->output_stride ? args->output_stride : (size_t)weight->rows;
    *values = (kq_matrix_values){
        .input = {weight->columns, input_stride, args->input_element, (void *)args->input},
        .output = {weight->rows, output_stride, KQ_F32, args->output},
        .ids = {args->slots, (size_t)args->slots, KQ_F32, (void *)args->expert_ids},
    };
    return (kq_op){.kind = KQ_OP_MATMUL,
                   .matmul = {.input = &values->input,
                              .product_count = 1,
                              .products = {{.weight = weight, .output = &values->output}},
                              .expert_ids = args->slots ? &values->ids : NULL,
                              .slots = args->slots,
                              .input_per_slot = args->input_per_slot}};
}

static kq_status find_format(const kq_device *device, const kq_matrix_shape *shape, const kq_format **found) {
    const kq_format *format = *found = kq_format_find(shape->type);
    const kq_type *type = kq_type_find(shape->type);
    if (!type) return kq_fail(KQ_ERROR_UNSUPPORTED, "tensor type %" PRIu32 " is unknown", shape->type);
    if (!format)
        return kq_fail(KQ_ERROR_UNSUPPORTED, "a matrix cannot be %s: %s", type->name, kq_type_remedy(shape->type));
    if (shape->columns % type->block_weights)
        return kq_fail(KQ_ERROR_ARGUMENT, "%" PRId64 " columns are not whole %s blocks of %d", shape->columns,
                       type->name, type->block_weights);
    if (!kq_find_kernel(device, KQ_OP_MATMUL, format, (int)shape->columns))
        return kq_fail(KQ_ERROR_UNSUPPORTED, "%s has no kernel for a %s matrix of %" PRId64 " columns",
                       device->info.name, type->name, shape->columns);
    return KQ_OK;
}

/* The most that any product of this matrix asks for. */
static size_t plan_workspace(const kq_matrix *matrix) {
    const bool grouped = matrix->max_slots;
    size_t most = 0;
    for (int slots = grouped; slots <= matrix->max_slots; slots++)
        for (int per_slot = 0; per_slot <= grouped; per_slot++)
            for (kq_element element = KQ_F32; element <= KQ_BF16; element++) {
                const kq_product_args args = {.input_element = element, .slots = slots, .input_per_slot = per_slot};
                kq_matrix_values values;
                const kq_op op = kq_matrix_op(&matrix->weight, &args, &values);
                const size_t bytes = matrix->device->backend->workspace_bytes(matrix->device, &op, &matrix->limits);
                most = KQ_MAX(most, bytes);
            }
    return most;
}

kq_status kq_matrix_plan(kq_device *device, const kq_matrix_shape *shape, kq_matrix *matrix) {
    if (!device || !shape) return kq_fail(KQ_ERROR_ARGUMENT, "a matrix needs a device and a shape");
    KQ_TRY(kq_check_range("a matrix's column count", shape->columns, 1, MOST_COLUMNS));
    KQ_TRY(kq_check_range("a matrix's row count", shape->rows, 1, MOST_ROWS));
    KQ_TRY(kq_check_range("a matrix's expert count", shape->experts, 0, MOST_EXPERTS));
    KQ_TRY(kq_check_range("a matrix's max_tokens", shape->max_tokens, 0, MOST_TOKENS));
    KQ_TRY(kq_check_range("a matrix's max_slots", shape->max_slots, 0, KQ_MAX_SLOTS));
    const kq_format *format;
    KQ_TRY(find_format(device, shape, &format));

    const int tokens = shape->max_tokens ? shape->max_tokens : DEFAULT_TOKENS;
    const int slots = shape->max_slots ? shape->max_slots : DEFAULT_SLOTS;
    *matrix = (kq_matrix){
        .device = device,
        .weight = {"matrix", format, (int)shape->columns, (int)shape->rows, KQ_MAX(shape->experts, 1)},
        .max_slots = shape->experts ? slots : 0,
        .limits = {.tokens = tokens, .outputs = 1, .context = tokens, .sequences = 1},
    };
    matrix->workspace_bytes = plan_workspace(matrix);
    return KQ_OK;
}

static void lay_out(kq_matrix *matrix) {
    const kq_device *device = matrix->device;
    kq_matrix_memory *memory = &matrix->memory;
    kq_weight *weight = &matrix->weight;
    weight->data = kq_carve(&memory->pieces, device->backend->weight_bytes(device, weight));
    matrix->workspace = kq_carve(&memory->pieces, matrix->workspace_bytes);
    matrix->bad_id = kq_carve(&memory->pieces, sizeof *matrix->bad_id);
    if (device->host_memory) return;

    const size_t column_bytes = KQ_MAX(matrix->max_slots, 1) * sizeof(float);
    const size_t fitting = STAGING_BYTES / (column_bytes * (weight->columns + weight->rows));
    const size_t tokens = KQ_MIN(KQ_MAX(fitting, 1), (size_t)matrix->limits.tokens);
    matrix->staged_tokens = (int)tokens;
    matrix->staged_input = kq_carve(&memory->pieces, tokens * column_bytes * weight->columns);
    matrix->staged_output = kq_carve(&memory->pieces, tokens * column_bytes * weight->rows);
    matrix->staged_ids = kq_carve(&memory->pieces, tokens * matrix->max_slots * sizeof(int32_t));
}

/* The read waits for all earlier copies, which a caller's stream would not. */
static kq_status clear_bad_id(kq_matrix *matrix) {
    int32_t flag = 0;
    KQ_TRY(matrix->device->backend->write(matrix->device, matrix->bad_id, &flag, sizeof flag));
    return matrix->device->backend->read(matrix->device, &flag, matrix->bad_id, sizeof flag);
}

static kq_status fill(kq_matrix *matrix, const void *blocks, size_t size) {
    const kq_weight *weight = &matrix->weight;
    const size_t needed = kq_row_bytes(weight->format, weight->columns) * weight->rows * weight->experts;
    if (!blocks || size != needed)
        return kq_fail(KQ_ERROR_ARGUMENT, "a %s matrix of this shape is %zu bytes, but %zu were given",
                       weight->format->type.name, needed, blocks ? size : 0);
    lay_out(matrix);
    KQ_TRY(kq_matrix_allocate(matrix->device, &matrix->memory));
    lay_out(matrix);
    KQ_TRY(kq_upload_weight(matrix->device, weight, &(kq_weight_source){weight->format, blocks}));
    return clear_bad_id(matrix);
}

kq_status kq_matrix_create(kq_device *device, const kq_matrix_shape *shape, const void *blocks, size_t size,
                           kq_matrix **matrix) {
    *matrix = NULL;
    kq_matrix *made = calloc(1, sizeof *made);
    if (!made) return kq_out_of_memory();
    kq_status status = kq_matrix_plan(device, shape, made);
    if (status == KQ_OK) status = fill(made, blocks, size);
    if (status == KQ_OK) *matrix = made;
    else kq_matrix_free(made);
    return status;
}

void kq_matrix_free(kq_matrix *matrix) {
    if (matrix) kq_matrix_release(matrix->device, &matrix->memory);
    free(matrix);
}

kq_status kq_matrix_check(kq_matrix *matrix, void *stream) {
    if (!matrix) return kq_fail(KQ_ERROR_ARGUMENT, "there is no matrix to check");
    kq_device *device = matrix->device;
    if (device->backend->wait) KQ_TRY(device->backend->wait(device, stream));
    int32_t flag;
    KQ_TRY(device->backend->read(device, &flag, matrix->bad_id, sizeof flag));
    if (!flag) return KQ_OK;
    KQ_TRY(clear_bad_id(matrix));
    return kq_fail(KQ_ERROR_ARGUMENT, "a product met an expert id outside 0 to %d, and gave NaN for its row",
                   matrix->weight.experts - 1);
}
