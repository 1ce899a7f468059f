/* Finding and opening NVIDIA GPUs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/gpu.h"
#include "backend/gpu/queue.h"
#include "backend/table.h"

static const char real_driver[] = "libcuda.so.1";

/* The tests' emulator, which runs the kernels' source on host fibers behind the driver's interface. */
static const char fibers_variant[] = "fibers", fibers_driver[] = "libkeepquant_fibers.so";

typedef struct {
    kq_device_info info;
    int handle, capability, multiprocessors, shared_bytes;
    const kq_gpu_image *image;
} card;

static kq_status describe(const kq_driver *driver, int ordinal, bool emulated, card *found) {
    char name[96] = "";
    int major = 0, minor = 0;
    size_t bytes = 0;
    int result = driver->device_get(&found->handle, ordinal);
    if (!result) result = driver->device_name(name, sizeof name, found->handle);
    if (!result) result = driver->device_memory(&bytes, found->handle);
    if (!result) result = driver->device_attribute(&major, KQ_CU_CAPABILITY_MAJOR, found->handle);
    if (!result) result = driver->device_attribute(&minor, KQ_CU_CAPABILITY_MINOR, found->handle);
    if (!result) result = driver->device_attribute(&found->multiprocessors, KQ_CU_MULTIPROCESSORS, found->handle);
    if (!result) result = driver->device_attribute(&found->shared_bytes, KQ_CU_MOST_SHARED_MEMORY, found->handle);
    KQ_TRY(kq_driver_check(driver, result, "describing the device"));

    found->capability = 10 * major + minor;
    found->image = emulated ? NULL : kq_gpu_best_image(found->capability);
    found->info = (kq_device_info){.available = emulated || found->image, .total_bytes = bytes};
    const char *lack = found->info.available    ? ""
                       : found->capability < 75 ? ": too old; sm_75 is the first that is supported"
                                                : ": this build has no code for it; build again with nvcc installed";
    snprintf(found->info.name, sizeof found->info.name, "cuda:%s%d", emulated ? fibers_variant : "", ordinal);
    snprintf(found->info.description, sizeof found->info.description, "%s, sm_%d%s", name, found->capability, lack);
    return KQ_OK;
}

static kq_status count_cards(const char *library, kq_driver *driver, int *count) {
    KQ_TRY(kq_driver_load(library, driver));
    KQ_TRY(kq_driver_check(driver, driver->device_count(count), "device_count"));
    return *count ? KQ_OK : kq_fail(KQ_ERROR_DEVICE, "the NVIDIA driver finds no GPU");
}

static kq_device_info absent(void) {
    kq_device_info info = {.name = "cuda"};
    snprintf(info.description, sizeof info.description, "%s", kq_last_error());
    return info;
}

static size_t list(kq_device_info *devices, size_t room) {
    kq_driver driver;
    int count = 0;
    if (count_cards(real_driver, &driver, &count) != KQ_OK) {
        if (room) *devices = absent();
        return 1;
    }
    for (int i = 0; i < count && (size_t)i < room; i++) {
        card found;
        devices[i] = describe(&driver, i, false, &found) == KQ_OK ? found.info : absent();
    }
    return (size_t)count;
}

static kq_status set_up(kq_gpu *gpu, const kq_gpu_image *image) {
    KQ_TRY(kq_gpu_load_modules(&gpu->driver, image, gpu->hopper, gpu->shared_bytes, &gpu->modules));
    KQ_TRY(KQ_DRIVE(gpu, stream_create, &gpu->stream, KQ_CU_STREAM_NON_BLOCKING));
    KQ_TRY(KQ_DRIVE(gpu, pin, &gpu->landing, KQ_SMALL_READ_BYTES, 0));
    KQ_TRY(KQ_DRIVE(gpu, allocate, (void **)&gpu->staging, KQ_STAGING_BYTES));
    KQ_TRY(KQ_DRIVE(gpu, allocate, (void **)&gpu->codebooks, sizeof kq_host_codebooks));
    KQ_TRY(kq_gpu_write(&gpu->base, gpu->codebooks, &kq_host_codebooks, sizeof kq_host_codebooks));
    gpu->base.info.free_bytes = kq_gpu_free_bytes(&gpu->base);
    return kq_gpu_wait(&gpu->base, gpu->stream);
}

static void close_device(kq_device *device) {
    kq_gpu *gpu = kq_gpu_of(device);
    const kq_driver *driver = &gpu->driver;
    if (gpu->context && !driver->context_push(gpu->context)) {
        if (gpu->stream) driver->stream_wait(gpu->stream), driver->stream_destroy(gpu->stream);
        for (int i = 0; i < KQ_STAGING_BUFFERS; i++) {
            if (gpu->pinned[i].data) driver->unpin(gpu->pinned[i].data);
            if (gpu->pinned[i].sent) driver->event_destroy(gpu->pinned[i].sent);
        }
        if (gpu->landing) driver->unpin(gpu->landing);
        if (gpu->staging) driver->release(gpu->staging);
        if (gpu->codebooks) driver->release(gpu->codebooks);
        kq_gpu_unload_modules(driver, &gpu->modules);
        kq_gpu_leave(gpu, KQ_OK);
    }
    if (gpu->context) driver->context_release(gpu->ordinal);
    free(gpu);
}

static kq_status start(kq_gpu *gpu, const char *variant) {
    const bool emulated = !strncmp(variant, fibers_variant, strlen(fibers_variant));
    char *end;
    const long ordinal = strtol(emulated ? variant + strlen(fibers_variant) : variant, &end, 10);
    int count = 0;
    KQ_TRY(count_cards(emulated ? fibers_driver : real_driver, &gpu->driver, &count));
    if (*end || ordinal < 0 || ordinal >= count)
        return kq_fail(KQ_ERROR_DEVICE, "there is no device cuda:%s; the GPUs here are numbered from 0 to %d", variant,
                       count - 1);

    card found;
    KQ_TRY(describe(&gpu->driver, (int)ordinal, emulated, &found));
    if (!found.info.available) return kq_fail(KQ_ERROR_DEVICE, "%s is %s", found.info.name, found.info.description);
    gpu->base.info = found.info;
    gpu->ordinal = found.handle;
    gpu->multiprocessors = found.multiprocessors;
    gpu->shared_bytes = found.shared_bytes;
    gpu->hopper = found.capability == KQ_HOPPER_TARGET && (emulated || !found.image->portable);
    KQ_TRY(KQ_DRIVE(gpu, context_retain, &gpu->context, gpu->ordinal));
    return KQ_IN_CONTEXT(gpu, set_up(gpu, found.image));
}

static kq_status open_device(const char *variant, int threads, kq_device **device) {
    (void)threads;
    kq_gpu *gpu = calloc(1, sizeof *gpu + kq_table_rows() * sizeof(kq_kernel));
    if (!gpu) return kq_out_of_memory();
    kq_kernel *table = (kq_kernel *)(gpu + 1);
    kq_table_fill(table, kq_gpu_op_kernels);
    gpu->base = (kq_device){&kq_cuda_backend, .kernels = table, .kernel_count = kq_table_rows()};
    const kq_status status = start(gpu, variant ? variant : "0");
    if (status != KQ_OK) {
        close_device(&gpu->base);
        return status;
    }
    for (size_t i = 0; i < gpu->base.kernel_count; i++)
        if (table[i].op == KQ_OP_MATMUL && table[i].format->family == KQ_FAMILY_FLOAT) table[i].name = "fma";
        else if (table[i].op == KQ_OP_MATMUL && gpu->hopper) table[i].name = "dp4a, mma, wgmma";
    *device = &gpu->base;
    return KQ_OK;
}

static kq_status read_codebooks(kq_device *device, kq_codebooks *host) {
    return kq_gpu_read(device, host, kq_gpu_of(device)->codebooks, sizeof *host);
}

const kq_backend kq_cuda_backend = {
    .name = "cuda",
    .list = list,
    .open = open_device,
    .close = close_device,
    .free_bytes = kq_gpu_free_bytes,
    .measure = kq_gpu_measure,
    .weight_bytes = kq_gpu_weight_bytes,
    .memory_bytes = kq_gpu_memory_bytes,
    .workspace_bytes = kq_gpu_workspace_bytes,
    .allocate = kq_gpu_allocate,
    .release = kq_gpu_release,
    .upload = kq_gpu_upload,
    .write = kq_gpu_write,
    .read = kq_gpu_read,
    .copy = kq_gpu_copy,
    .read_codebooks = read_codebooks,
    .prepare = kq_gpu_prepare,
    .forget = kq_gpu_forget,
    .run = kq_gpu_run,
    .enqueue = kq_gpu_enqueue,
    .wait = kq_gpu_wait,
};
