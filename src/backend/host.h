/* The memory calls of kq_backend, for back ends whose device is the host. */
#pragma once

#include "backend/backend.h"

/* Physical memory, and how much of it this process can still take within its cgroup. */
uint64_t kq_host_total_bytes(void);
uint64_t kq_host_free_bytes(const kq_device *device);

kq_status kq_host_allocate(kq_device *device, size_t size, bool guarded, void **data);
void kq_host_release(kq_device *device, void *data, size_t size, bool guarded);
/* Serves as write, read and copy. */
kq_status kq_host_copy(kq_device *device, void *to, const void *from, size_t size);
kq_status kq_host_read_codebooks(kq_device *device, kq_codebooks *host);
