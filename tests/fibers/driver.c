/* The CUDA driver's interface over host memory and fibers. All work is done before its call returns. As on a GPU, a
 * copy or a wait during a capture is an error. */
#include "backend/gpu/driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fibers/scheduler.h"

#define DECLARE(name, symbol, parameters) __attribute__((visibility("default"))) int symbol parameters;
KQ_DRIVER_CALLS(DECLARE)

/* The interface fixes the parameters, and most of them mean nothing here. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

enum { INVALID = 1, NOT_FOUND = 500, CAPTURING = 900 };

static const struct {
    int major, minor, multiprocessors, shared_bytes;
} cards[] = {{9, 0, 3, FIBER_MOST_SHARED}, {7, 5, 2, 64 << 10}};

static const size_t memory_bytes = (size_t)4 << 30;
static size_t used_bytes;

typedef struct node {
    struct node *next;
    const fiber_kernel *kernel;
    kq_cu_launch launch;
    _Alignas(16) char args[];
} node;

/* A graph is its own replay, so it has a count of owners. */
typedef struct {
    node *first, **end;
    int owners;
} recording;

static recording *capture;

static int give(void **handle) { return *handle = &used_bytes, 0; }

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int error, const char **text) { return *text = "the fiber emulator refused", 0; }
int cuDeviceGetCount(int *count) { return *count = sizeof cards / sizeof *cards, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, (size_t)room, "host fibers") < 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = memory_bytes, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == KQ_CU_CAPABILITY_MAJOR   ? cards[device].major
             : attribute == KQ_CU_CAPABILITY_MINOR ? cards[device].minor
             : attribute == KQ_CU_MEMORY_KILOHERTZ ? 1000000
             : attribute == KQ_CU_MEMORY_BUS_BITS  ? 256
             : attribute == KQ_CU_MULTIPROCESSORS  ? cards[device].multiprocessors
                                                   : cards[device].shared_bytes;
    return 0;
}

static int current_card;

int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = (void *)&cards[device], 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return current_card = context == &cards[1], 0; }
int cuCtxPopCurrent_v2(void **context) { return 0; }

int cuModuleLoadData(void **module, const void *image) {
    Dl_info self;
    *module = dladdr(cards, &self) ? dlopen(self.dli_fname, RTLD_NOW) : NULL;
    return *module ? 0 : NOT_FOUND;
}

int cuModuleUnload(void *module) { return dlclose(module); }
int cuModuleGetFunction(void **function, void *module, const char *name) {
    return (*function = dlsym(module, name)) ? 0 : NOT_FOUND;
}
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = 0, 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return 0; }

static void run(const fiber_kernel *kernel, const kq_cu_launch *launch, const void *args) {
    fiber_run_grid(kernel, args, (int)launch->grid[0], (int)launch->block[0], launch->shared_bytes);
}

int cuLaunchKernelEx(const kq_cu_launch *launch, void *function, void **parameters, void **extra) {
    const fiber_kernel *kernel = function;
    if ((int)launch->grid[0] < 1 || launch->block[0] % 32 || (int)launch->block[0] > kernel->most_threads ||
        (int)launch->shared_bytes > cards[current_card].shared_bytes)
        return INVALID;
    if (!capture) return run(kernel, launch, parameters[0]), 0;
    node *added = malloc(sizeof *added + kernel->args_size);
    if (!added) return KQ_CU_OUT_OF_MEMORY;
    *added = (node){NULL, kernel, *launch};
    memcpy(added->args, parameters[0], kernel->args_size);
    *capture->end = added, capture->end = &added->next;
    return 0;
}

/* A block's size is kept before it. */
enum { HEADER_BYTES = 256 };

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    return *free_bytes = memory_bytes - used_bytes, *total_bytes = memory_bytes, 0;
}

int cuMemAlloc_v2(void **address, size_t size) {
    void *block;
    if (size > memory_bytes - used_bytes || posix_memalign(&block, HEADER_BYTES, HEADER_BYTES + size))
        return KQ_CU_OUT_OF_MEMORY;
    used_bytes += *(size_t *)block = size;
    *address = memset((char *)block + HEADER_BYTES, 0xff, size); /* NaNs, for whatever reads before it writes */
    return 0;
}

int cuMemFree_v2(void *address) {
    void *block = (char *)address - HEADER_BYTES;
    used_bytes -= *(size_t *)block;
    return free(block), 0;
}

int cuMemHostAlloc(void **host, size_t size, unsigned flags) {
    return (*host = malloc(size)) ? 0 : KQ_CU_OUT_OF_MEMORY;
}
int cuMemFreeHost(void *host) { return free(host), 0; }

int cuMemGetAllocationGranularity(size_t *size, const kq_cu_memory_properties *kind, int option) {
    return *size = (size_t)getpagesize(), 0;
}

int cuMemAddressReserve(void **address, size_t size, size_t alignment, void *hint, uint64_t flags) {
    *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *address == MAP_FAILED ? KQ_CU_OUT_OF_MEMORY : 0;
}

int cuMemAddressFree(void *address, size_t size) { return munmap(address, size); }
int cuMemCreate(uint64_t *pages, size_t size, const kq_cu_memory_properties *kind, uint64_t flags) {
    return *pages = 1, 0;
}
int cuMemRelease(uint64_t pages) { return 0; }
int cuMemMap(void *address, size_t size, size_t offset, uint64_t pages, uint64_t flags) { return 0; }
int cuMemUnmap(void *address, size_t size) { return 0; }
int cuMemSetAccess(void *address, size_t size, const kq_cu_access *access, size_t count) {
    return mprotect(address, size, PROT_READ | PROT_WRITE);
}

static int transfer(void *to, const void *from, size_t size) {
    if (!capture && size) memcpy(to, from, size);
    return capture ? CAPTURING : 0;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *host, size_t size, void *stream) { return transfer(to, host, size); }
int cuMemcpyDtoHAsync_v2(void *host, const void *from, size_t size, void *stream) { return transfer(host, from, size); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size, void *stream) { return transfer(to, from, size); }

int cuStreamCreate(void **stream, unsigned flags) { return give(stream); }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuStreamSynchronize(void *stream) { return capture ? CAPTURING : 0; }
int cuEventCreate(void **event, unsigned flags) { return give(event); }
int cuEventDestroy_v2(void *event) { return 0; }
int cuEventRecord(void *event, void *stream) { return 0; }
int cuEventSynchronize(void *event) { return capture ? CAPTURING : 0; }

int cuStreamBeginCapture_v2(void *stream, int mode) {
    capture = calloc(1, sizeof *capture);
    if (capture) capture->end = &capture->first, capture->owners = 1;
    return capture ? 0 : KQ_CU_OUT_OF_MEMORY;
}

int cuStreamEndCapture(void *stream, void **graph) { return *graph = capture, capture = NULL, 0; }

int cuGraphDestroy(void *graph) {
    recording *recorded = graph;
    if (--recorded->owners) return 0;
    for (node *at = recorded->first, *next; at; at = next) next = at->next, free(at);
    return free(recorded), 0;
}

int cuGraphInstantiateWithFlags(void **replay, void *graph, uint64_t flags) {
    return ((recording *)(*replay = graph))->owners++, 0;
}
int cuGraphUpload(void *replay, void *stream) { return 0; }
int cuGraphExecDestroy(void *replay) { return cuGraphDestroy(replay); }

int cuGraphLaunch(void *replay, void *stream) {
    for (const node *at = ((recording *)replay)->first; at; at = at->next) run(at->kernel, &at->launch, at->args);
    return 0;
}

// NOLINTEND(misc-unused-parameters)
