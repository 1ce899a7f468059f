/* AMD's HIP runtime, 6 or 7, behind the calls of driver.h. Those constants of driver.h that reach it mean the same
 * there. tests/test_driver_abi.c checks these declarations against the vendor's header. */
#pragma once

#include "backend/gpu/driver.h"

enum {
    KQ_HIP_NO_DEVICE = 100,
    KQ_HIP_INTEGRATED = 16,
    KQ_HIP_MULTIPROCESSORS = 63,
    KQ_HIP_MOST_SHARED_MEMORY = 74,
};

typedef struct {
    uint64_t before[145];
    char architecture[256]; /* "gfx1100", perhaps with features after a colon */
    uint64_t after[7];
} kq_hip_properties;

/* X(our name, HIP's): the calls that differ from CUDA's in name alone. */
#define KQ_HIP_SAME_CALLS(X)                       \
    X(init, hipInit)                               \
    X(error_text, hipDrvGetErrorString)            \
    X(device_count, hipGetDeviceCount)             \
    X(device_get, hipDeviceGet)                    \
    X(device_name, hipDeviceGetName)               \
    X(device_attribute, hipDeviceGetAttribute)     \
    X(device_memory, hipDeviceTotalMem)            \
    X(module_load, hipModuleLoadData)              \
    X(module_unload, hipModuleUnload)              \
    X(module_function, hipModuleGetFunction)       \
    X(function_get, hipFuncGetAttribute)           \
    X(memory_info, hipMemGetInfo)                  \
    X(allocate, hipMalloc)                         \
    X(release, hipFree)                            \
    X(pin, hipHostMalloc)                          \
    X(unpin, hipHostFree)                          \
    X(write, hipMemcpyHtoDAsync)                   \
    X(read, hipMemcpyDtoHAsync)                    \
    X(copy, hipMemcpyDtoDAsync)                    \
    X(stream_create, hipStreamCreateWithFlags)     \
    X(stream_destroy, hipStreamDestroy)            \
    X(stream_wait, hipStreamSynchronize)           \
    X(event_create, hipEventCreateWithFlags)       \
    X(event_destroy, hipEventDestroy)              \
    X(event_record, hipEventRecord)                \
    X(event_wait, hipEventSynchronize)             \
    X(capture_begin, hipStreamBeginCapture)        \
    X(capture_end, hipStreamEndCapture)            \
    X(graph_destroy, hipGraphDestroy)              \
    X(replay_create, hipGraphInstantiateWithFlags) \
    X(replay_upload, hipGraphUpload)               \
    X(replay_launch, hipGraphLaunch)               \
    X(replay_destroy, hipGraphExecDestroy)

/* X(our name): the calls that stay NULL. Only CUDA's guard pages need them; on some AMD cards, stores to
 * freshly mapped pages are lost. */
#define KQ_HIP_ABSENT_CALLS(X) \
    X(page_size) X(range_reserve) X(range_free) X(pages_create) X(pages_release) X(map) X(unmap) X(permit)

/* X(our name): the calls that hip.c writes itself, from those of the next list. */
#define KQ_HIP_ADAPTED_CALLS(X) \
    X(context_retain) X(context_release) X(context_push) X(context_pop) X(function_set) X(launch)

/* X(our name, HIP's, parameters) */
#define KQ_HIP_OWN_CALLS(X)                                                                                   \
    X(get_device, hipGetDevice, (int *device))                                                                \
    X(set_device, hipSetDevice, (int device))                                                                 \
    X(properties, hipGetDevicePropertiesR0600, (kq_hip_properties * properties, int device))                  \
    X(launch, hipModuleLaunchKernel,                                                                          \
      (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
       unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra))

/* Loads and starts the runtime, which then stays loaded. */
kq_status kq_hip_load(kq_driver *driver);

/* Once it is loaded: a device's architecture, such as "gfx1100". Returns 0 or an error, as the calls do. */
int kq_hip_architecture(int device, char *name, size_t room);
