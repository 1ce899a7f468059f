/* Runs the selftest on every device, and shows on a faulty device that it notices.
 *
 *     test_selftest [DEVICE [FILTER]]     one device, printing each check as it ends */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/half.h"
#include "support/devices.h"
#include "support/test.h"

typedef struct {
    bool print_passes, print_failures;
    int checks, failures;
    char first_failure[512];
} tally;

static void count(void *user, const char *check, const char *failure) {
    tally *seen = user;
    seen->checks++;
    if (failure && !seen->failures++) snprintf(seen->first_failure, sizeof seen->first_failure, "%s", failure);
    if (failure && seen->print_failures) printf("FAIL %s: %s\n", check, failure);
    if (!failure && seen->print_passes) printf("ok   %s\n", check);
}

static bool passes(kq_device *device) {
    tally seen = {.print_failures = true};
    const kq_status status = kq_selftest(device, NULL, count, &seen);
    printf("%s: %d checks. %s\n", device->info.name, seen.checks, status == KQ_OK ? "" : kq_last_error());
    fflush(stdout);
    return status == KQ_OK && seen.checks > (int)device->kernel_count && !device->step_transfers;
}

static bool runs_on_fibers(const kq_device *device) { return strstr(device->info.name, ":fibers"); }

static void every_kernel_gives_the_references_bits(void **state) {
    (void)state;
    if (*test_devices() == reference_device()) skip();
    int failed = 0;
    for (kq_device *const *device = test_devices(); *device != reference_device(); device++)
        if (!runs_on_fibers(*device)) failed += !passes(*device);

    /* Fibers are slow and have one thread, so each such device gets a process. HIP's threads would not survive that. */
    for (kq_device *const *device = test_devices(); *device; device++) {
        if (!runs_on_fibers(*device)) continue;
        const pid_t child = fork();
        assert_true(child >= 0);
        if (child) continue;
        signal(SIGSEGV, SIG_DFL);
        _exit(!passes(*device));
    }
    for (int status; wait(&status) > 0; failed += status != 0)
        if (WIFSIGNALED(status)) printf("an emulator ended with signal %d\n", WTERMSIG(status));
    assert_int_equal(failed, 0);
}

/* ---- The reference, with one fault ---- */

typedef enum { NO_FAULT, LAST_BIT, SKIPS_WORK, WRITES_GAP, WRITES_NEXT_ROW, TRANSFERS, CODEBOOK, BREAKS } fault;

static fault injected;

static kq_status faulty_run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    if (injected == BREAKS) return KQ_ERROR_DEVICE;
    if (injected == SKIPS_WORK) return KQ_OK;
    const kq_status status = kq_ref_backend.run(device, schedule, first, batch);
    if (injected == NO_FAULT) return status;
    const kq_value *output = schedule->ops->matmul.products[0].output;
    uint32_t *last_row = (uint32_t *)output->data + (batch->tokens - 1) * output->stride;
    if (injected == LAST_BIT) last_row[output->width - 1] ^= 1;
    if (injected == WRITES_GAP) last_row[output->width] = 0;
    if (injected == WRITES_NEXT_ROW) last_row[output->stride] = 0;
    if (injected == TRANSFERS) device->step_transfers++;
    return status;
}

static kq_status faulty_codebooks(kq_device *device, kq_codebooks *host) {
    const kq_status status = kq_ref_backend.read_codebooks(device, host);
    if (injected == CODEBOOK) host->iq1_xxxs[255] ^= 1;
    return status;
}

static kq_status run_with(fault kind, const char *filter, tally *seen) {
    kq_backend backend = kq_ref_backend;
    backend.run = faulty_run;
    backend.read_codebooks = faulty_codebooks;
    kq_device device = *reference_device();
    device.backend = &backend;
    injected = kind;
    return kq_selftest(&device, filter, count, seen);
}

static void each_fault_is_reported_with_its_place(void **state) {
    (void)state;
    static const char check[] = "matmul/Q4_K/3 tokens, 37x256, strides";
    static const struct {
        fault kind;
        const char *filter, *message;
    } faults[] = {
        {LAST_BIT, check, "output[2][36] is "},
        {SKIPS_WORK, check, "output[0][0] is unwritten"},
        {WRITES_GAP, check, "output[2][37] is 0 (0x00000000), should be unwritten"},
        {WRITES_NEXT_ROW, check, "output[3][0] is 0 (0x00000000), should be unwritten"},
        {TRANSFERS, check, "inside the step"},
        {CODEBOOK, "codebooks", "should be"},
    };
    for (size_t i = 0; i < KQ_COUNT(faults); i++) {
        tally seen = {0};
        assert_fails(run_with(faults[i].kind, faults[i].filter, &seen), KQ_ERROR_DEVICE, "1 of 1 checks failed");
        if (!strstr(seen.first_failure, faults[i].message)) fail_msg("%s", seen.first_failure);
    }
    assert_ok(run_with(NO_FAULT, check, &(tally){0}));
}

static void a_device_error_stops_the_run(void **state) {
    (void)state;
    tally seen = {0};
    assert_fails(run_with(BREAKS, "matmul/Q4_K", &seen), KQ_ERROR_DEVICE, "matmul/Q4_K/1 token, 37x512");
    assert_int_equal(seen.checks, 1);
}

static void a_filter_that_matches_nothing_is_an_error(void **state) {
    (void)state;
    assert_fails(kq_selftest(reference_device(), "no such check", NULL, NULL), KQ_ERROR_ARGUMENT, "no such check");
}

static int run_one_device(const char *name, const char *filter) {
    setvbuf(stdout, NULL, _IOLBF, 0); /* after a crash, the last line shows how far it came */
    kq_device *device = NULL;
    tally seen = {.print_passes = true, .print_failures = true};
    const bool passed = kq_device_open(name, 0, &device) == KQ_OK && kq_selftest(device, filter, count, &seen) == KQ_OK;
    if (passed) printf("%d checks passed\n", seen.checks);
    else printf("%s\n", kq_last_error());
    kq_device_close(device);
    return !passed;
}

int main(int argc, char **argv) {
    if (argc > 1) return run_one_device(argv[1], argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kernel_gives_the_references_bits),
        cmocka_unit_test(each_fault_is_reported_with_its_place),
        cmocka_unit_test(a_device_error_stops_the_run),
        cmocka_unit_test(a_filter_that_matches_nothing_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
