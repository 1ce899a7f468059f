/* The devices that tests of kernels run on. */
#pragma once

#include "keepquant.h"

enum { MAX_TEST_DEVICES = 32 };

/* A list that ends with NULL: every available device, the GPU kernels on host fibers if this build has them, and the
 * reference last. They stay open. KEEPQUANT_TEST_DEVICE narrows the list to one device and the reference. */
kq_device *const *test_devices(void);

kq_device *reference_device(void);
bool device_is_emulated(const kq_device *device);
