/* Which AMD GPUs are taken, and how much memory they are held to have, on a stand-in for HIP's library. */
#include <dlfcn.h>
#include <string.h>

#include "backend/gpu/cards.h"
#include "backend/gpu/gpu.h"
#include "backend/host.h"
#include "hip/cards.h"
#include "support/test.h"

/* Once it is loaded, the library under test finds it by its name. */
static void install(const mock_card *cards) {
    static void *library;
    if (!library) library = dlopen(BUILD_FOLDER "/tests/hip/libamdhip64.so.7", RTLD_NOW);
    assert_non_null(library);
    *(const mock_card **)dlsym(library, "mock_cards") = cards;
}

static void expect_refusal(const char *name, const char *reason) {
    kq_device *device;
    assert_fails(kq_device_open(name, 0, &device), KQ_ERROR_DEVICE, reason);
    kq_device_info listed[2];
    const size_t count = kq_rocm_backend.list(listed, KQ_COUNT(listed));
    for (size_t i = 0; i < count; i++)
        if (!strcmp(listed[i].name, name) && !listed[i].available && strstr(listed[i].description, reason)) return;
    fail_msg("the list of devices does not say that %s is refused with \"%s\"", name, reason);
}

static void a_runtime_without_a_card_says_why(void **state) {
    (void)state;
    install((mock_card[]){{0}});
    expect_refusal("rocm", "finds no GPU; it needs access to /dev/kfd");
}

static void other_cards_are_refused_by_name(void **state) {
    (void)state;
    install((mock_card[]){{"Instinct MI300X", "gfx942:sramecc+:xnack-"}, {"Radeon RX 5700", "gfx1010:xnack-"}, {0}});
    expect_refusal("rocm:0", "Instinct MI300X, gfx942: not supported");
    expect_refusal("rocm:1", "Radeon RX 5700, gfx1010: not supported");
    kq_device *device;
    assert_ok(kq_device_open("auto", 1, &device));
    assert_null(strstr(device->info.name, "rocm"));
    kq_device_close(device);
}

static void a_card_that_the_build_left_out_names_the_option(void **state) {
    (void)state;
    if (kq_gpu_best_image(0x1151, false)) skip();
    install((mock_card[]){{"Radeon 8060S", "gfx1151"}, {0}});
    expect_refusal("rocm:0", "-DKEEPQUANT_ROCM_TARGETS=gfx1151");
}

/* The stand-in cannot load code, so the attempt ends in its refusal. */
static void a_refused_gpu_does_not_hide_the_next(void **state) {
    (void)state;
    kq_device_info nvidia;
    kq_cuda_backend.list(&nvidia, 1);
    if (nvidia.available || !kq_gpu_best_image(0x1100, false)) skip();
    install((mock_card[]){{"Radeon Graphics", "gfx1036", true}, {"Radeon RX 7900 XTX", "gfx1100"}, {0}});
    kq_device *device;
    assert_fails(kq_device_open("auto", 0, &device), KQ_ERROR_DEVICE, "HIP: unknown error (error 801");
}

/* What a model may take. Opening the card would need code for it. */
static uint64_t budget_of(mock_card mock) {
    install((mock_card[]){mock, {0}});
    kq_gpu gpu = {0};
    kq_gpu_card card;
    assert_ok(kq_amd.start(false, &gpu.driver, &(int){0}));
    assert_ok(kq_amd.describe(&gpu.driver, 0, false, &card));
    assert_int_equal(gpu.driver.context_retain(&gpu.context, card.handle), 0);
    gpu.shares_host_memory = card.shares_host_memory;
    return kq_gpu_free_bytes(&gpu.base);
}

static void an_integrated_gpu_has_no_more_than_the_host_can_give(void **state) {
    (void)state;
    const size_t host = kq_host_total_bytes();
    assert_int_equal(budget_of((mock_card){"discrete", "gfx1100", false, host, host}), host);
    assert_in_range(budget_of((mock_card){"shared", "gfx1151", true, host, host}), 1, host - 1);
    assert_int_equal(budget_of((mock_card){"shared, nearly full", "gfx1151", true, host, 4096}), 4096);
    assert_int_equal(budget_of((mock_card){"set aside", "gfx1151", true, 3 * host, 2 * host}), 2 * host);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_runtime_without_a_card_says_why),
        cmocka_unit_test(other_cards_are_refused_by_name),
        cmocka_unit_test(a_card_that_the_build_left_out_names_the_option),
        cmocka_unit_test(a_refused_gpu_does_not_hide_the_next),
        cmocka_unit_test(an_integrated_gpu_has_no_more_than_the_host_can_give),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
