/* Finding and opening GPUs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/cards.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/queue.h"
#include "backend/table.h"

static kq_device_info absent(const kq_gpu_vendor *vendor) {
    kq_device_info info = {0};
    snprintf(info.name, sizeof info.name, "%s", vendor->backend->name);
    snprintf(info.description, sizeof info.description, "%s", kq_last_error());
    return info;
}

static size_t list(const kq_gpu_vendor *vendor, kq_device_info *devices, size_t room) {
    kq_driver driver;
    int count = 0;
    if (vendor->start(false, &driver, &count) != KQ_OK) {
        if (room) *devices = absent(vendor);
        return 1;
    }
    for (int i = 0; i < count && (size_t)i < room; i++) {
        kq_gpu_card card;
        devices[i] = vendor->describe(&driver, i, false, &card) == KQ_OK ? card.info : absent(vendor);
    }
    return (size_t)count;
}

static kq_status set_up(kq_gpu *gpu, const kq_gpu_image *image) {
    KQ_TRY(kq_gpu_load_modules(&gpu->driver, image, gpu->hopper, gpu->shared_bytes, &gpu->modules));
    KQ_TRY(KQ_DRIVE(gpu, stream_create, &gpu->stream, KQ_CU_STREAM_NON_BLOCKING));
    KQ_TRY(KQ_DRIVE(gpu, pin, &gpu->landing, KQ_SMALL_READ_BYTES, 0));
    KQ_TRY(KQ_DRIVE(gpu, allocate, (void **)&gpu->staging, KQ_UPLOAD_BYTES));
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
        for (int i = 0; i < KQ_UPLOAD_BUFFERS; i++) {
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
    if (gpu->copiers) kq_pool_free(gpu->copiers);
    free(gpu);
}

static kq_status start(kq_gpu *gpu, const kq_gpu_vendor *vendor, const char *variant, kq_gpu_card *card) {
    const bool emulated = vendor->emulator && !strncmp(variant, vendor->emulator, strlen(vendor->emulator));
    char *end;
    const long ordinal = strtol(emulated ? variant + strlen(vendor->emulator) : variant, &end, 10);
    int count = 0;
    KQ_TRY(vendor->start(emulated, &gpu->driver, &count));
    if (*end || ordinal < 0 || ordinal >= count)
        return kq_fail(KQ_ERROR_DEVICE, "there is no device %s:%s; the GPUs here are numbered from 0 to %d",
                       vendor->backend->name, variant, count - 1);

    KQ_TRY(vendor->describe(&gpu->driver, (int)ordinal, emulated, card));
    if (!card->info.available) return kq_fail(KQ_ERROR_DEVICE, "%s is %s", card->info.name, card->info.description);
    gpu->base.info = card->info;
    gpu->ordinal = card->handle;
    gpu->multiprocessors = card->multiprocessors;
    gpu->shared_bytes = card->shared_bytes;
    gpu->bytes_a_nanosecond = card->bytes_a_nanosecond;
    gpu->hopper = card->hopper;
    gpu->shares_host_memory = card->shares_host_memory;
    KQ_TRY(KQ_DRIVE(gpu, context_retain, &gpu->context, gpu->ordinal));
    return KQ_IN_CONTEXT(gpu, set_up(gpu, card->image));
}

static kq_status open_device(const kq_gpu_vendor *vendor, const char *variant, kq_device **device) {
    kq_gpu *gpu = calloc(1, sizeof *gpu + kq_table_rows() * sizeof(kq_kernel));
    if (!gpu) return kq_out_of_memory();
    kq_kernel *table = (kq_kernel *)(gpu + 1);
    kq_table_fill(table, kq_gpu_op_kernels);
    gpu->base = (kq_device){vendor->backend, .kernels = table, .kernel_count = kq_table_rows()};
    kq_gpu_card card = {0};
    const kq_status status = start(gpu, vendor, variant ? variant : "0", &card);
    if (status != KQ_OK) {
        close_device(&gpu->base);
        return status;
    }
    for (kq_kernel *row = table; row < table + gpu->base.kernel_count; row++)
        if (row->op == KQ_OP_MATMUL) row->name = row->format->family == KQ_FAMILY_FLOAT ? "fma" : card.dots;
        else if (row->op == KQ_OP_ATTENTION) row->name = card.tiles;
    *device = &gpu->base;
    return KQ_OK;
}

static kq_status read_codebooks(kq_device *device, kq_codebooks *host) {
    return kq_gpu_read(device, host, kq_gpu_of(device)->codebooks, sizeof *host);
}

/* Defines kq_cuda_backend or kq_rocm_backend. */
#define BACKEND(api, vendor)                                                                                  \
    static size_t list_##api(kq_device_info *devices, size_t room) { return list(&(vendor), devices, room); } \
    static kq_status open_##api(const char *variant, int threads, kq_device **device) {                       \
        (void)threads;                                                                                        \
        return open_device(&(vendor), variant, device);                                                       \
    }                                                                                                         \
    const kq_backend kq_##api##_backend = {                                                                   \
        .name = #api,                                                                                         \
        .list = list_##api,                                                                                   \
        .open = open_##api,                                                                                   \
        .close = close_device,                                                                                \
        .free_bytes = kq_gpu_free_bytes,                                                                      \
        .measure = kq_gpu_measure,                                                                            \
        .weight_bytes = kq_gpu_weight_bytes,                                                                  \
        .memory_bytes = kq_gpu_memory_bytes,                                                                  \
        .workspace_bytes = kq_gpu_workspace_bytes,                                                            \
        .allocate = kq_gpu_allocate,                                                                          \
        .release = kq_gpu_release,                                                                            \
        .upload = kq_gpu_upload,                                                                              \
        .write = kq_gpu_write,                                                                                \
        .read = kq_gpu_read,                                                                                  \
        .copy = kq_gpu_copy,                                                                                  \
        .read_codebooks = read_codebooks,                                                                     \
        .prepare = kq_gpu_prepare,                                                                            \
        .forget = kq_gpu_forget,                                                                              \
        .run = kq_gpu_run,                                                                                    \
        .read_shortlists = kq_gpu_read_shortlists,                                                            \
        .enqueue = kq_gpu_enqueue,                                                                            \
        .wait = kq_gpu_wait,                                                                                  \
    }

BACKEND(cuda, kq_nvidia);
BACKEND(rocm, kq_amd);
