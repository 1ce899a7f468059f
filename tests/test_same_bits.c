/* One input gives one set of logits: on every device, thread count and batch size, whatever else the batch holds and
 * whatever the slot held before. */
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "support/devices.h"
#include "support/models.h"
#include "support/test.h"

enum { SHORT = 19, EMULATED = 5, LONG = 530 };

/* One layer of each kind: every op, and both kinds of memory. */
static const char hybrid[] = "qwen35moe --layers 2 --attention-interval 2";

static void expect_logits(const kq_file *file, kq_device *device, kq_model_options options, const float *expected,
                          int count) {
    float *logits = logits_of(file, device, options, test_tokens(), count);
    const bool same = same_logits(logits, expected, count);
    free(logits);
    const kq_device_info info = kq_device_describe(device);
    if (!same) fail_msg("%s with %d threads and a batch of %d differs", info.name, info.threads, options.batch);
}

static void expect_on_every_device(const char *arguments, kq_model_options options) {
    kq_file *file = synthetic_file(arguments);
    float *expected = logits_of(file, reference_device(), options, test_tokens(), SHORT);
    assert_false(same_logits(expected, expected + TINY_VOCABULARY, 1));
    for (kq_device *const *device = test_devices(); *device; device++) {
        const int count = device_is_emulated(*device) ? EMULATED : SHORT;
        options.batch = count - 1;
        expect_logits(file, *device, options, expected, count);
    }
    free(expected);
    kq_file_close(file);
}

static void test_architecture(void **state) { expect_on_every_device(*state, (kq_model_options){0}); }

static void test_expanded(void **state) {
    (void)state;
    expect_on_every_device(hybrid, (kq_model_options){.expand = true});
}

static void test_byte_cache(void **state) {
    (void)state;
    expect_on_every_device(hybrid, (kq_model_options){.cache_bits = 8});
}

static bool is_quick(const kq_device *device) {
    const kq_device_info info = kq_device_describe(device);
    return device != reference_device() && !device_is_emulated(device) && strcmp(info.name, "cpu:scalar") != 0;
}

static void test_batch_sizes_and_threads(void **state) {
    (void)state;
    static const int batches[] = {1, 2, 3, 8, 9, 33, 64, 65, 200, 512}, threads[] = {1, 2, 3, 7};
    kq_file *file = synthetic_file(hybrid);
    float *expected = logits_of(file, reference_device(), (kq_model_options){.batch = 100}, test_tokens(), LONG);
    for (kq_device *const *device = test_devices(); *device; device++)
        for (size_t i = 0; i < KQ_COUNT(batches) && is_quick(*device); i++) {
            const kq_model_options options = {.batch = batches[i], .context = LONG + 100 * (int)i};
            expect_logits(file, *device, options, expected, KQ_MIN(LONG, 140 + 2 * batches[i]));
        }
    for (size_t i = 0; i < KQ_COUNT(threads); i++) {
        kq_device *device;
        assert_ok(kq_device_open("cpu", threads[i], &device));
        expect_logits(file, device, (kq_model_options){.batch = 150}, expected, 153);
        kq_device_close(device);
    }
    free(expected);
    kq_file_close(file);
}

/* With the 27B's heads, a prompt of nearly a whole batch fills a large GPU, which then takes its largest kernels. */
static void test_ragged_prompts(void **state) {
    (void)state;
    kq_file *file = synthetic_file("qwen35 --layers 2 --attention-interval 2 --heads 24 --kv-heads 4 --head-size 256");
    kq_device *cpu;
    assert_ok(kq_device_open("cpu", 0, &cpu));
    for (int bits = 8; bits <= 16; bits += 8) {
        float *expected =
            logits_of(file, cpu, (kq_model_options){.batch = 100, .cache_bits = bits}, test_tokens(), LONG);
        for (kq_device *const *device = test_devices(); *device; device++)
            for (int batch = 470; batch <= 512 && is_quick(*device); batch += 21)
                expect_logits(file, *device, (kq_model_options){.batch = batch, .cache_bits = bits}, expected, LONG);
        free(expected);
    }
    kq_device_close(cpu);
    kq_file_close(file);
}

/* A race shows only where every multiprocessor is busy, and then in one large product of dozens. */
static void test_full_width_repeatedly(void **state) {
    enum { REPEATS = 20 };
    kq_device *cpu, *const *gpu = test_devices();
    while (*gpu && (!is_quick(*gpu) || !strncmp(kq_device_describe(*gpu).name, "cpu", 3))) gpu++;
    if (!*gpu) skip();
    kq_file *file = synthetic_file(*state);
    assert_ok(kq_device_open("cpu", 0, &cpu));
    for (int bits = 8; bits <= 16; bits += 8) {
        kq_model_options options = {.cache_bits = bits};
        float *expected = logits_of(file, cpu, options, test_tokens(), LONG);
        for (int i = 0; i < REPEATS; i++) {
            options.batch = i % 2 ? 512 - 11 * i : 1 + i * i / 8;
            expect_logits(file, *gpu, options, expected, LONG);
        }
        free(expected);
    }
    kq_device_close(cpu);
    kq_file_close(file);
}

/* Conversation B, whose logits are known, and a model with three slots to hold it beside others. */
enum { B_LENGTH = 9 };

typedef struct {
    const float *expected;
    kq_model *model;
    kq_sequence *slots[3];
    float logits[B_LENGTH * TINY_VOCABULARY];
} conversations;

static kq_feed feed_other(kq_sequence *sequence, int count) {
    return (kq_feed){sequence, test_tokens() + 100 + kq_sequence_length(sequence), count, 1};
}

/* Feeds B's next `count` tokens to `sequence`, between two other feeds, and checks their logits. */
static void expect_b(conversations *talk, kq_sequence *sequence, int count, const kq_feed *before,
                     const kq_feed *after) {
    const int first = kq_sequence_length(sequence);
    kq_feed feeds[3];
    int feed_count = 0;
    if (before) feeds[feed_count++] = *before;
    feeds[feed_count++] = (kq_feed){sequence, test_tokens() + first, count, count, talk->logits};
    if (after) feeds[feed_count++] = *after;
    memset(talk->logits, 0xff, sizeof talk->logits);
    assert_ok(kq_model_step(talk->model, feeds, feed_count));
    assert_true(same_logits(talk->logits, talk->expected + (size_t)first * TINY_VOCABULARY, count));
}

static void converse(conversations *talk) {
    kq_sequence **slots = talk->slots;
    /* A, then B in the same slot. B starts with one token, fewer than the convolution's window. */
    assert_ok(kq_model_step(talk->model, (kq_feed[]){feed_other(slots[1], 5)}, 1));
    kq_sequence_clear(slots[1]);
    expect_b(talk, slots[1], 1, NULL, NULL);
    /* Between neighbours, decoding and then prefilling across the end of a batch. */
    expect_b(talk, slots[1], 1, (kq_feed[]){feed_other(slots[2], 1)}, (kq_feed[]){feed_other(slots[0], 1)});
    expect_b(talk, slots[1], 4, (kq_feed[]){feed_other(slots[0], 6)}, (kq_feed[]){feed_other(slots[2], 2)});
    /* A copy goes on from the same point, and leaves the original alone. */
    assert_ok(kq_sequence_copy(slots[0], slots[1]));
    assert_memory_equal(kq_sequence_tokens(slots[0]), test_tokens(), 6 * sizeof(kq_token));
    expect_b(talk, slots[0], 3, NULL, NULL);
    expect_b(talk, slots[1], 1, NULL, NULL);
    /* A cancelled, then B. */
    kq_sequence_clear(slots[2]);
    expect_b(talk, slots[2], 2, NULL, (kq_feed[]){feed_other(slots[1], 1)});
}

static void test_neighbours_and_slots(void **state) {
    (void)state;
    kq_file *file = synthetic_file(hybrid);
    float *expected = logits_of(file, reference_device(), (kq_model_options){0}, test_tokens(), B_LENGTH);
    for (kq_device *const *device = test_devices(); *device; device++) {
        conversations talk = {expected};
        assert_ok(
            kq_model_load(file, *device, &(kq_model_options){.context = 16, .batch = 8, .sequences = 3}, &talk.model));
        for (int i = 0; i < 3; i++) talk.slots[i] = kq_model_sequence(talk.model, i);
        converse(&talk);
        kq_model_free(talk.model);
    }
    free(expected);
    kq_file_close(file);
}

#define WITH(test, arguments) \
    { .name = (arguments), .test_func = (test), .initial_state = (arguments) }
#define ARCHITECTURE(arguments) WITH(test_architecture, arguments)

int main(void) {
    const struct CMUnitTest tests[] = {
        ARCHITECTURE("llama --rope-factors 1 --output-bias 1"),
        ARCHITECTURE("qwen2 --fused-qkv 1"),
        ARCHITECTURE("qwen3 --mix cycle --layers 5"),
        ARCHITECTURE("qwen3moe --fused-gate-up 1 --mix IQ4_XS"),
        ARCHITECTURE("qwen35 --key-heads 2 --value-heads 4"),
        ARCHITECTURE("qwen35 --key-heads 2 --value-heads 6 --layers 2 --attention-interval 2 --head-size 256"),
        ARCHITECTURE("qwen35moe --expert-ffn 512 --shared-ffn 512 --experts-used 8"),
        ARCHITECTURE("qwen35moe --mix cycle --layers 4 --expert-ffn 768 --shared-ffn 512 --experts-used 7"),
        cmocka_unit_test(test_expanded),
        cmocka_unit_test(test_byte_cache),
        cmocka_unit_test(test_batch_sizes_and_threads),
        cmocka_unit_test(test_ragged_prompts),
        WITH(test_full_width_repeatedly, "27B --layers 4 --vocabulary 512"),
        WITH(test_full_width_repeatedly, "27B --layers 4 --vocabulary 512 --mix cycle"),
        WITH(test_full_width_repeatedly, "35B-A3B --layers 4 --vocabulary 512 --mix IQ4_XS"),
        cmocka_unit_test(test_neighbours_and_slots),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
