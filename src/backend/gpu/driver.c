#include "backend/gpu/driver.h"

#include <dlfcn.h>

#include "base/error.h"

kq_status kq_driver_check(const kq_driver *driver, int result, const char *call) {
    if (!result) return KQ_OK;
    const char *text = NULL;
    driver->error_text(result, &text);
    return kq_fail(result == KQ_CU_OUT_OF_MEMORY ? KQ_ERROR_MEMORY : KQ_ERROR_DEVICE, "CUDA: %s (error %d, in %s)",
                   text ? text : "unknown error", result, call);
}

kq_status kq_driver_load(const char *library, kq_driver *driver) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!handle) return kq_fail(KQ_ERROR_DEVICE, "no NVIDIA driver: %s", dlerror());
#define BIND(name, symbol, parameters) {(void **)&driver->name, #symbol},
    const struct {
        void **call;
        const char *symbol;
    } calls[] = {KQ_DRIVER_CALLS(BIND)};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        *calls[i].call = dlsym(handle, calls[i].symbol);
        if (!*calls[i].call)
            return kq_fail(KQ_ERROR_DEVICE, "the NVIDIA driver is too old: it lacks %s", calls[i].symbol);
    }
    return kq_driver_check(driver, driver->init(0), "init");
}
