#include "support/devices.h"

#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "support/test.h"

static const char fibers[] = "cuda:fibers0";

kq_device *reference_device(void) {
    static kq_device *reference;
    if (!reference) assert_ok(kq_device_open("ref", 0, &reference));
    return reference;
}

bool device_is_emulated(const kq_device *device) { return !strcmp(device->info.name, fibers); }

kq_device *const *test_devices(void) {
    static kq_device *devices[MAX_TEST_DEVICES + 3];
    if (*devices) return devices;
    kq_device **next = devices;
    const char *only = getenv("KEEPQUANT_TEST_DEVICE");
    if (only) {
        if (strcmp(only, "ref") != 0) assert_ok(kq_device_open(only, 0, next++));
    } else {
        kq_device_info *listed = test_calloc(MAX_TEST_DEVICES, sizeof *listed);
        const size_t count = kq_device_list(listed, MAX_TEST_DEVICES);
        for (size_t i = 0; i < KQ_MIN(count, MAX_TEST_DEVICES); i++)
            if (listed[i].available && strcmp(listed[i].name, "ref") != 0 && strcmp(listed[i].name, fibers) != 0)
                assert_ok(kq_device_open(listed[i].name, 0, next++));
        test_free(listed);
        if (kq_device_open(fibers, 0, next) == KQ_OK) next++;
    }
    *next = reference_device();
    return devices;
}
