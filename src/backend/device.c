/* The public device calls, over this build's back ends. */
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "base/range.h"
#include "program/bind.h"

/* The best first. "auto" never goes past the CPU. */
static const kq_backend *const backends[] = {
#ifdef KQ_WITH_GPU
    &kq_cuda_backend,
    &kq_rocm_backend,
#endif
    &kq_cpu_backend,
    &kq_ref_backend,
#ifdef KQ_WITH_TT
    &kq_tt_backend,
#endif
    NULL,
};

enum { MAX_THREADS = 1024, MOST_CANDIDATES = 16 };

const kq_type *kq_type_at(size_t index) {
    const kq_format *format = kq_format_at(index);
    return format ? &format->type : NULL;
}

size_t kq_device_list(kq_device_info *devices, size_t room) {
    size_t count = 0;
    for (size_t i = 0; backends[i]; i++)
        count += count < room ? backends[i]->list(devices + count, room - count) : backends[i]->list(NULL, 0);
    return count;
}

/* A back end's first device may be one that it refuses, such as a processor's own small GPU. */
static kq_status open_best(int threads, kq_device **device) {
    kq_device_info *listed = calloc(MOST_CANDIDATES, sizeof *listed);
    if (!listed) return kq_out_of_memory();
    for (size_t i = 0; backends[i] && backends[i] != &kq_ref_backend; i++) {
        const size_t count = backends[i]->list(listed, MOST_CANDIDATES);
        for (size_t at = 0; at < KQ_MIN(count, MOST_CANDIDATES); at++) {
            if (!listed[at].available) continue;
            const kq_status status = backends[i]->open(at ? strchr(listed[at].name, ':') + 1 : NULL, threads, device);
            free(listed);
            return status;
        }
    }
    free(listed);
    return kq_fail(KQ_ERROR_DEVICE, "no device is available");
}

kq_status kq_device_open(const char *name, int threads, kq_device **device) {
    *device = NULL;
    KQ_TRY(kq_check_range("the thread count", threads, 0, MAX_THREADS));
    if (!name || !strcmp(name, "auto")) return open_best(threads, device);

    const size_t length = strcspn(name, ":");
    for (size_t i = 0; backends[i]; i++)
        if (strlen(backends[i]->name) == length && !strncmp(backends[i]->name, name, length))
            return backends[i]->open(name[length] ? name + length + 1 : NULL, threads, device);
    return kq_fail(KQ_ERROR_DEVICE, "this build has no device '%s'; `keepquant devices` lists those it has", name);
}

void kq_device_close(kq_device *device) {
    if (device) device->backend->close(device);
}

kq_device_info kq_device_describe(const kq_device *device) {
    kq_device_info info = device->info;
    info.free_bytes = device->backend->free_bytes(device);
    return info;
}

bool kq_device_kernel(const kq_device *device, size_t index, kq_kernel_info *kernel) {
    if (index >= device->kernel_count) return false;
    const kq_kernel *row = &device->kernels[index];
    *kernel = (kq_kernel_info){kq_op_name(row->op), row->format ? &row->format->type : NULL, row->name, row->inexact};
    return true;
}

kq_status kq_device_measure(kq_device *device, double *bytes_per_second, double *ops_per_second) {
    if (!device->backend->measure)
        return kq_fail(KQ_ERROR_UNSUPPORTED, "device %s cannot measure its ceilings", device->info.name);
    return device->backend->measure(device, bytes_per_second, ops_per_second);
}
