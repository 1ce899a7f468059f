/* Weights and activations that lie more than 4 GiB from their start, on every device with room. The large buffers are
 * mapped but hardly touched, except by the one test that needs KEEPQUANT_TEST_LARGE=1 or an accelerator. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "backend/backend.h"
#include "support/devices.h"
#include "support/products.h"
#include "support/test.h"

enum { COLUMNS = 4096, EXPERT_ROWS = 512, MANY_TOKENS = 33 };

static const size_t four_gib = (size_t)1 << 32;
static const char *const names[] = {"Q8_0", "Q4_K", "BF16"}; /* one of each family */

static void *map_zeros(size_t size) {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(data != MAP_FAILED);
    return data;
}

static bool has_room(const kq_device *device) {
    return kq_device_describe(device).free_bytes > four_gib + four_gib / 4;
}

static const kq_backend *real_backend;

static kq_status upload_last_expert(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    if (part->expert + part->experts < weight->experts) return KQ_OK;
    const size_t skipped = (size_t)(part->experts - 1) * part->rows * kq_row_bytes(weight->format, weight->columns);
    const kq_weight_part last = {weight->experts - 1, part->first_row, part->rows, 1, (char *)part->blocks + skipped};
    return real_backend->upload(device, weight, &last);
}

static kq_matrix *make_sparse_stack(kq_device *device, kq_matrix_shape shape, const void *blocks) {
    real_backend = device->backend;
    kq_backend sparse = *real_backend;
    sparse.upload = upload_last_expert;
    device->backend = &sparse;
    kq_matrix *matrix = make_matrix(device, shape, blocks);
    device->backend = real_backend;
    return matrix;
}

static void an_expert_past_4_gib(void **state) {
    (void)state;
    if (!has_room(reference_device())) skip();
    static float input[MANY_TOKENS][COLUMNS], got[MANY_TOKENS][EXPERT_ROWS];
    for (int i = 0; i < MANY_TOKENS * COLUMNS; i++) input[i / COLUMNS][i % COLUMNS] = (float)(i % COLUMNS % 7) - 2.5f;
    for (size_t n = 0; n < KQ_COUNT(names); n++) {
        const kq_format *format = kq_format_named(names[n]);
        const size_t expert_bytes = EXPERT_ROWS * kq_row_bytes(format, COLUMNS), last = four_gib / expert_bytes + 1;
        char *blocks = map_zeros((last + 1) * expert_bytes), *expert = blocks + last * expert_bytes;
        kq_random_blocks(format, expert, (int64_t)EXPERT_ROWS * COLUMNS, 1, &(uint64_t){1});
        float *expected = multiply(reference_device(), format, COLUMNS, EXPERT_ROWS, expert, 1, *input);
        int32_t ids[MANY_TOKENS];
        for (int i = 0; i < MANY_TOKENS; i++) ids[i] = (int32_t)last;

        const kq_matrix_shape shape = {format->type.id, COLUMNS, EXPERT_ROWS, (int)last + 1, MANY_TOKENS, 1};
        for (kq_device *const *device = test_devices(); *device; device++) {
            if (!has_room(*device)) continue;
            kq_matrix *matrix = make_sparse_stack(*device, shape, blocks);
            for (int tokens = 1; tokens <= MANY_TOKENS; tokens += MANY_TOKENS - 1) {
                memset(got, 0xff, sizeof got);
                const kq_product_args args = {tokens, input, .output = *got, .expert_ids = ids, 1};
                assert_ok(kq_matrix_multiply(matrix, &args));
                check_same_bits(got[tokens - 1], expected, EXPERT_ROWS, names[n], (*device)->info.name);
            }
            kq_matrix_free(matrix);
        }
        free(expected);
        munmap(blocks, (last + 1) * expert_bytes);
    }
}

/* Decodes the table's last row, the only one that is uploaded. */
static void embed_last_row(kq_device *device, kq_weight table, const void *blocks, float *row) {
    const kq_backend *backend = device->backend;
    kq_value output = {COLUMNS, COLUMNS};
    const kq_op op = {KQ_OP_EMBED, .embed = {&table, &output}};
    kq_schedule schedule = {&op, 1, 1, {1, 1, 1, 1}};
    const size_t table_bytes = KQ_ROUND_UP(backend->weight_bytes(device, &table), KQ_ALIGNMENT);
    const size_t row_bytes = COLUMNS * sizeof *row;
    const size_t size = table_bytes + row_bytes + backend->workspace_bytes(device, &op, &schedule.limits);
    assert_ok(backend->allocate(device, size, false, &table.data));
    output.data = (char *)table.data + table_bytes;
    schedule.workspace = (char *)output.data + row_bytes;

    const int32_t last = table.rows - 1;
    assert_ok(backend->upload(device, &table, &(kq_weight_part){0, last, 1, 1, blocks}));
    if (backend->prepare) assert_ok(backend->prepare(device, &schedule));
    assert_ok(backend->run(device, &schedule, 0, &(kq_batch){1, 1, 0, &last, &(kq_run){.count = 1}}));
    assert_ok(backend->read(device, row, output.data, row_bytes));
    if (backend->forget) backend->forget(device, &schedule);
    backend->release(device, table.data, size, false);
}

static void an_embedding_row_past_4_gib(void **state) {
    (void)state;
    if (!has_room(reference_device())) skip();
    for (size_t n = 0; n < KQ_COUNT(names); n++) {
        const kq_format *format = kq_format_named(names[n]);
        const int rows = (int)KQ_ROUND_UP(four_gib / kq_row_bytes(format, COLUMNS) + 1, KQ_UPLOAD_ROWS) + 1;
        void *blocks = random_blocks(format, COLUMNS, 1);
        float expected[COLUMNS], got[COLUMNS];
        kq_decode_row(format, blocks, COLUMNS, expected);
        for (kq_device *const *device = test_devices(); *device; device++) {
            if (!has_room(*device)) continue;
            embed_last_row(*device, (kq_weight){"table", format, COLUMNS, rows, 1}, blocks, got);
            check_same_bits(got, expected, COLUMNS, names[n], (*device)->info.name);
        }
        free(blocks);
    }
}

static void activation_rows_past_4_gib(void **state) {
    (void)state;
    enum { WIDTH = 256, ROWS = 3 };
    const size_t stride = ((size_t)1 << 27) + 1, size = MANY_TOKENS * stride * sizeof(float);
    float *dense = random_floats((int64_t)MANY_TOKENS * WIDTH, 1), *input = map_zeros(size), *output = input + WIDTH;
    for (size_t i = 0; i < MANY_TOKENS; i++) memcpy(input + i * stride, dense + i * WIDTH, WIDTH * sizeof *dense);
    for (size_t n = 0; n < KQ_COUNT(names); n++) {
        const kq_format *format = kq_format_named(names[n]);
        void *blocks = random_blocks(format, (int64_t)WIDTH * ROWS, 2);
        float *expected = multiply(reference_device(), format, WIDTH, ROWS, blocks, MANY_TOKENS, dense);
        for (kq_device *const *device = test_devices(); *device; device++) {
            for (size_t i = 0; i < MANY_TOKENS; i++) memset(output + i * stride, 0xff, ROWS * sizeof *output);
            kq_matrix *matrix = make_matrix(*device, (kq_matrix_shape){format->type.id, WIDTH, ROWS}, blocks);
            assert_ok(
                kq_matrix_multiply(matrix, &(kq_product_args){MANY_TOKENS, input, KQ_F32, stride, output, stride}));
            for (size_t i = 0; i < MANY_TOKENS; i++)
                check_same_bits(output + i * stride, expected + i * ROWS, ROWS, names[n], (*device)->info.name);
            kq_matrix_free(matrix);
        }
        free(blocks);
        free(expected);
    }
    munmap(input, size);
    free(dense);
}

static void a_matrix_row_past_4_gib(void **state) {
    (void)state;
    enum { ROWS = 1048577 };
    if (!has_room(reference_device())) skip();
    const kq_format *format = kq_format_named("Q8_0");
    const size_t row_bytes = kq_row_bytes(format, COLUMNS);
    char *blocks = map_zeros(ROWS * row_bytes), *last = memset(blocks + (ROWS - 1) * row_bytes, 1, row_bytes);
    for (size_t at = 0; at < row_bytes; at += format->type.block_bytes) kq_set_factors(format, last + at, 1, 0);
    static float input[MANY_TOKENS * COLUMNS], expected[ROWS];
    for (size_t i = 0; i < KQ_COUNT(input); i++) input[i] = 127;
    expected[ROWS - 1] = 520192;

    bool ran = false;
    for (kq_device *const *device = test_devices(); *device != reference_device(); device++) {
        if (!has_room(*device) || device_is_emulated(*device) ||
            ((*device)->host_memory && !getenv("KEEPQUANT_TEST_LARGE")))
            continue;
        for (int tokens = 1; tokens <= MANY_TOKENS; tokens += MANY_TOKENS - 1) {
            float *got = multiply(*device, format, COLUMNS, ROWS, blocks, tokens, input);
            check_same_bits(got + (size_t)(tokens - 1) * ROWS, expected, ROWS, "Q8_0", (*device)->info.name);
            free(got);
        }
        ran = true;
    }
    munmap(blocks, ROWS * row_bytes);
    if (!ran) skip();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_expert_past_4_gib),
        cmocka_unit_test(an_embedding_row_past_4_gib),
        cmocka_unit_test(activation_rows_past_4_gib),
        cmocka_unit_test(a_matrix_row_past_4_gib),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
