/* `selftest`: every kernel of a device against the reference. */
#include "commands.h"
#include "progress.h"

typedef struct {
    bool verbose;
    int passed, failed;
} tally;

static void report(void *user, const char *name, const char *failure) {
    tally *checks = user;
    ++*(failure ? &checks->failed : &checks->passed);
    if (failure || checks->verbose) progress_clear();
    if (failure) printf("FAILED %s: %s\n", name, failure);
    else if (checks->verbose) printf("ok     %s\n", name);
    fflush(stdout);
    progress_update((uint64_t)checks->passed + (uint64_t)checks->failed, 0);
}

int selftest_command(const options *flags) {
    kq_device *device;
    check(kq_device_open(flags->device, flags->threads, &device));
    const kq_device_info info = kq_device_describe(device);
    fprintf(stderr, "checking %s: %s\n", info.name, info.description);
    tally checks = {flags->verbose};
    progress_begin("checks done");
    const kq_status status = kq_selftest(device, flags->filter, report, &checks);
    progress_clear();
    printf("%s: %d passed, %d failed\n", info.name, checks.passed, checks.failed);
    check(status);
    kq_device_close(device);
    return checks.passed && !checks.failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
