/* The Tenstorrent back end's routines and layout, and, where KEEPQUANT_TTSIM names the simulator, all of it at work. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/tt/device.h"
#include "backend/tt/upload.h"
#include "base/random.h"
#include "support/devices.h"
#include "support/models.h"
#include "support/test.h"

#define MAIL(field) (KQ_TT_MAILBOX + offsetof(kq_tt_mailbox, field))

/* More than one level of the barrier's tree, and few enough to simulate quickly. */
enum { TILES = 14 };

static void products_meet_the_instruction_target(void **state) {
    (void)state;
    static kq_tt_routines routines;
    assert_ok(kq_tt_write_routines(&routines));
    int targets = 0;
    for (size_t i = 0; kq_format_at(i); i++) {
        const kq_tt_format_routines *own = &routines.formats[i];
        const char *name = kq_format_at(i)->type.name;
        if (!own->expand) continue;
        const double first = (own->expand_instructions + own->multiply_instructions) / (double)KQ_TT_BAND;
        const bool on_core = kq_tt_storage_of(kq_format_at(i)) == KQ_TT_SPLIT;
        printf("%-8s %6.1f Tensix instructions for 256 weights, %4.1f for each further token%s\n", name, first,
               own->multiply_instructions / (double)KQ_TT_BAND, on_core ? ", after the core decodes" : "");
        if (strstr("IQ4_XS IQ4_NL Q3_K IQ3_S", name)) assert_false(on_core);
        if (!strstr("Q4_K Q5_K Q6_K Q8_0", name)) continue;
        assert_true(!on_core && first <= 25);
        targets++;
    }
    assert_int_equal(targets, 4);
}

static void weights_keep_their_file_size(void **state) {
    (void)state;
    for (size_t i = 0; kq_format_at(i); i++) {
        const kq_weight weight = {"", kq_format_at(i), 5120, 192, 1};
        assert_int_equal(kq_tt_weight_bytes(NULL, &weight), kq_row_bytes(weight.format, weight.columns) * weight.rows);
        assert_true(kq_tt_string_halves(weight.format, KQ_TT_GROUPS) <= 2 * KQ_TT_STRING_PLANES);
    }
    assert_int_equal(kq_tt_weight_bytes(NULL, &(kq_weight){"", kq_format_named("Q8_0"), 576, 64, 1}), 18 * 34 * 64);
}

/* ---- On the simulator ---- */

static kq_tt_transport *open_transport(void) {
    const char *path = getenv("KEEPQUANT_TTSIM");
    if (!path || !*path) skip();
    kq_tt_transport *transport = NULL;
    assert_ok(kq_tt_open_simulator(path, &transport));
    return transport;
}

/* A card's memory does not start as zeros, so here it does not either. */
static kq_device *open_simulator(int tiles) {
    static uint8_t dirt[3 << 19];
    memset(dirt, 0xa5, sizeof dirt);
    kq_tt_chip chip = {open_transport()};
    for (int rank = 0; rank < tiles; rank++) assert_ok(kq_tt_write_tile(&chip, kq_tt_tile(rank), 0, dirt, sizeof dirt));
    kq_device *device;
    assert_ok(kq_tt_open(chip.transport, tiles, &(kq_device_info){"tt:sim"}, &device));
    return device;
}

static void report(void *user, const char *check, const char *failure) {
    ++*(int *)user;
    if (failure) printf("FAIL %s: %s\n", check, failure);
}

static void the_selftest_passes(void **state) {
    (void)state;
    kq_device *device = open_simulator(TILES);
    int checks = 0;
    const kq_status status = kq_selftest(device, NULL, report, &checks);
    assert_true(checks > (int)device->kernel_count);
    kq_device_close(device);
    assert_ok(status);
}

/* ---- Attention's exact arithmetic, on operands that whole vectors seldom give ---- */

enum { PLANES = 32, CASES = PLANES * KQ_TT_BAND, OPERANDS_AT = 0xe0000 };

/* The routine that a tile starts with is replaced by one that applies `write` to three arrays, and overwrites the
 * first. */
static void apply_on_vector_unit(void (*write)(kq_tt_assembler *), float operands[3][CASES]) {
    static uint32_t words[KQ_TT_ROUTINE_ROOM / 4];
    kq_tt_assembler as = {words};
    const kq_tt_common_routines common = {kq_tt_begin(&as)};
    words[as.count++] = OPERANDS_AT | KQ_TT_FIRST << 7 | 0x37; /* lui */
    kq_tt_set_up(&as);
    kq_tt_unpack(&as, 0, (kq_tt_place){KQ_TT_FIRST}, 3 * PLANES);
    for (int i = 0; i < 2 * PLANES; i++) {
        for (int reg = 0; reg < 3; reg++) kq_tt_load(&as, reg, reg * PLANES + i / 2, i % 2);
        write(&as);
        kq_tt_store(&as, 0, i / 2, i % 2);
    }
    kq_tt_pack(&as, (kq_tt_place){KQ_TT_FIRST}, 0, PLANES);
    kq_tt_end(&as);
    assert_false(as.failed);

    kq_tt_chip chip = {open_transport()};
    const kq_tt_image image = {kq_tt_firmware, words, kq_tt_firmware_end - kq_tt_firmware, 4 * as.count, common};
    assert_ok(kq_tt_write_tile(&chip, kq_tt_tile(0), OPERANDS_AT, operands, 3 * sizeof *operands));
    assert_ok(kq_tt_start(&chip, chip.transport, 1, &image));
    assert_ok(kq_tt_read_tile(&chip, kq_tt_tile(0), OPERANDS_AT, operands, sizeof *operands));
    kq_tt_stop(&chip);
}

static void write_multiply_add(kq_tt_assembler *as) { kq_tt_multiply_add(as, 0, 0, 1, 2); }
static void write_product(kq_tt_assembler *as) { kq_tt_times(as, 0, 0, 1); }
static void write_raised_product(kq_tt_assembler *as) { kq_tt_multiply_raised(as, 0, 0, 1); }

/* Each returns the right result. Here the product nearly cancels, is a hair off half of the addend's last place, or is
 * anywhere near. */
static float draw_sum(uint64_t *random, float *a, float *b, float *c) {
    const int kind = (int)(kq_random(random) % 4), exponent = (int)(kq_random(random) % 61) - 30;
    const float hair = (float)(kq_random(random) % 512) * 0x1p-23f, sign = copysignf(1, kq_random_signed(random));
    *a = kq_random_signed(random) / 3;
    *b = ldexpf(kq_random_signed(random) / 3, exponent);
    *c = kind == 0 ? -*a * *b * (1 + hair) : kq_random_signed(random) / 3;
    if (kind == 1) {
        *a = sign * (1 + hair);
        *b = ldexpf(1 - hair, ilogbf(*c) - 24);
    }
    return fmaf(*a, *b, *c);
}

/* Around the subnormals, and half of them with a power of two, which makes ties. */
static float draw_product(uint64_t *random, float *a, float *b, float *c) {
    const float x = ldexpf(kq_random_signed(random), -(int)(kq_random(random) % 140));
    *b = ldexpf(kq_random(random) % 2 ? 1 : kq_random_signed(random) / 3, -(int)(kq_random(random) % 40));
    *a = x * KQ_TT_RAISE;
    *c = 0;
    return x * *b * KQ_TT_RAISE;
}

static int count_wrong(void (*write)(kq_tt_assembler *), float (*draw)(uint64_t *, float *, float *, float *)) {
    static float operands[3][CASES], right[CASES];
    uint64_t random = 1;
    int wrong = 0;
    for (int round = 0; round < 8; round++) {
        for (int i = 0; i < CASES; i++) right[i] = draw(&random, &operands[0][i], &operands[1][i], &operands[2][i]);
        apply_on_vector_unit(write, operands);
        for (int i = 0; i < CASES; i++) wrong += operands[0][i] != right[i];
    }
    return wrong;
}

static void the_vector_unit_is_made_to_round_as_ieee_does(void **state) {
    (void)state;
    assert_int_equal(count_wrong(kq_tt_fuse, draw_sum), 0);
    assert_int_equal(count_wrong(write_raised_product, draw_product), 0);
    assert_true(count_wrong(write_multiply_add, draw_sum) > CASES);
    assert_true(count_wrong(write_product, draw_product) > CASES);
}

/* ---- Models ---- */

static void it_is_opened_only_by_name_and_refuses_experts(void **state) {
    (void)state;
    kq_device *device, *second;
    assert_fails(kq_device_open("tt:x", 0, &device), KQ_ERROR_DEVICE, "no device tt:x");
    kq_device_close(open_simulator(1));
    assert_ok(kq_device_open("auto", 1, &device));
    assert_true(device->backend != &kq_tt_backend);
    kq_device_close(device);

    assert_ok(kq_device_open("tt", 0, &device));
    assert_string_equal(device->info.name, "tt:sim");
    assert_fails(kq_device_open("tt:sim", 0, &second), KQ_ERROR_DEVICE, "already open");
    kq_file *file = synthetic_file("qwen3moe --layers 1");
    kq_model *model;
    assert_fails(kq_model_load(file, device, NULL, &model), KQ_ERROR_UNSUPPORTED, "the route op");
    kq_file_close(file);
    kq_device_close(device);
}

static void attention_models_give_the_references_bits_on_all_tiles(void **state) {
    (void)state;
    enum { TOKENS = 3 };
    kq_device *device = open_simulator(KQ_TT_TILES);
    kq_file *file = synthetic_file("qwen3 --mix UD-Q4_K_M");
    float *expected = logits_of(file, reference_device(), (kq_model_options){0}, test_tokens(), TOKENS);
    float *got = logits_of(file, device, (kq_model_options){0}, test_tokens(), TOKENS);
    assert_true(same_logits(got, expected, TOKENS));
    free(got);
    free(expected);
    kq_file_close(file);
    kq_device_close(device);
}

/* What crosses the transport while a step runs. */
static struct {
    kq_tt_transport inner;
    bool running;
    int doorbells, transfers_inside;
} watch;

static void watched_write(kq_tt_transport *transport, uint32_t offset, const void *host, uint32_t size) {
    watch.transfers_inside += watch.running;
    watch.inner.write(transport, offset, host, size);
    if (offset == MAIL(doorbell) && size == 4) watch.running = ++watch.doorbells;
}

static void watched_read(kq_tt_transport *transport, uint32_t offset, void *host, uint32_t size) {
    watch.inner.read(transport, offset, host, size);
    uint32_t asked;
    if (offset != MAIL(done)) {
        watch.transfers_inside += watch.running && offset != MAIL(progress);
    } else {
        watch.inner.read(transport, MAIL(doorbell), &asked, sizeof asked);
        watch.running = asked != kq_load32(host);
    }
}

static void a_delta_net_is_close_to_the_reference_and_takes_one_doorbell_a_step(void **state) {
    (void)state;
    enum { TOKENS = 4 };
    kq_device *device = open_simulator(TILES);
    kq_tt_transport *transport = ((kq_tt_device *)device)->chip.transport;
    watch.inner = *transport;
    transport->read = watched_read;
    transport->write = watched_write;

    kq_file *file = synthetic_file("qwen35");
    float *expected = logits_of(file, reference_device(), (kq_model_options){0}, test_tokens(), TOKENS);
    float *single = logits_of(file, device, (kq_model_options){.batch = 1}, test_tokens(), TOKENS);
    assert_int_equal(watch.doorbells, TOKENS);
    assert_int_equal(watch.transfers_inside, 0);
    float *together = logits_of(file, device, (kq_model_options){0}, test_tokens(), TOKENS);
    assert_true(same_logits(single, together, TOKENS));
    /* A last bit may move an activation's code, so the bound is that of quantization and not of rounding. */
    double error = 0, size = 0;
    for (int i = 0; i < TOKENS * TINY_VOCABULARY; i++) {
        error += pow(single[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    printf("relative error of the logits: %.3g\n", sqrt(error / size));
    assert_true(sqrt(error / size) < 0.02);
    free(together);
    free(single);
    free(expected);
    kq_file_close(file);
    kq_device_close(device);
}

static void copies_work_at_the_top_of_memory(void **state) {
    (void)state;
    enum { SIZE = 150001 };
    static uint8_t bytes[SIZE], again[SIZE];
    for (int i = 0; i < SIZE; i++) bytes[i] = (uint8_t)(i % 251);
    kq_device *device = open_simulator(2);
    const kq_backend *backend = device->backend;
    const uint64_t all = backend->free_bytes(device);
    void *data;
    assert_ok(backend->allocate(device, all, false, &data));
    char *from = (char *)data + 7, *to = (char *)data + all - SIZE;
    assert_ok(backend->write(device, from, bytes, SIZE));
    assert_ok(backend->copy(device, to, from, SIZE));
    assert_ok(backend->read(device, again, to, SIZE));
    assert_memory_equal(again, bytes, SIZE);
    kq_device_close(device);
}

/* This is the write that the driver makes when the program dies. */
static void the_stop_word_puts_every_core_back_in_reset(void **state) {
    (void)state;
    kq_device *device = open_simulator(TILES);
    kq_tt_chip *chip = &((kq_tt_device *)device)->chip;
    for (uint32_t stop = 0, reset; stop < 2; stop++) {
        assert_ok(kq_tt_write_tile(chip, kq_tt_tile(0), MAIL(stop), &stop, sizeof stop));
        for (int i = 0; i < 20; i++) chip->transport->idle(chip->transport);
        for (int rank = 0; rank < TILES; rank++) {
            assert_ok(kq_tt_read_tile(chip, kq_tt_tile(rank), KQ_TT_RESET_REGISTER, &reset, sizeof reset));
            assert_int_equal(reset == KQ_TT_ALL_IN_RESET, stop);
        }
    }
    kq_device_close(device);
}

int main(int count, char **arguments) {
    if (count > 1) cmocka_set_test_filter(arguments[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_meet_the_instruction_target),
        cmocka_unit_test(weights_keep_their_file_size),
        cmocka_unit_test(it_is_opened_only_by_name_and_refuses_experts),
        cmocka_unit_test(the_vector_unit_is_made_to_round_as_ieee_does),
        cmocka_unit_test(copies_work_at_the_top_of_memory),
        cmocka_unit_test(the_stop_word_puts_every_core_back_in_reset),
        cmocka_unit_test(attention_models_give_the_references_bits_on_all_tiles),
        cmocka_unit_test(a_delta_net_is_close_to_the_reference_and_takes_one_doorbell_a_step),
        cmocka_unit_test(the_selftest_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
