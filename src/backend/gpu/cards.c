#include "backend/gpu/cards.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/gpu/hip.h"
#include "backend/host.h"
#include "base/error.h"

enum { NAME_BYTES = 96 };

static kq_status count_cards(const kq_driver *driver, const char *finder, int *count) {
    KQ_TRY(kq_driver_check(driver, driver->device_count(count), "device_count"));
    return *count ? KQ_OK : kq_fail(KQ_ERROR_DEVICE, "the %s finds no GPU", finder);
}

static int identify(const kq_driver *driver, int ordinal, kq_gpu_card *card, char name[NAME_BYTES]) {
    size_t bytes = 0;
    *card = (kq_gpu_card){0};
    int result = driver->device_get(&card->handle, ordinal);
    if (!result) result = driver->device_name(name, NAME_BYTES, card->handle);
    if (!result) result = driver->device_memory(&bytes, card->handle);
    card->info.total_bytes = bytes;
    return result;
}

/* ---- NVIDIA ---- */

/* The tests' emulator runs the kernels' source on host fibers behind the driver's interface. */
static kq_status start_nvidia(bool emulated, kq_driver *driver, int *count) {
    KQ_TRY(kq_driver_load(emulated ? "libkeepquant_fibers.so" : "libcuda.so.1", driver));
    return count_cards(driver, "NVIDIA driver", count);
}

static kq_status describe_nvidia(const kq_driver *driver, int ordinal, bool emulated, kq_gpu_card *card) {
    char name[NAME_BYTES] = "";
    int major = 0, minor = 0, kilohertz = 0, bus_bits = 0, result = identify(driver, ordinal, card, name);
    if (!result) result = driver->device_attribute(&major, KQ_CU_CAPABILITY_MAJOR, card->handle);
    if (!result) result = driver->device_attribute(&minor, KQ_CU_CAPABILITY_MINOR, card->handle);
    if (!result) result = driver->device_attribute(&card->multiprocessors, KQ_CU_MULTIPROCESSORS, card->handle);
    if (!result) result = driver->device_attribute(&card->shared_bytes, KQ_CU_MOST_SHARED_MEMORY, card->handle);
    if (!result) result = driver->device_attribute(&kilohertz, KQ_CU_MEMORY_KILOHERTZ, card->handle);
    if (!result) result = driver->device_attribute(&bus_bits, KQ_CU_MEMORY_BUS_BITS, card->handle);
    KQ_TRY(kq_driver_check(driver, result, "describing the device"));

    card->bytes_a_nanosecond = (int)((int64_t)2 * kilohertz * (bus_bits / 8) / 1000000);
    const int capability = 10 * major + minor;
    card->image = emulated ? NULL : kq_gpu_best_image(capability, true);
    card->info.available = emulated || card->image;
    card->hopper = capability == KQ_HOPPER_TARGET && (emulated || (card->image && !card->image->portable));
    card->dots = card->hopper ? "dp4a, mma, wgmma" : "dp4a, mma";
    card->tiles = "mma";
    const char *lack = card->info.available ? ""
                       : capability < 75    ? ": too old; sm_75 is the first that is supported"
                                            : ": this build has no code for it; build again with nvcc installed";
    snprintf(card->info.name, sizeof card->info.name, "cuda:%s%d", emulated ? kq_nvidia.emulator : "", ordinal);
    snprintf(card->info.description, sizeof card->info.description, "%s, sm_%d%s", name, capability, lack);
    return KQ_OK;
}

const kq_gpu_vendor kq_nvidia = {&kq_cuda_backend, "fibers", start_nvidia, describe_nvidia};

/* ---- AMD ---- */

static kq_status start_amd(bool on_fibers, kq_driver *driver, int *count) {
    (void)on_fibers;
    KQ_TRY(kq_hip_load(driver));
    return count_cards(driver, "HIP runtime", count);
}

static bool is_supported_amd(int target) {
    static const int supported[] = {KQ_ROCM_TARGETS};
    for (size_t i = 0; i < KQ_COUNT(supported); i++)
        if (supported[i] == target) return true;
    return false;
}

static kq_status describe_amd(const kq_driver *driver, int ordinal, bool on_fibers, kq_gpu_card *card) {
    (void)on_fibers;
    /* AMD's emulator is preloaded under the real runtime, and gives a real card's name. */
    const bool emulated = dlsym(RTLD_DEFAULT, "rj_vm_create");
    char name[NAME_BYTES] = "", architecture[16] = "", lack[128] = "";
    int integrated = 0, pairs = 0, result = identify(driver, ordinal, card, name);
    if (!result) result = kq_hip_architecture(card->handle, architecture, sizeof architecture);
    if (!result) result = driver->device_attribute(&integrated, KQ_HIP_INTEGRATED, card->handle);
    if (!result) result = driver->device_attribute(&pairs, KQ_HIP_MULTIPROCESSORS, card->handle);
    if (!result) result = driver->device_attribute(&card->shared_bytes, KQ_HIP_MOST_SHARED_MEMORY, card->handle);
    KQ_TRY(kq_driver_check(driver, result, "describing the device"));

    const int target = (int)strtol(architecture + sizeof "gfx" - 1, NULL, 16);
    card->multiprocessors = 2 * pairs; /* HIP counts pairs of compute units; each has a block's shared memory */
    /* More than the host has can only be memory that the firmware has set aside. */
    card->shares_host_memory = integrated && card->info.total_bytes <= kq_host_total_bytes();
    card->image = is_supported_amd(target) ? kq_gpu_best_image(target, false) : NULL;
    card->info.available = card->image;
    card->dots = target < 0x1100 ? "dot4" : "dot4, wmma";
    card->tiles = target < 0x1100 ? "dot4" : "wmma";
    if (!is_supported_amd(target)) snprintf(lack, sizeof lack, ": not supported; docs/rocm.md lists the GPUs that are");
    else if (!card->image)
        snprintf(lack, sizeof lack, ": this build has no code for it; build again with -DKEEPQUANT_ROCM_TARGETS=%s",
                 architecture);
    snprintf(card->info.name, sizeof card->info.name, "rocm:%d", ordinal);
    snprintf(card->info.description, sizeof card->info.description, "%s, %s%s", emulated ? "rocjitsu emulator" : name,
             architecture, lack);
    return KQ_OK;
}

const kq_gpu_vendor kq_amd = {&kq_rocm_backend, NULL, start_amd, describe_amd};
