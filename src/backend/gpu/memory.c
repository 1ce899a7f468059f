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

/* A guarded block ends where its pages do, and no page is mapped after them. CUDA's are mapped into a range that is a
 * page longer on each side. HIP's are a plain allocation: it shares none that is a multiple of HIP_OWN_BYTES, and
 * leaves a page free after each. */
enum { HIP_OWN_BYTES = 2 << 20 };

typedef struct {
    kq_cu_memory_properties kind;
    size_t page, mapped, lead; /* `lead` is from the pages' start to the block's */
} guard;

static kq_status plan_guard(const kq_gpu *gpu, size_t size, guard *plan) {
    *plan = (guard){{KQ_CU_MEMORY_PINNED, 0, KQ_CU_LOCATION_DEVICE, gpu->ordinal}, HIP_OWN_BYTES};
    if (gpu->driver.map) KQ_TRY(KQ_DRIVE(gpu, page_size, &plan->page, &plan->kind, 0));
    plan->mapped = KQ_ROUND_UP(size, plan->page);
    plan->lead = plan->mapped - KQ_ROUND_UP(size, KQ_ALIGNMENT);
    return KQ_OK;
}

static void unmap_pages(const kq_gpu *gpu, const guard *plan, uint8_t *start) {
    gpu->driver.stream_wait(gpu->stream);
    gpu->driver.unmap(start, plan->mapped);
    gpu->driver.range_free(start - plan->page, plan->mapped + 2 * plan->page);
}

static kq_status map_pages(const kq_gpu *gpu, const guard *plan, uint8_t **start) {
    uint64_t pages;
    KQ_TRY(KQ_DRIVE(gpu, range_reserve, (void **)start, plan->mapped + 2 * plan->page, 0, NULL, 0));
    *start += plan->page;
    kq_status status = KQ_DRIVE(gpu, pages_create, &pages, plan->mapped, &plan->kind, 0);
    if (status == KQ_OK) {
        status = KQ_DRIVE(gpu, map, *start, plan->mapped, 0, pages, 0);
        gpu->driver.pages_release(pages); /* the mapping keeps them */
    }
    const kq_cu_access access = {KQ_CU_LOCATION_DEVICE, gpu->ordinal, KQ_CU_ACCESS_READ_WRITE};
    if (status == KQ_OK) status = KQ_DRIVE(gpu, permit, *start, plan->mapped, &access, 1);
    if (status != KQ_OK) unmap_pages(gpu, plan, *start);
    return status;
}

static kq_status allocate_guarded(const kq_gpu *gpu, size_t size, void **data) {
    guard plan;
    uint8_t *start;
    KQ_TRY(plan_guard(gpu, size, &plan));
    KQ_TRY(gpu->driver.map ? map_pages(gpu, &plan, &start) : KQ_DRIVE(gpu, allocate, (void **)&start, plan.mapped));
    *data = start + plan.lead;
    return KQ_OK;
}

static void release_guarded(const kq_gpu *gpu, uint8_t *data, size_t size) {
    guard plan;
    if (plan_guard(gpu, size, &plan) != KQ_OK) return;
    if (gpu->driver.map) unmap_pages(gpu, &plan, data - plan.lead);
    else gpu->driver.release(data - plan.lead);
}

kq_status kq_gpu_allocate(kq_device *device, size_t size, bool guarded, void **data) {
    const kq_gpu *gpu = kq_gpu_of(device);
    size = KQ_MAX(size, 1);
    const kq_status status =
        KQ_IN_CONTEXT(gpu, guarded ? allocate_guarded(gpu, size, data) : KQ_DRIVE(gpu, allocate, data, size));
    if (status != KQ_ERROR_MEMORY) return status;
    return kq_fail(status, "cannot allocate %zu MiB on %s", size >> 20, device->info.name);
}

void kq_gpu_release(kq_device *device, void *data, size_t size, bool guarded) {
    const kq_gpu *gpu = kq_gpu_of(device);
    if (!data || gpu->driver.context_push(gpu->context)) return;
    if (guarded) release_guarded(gpu, data, KQ_MAX(size, 1));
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
