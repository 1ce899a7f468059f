/* kq_selftest: walks a device's kernel table, and checks each row against the reference. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "selftest/trial.h"

static kq_kernel_checks *const checks[KQ_OP_KINDS] = {
    [KQ_OP_EMBED] = kq_check_embed, [KQ_OP_MATMUL] = kq_check_matmul, [KQ_OP_ATTENTION] = kq_check_attention,
    [KQ_OP_DELTA] = kq_check_delta, [KQ_OP_ROUTE] = kq_check_route,   [KQ_OP_COMBINE] = kq_check_combine,
    [KQ_OP_PICK] = kq_check_pick,
};

static void check_codebooks(kq_suite *suite) {
    const char *name = "codebooks";
    if (!kq_suite_wants(suite, name)) return;
    kq_codebooks seen;
    memset(&seen, 0xff, sizeof seen);
    const kq_status status = suite->device->backend->read_codebooks(suite->device, &seen);

    const uint32_t *got = (const uint32_t *)&seen, *expected = (const uint32_t *)&kq_host_codebooks;
    char failure[96] = "";
    for (size_t i = 0; i < sizeof seen / sizeof *got && !*failure; i++)
        if (got[i] != expected[i])
            snprintf(failure, sizeof failure, "word %zu is 0x%08x, should be 0x%08x", i, got[i], expected[i]);
    kq_suite_record(suite, name, status, *failure ? failure : NULL);
}

kq_device_class kq_classify_device(const kq_device *device) {
    if (strstr(device->info.name, ":fibers") || strstr(device->info.description, "emulator")) return KQ_EMULATOR;
    if (strstr(device->info.name, ":sim")) return KQ_SIMULATOR;
    return device->host_memory ? KQ_PROCESSOR : KQ_ACCELERATOR;
}

kq_status kq_selftest(kq_device *device, const char *filter, kq_selftest_report *report, void *user) {
    if (!device) return kq_fail(KQ_ERROR_ARGUMENT, "the selftest needs a device");
    kq_suite suite = {device, NULL, kq_classify_device(device), filter, report, user};
    KQ_TRY(kq_device_open("ref", 0, &suite.reference));
    check_codebooks(&suite);
    for (size_t i = 0; i < device->kernel_count && suite.status == KQ_OK; i++)
        checks[device->kernels[i].op](&suite, &device->kernels[i]);
    kq_device_close(suite.reference);

    KQ_TRY(suite.status);
    if (!suite.checks)
        return kq_fail(KQ_ERROR_ARGUMENT, "no check of %s has \"%s\" in its name", device->info.name, filter);
    if (!suite.failures) return KQ_OK;
    return kq_fail(KQ_ERROR_DEVICE, "%d of %d checks failed on %s", suite.failures, suite.checks, device->info.name);
}
