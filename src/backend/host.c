#include "backend/host.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

enum { HUGE_PAGE = 2 << 20 };

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* The number after `key` at the start of a line, or `otherwise`. */
static uint64_t read_number(const char *path, const char *key, uint64_t otherwise) {
    FILE *file = fopen(path, "re");
    if (!file) return otherwise;
    char line[256], *end;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        const uint64_t number = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key)) otherwise = number;
        break;
    }
    fclose(file);
    return otherwise;
}

uint64_t kq_host_total_bytes(void) { return (uint64_t)sysconf(_SC_PHYS_PAGES) * page_bytes(); }

uint64_t kq_host_free_bytes(const kq_device *device) {
    (void)device;
    const uint64_t available = read_number("/proc/meminfo", "MemAvailable:", kq_host_total_bytes() / 1024) * 1024;
    const uint64_t limit = read_number("/sys/fs/cgroup/memory.max", "", UINT64_MAX);
    const uint64_t used = read_number("/sys/fs/cgroup/memory.stat", "anon ", 0);
    return KQ_MIN(available, limit - KQ_MIN(used, limit));
}

static size_t mapped_bytes(size_t size) { return KQ_ROUND_UP(KQ_MAX(size, 1), page_bytes()); }

kq_status kq_host_allocate(kq_device *device, size_t size, bool guarded, void **data) {
    (void)device;
    const size_t mapped = mapped_bytes(size), guard = guarded ? page_bytes() : 0;
    uint8_t *start = mmap(NULL, mapped + 2 * guard, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return kq_fail(KQ_ERROR_MEMORY, "cannot allocate %zu MiB of host memory", size >> 20);
    if (guarded) {
        mprotect(start, guard, PROT_NONE);
        mprotect(start + guard + mapped, guard, PROT_NONE);
        start += guard + mapped - KQ_ROUND_UP(KQ_MAX(size, 1), KQ_ALIGNMENT);
    } else if (size >= HUGE_PAGE) {
        madvise(start, mapped, MADV_HUGEPAGE);
    }
    *data = start;
    return KQ_OK;
}

void kq_host_release(kq_device *device, void *data, size_t size, bool guarded) {
    (void)device;
    const size_t guard = guarded ? page_bytes() : 0;
    if (data) munmap((uint8_t *)data - (uintptr_t)data % page_bytes() - guard, mapped_bytes(size) + 2 * guard);
}

kq_status kq_host_copy(kq_device *device, void *to, const void *from, size_t size) {
    (void)device;
    if (size) memcpy(to, from, size);
    return KQ_OK;
}

kq_status kq_host_read_codebooks(kq_device *device, kq_codebooks *host) {
    return kq_host_copy(device, host, &kq_host_codebooks, sizeof *host);
}
