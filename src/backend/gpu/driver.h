/* The CUDA driver, loaded at run time, so that neither building nor running needs NVIDIA's files. hip.h puts
 * AMD's runtime behind the same calls. tests/test_driver_abi.c checks these declarations against the vendor's header.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "keepquant.h"

enum {
    KQ_CU_OUT_OF_MEMORY = 2,
    KQ_CU_MULTIPROCESSORS = 16,
    KQ_CU_MEMORY_KILOHERTZ = 36,
    KQ_CU_MEMORY_BUS_BITS = 37,
    KQ_CU_CAPABILITY_MAJOR = 75,
    KQ_CU_CAPABILITY_MINOR = 76,
    KQ_CU_MOST_SHARED_MEMORY = 97,
    KQ_CU_FUNCTION_STATIC_SHARED = 1,
    KQ_CU_FUNCTION_DYNAMIC_SHARED = 8,
    KQ_CU_FUNCTION_CARVEOUT = 9,
    KQ_CU_LAUNCH_EARLY = 6,
    KQ_CU_STREAM_NON_BLOCKING = 1,
    KQ_CU_EVENT_UNTIMED = 2,
    KQ_CU_CAPTURE_THIS_THREAD = 1,
    KQ_CU_MEMORY_PINNED = 1,
    KQ_CU_LOCATION_DEVICE = 1,
    KQ_CU_ACCESS_READ_WRITE = 3,
};

typedef struct {
    int id;
    union {
        int flag;
        uint64_t room[8];
    };
} kq_cu_launch_attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    kq_cu_launch_attribute *attributes;
    unsigned attribute_count;
} kq_cu_launch;

typedef struct {
    int type, handle_types, location_type, device;
    uint64_t unused[2];
} kq_cu_memory_properties;

typedef struct {
    int location_type, device, flags;
} kq_cu_access;

/* X(our name, the driver's, parameters). Each returns 0 or an error. Device addresses are pointers here. */
#define KQ_DRIVER_CALLS(X)                                                                                             \
    X(init, cuInit, (unsigned flags))                                                                                  \
    X(error_text, cuGetErrorString, (int error, const char **text))                                                    \
    X(device_count, cuDeviceGetCount, (int *count))                                                                    \
    X(device_get, cuDeviceGet, (int *device, int ordinal))                                                             \
    X(device_name, cuDeviceGetName, (char *name, int room, int device))                                                \
    X(device_attribute, cuDeviceGetAttribute, (int *value, int attribute, int device))                                 \
    X(device_memory, cuDeviceTotalMem_v2, (size_t * bytes, int device))                                                \
    X(context_retain, cuDevicePrimaryCtxRetain, (void **context, int device))                                          \
    X(context_release, cuDevicePrimaryCtxRelease_v2, (int device))                                                     \
    X(context_push, cuCtxPushCurrent_v2, (void *context))                                                              \
    X(context_pop, cuCtxPopCurrent_v2, (void **context))                                                               \
    X(module_load, cuModuleLoadData, (void **module, const void *image))                                               \
    X(module_unload, cuModuleUnload, (void *module))                                                                   \
    X(module_function, cuModuleGetFunction, (void **function, void *module, const char *name))                         \
    X(function_get, cuFuncGetAttribute, (int *value, int attribute, void *function))                                   \
    X(function_set, cuFuncSetAttribute, (void *function, int attribute, int value))                                    \
    X(launch, cuLaunchKernelEx, (const kq_cu_launch *launch, void *function, void **parameters, void **extra))         \
    X(memory_info, cuMemGetInfo_v2, (size_t * free_bytes, size_t * total_bytes))                                       \
    X(allocate, cuMemAlloc_v2, (void **address, size_t size))                                                          \
    X(release, cuMemFree_v2, (void *address))                                                                          \
    X(pin, cuMemHostAlloc, (void **host, size_t size, unsigned flags))                                                 \
    X(unpin, cuMemFreeHost, (void *host))                                                                              \
    X(page_size, cuMemGetAllocationGranularity, (size_t * size, const kq_cu_memory_properties *kind, int option))      \
    X(range_reserve, cuMemAddressReserve, (void **address, size_t size, size_t alignment, void *hint, uint64_t flags)) \
    X(range_free, cuMemAddressFree, (void *address, size_t size))                                                      \
    X(pages_create, cuMemCreate, (uint64_t * pages, size_t size, const kq_cu_memory_properties *kind, uint64_t flags)) \
    X(pages_release, cuMemRelease, (uint64_t pages))                                                                   \
    X(map, cuMemMap, (void *address, size_t size, size_t offset, uint64_t pages, uint64_t flags))                      \
    X(unmap, cuMemUnmap, (void *address, size_t size))                                                                 \
    X(permit, cuMemSetAccess, (void *address, size_t size, const kq_cu_access *access, size_t count))                  \
    X(write, cuMemcpyHtoDAsync_v2, (void *to, const void *host, size_t size, void *stream))                            \
    X(read, cuMemcpyDtoHAsync_v2, (void *host, const void *from, size_t size, void *stream))                           \
    X(copy, cuMemcpyDtoDAsync_v2, (void *to, const void *from, size_t size, void *stream))                             \
    X(stream_create, cuStreamCreate, (void **stream, unsigned flags))                                                  \
    X(stream_destroy, cuStreamDestroy_v2, (void *stream))                                                              \
    X(stream_wait, cuStreamSynchronize, (void *stream))                                                                \
    X(event_create, cuEventCreate, (void **event, unsigned flags))                                                     \
    X(event_destroy, cuEventDestroy_v2, (void *event))                                                                 \
    X(event_record, cuEventRecord, (void *event, void *stream))                                                        \
    X(event_wait, cuEventSynchronize, (void *event))                                                                   \
    X(capture_begin, cuStreamBeginCapture_v2, (void *stream, int mode))                                                \
    X(capture_end, cuStreamEndCapture, (void *stream, void **graph))                                                   \
    X(graph_destroy, cuGraphDestroy, (void *graph))                                                                    \
    X(replay_create, cuGraphInstantiateWithFlags, (void **replay, void *graph, uint64_t flags))                        \
    X(replay_upload, cuGraphUpload, (void *replay, void *stream))                                                      \
    X(replay_launch, cuGraphLaunch, (void *replay, void *stream))                                                      \
    X(replay_destroy, cuGraphExecDestroy, (void *replay))

#define KQ_DRIVER_FIELD(name, symbol, parameters) int(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
typedef struct {
    KQ_DRIVER_CALLS(KQ_DRIVER_FIELD)
    const char *runtime; /* for messages */
} kq_driver;

typedef struct {
    void **call;
    const char *name;
} kq_driver_symbol;

/* Finds each symbol in a loaded library, which a message calls `what`. */
kq_status kq_driver_bind(void *library, const kq_driver_symbol *symbols, size_t count, const char *what);

/* Loads and starts a driver library, which then stays loaded. */
kq_status kq_driver_load(const char *library, kq_driver *driver);

/* Turns a driver call's result into a status and a message. */
kq_status kq_driver_check(const kq_driver *driver, int result, const char *call);
