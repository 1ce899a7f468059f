#include "backend/gpu/driver.h"

#include <dlfcn.h>

#include "base/error.h"

kq_status kq_driver_check(const kq_driver *driver, int result, const char *call) {
    if (!result) return KQ_OK;
    const char *text = NULL;
    driver->error_text(result, &text);
    return kq_fail(result == KQ_CU_OUT_OF_MEMORY ? KQ_ERROR_MEMORY : KQ_ERROR_DEVICE, "%s: %s (error %d, in %s)",
                   driver->runtime, text ? text : "unknown error", result, call);
}

kq_status kq_driver_bind(void *library, const kq_driver_symbol *symbols, size_t count, const char *what) {
    for (size_t i = 0; i < count; i++) {
        *symbols[i].call = dlsym(library, symbols[i].name);
        if (!*symbols[i].call) return kq_fail(KQ_ERROR_DEVICE, "the %s is too old: it lacks %s", what, symbols[i].name);
    }
    return KQ_OK;
}

kq_status kq_driver_load(const char *library, kq_driver *driver) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!handle) return kq_fail(KQ_ERROR_DEVICE, "no NVIDIA driver: %s", dlerror());
#define BIND(name, symbol, parameters) {(void **)&driver->name, #symbol},
    const kq_driver_symbol symbols[] = {KQ_DRIVER_CALLS(BIND)};
    driver->runtime = "CUDA";
    KQ_TRY(kq_driver_bind(handle, symbols, sizeof symbols / sizeof *symbols, "NVIDIA driver"));
    return kq_driver_check(driver, driver->init(0), "init");
}
