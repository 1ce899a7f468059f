#include "backend/gpu/hip.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"

#define COUNT(...) +1 // NOLINT(bugprone-macro-parentheses)
_Static_assert(KQ_HIP_SAME_CALLS(COUNT) KQ_HIP_ABSENT_CALLS(COUNT)
                       KQ_HIP_ADAPTED_CALLS(COUNT) == KQ_DRIVER_CALLS(COUNT),
               "each call of driver.h needs a row in hip.h");

static struct { KQ_HIP_OWN_CALLS(KQ_DRIVER_FIELD) } hip;

/* HIP has a current device in place of contexts. A context here is the device's number plus one. Calls that nest are
 * always for the same device. */
static _Thread_local int depth, callers_device;

static int context_retain(void **context, int device) {
    *context = (void *)((intptr_t)device + 1); // NOLINT(performance-no-int-to-ptr)
    return 0;
}

static int context_release(int device) { return (void)device, 0; }

static int context_push(void *context) {
    int result = depth ? 0 : hip.get_device(&callers_device);
    if (!depth && !result) result = hip.set_device((int)((intptr_t)context - 1));
    depth += !result;
    return result;
}

static int context_pop(void **context) { return (void)context, --depth ? 0 : hip.set_device(callers_device); }

/* Shared memory is apart from the cache, and a kernel need not ask for all of it. */
static int function_set(void *function, int attribute, int value) {
    return (void)function, (void)attribute, (void)value, 0;
}

static int launch(const kq_cu_launch *shape, void *function, void **parameters, void **extra) {
    return hip.launch(function, shape->grid[0], shape->grid[1], shape->grid[2], shape->block[0], shape->block[1],
                      shape->block[2], shape->shared_bytes, shape->stream, parameters, extra);
}

static kq_status bind(kq_driver *driver) {
    static void *library;
    if (!library) library = dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen("libamdhip64.so.6", RTLD_NOW | RTLD_LOCAL);
    if (!library) return kq_fail(KQ_ERROR_DEVICE, "no HIP runtime of ROCm 6 or 7: %s", dlerror());
#define ADAPT(name) .name = (name),
    *driver = (kq_driver){KQ_HIP_ADAPTED_CALLS(ADAPT).runtime = "HIP"};
#define SAME(name, symbol) {(void **)&driver->name, #symbol},
#define OWN(name, symbol, parameters) {(void **)&hip.name, #symbol},
    const kq_driver_symbol same[] = {KQ_HIP_SAME_CALLS(SAME)}, own[] = {KQ_HIP_OWN_CALLS(OWN)};
    if (!hip.launch) KQ_TRY(kq_driver_bind(library, own, KQ_COUNT(own), "HIP runtime"));
    return kq_driver_bind(library, same, KQ_COUNT(same), "HIP runtime");
}

kq_status kq_hip_load(kq_driver *driver) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    const kq_status status = bind(driver);
    pthread_mutex_unlock(&lock);
    KQ_TRY(status);
    const int result = driver->init(0);
    if (result == KQ_HIP_NO_DEVICE)
        return kq_fail(KQ_ERROR_DEVICE, "the HIP runtime finds no GPU; it needs access to /dev/kfd and /dev/dri");
    return kq_driver_check(driver, result, "init");
}

int kq_hip_architecture(int device, char *name, size_t room) {
    kq_hip_properties properties;
    const int result = hip.properties(&properties, device);
    if (!result) snprintf(name, room, "%.*s", (int)strcspn(properties.architecture, ":"), properties.architecture);
    return result;
}
