/* A lazy load gives the same bits as a whole one, and never reads a file that has changed. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/engine.h"
#include "gguf/mapping.h"
#include "program/deferred.h"
#include "support/answers.h"
#include "support/devices.h"
#include "support/models.h"
#include "support/test.h"

enum { TOKENS = 7, LONG = 330 };

static const char mixture[] = "qwen35moe --layers 2 --attention-interval 2 --tied 0";

static void expect_same(const kq_file *file, kq_device *device, int batch, const float *expected, int count) {
    float *logits = logits_of(file, device, (kq_model_options){.batch = batch, .lazy = true}, test_tokens(), count);
    assert_true(same_logits(logits, expected, count));
    free(logits);
}

static void every_tier_gives_the_same_bits(void **state) {
    (void)state;
    static const char *const models[] = {mixture, "qwen3 --mix cycle --layers 5", "qwen2 --fused-qkv 1 --mix F16",
                                         "qwen3moe --layers 1 --fused-gate-up 1 --mix IQ4_XS"};
    for (size_t i = 0; i < KQ_COUNT(models); i++) {
        kq_file *file = synthetic_file(models[i]);
        float *expected = logits_of(file, reference_device(), (kq_model_options){0}, test_tokens(), TOKENS);
        for (kq_device *const *device = test_devices(); *device; device++)
            for (int batch = 1; batch < TOKENS && (*device)->backend->can_defer; batch += 4)
                expect_same(file, *device, batch, expected, TOKENS);
        free(expected);
        kq_file_close(file);
    }
}

typedef struct {
    kq_file *file;
    kq_device *cpu;
    kq_model *model;
    int writer; /* a descriptor of the file */
} rig;

static int open_rig(void **state) {
    static rig made;
    made.file = synthetic_file(mixture);
    assert_ok(kq_device_open("cpu", 3, &made.cpu));
    assert_ok(kq_model_load(made.file, made.cpu, &(kq_model_options){.context = TOKENS, .lazy = true}, &made.model));
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d",
             kq_gguf_mapping_of(made.file, kq_gguf_tensor_at(made.file, 0)->data)->descriptor);
    made.writer = open(path, O_RDWR | O_CLOEXEC);
    *state = &made;
    return made.writer < 0;
}

static int close_rig(void **state) {
    const rig *made = *state;
    kq_model_free(made->model);
    kq_device_close(made->cpu);
    kq_file_close(made->file);
    return close(made->writer);
}

static kq_status feed_first_token(const rig *made, float *logits) {
    kq_sequence *sequence = kq_model_sequence(made->model, 0);
    kq_sequence_clear(sequence);
    return kq_model_step(made->model, &(kq_feed){sequence, test_tokens(), 1, 1, logits}, 1);
}

/* With more rows than one set takes, an expert must still be read once. */
static void long_batches_give_the_same_bits(void **state) {
    const rig *made = *state;
    float *expected = logits_of(made->file, made->cpu, (kq_model_options){0}, test_tokens(), 2 * LONG);
    expect_same(made->file, made->cpu, LONG, expected, 2 * LONG);
    free(expected);
}

static void a_matrix_is_resident_from_its_second_use(void **state) {
    const rig *made = *state;
    const kq_program *program = &made->model->forecast.program;
    const kq_deferred *head = kq_program_find(program, "output.weight")->weight.deferred;
    const kq_deferred *table = kq_program_find(program, "token_embd.weight")->weight.deferred;
    const kq_deferred *experts = kq_program_find(program, "blk.0.ffn_up_exps.weight")->weight.deferred;
    const kq_op *route = program->ops;
    while (route->kind != KQ_OP_ROUTE) route++;
    for (int step = 0; step < 3; step++) {
        assert_ok(feed_first_token(made, NULL));
        assert_int_equal(head->resident, step > 0);
        assert_int_equal(experts->resident, step ? route->route.slots : 0);
        assert_int_equal(table->resident, 0);
    }
}

static void a_truncated_file_is_an_error(void **state) {
    const rig *made = *state;
    struct stat facts;
    assert_int_equal(fstat(made->writer, &facts) || ftruncate(made->writer, facts.st_size / 2), 0);
    for (int step = 0; step < 3; step++) assert_fails(feed_first_token(made, NULL), KQ_ERROR_IO, "has changed");
}

static void a_rewritten_file_is_an_error(void **state) {
    const rig *made = *state;
    assert_ok(feed_first_token(made, NULL));
    assert_int_equal(futimens(made->writer, (struct timespec[]){{1}, {1}}), 0);
    assert_fails(feed_first_token(made, NULL), KQ_ERROR_IO, "has changed");
}

static void a_gpu_does_not_load_a_rewritten_file(void **state) {
    const rig *made = *state;
    assert_int_equal(futimens(made->writer, (struct timespec[]){{1}, {1}}), 0);
    kq_device *const *device = test_devices();
    while (*device && (*device)->host_memory) device++;
    if (!*device) skip();
    kq_model *model;
    assert_fails(kq_model_load(made->file, *device, NULL, &model), KQ_ERROR_IO, "has changed");
}

static int fail_to_read(const void *file, const void *blocks, size_t size, void *to) {
    (void)file, (void)blocks, (void)size, (void)to;
    return EIO;
}

static void a_failed_read_is_not_kept(void **state) {
    const rig *made = *state;
    float *expected = logits_of(made->file, made->cpu, (kq_model_options){0}, test_tokens(), 1);
    float logits[TINY_VOCABULARY];
    kq_deferred *experts =
        kq_program_find(&made->model->forecast.program, "blk.1.ffn_gate_exps.weight")->weight.deferred;
    experts->read = fail_to_read;
    for (int step = 0; step < 3; step++) assert_fails(feed_first_token(made, NULL), KQ_ERROR_IO, "ffn_gate_exps");
    experts->read = kq_mapping_read;
    assert_ok(feed_first_token(made, logits));
    assert_true(same_logits(logits, expected, 1));
    free(expected);
}

/* The short head is a view of the whole one's first rows. */
static void drafts_are_those_of_a_whole_load(void **state) {
    (void)state;
    answer answers[2];
    for (int lazy = 0; lazy < 2; lazy++) {
        workbench bench = open_workbench("qwen35 --layers 2 --attention-interval 2 --mtp 1", NULL,
                                         (kq_model_options){.speculation = true, .lazy = lazy});
        kq_request request = request_of(test_tokens(), 5, 12);
        request.drafts = 2;
        submit(&bench, request, &answers[lazy]);
        finish(&bench);
        check_answer(&bench, request, &answers[lazy]);
        close_workbench(&bench);
    }
    assert_true(answers[1].last.drafted > 0);
    assert_int_equal(answers[0].last.accepted, answers[1].last.accepted);
    assert_memory_equal(answers[0].tokens, answers[1].tokens, 12 * sizeof(kq_token));
}

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, open_rig, close_rig)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_tier_gives_the_same_bits),
        RIGGED(long_batches_give_the_same_bits),
        RIGGED(a_matrix_is_resident_from_its_second_use),
        RIGGED(a_truncated_file_is_an_error),
        RIGGED(a_rewritten_file_is_an_error),
        RIGGED(a_gpu_does_not_load_a_rewritten_file),
        RIGGED(a_failed_read_is_not_kept),
        cmocka_unit_test(drafts_are_those_of_a_whole_load),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
