#include "support/devices.h"

#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "selftest/trial.h"
#include "support/test.h"

static const char *const emulators[] = {"cuda:fibers0", "cuda:fibers1"};

kq_device *reference_device(void) {
    static kq_device *reference;
    if (!reference) assert_ok(kq_device_open("ref", 0, &reference));
    return reference;
}

bool device_is_emulated(const kq_device *device) { return kq_classify_device(device) == KQ_EMULATOR; }

/* A Blackhole has no experts and an inexact delta rule, and its simulator is slow. test_tt.c covers it. */
static bool only_by_name(const char *name) { return !strncmp(name, "tt:", strlen("tt:")); }

kq_device *const *test_devices(void) {
    static kq_device *devices[MAX_TEST_DEVICES + KQ_COUNT(emulators) + 2];
    if (*devices) return devices;
    kq_device **next = devices;
    const char *only = getenv("KEEPQUANT_TEST_DEVICE");
    if (only) {
        if (strcmp(only, "ref") != 0) assert_ok(kq_device_open(only, 0, next++));
    } else {
        kq_device_info *listed = test_calloc(MAX_TEST_DEVICES, sizeof *listed);
        const size_t count = kq_device_list(listed, MAX_TEST_DEVICES);
        for (size_t i = 0; i < KQ_MIN(count, MAX_TEST_DEVICES); i++)
            if (listed[i].available && strcmp(listed[i].name, "ref") != 0 && !only_by_name(listed[i].name))
                assert_ok(kq_device_open(listed[i].name, 0, next++));
        const bool has_gpu_back_end = !strncmp(listed->name, "cuda", strlen("cuda"));
        test_free(listed);
        /* A build with the GPU back end has the emulators too. */
        for (size_t i = 0; has_gpu_back_end && i < KQ_COUNT(emulators); i++)
            assert_ok(kq_device_open(emulators[i], 0, next++));
    }
    *next = reference_device();
    return devices;
}
