#include "backend/gpu/modules.h"

#include <string.h>

#include "base/error.h"

#define KERNEL(module, name, cached) {#module, "kq_" #name, cached},
#define HOPPER_MATMULS(format)                      \
    KERNEL(relay_##format, relay_1_##format, false) \
    KERNEL(relay_##format, relay_4_##format, false) \
    KERNEL(hopper_##format, hopper_64_##format, false) KERNEL(hopper_##format, hopper_128_##format, false)

static const struct {
    const char *module, *name;
    bool cached;
} kernels[KQ_KERNEL_COUNT] = {KQ_PORTABLE_KERNELS(KERNEL) KQ_HOPPER_KERNELS(KERNEL) KQ_FORMATS(HOPPER_MATMULS)};

const char *kq_gpu_kernel_name(kq_gpu_kernel kernel) { return kernels[kernel].name; }

const kq_gpu_image *kq_gpu_best_image(int target, bool takes_ptx) {
    const kq_gpu_image *best = NULL;
    for (const kq_gpu_image *image = kq_gpu_images; image->module; image++) {
        if (image->portable ? !takes_ptx || image->target > target : image->target != target) continue;
        if (!best || image->target > best->target || (image->target == best->target && !image->portable)) best = image;
    }
    return best;
}

static const void *find_code(const kq_gpu_image *like, const char *module) {
    for (const kq_gpu_image *image = kq_gpu_images; like && image->module; image++)
        if (image->target == like->target && image->portable == like->portable && !strcmp(image->module, module))
            return image->code;
    return NULL;
}

/* Kernels share a multiprocessor, and so overlap, only if they divide it alike between cache and shared memory. */
static int configure(const kq_driver *driver, void *function, bool cached, int shared_bytes) {
    int fixed = 0, result = driver->function_get(&fixed, KQ_CU_FUNCTION_STATIC_SHARED, function);
    if (!result) result = driver->function_set(function, KQ_CU_FUNCTION_DYNAMIC_SHARED, shared_bytes - fixed);
    if (!result && !cached) result = driver->function_set(function, KQ_CU_FUNCTION_CARVEOUT, 100);
    return result;
}

kq_status kq_gpu_load_modules(const kq_driver *driver, const kq_gpu_image *like, bool hopper, int shared_bytes,
                              kq_gpu_modules *modules) {
    void *module = NULL;
    for (int i = 0; i < (hopper ? KQ_KERNEL_COUNT : KQ_KERNEL_hopper_attend_8); i++) {
        if (i == 0 || strcmp(kernels[i].module, kernels[i - 1].module) != 0) {
            KQ_TRY(kq_driver_check(driver, driver->module_load(&module, find_code(like, kernels[i].module)),
                                   kernels[i].module));
            modules->loaded[i] = module;
        }
        int result = driver->module_function(modules->functions + i, module, kernels[i].name);
        if (!result) result = configure(driver, modules->functions[i], kernels[i].cached, shared_bytes);
        KQ_TRY(kq_driver_check(driver, result, kernels[i].name));
    }
    return KQ_OK;
}

void kq_gpu_unload_modules(const kq_driver *driver, kq_gpu_modules *modules) {
    for (int i = 0; i < KQ_KERNEL_COUNT; i++)
        if (modules->loaded[i]) driver->module_unload(modules->loaded[i]);
}
