/* A matrix's products, on the caller's device memory or on the host's. */
#include "base/error.h"
#include "engine/matrix.h"

static size_t element_bytes(kq_element element) { return kq_row_bytes(kq_format_of_element(element), 1); }

static kq_status check_rows(const char *name, const void *data, size_t element, size_t stride, int width) {
    if (!data) return kq_fail(KQ_ERROR_ARGUMENT, "a product's %s is NULL", name);
    if ((uintptr_t)data % element)
        return kq_fail(KQ_ERROR_ARGUMENT, "a product's %s is not aligned to its %zu-byte elements", name, element);
    if (stride && (stride < (size_t)width || stride > INT32_MAX))
        return kq_fail(KQ_ERROR_ARGUMENT, "a product's %s stride is %zu, but must be 0 or from %d to %d", name, stride,
                       width, INT32_MAX);
    return KQ_OK;
}

static kq_status check_routing(const kq_matrix *matrix, const kq_product_args *args) {
    if (!matrix->max_slots) {
        if (!args->expert_ids && !args->slots && !args->input_per_slot) return KQ_OK;
        return kq_fail(KQ_ERROR_ARGUMENT, "a product names experts, but its matrix is not a stack");
    }
    if (args->slots < 1 || args->slots > matrix->max_slots)
        return kq_fail(KQ_ERROR_ARGUMENT, "a product has %d slots, but this stack of experts takes from 1 to %d",
                       args->slots, matrix->max_slots);
    KQ_TRY(check_rows("expert_ids", args->expert_ids, sizeof *args->expert_ids, 0, args->slots));
    for (int i = 0; !args->on_device && i < args->tokens * args->slots; i++)
        if (args->expert_ids[i] < 0 || args->expert_ids[i] >= matrix->weight.experts)
            return kq_fail(KQ_ERROR_ARGUMENT, "token %d, slot %d has expert id %d, but ids run from 0 to %d",
                           i / args->slots, i % args->slots, args->expert_ids[i], matrix->weight.experts - 1);
    return KQ_OK;
}

static kq_status check_args(const kq_matrix *matrix, const kq_product_args *args) {
    if (args->tokens < 0 || args->tokens > matrix->limits.tokens)
        return kq_fail(KQ_ERROR_ARGUMENT, "a product has %d tokens, but this matrix takes from 0 to %d (max_tokens)",
                       args->tokens, matrix->limits.tokens);
    if ((unsigned)args->input_element > KQ_BF16)
        return kq_fail(KQ_ERROR_ARGUMENT, "a product's input_element is %d, which is no kq_element",
                       (int)args->input_element);
    if (args->stream && !args->on_device)
        return kq_fail(KQ_ERROR_ARGUMENT, "a product has a stream, but not on_device");
    KQ_TRY(check_rows("input", args->input, element_bytes(args->input_element), args->input_stride,
                      matrix->weight.columns));
    KQ_TRY(check_rows("output", args->output, sizeof *args->output, args->output_stride, matrix->weight.rows));
    if (args->input == args->output) return kq_fail(KQ_ERROR_ARGUMENT, "a product cannot write over its input");
    return check_routing(matrix, args);
}

/* The pointers are the device's. Unless on_device, it waits for the result. */
static kq_status submit(kq_matrix *matrix, const kq_product_args *args) {
    kq_device *device = matrix->device;
    kq_matrix_values values;
    kq_op op = kq_matrix_op(&matrix->weight, args, &values);
    if (args->slots) op.matmul.bad_id = matrix->bad_id;
    const kq_schedule schedule = {&op, .op_count = 1, .head = 1, matrix->limits, matrix->workspace};
    if (!device->backend->enqueue) {
        const kq_batch batch = {.tokens = args->tokens, .run_count = 1, .runs = &(kq_run){.count = args->tokens}};
        return device->backend->run(device, &schedule, 0, &batch);
    }
    KQ_TRY(device->backend->enqueue(device, &schedule, args->tokens, args->stream));
    return args->on_device ? KQ_OK : device->backend->wait(device, NULL);
}

typedef kq_status transfer(kq_device *device, void *to, const void *from, size_t size);

/* Steps are in bytes. */
static kq_status move_rows(kq_device *device, transfer *move, char *to, size_t to_step, const char *from,
                           size_t from_step, size_t rows) {
    const size_t size = KQ_MIN(to_step, from_step);
    if (to_step == from_step) return move(device, to, from, rows * size);
    for (size_t row = 0; row < rows; row++) KQ_TRY(move(device, to + row * to_step, from + row * from_step, size));
    return KQ_OK;
}

/* A token's result does not depend on its batch, so the tokens may pass through small buffers in turns. */
static kq_status multiply_staged(kq_matrix *matrix, const kq_product_args *args) {
    kq_device *device = matrix->device;
    const kq_backend *backend = device->backend;
    const size_t element = element_bytes(args->input_element), slots = args->slots;
    const size_t outputs = KQ_MAX(slots, 1), inputs = args->input_per_slot ? slots : 1; /* rows for each token */
    const size_t input_row = matrix->weight.columns * element, output_row = matrix->weight.rows * sizeof(float);
    const size_t input_step = KQ_MAX(args->input_stride * element, input_row);
    const size_t output_step = KQ_MAX(args->output_stride * sizeof(float), output_row);
    kq_product_args part = {.input = matrix->staged_input,
                            .input_element = args->input_element,
                            .output = matrix->staged_output,
                            .expert_ids = matrix->staged_ids,
                            .slots = args->slots,
                            .input_per_slot = args->input_per_slot};
    for (int first = 0; first < args->tokens; first += part.tokens) {
        part.tokens = KQ_MIN(args->tokens - first, matrix->staged_tokens);
        KQ_TRY(move_rows(device, backend->write, matrix->staged_input, input_row,
                         (const char *)args->input + first * inputs * input_step, input_step, part.tokens * inputs));
        if (slots)
            KQ_TRY(backend->write(device, matrix->staged_ids, args->expert_ids + first * slots,
                                  part.tokens * slots * sizeof(int32_t)));
        /* Writes are not ordered with a stream, but a read waits for them. */
        KQ_TRY(backend->read(device, &(int32_t){0}, matrix->bad_id, sizeof(int32_t)));
        KQ_TRY(submit(matrix, &part));
        KQ_TRY(move_rows(device, backend->read, (char *)args->output + first * outputs * output_step, output_step,
                         (const char *)matrix->staged_output, output_row, part.tokens * outputs));
    }
    return KQ_OK;
}

kq_status kq_matrix_multiply(kq_matrix *matrix, const kq_product_args *args) {
    if (!matrix || !args) return kq_fail(KQ_ERROR_ARGUMENT, "a product needs a matrix and arguments");
    if (!args->tokens) return KQ_OK;
    KQ_TRY(check_args(matrix, args));
    return args->on_device || matrix->device->host_memory ? submit(matrix, args) : multiply_staged(matrix, args);
}
