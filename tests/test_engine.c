/* Admission, the memory plan, the fit check and the step's own rules, watched through a back end that counts. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "program/operands.h"
#include "support/devices.h"
#include "support/models.h"
#include "support/test.h"

/* The CPU, with a kernel table that a test can thin out. */
static struct {
    kq_device *device;
    const kq_backend *real;
    const kq_kernel *real_kernels;
    kq_backend backend;
    kq_kernel kernels[256];
    uint64_t free_bytes;
    size_t allocations, allocated_bytes, uploads;
} spy;

static kq_status counting_allocate(kq_device *device, size_t size, bool guarded, void **data) {
    spy.allocations++;
    spy.allocated_bytes += size;
    KQ_TRY(spy.real->allocate(device, size, guarded, data));
    memset(*data, 0xff, size);
    return KQ_OK;
}

static kq_status counting_upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    spy.uploads++;
    return spy.real->upload(device, weight, part);
}

static uint64_t set_free_bytes(const kq_device *device) {
    (void)device;
    return spy.free_bytes;
}

static int open_spy(void **state) {
    (void)state;
    memset(&spy, 0, sizeof spy);
    if (kq_device_open("cpu", 1, &spy.device) || spy.device->kernel_count > KQ_COUNT(spy.kernels)) return -1;
    spy.backend = *(spy.real = spy.device->backend);
    spy.backend.allocate = counting_allocate;
    spy.backend.upload = counting_upload;
    spy.backend.free_bytes = set_free_bytes;
    spy.free_bytes = 1 << 30;
    spy.real_kernels = spy.device->kernels;
    spy.device->kernels = memcpy(spy.kernels, spy.real_kernels, spy.device->kernel_count * sizeof *spy.kernels);
    spy.device->backend = &spy.backend;
    return 0;
}

static int close_spy(void **state) {
    (void)state;
    spy.device->backend = spy.real;
    spy.device->kernels = spy.real_kernels;
    kq_device_close(spy.device);
    return 0;
}

/* Makes a row take nothing that a tiny model has. */
static void narrow_kernel(kq_op_kind op, const char *format) {
    for (size_t i = 0; i < spy.device->kernel_count; i++)
        if (spy.kernels[i].op == op && spy.kernels[i].format == (format ? kq_format_named(format) : NULL))
            spy.kernels[i].size_limit = 1;
}

static void expect_refusal(const kq_file *file, kq_model_options options, kq_status status, const char *part) {
    kq_model *model;
    const size_t before = spy.allocations + spy.uploads;
    assert_fails(kq_model_load(file, spy.device, &options, &model), status, part);
    assert_null(model);
    assert_int_equal(spy.allocations + spy.uploads, before);
    assert_non_null(strstr(kq_last_error(), spy.device->info.name));
}

static kq_model_info load_and_describe(const kq_file *file, kq_model_options options) {
    kq_model *model;
    assert_ok(kq_model_load(file, spy.device, &options, &model));
    const kq_model_info info = *kq_model_describe(model);
    kq_model_free(model);
    return info;
}

static kq_model_info forecast_of(const kq_file *file, kq_model_options options) {
    kq_inspection *inspection;
    assert_ok(kq_inspect(file, spy.device, &options, &inspection));
    const kq_model_info info = inspection->model;
    kq_inspection_free(inspection);
    return info;
}

static void test_a_missing_format_is_refused_by_name(void **state) {
    (void)state;
    kq_file *file = synthetic_file("qwen35moe");
    narrow_kernel(KQ_OP_MATMUL, "Q6_K");
    expect_refusal(file, (kq_model_options){0}, KQ_ERROR_UNSUPPORTED, "--expand");

    kq_inspection *inspection;
    assert_ok(kq_inspect(file, spy.device, NULL, &inspection));
    assert_false(inspection->model.fits);
    assert_non_null(strstr(inspection->refusal, "Q6_K:"));
    int refused = 0;
    for (const kq_tensor_info *tensor = inspection->tensors; tensor < inspection->tensors + inspection->tensor_count;
         tensor++) {
        char word[80];
        snprintf(word, sizeof word, " %s", tensor->name);
        const bool lacks_kernel = !strcmp(tensor->type, "Q6_K");
        assert_int_equal(!strcmp(tensor->route, "refused"), lacks_kernel);
        assert_int_equal(!!strstr(inspection->refusal, word), lacks_kernel);
        refused += lacks_kernel;
    }
    assert_true(refused > 3);
    kq_inspection_free(inspection);

    load_and_describe(file, (kq_model_options){.context = 8, .expand = true});
    narrow_kernel(KQ_OP_MATMUL, "BF16");
    expect_refusal(file, (kq_model_options){0}, KQ_ERROR_UNSUPPORTED, "output.weight");
    assert_null(strstr(kq_last_error(), "--expand"));
    kq_file_close(file);
}

static void test_a_tied_table_needs_both_kernels(void **state) {
    (void)state;
    kq_file *tied = synthetic_file("llama --tied 1"), *untied = synthetic_file("llama");
    narrow_kernel(KQ_OP_EMBED, "Q6_K");
    expect_refusal(tied, (kq_model_options){0}, KQ_ERROR_UNSUPPORTED, "Q6_K: token_embd.weight\n");
    load_and_describe(untied, (kq_model_options){.context = 8});
    kq_file_close(tied);
    kq_file_close(untied);
}

static void test_a_missing_op_is_refused(void **state) {
    (void)state;
    kq_file *file = synthetic_file("qwen35");
    narrow_kernel(KQ_OP_DELTA, NULL);
    expect_refusal(file, (kq_model_options){0}, KQ_ERROR_UNSUPPORTED, "the delta op with heads of size 128");
    assert_null(strstr(kq_last_error(), "--expand"));
    kq_file_close(file);
}

static void test_a_missing_byte_cache_is_refused(void **state) {
    (void)state;
    kq_file *file = synthetic_file("llama");
    for (size_t i = 0; i < spy.device->kernel_count; i++)
        if (spy.kernels[i].byte_cache) spy.kernels[i].size_limit = 1;
    expect_refusal(file, (kq_model_options){.cache_bits = 8}, KQ_ERROR_UNSUPPORTED, "and an 8-bit cache");
    assert_non_null(strstr(kq_last_error(), "--cache-bits 16"));
    assert_int_equal(load_and_describe(file, (kq_model_options){.context = 8}).cache_bits, 16);
    kq_inspection *inspection;
    assert_fails(kq_inspect(file, spy.device, &(kq_model_options){.cache_bits = 4}, &inspection), KQ_ERROR_ARGUMENT,
                 "8 or 16 bits");
    kq_file_close(file);
}

static void test_the_fit_is_checked_to_the_byte(void **state) {
    (void)state;
    kq_file *file = synthetic_file("qwen35");
    const uint64_t needed = forecast_of(file, (kq_model_options){.context = 1000}).total_bytes;
    expect_refusal(file, (kq_model_options){.context = 1000, .memory_budget = needed - 1}, KQ_ERROR_MEMORY, "budget");
    expect_refusal(file, (kq_model_options){.context = 1000, .memory_budget = needed, .expand = true}, KQ_ERROR_MEMORY,
                   "leaving out --expand");
    assert_non_null(strstr(kq_last_error(), "--cache-bits 8"));
    expect_refusal(file, (kq_model_options){.memory_budget = 1000}, KQ_ERROR_MEMORY, "does not fit");
    load_and_describe(file, (kq_model_options){.context = 1000, .memory_budget = needed});
    assert_int_equal(spy.allocated_bytes, needed);

    /* A budget is no licence to take more than there is. */
    spy.free_bytes = needed - 1;
    expect_refusal(file, (kq_model_options){.context = 1000, .memory_budget = 2 * needed}, KQ_ERROR_MEMORY,
                   "free memory");
    kq_file_close(file);
}

static void test_the_default_and_longest_contexts_fit(void **state) {
    (void)state;
    kq_file *file = synthetic_file("llama --context 100000");
    assert_int_equal(forecast_of(file, (kq_model_options){0}).context, 32768);
    assert_int_equal(forecast_of(file, (kq_model_options){0}).max_context, 100000);

    spy.free_bytes = forecast_of(file, (kq_model_options){.context = 3000}).total_bytes;
    const kq_model_info info = load_and_describe(file, (kq_model_options){0});
    assert_in_range(info.max_context, 3000, 3256);
    assert_in_range(info.context, 2000, info.max_context - 1);
    assert_true(forecast_of(file, (kq_model_options){.context = info.max_context}).fits);
    assert_false(forecast_of(file, (kq_model_options){.context = info.max_context + 1}).fits);
    assert_false(forecast_of(file, (kq_model_options){.context = info.max_context, .sequences = 2}).fits);
    kq_file_close(file);
}

static void test_nothing_is_allocated_after_load(void **state) {
    (void)state;
    enum { COUNT = 150 };
    kq_file *file = synthetic_file("qwen35moe --layers 2 --attention-interval 2");
    float *expected = logits_of(file, test_devices()[0], (kq_model_options){0}, test_tokens(), 2);
    float *logits = calloc((size_t)COUNT * TINY_VOCABULARY, sizeof *logits);
    kq_model *model;
    assert_ok(kq_model_load(file, spy.device, &(kq_model_options){.context = COUNT, .batch = 64}, &model));

    const struct mallinfo2 before = mallinfo2();
    assert_ok(kq_model_step(model, &(kq_feed){kq_model_sequence(model, 0), test_tokens(), COUNT, COUNT, logits}, 1));
    const struct mallinfo2 after = mallinfo2();
    assert_int_equal(after.uordblks + after.hblkhd, before.uordblks + before.hblkhd);
    assert_int_equal(spy.allocations, 1);
    assert_int_equal(spy.allocated_bytes, kq_model_describe(model)->total_bytes);
    assert_true(same_logits(logits, expected, 2)); /* though the memory started as NaN */
    free(logits);
    free(expected);
    kq_model_free(model);
    kq_file_close(file);
}

static void assert_apart(const kq_value *const *these, const kq_value *const *those) {
    for (; *these; these++)
        for (const kq_value *const *other = those; *other; other++) {
            const kq_buffer *a = kq_buffer_of(*these), *b = kq_buffer_of(*other);
            assert_true(a == b || a->offset + a->size <= b->offset || b->offset + b->size <= a->offset);
        }
}

static void test_the_plan(void **state) {
    (void)state;
    kq_file *file = synthetic_file("qwen35moe --layers 8 --tied 1");
    kq_forecast forecast = {0};
    assert_ok(kq_forecast_model(file, spy.device, &(kq_model_options){0}, &forecast));
    const kq_program *program = &forecast.program;

    kq_operands previous = {0};
    size_t weights_end = 0, unpacked = 0;
    for (const kq_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const kq_operands operands = kq_operands_of(op);
        assert_apart(operands.outputs, operands.outputs);
        assert_apart(operands.outputs, operands.inputs);
        assert_apart(operands.outputs, previous.inputs);
        previous = operands;
        for (const kq_weight *const *weight = operands.weights; *weight && op->kind == KQ_OP_MATMUL; weight++) {
            assert_true(kq_constant_of(*weight)->offset >= weights_end);
            weights_end = kq_constant_of(*weight)->offset + kq_constant_of(*weight)->size;
        }
    }
    assert_ptr_equal(program->ops[0].embed.table,
                     program->ops[program->stages[KQ_STAGE_MODEL].head].matmul.products[0].weight);
    assert_int_equal(weights_end, forecast.plan.constants);
    for (const kq_buffer *buffer = program->buffers; buffer; buffer = buffer->next) unpacked += buffer->size;
    assert_true(forecast.plan.values < unpacked / 6);
    kq_forecast_clear(&forecast);
    kq_file_close(file);
}

static void test_picks_and_trailing_outputs(void **state) {
    (void)state;
    enum { COUNT = 90, OUTPUTS = 70 };
    kq_file *file = synthetic_file("llama");
    float *logits = logits_of(file, spy.device, (kq_model_options){0}, test_tokens(), COUNT);
    kq_model *model;
    assert_ok(kq_model_load(file, spy.device, &(kq_model_options){.batch = 64}, &model));
    kq_token picks[OUTPUTS];
    assert_ok(
        kq_model_step(model, &(kq_feed){kq_model_sequence(model, 0), test_tokens(), COUNT, OUTPUTS, NULL, picks}, 1));
    for (size_t i = 0; i < OUTPUTS; i++) {
        const float *row = logits + (COUNT - OUTPUTS + i) * TINY_VOCABULARY;
        assert_in_range(picks[i], 0, TINY_VOCABULARY - 1);
        for (int id = 0; id < TINY_VOCABULARY; id++) assert_true(row[id] <= row[picks[i]]);
    }
    free(logits);
    kq_model_free(model);
    kq_file_close(file);
}

static void test_a_bad_step_changes_nothing(void **state) {
    (void)state;
    kq_file *file = synthetic_file("llama");
    kq_model *model, *other;
    assert_fails(kq_model_load(file, spy.device, &(kq_model_options){.batch = -1}, &model), KQ_ERROR_ARGUMENT, "batch");
    assert_ok(kq_model_load(file, spy.device, &(kq_model_options){.context = 8, .sequences = 2}, &model));
    assert_ok(kq_model_load(file, spy.device, &(kq_model_options){.context = 8}, &other));
    kq_sequence *first = kq_model_sequence(model, 0), *second = kq_model_sequence(model, 1);
    assert_null(kq_model_sequence(model, 2));
    const kq_token *tokens = test_tokens();
    const kq_feed good = {first, tokens, 4};
    assert_ok(kq_model_step(model, &good, 1));

    const struct {
        kq_feed feed;
        kq_status status;
        const char *message;
    } cases[] = {
        {{second, tokens, 9}, KQ_ERROR_CONTEXT, "9 tokens do not fit in a context of 8"},
        {{second, (kq_token[]){TINY_VOCABULARY}, 1}, KQ_ERROR_ARGUMENT, "token id 512"},
        {{second, (kq_token[]){-1}, 1}, KQ_ERROR_ARGUMENT, "token id -1"},
        {{second, tokens, 1, 2}, KQ_ERROR_ARGUMENT, "2 outputs from 1 tokens"},
        {{first, tokens, 1}, KQ_ERROR_ARGUMENT, "fed twice"},
        {{kq_model_sequence(other, 0), tokens, 1}, KQ_ERROR_ARGUMENT, "not one of this model's"},
    };
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        assert_fails(kq_model_step(model, (kq_feed[]){good, cases[i].feed}, 2), cases[i].status, cases[i].message);
        assert_int_equal(kq_sequence_length(first), 4);
        assert_int_equal(kq_sequence_length(second), 0);
    }
    assert_fails(kq_sequence_copy(first, kq_model_sequence(other, 0)), KQ_ERROR_ARGUMENT, "different models");
    assert_ok(kq_model_step(model, &good, 1));
    assert_fails(kq_model_step(model, &good, 1), KQ_ERROR_CONTEXT, "12 tokens");
    kq_model_free(other);
    kq_model_free(model);
    kq_file_close(file);
}

#define SPIED(test) cmocka_unit_test_setup_teardown(test, open_spy, close_spy)

int main(void) {
    const struct CMUnitTest tests[] = {
        SPIED(test_a_missing_format_is_refused_by_name),
        SPIED(test_a_tied_table_needs_both_kernels),
        SPIED(test_a_missing_op_is_refused),
        SPIED(test_a_missing_byte_cache_is_refused),
        SPIED(test_the_fit_is_checked_to_the_byte),
        SPIED(test_the_default_and_longest_contexts_fit),
        SPIED(test_nothing_is_allocated_after_load),
        SPIED(test_the_plan),
        SPIED(test_picks_and_trailing_outputs),
        SPIED(test_a_bad_step_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
