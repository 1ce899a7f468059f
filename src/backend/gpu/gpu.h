/* The host side of the GPU back end. */
#pragma once

#include "backend/backend.h"
#include "backend/gpu/driver.h"
#include "backend/gpu/modules.h"
#include "backend/gpu/step.h"
#include "backend/pool.h"
#include "base/error.h"

enum { KQ_UPLOAD_BYTES = 32 << 20, KQ_UPLOAD_BUFFERS = 3, KQ_SMALL_READ_BYTES = 4 << 20 };

typedef struct {
    kq_device base;
    kq_driver driver;
    int ordinal;
    void *context, *stream;

    int multiprocessors, shared_bytes; /* the most for one block */
    int bytes_a_nanosecond;            /* memory's nominal rate, on NVIDIA */
    bool hopper;                       /* whether the loaded code has Hopper's kernels */
    bool shares_host_memory;
    kq_gpu_modules modules;
    uint32_t *codebooks;
    bool in_step;

    /* Weights pass through pinned host buffers and then the device's, from which a kernel packs them. */
    uint8_t *staging;
    struct {
        void *data, *sent;
    } pinned[KQ_UPLOAD_BUFFERS];
    int next_pinned;
    kq_pool *copiers;
    void *landing; /* pinned, for small reads */
} kq_gpu;

static inline kq_gpu *kq_gpu_of(const kq_device *device) { return (kq_gpu *)device; }

#define KQ_DRIVE(gpu, call, ...) kq_driver_check(&(gpu)->driver, (gpu)->driver.call(__VA_ARGS__), #call)

/* Yields `work`, done in the device's context. The caller's own is restored. */
#define KQ_IN_CONTEXT(gpu, work) (kq_gpu_enter(gpu) == KQ_OK ? kq_gpu_leave(gpu, work) : KQ_ERROR_DEVICE)

static inline kq_status kq_gpu_enter(const kq_gpu *gpu) { return KQ_DRIVE(gpu, context_push, gpu->context); }

static inline kq_status kq_gpu_leave(const kq_gpu *gpu, kq_status status) {
    gpu->driver.context_pop(&(void *){NULL});
    return status;
}

/* Called before every copy between host and device, and every wait. */
static inline void kq_gpu_count_transfer(kq_gpu *gpu) {
    gpu->base.transfers++;
    gpu->base.step_transfers += gpu->in_step;
}

/* memory.c, upload.c, schedule.c, choose.c and measure.c: the calls of kq_backend. */
uint64_t kq_gpu_free_bytes(const kq_device *device);
kq_status kq_gpu_allocate(kq_device *device, size_t size, bool guarded, void **data);
void kq_gpu_release(kq_device *device, void *data, size_t size, bool guarded);
kq_status kq_gpu_write(kq_device *device, void *to, const void *host, size_t size);
kq_status kq_gpu_read(kq_device *device, void *host, const void *from, size_t size);
kq_status kq_gpu_copy(kq_device *device, void *to, const void *from, size_t size);
kq_status kq_gpu_wait(kq_device *device, void *stream);

size_t kq_gpu_weight_bytes(const kq_device *device, const kq_weight *weight);
kq_status kq_gpu_upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part);

size_t kq_gpu_workspace_bytes(const kq_device *device, const kq_op *op, const kq_limits *limits);
size_t kq_gpu_memory_bytes(const kq_device *device, const kq_op *op, int context);
kq_status kq_gpu_prepare(kq_device *device, kq_schedule *schedule);
void kq_gpu_forget(kq_device *device, kq_schedule *schedule);
kq_status kq_gpu_run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch);
kq_status kq_gpu_read_shortlists(kq_device *device, const kq_schedule *schedule, int outputs, kq_shortlist *host);
kq_status kq_gpu_enqueue(kq_device *device, const kq_schedule *schedule, int tokens, void *stream);

kq_status kq_gpu_measure(kq_device *device, double *bytes_per_second, double *ops_per_second);
