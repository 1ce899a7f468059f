/* The public matrix calls: layouts, stacks of experts, staging, and bad arguments. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "base/half.h"
#include "support/devices.h"
#include "support/products.h"
#include "support/test.h"

enum { COLUMNS = 256, ROWS = 21, EXPERTS = 5, SLOTS = 3, TOKENS = 11, GAP = 3, Q4_K = 12, Q4_K_ROW = 144 };

static const kq_matrix_shape plain = {Q4_K, COLUMNS, ROWS}, stack = {Q4_K, COLUMNS, ROWS, EXPERTS, TOKENS, SLOTS};

static uint8_t *blocks;
static float *input; /* whole sixteenths, which every element type holds */
static int32_t ids[TOKENS * SLOTS];

static int set_up(void **state) {
    (void)state;
    blocks = random_blocks(kq_format_find(Q4_K), (int64_t)COLUMNS * ROWS * EXPERTS, 1);
    input = random_floats((int64_t)TOKENS * SLOTS * COLUMNS, 2);
    for (int i = 0; i < TOKENS * SLOTS * COLUMNS; i++) input[i] = rintf(input[i] * 16) / 16;
    for (int i = 0; i < TOKENS * SLOTS; i++) ids[i] = i * i / 3 % EXPERTS;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    free(blocks);
    free(input);
    return 0;
}

/* The reference, posing as a device whose memory is not the host's. */
static kq_device *distant_device(void) {
    static kq_device device;
    device = *reference_device();
    device.host_memory = false;
    return &device;
}

static void check_row(const float *got, size_t input_row, size_t expert, const kq_device *device) {
    float *expected = multiply(reference_device(), kq_format_find(Q4_K), COLUMNS, ROWS,
                               blocks + expert * ROWS * Q4_K_ROW, 1, input + input_row * COLUMNS);
    check_same_bits(got, expected, ROWS, "one token and expert", device->info.name);
    free(expected);
}

static void check_layout(kq_device *device, kq_element element, size_t gap, int slots, bool per_slot) {
    static union {
        float floats[TOKENS * SLOTS * (COLUMNS + GAP)];
        uint16_t halves[TOKENS * SLOTS * (COLUMNS + GAP)];
    } rows;
    static float output[TOKENS * SLOTS * (ROWS + GAP)];
    memset(&rows, 0xff, sizeof rows);
    for (size_t i = 0; i < KQ_COUNT(output); i++) output[i] = 7;
    for (size_t i = 0; i < (size_t)TOKENS * SLOTS * COLUMNS; i++) {
        const size_t at = i + i / COLUMNS * gap;
        if (element == KQ_F32) rows.floats[at] = input[i];
        else rows.halves[at] = element == KQ_F16 ? kq_to_f16(input[i]) : kq_to_bf16(input[i]);
    }

    kq_matrix *matrix = make_matrix(device, slots ? stack : plain, blocks);
    const kq_product_args args = {
        TOKENS, &rows,   element, gap ? COLUMNS + gap : 0, output, gap ? ROWS + gap : 0, slots ? ids : NULL,
        slots,  per_slot};
    assert_ok(kq_matrix_multiply(matrix, &args));
    kq_matrix_free(matrix);

    const size_t each = KQ_MAX(slots, 1), stride = ROWS + gap;
    for (size_t row = 0; row < TOKENS * each; row++)
        check_row(output + row * stride, per_slot ? row : row / each, slots ? ids[row] : 0, device);
    for (size_t i = 0; i < KQ_COUNT(output); i++)
        if (i % stride >= ROWS || i / stride >= TOKENS * each) assert_true(output[i] == 7);
}

static void check_layouts(kq_device *device) {
    for (kq_element element = KQ_F32; element <= KQ_BF16; element++)
        for (size_t gap = 0; gap <= GAP; gap += GAP) {
            check_layout(device, element, gap, 0, false);
            check_layout(device, element, gap, SLOTS, false);
            check_layout(device, element, gap, SLOTS - 1, true);
        }
}

static void every_layout_gives_the_plain_product_of_each_token_and_expert(void **state) {
    (void)state;
    for (kq_device *const *device = test_devices(); *device; device++) check_layouts(*device);
    check_layouts(distant_device());
}

static void more_than_the_staging_buffers_hold_goes_through_in_turns(void **state) {
    (void)state;
    enum { WIDE = 1 << 17, MANY = 33, PAIR = 2 }; /* 1 MiB a token */
    const kq_matrix_shape shape = {kq_format_named("Q8_0")->type.id, WIDE, 1, PAIR, MANY, PAIR};
    void *weights = random_blocks(kq_format_find(shape.type), (int64_t)WIDE * PAIR, 3);
    float *rows = random_floats((int64_t)WIDE * MANY * PAIR, 4), results[2][MANY * PAIR];
    int32_t routes[MANY * PAIR];
    for (int i = 0; i < MANY * PAIR; i++) routes[i] = i % 7 % PAIR;
    for (int i = 0; i < 2; i++) {
        kq_matrix *matrix = make_matrix(i ? distant_device() : reference_device(), shape, weights);
        const kq_product_args args = {MANY, rows, .output = results[i], .expert_ids = routes, PAIR, true};
        assert_ok(kq_matrix_multiply(matrix, &args));
        kq_matrix_free(matrix);
    }
    check_same_bits(results[1], results[0], KQ_COUNT(*results), "staged", "ref");
    free(weights);
    free(rows);
}

static void a_bad_id_in_device_memory_gives_nan_and_one_error(void **state) {
    (void)state;
    for (kq_device *const *device = test_devices(); *device; device++) {
        if (!(*device)->host_memory) continue; /* test_matrix_cuda has those */
        kq_matrix *matrix = make_matrix(*device, stack, blocks);
        float output[2][ROWS];
        const int32_t routes[] = {EXPERTS, 1};
        const kq_product_args args = {1, input, .output = *output, .expert_ids = routes, 2, .on_device = true};
        assert_ok(kq_matrix_multiply(matrix, &args));
        assert_fails(kq_matrix_check(matrix, NULL), KQ_ERROR_ARGUMENT, "outside 0 to 4");
        assert_ok(kq_matrix_check(matrix, NULL));
        for (int i = 0; i < ROWS; i++) assert_int_equal(kq_bits_of(output[0][i]), KQ_NAN_BITS);
        check_row(output[1], 0, 1, *device);
        kq_matrix_free(matrix);
    }
}

static void bad_shapes_are_refused(void **state) {
    (void)state;
    static const struct {
        kq_matrix_shape shape;
        kq_status status;
        const char *message;
    } cases[] = {
        {{Q4_K, 0, 1}, KQ_ERROR_ARGUMENT, "column count is 0"},
        {{Q4_K, (1ll << 32) + COLUMNS, 1}, KQ_ERROR_ARGUMENT, "column count is 4294967552"},
        {{Q4_K, COLUMNS, -1}, KQ_ERROR_ARGUMENT, "row count is -1"},
        {{Q4_K, COLUMNS, INT64_MAX}, KQ_ERROR_ARGUMENT, "row count"},
        {{Q4_K, COLUMNS, 1, -1}, KQ_ERROR_ARGUMENT, "expert count"},
        {{Q4_K, COLUMNS, 1, 0, -1}, KQ_ERROR_ARGUMENT, "max_tokens"},
        {{Q4_K, COLUMNS, 1, 1, 0, KQ_MAX_SLOTS + 1}, KQ_ERROR_ARGUMENT, "max_slots"},
        {{Q4_K, 288, 1}, KQ_ERROR_ARGUMENT, "288 columns are not whole Q4_K blocks"},
        {{Q4_K, COLUMNS, 2}, KQ_ERROR_ARGUMENT, "is 288 bytes, but 144 were given"},
        {{4, COLUMNS, 1}, KQ_ERROR_UNSUPPORTED, "type 4"},
        {{15, COLUMNS, 1}, KQ_ERROR_UNSUPPORTED, "Q8_K"},
    };
    kq_matrix *matrix;
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        assert_fails(kq_matrix_create(reference_device(), &cases[i].shape, blocks, Q4_K_ROW, &matrix), cases[i].status,
                     cases[i].message);
        assert_null(matrix);
    }
    assert_fails(kq_matrix_create(NULL, &plain, blocks, 1, &matrix), KQ_ERROR_ARGUMENT, "needs a device");

    const kq_matrix_shape vast = {Q4_K, 1 << 20, 1 << 24};
    assert_fails(kq_matrix_create(reference_device(), &vast, blocks, (size_t)Q4_K_ROW << 36, &matrix), KQ_ERROR_MEMORY,
                 "MiB free");

    kq_device bare = *reference_device();
    bare.kernels = &(kq_kernel){KQ_OP_MATMUL, kq_format_find(Q4_K), "wider rows only", .size_step = 2 * COLUMNS};
    bare.kernel_count = 1;
    assert_fails(kq_matrix_create(&bare, &plain, blocks, (size_t)ROWS * Q4_K_ROW, &matrix), KQ_ERROR_UNSUPPORTED,
                 "ref has no kernel for a Q4_K matrix");
}

static void bad_products_are_refused_and_write_nothing(void **state) {
    (void)state;
    float output[TOKENS * SLOTS * ROWS] = {0};
    const int32_t past[] = {0, 1, 2, EXPERTS}, negative[] = {-1};
    const struct {
        bool stacked;
        kq_product_args args;
        const char *message;
    } cases[] = {
        {false, {-1, input, .output = output}, "-1 tokens"},
        {true, {TOKENS + 1, input, .output = output, .expert_ids = ids, 1}, "from 0 to 11"},
        {false, {1, NULL, .output = output}, "input is NULL"},
        {false, {1, input}, "output is NULL"},
        {false, {1, (char *)input + 2, .output = output}, "input is not aligned"},
        {false, {1, input, (kq_element)3, .output = output}, "input_element"},
        {false, {1, input, KQ_F32, COLUMNS - 1, output}, "input stride is 255"},
        {false, {1, input, KQ_F32, 0, output, (size_t)-1}, "output stride"},
        {false, {1, output, .output = output}, "over its input"},
        {false, {1, input, .output = output, .stream = output}, "not on_device"},
        {false, {1, input, .output = output, .expert_ids = ids, 1}, "not a stack"},
        {true, {1, input, .output = output}, "0 slots"},
        {true, {1, input, .output = output, .expert_ids = ids, SLOTS + 1}, "from 1 to 3"},
        {true, {1, input, .output = output, .slots = 1}, "expert_ids is NULL"},
        {true, {2, input, .output = output, .expert_ids = past, 2}, "token 1, slot 1 has expert id 5"},
        {true, {1, input, .output = output, .expert_ids = negative, 1}, "expert id -1"},
    };
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        kq_matrix *matrix = make_matrix(reference_device(), cases[i].stacked ? stack : plain, blocks);
        assert_fails(kq_matrix_multiply(matrix, &cases[i].args), KQ_ERROR_ARGUMENT, cases[i].message);
        assert_ok(kq_matrix_multiply(matrix, &(kq_product_args){.tokens = 0}));
        kq_matrix_free(matrix);
    }
    for (size_t i = 0; i < KQ_COUNT(output); i++) assert_true(output[i] == 0);
}

/* In place of running a schedule, checks that it reads 400 MiB, and from another copy in each op. */
static kq_status inspect_schedule(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    (void)first;
    size_t bytes = 0;
    for (int i = 0; i < schedule->op_count; i++) {
        const kq_matmul_op *op = &schedule->ops[i].matmul;
        const kq_weight *weight = op->products[0].weight;
        bytes += device->backend->weight_bytes(device, weight) / weight->experts * KQ_MAX(op->slots, 1);
        if (i) assert_ptr_not_equal(weight->data, schedule->ops[i - 1].matmul.products[0].weight->data);
        if (!op->expert_ids) continue;
        const int32_t *routes = op->expert_ids->data;
        assert_int_not_equal(routes[0], routes[1]);
        for (int slot = 0; slot < op->slots; slot++) assert_in_range(routes[slot], 0, weight->experts - 1);
    }
    assert_true(batch->tokens == 1 && batch->outputs == 1); /* a decode step */
    assert_true(bytes >= 400 << 20);
    return KQ_OK;
}

static kq_status skip_copy(kq_device *device, void *to, const void *from, size_t size) {
    (void)device, (void)to, (void)from, (void)size;
    return KQ_OK;
}

static void timing_rotates_the_weights(void **state) {
    (void)state;
    kq_backend backend = kq_ref_backend;
    backend.run = inspect_schedule;
    backend.copy = skip_copy;
    kq_device device = *reference_device();
    device.backend = &backend;
    const kq_matrix_shape shapes[] = {{Q4_K, 2048, 1024}, {Q4_K, 1024, 256, 16, 0, 2}};
    for (size_t i = 0; i < KQ_COUNT(shapes); i++) {
        double seconds = 0;
        assert_ok(kq_matrix_time(&device, &shapes[i], 1, &seconds));
        assert_true(seconds > 0);
    }
    assert_fails(kq_matrix_time(&device, &plain, 1, &(double){0}), KQ_ERROR_ARGUMENT, "too small to time");
    assert_fails(kq_matrix_time(&device, shapes, 0, &(double){0}), KQ_ERROR_ARGUMENT, "at least one token");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_gives_the_plain_product_of_each_token_and_expert),
        cmocka_unit_test(more_than_the_staging_buffers_hold_goes_through_in_turns),
        cmocka_unit_test(a_bad_id_in_device_memory_gives_nan_and_one_error),
        cmocka_unit_test(bad_shapes_are_refused),
        cmocka_unit_test(bad_products_are_refused_and_write_nothing),
        cmocka_unit_test(timing_rotates_the_weights),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
