/* Device memory, and copies to and from it. */
#include <string.h>

#include "backend/gpu/gpu.h"
#include "backend/host.h"

uint64_t kq_gpu_free_bytes(const kq_device *device) {
    const kq_gpu *gpu = kq_gpu_of(device);
    size_t free_bytes = 0, total_bytes = 0;
    if (KQ_IN_CONTEXT(gpu, KQ_DRIVE(gpu, memory_info, &free_bytes, &total_bytes)) != KQ_OK) return 0;
    const uint64_t host_bytes = gpu->shares_host_memory ? kq_host_free_bytes(NULL) : UINT64_MAX;
    return KQ_MIN(free_bytes, host_bytes);
}

/* A guarded block ends where its pages do, in an address range with an unmapped page on each side. */
typedef struct {
    kq_cu_memory_properties kind;
    size_t page, mapped, lead; /* `lead` is from the range's start to the block's */
} guard;

static bool can_guard(const kq_gpu *gpu) { return gpu->driver.map; }

static kq_status plan_guard(const kq_gpu *gpu, size_t size, guard *plan) {
    plan->kind = (kq_cu_memory_properties){KQ_CU_MEMORY_PINNED, 0, KQ_CU_LOCATION_DEVICE, gpu->ordinal};
    KQ_TRY(KQ_DRIVE(gpu, page_size, &plan->page, &plan->kind, 0));
    plan->mapped = KQ_ROUND_UP(size, plan->page);
    plan->lead = plan->page + plan->mapped - KQ_ROUND_UP(size, KQ_ALIGNMENT);
    return KQ_OK;
}

static kq_status release_guarded(const kq_gpu *gpu, uint8_t *data, size_t size) {
    guard plan;
    KQ_TRY(plan_guard(gpu, size, &plan));
    gpu->driver.stream_wait(gpu->stream);
    gpu->driver.unmap(data - plan.lead + plan.page, plan.mapped);
    gpu->driver.range_free(data - plan.lead, plan.mapped + 2 * plan.page);
    return KQ_OK;
}

static kq_status allocate_guarded(const kq_gpu *gpu, size_t size, void **data) {
    guard plan;
    uint8_t *range;
    uint64_t pages;
    KQ_TRY(plan_guard(gpu, size, &plan));
    KQ_TRY(KQ_DRIVE(gpu, range_reserve, (void **)&range, plan.mapped + 2 * plan.page, 0, NULL, 0));
    kq_status status = KQ_DRIVE(gpu, pages_create, &pages, plan.mapped, &plan.kind, 0);
    if (status == KQ_OK) {
        status = KQ_DRIVE(gpu, map, range + plan.page, plan.mapped, 0, pages, 0);
        gpu->driver.pages_release(pages); /* the mapping keeps them */
    }
    const kq_cu_access access = {KQ_CU_LOCATION_DEVICE, gpu->ordinal, KQ_CU_ACCESS_READ_WRITE};
    if (status == KQ_OK) status = KQ_DRIVE(gpu, permit, range + plan.page, plan.mapped, &access, 1);
    if (status == KQ_OK) *data = range + plan.lead;
    else release_guarded(gpu, range + plan.lead, size);
    return status;
}

kq_status kq_gpu_allocate(kq_device *device, size_t size, bool guarded, void **data) {
    const kq_gpu *gpu = kq_gpu_of(device);
    size = KQ_MAX(size, 1);
    guarded = guarded && can_guard(gpu);
    const kq_status status =
        KQ_IN_CONTEXT(gpu, guarded ? allocate_guarded(gpu, size, data) : KQ_DRIVE(gpu, allocate, data, size));
    if (status != KQ_ERROR_MEMORY) return status;
    return kq_fail(status, "cannot allocate %zu MiB on %s", size >> 20, device->info.name);
}

void kq_gpu_release(kq_device *device, void *data, size_t size, bool guarded) {
    const kq_gpu *gpu = kq_gpu_of(device);
    if (!data || gpu->driver.context_push(gpu->context)) return;
    if (guarded && can_guard(gpu)) release_guarded(gpu, data, KQ_MAX(size, 1));
    else gpu->driver.release(data);
    kq_gpu_leave(gpu, KQ_OK);
}

kq_status kq_gpu_wait(kq_device *device, void *stream) {
    kq_gpu *gpu = kq_gpu_of(device);
    kq_gpu_count_transfer(gpu);
    return KQ_IN_CONTEXT(gpu, KQ_DRIVE(gpu, stream_wait, stream));
}

/* The driver is done with pageable memory when the call returns, but a caller's memory may be pinned. */
kq_status kq_gpu_write(kq_device *device, void *to, const void *host, size_t size) {
    kq_gpu *gpu = kq_gpu_of(device);
    kq_gpu_count_transfer(gpu);
    KQ_TRY(KQ_IN_CONTEXT(gpu, KQ_DRIVE(gpu, write, to, host, size, gpu->stream)));
    return kq_gpu_wait(device, gpu->stream);
}

kq_status kq_gpu_read(kq_device *device, void *host, const void *from, size_t size) {
    kq_gpu *gpu = kq_gpu_of(device);
    void *to = size <= KQ_SMALL_READ_BYTES ? gpu->landing : host;
    kq_gpu_count_transfer(gpu);
    KQ_TRY(KQ_IN_CONTEXT(gpu, KQ_DRIVE(gpu, read, to, from, size, gpu->stream)));
    KQ_TRY(kq_gpu_wait(device, gpu->stream));
    if (to != host) memcpy(host, to, size);
    return KQ_OK;
}

kq_status kq_gpu_copy(kq_device *device, void *to, const void *from, size_t size) {
    const kq_gpu *gpu = kq_gpu_of(device);
    return KQ_IN_CONTEXT(gpu, KQ_DRIVE(gpu, copy, to, from, size, gpu->stream));
}
