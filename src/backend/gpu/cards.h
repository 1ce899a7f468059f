/* What differs between the vendors in finding a GPU and its code. */
#pragma once

#include "backend/backend.h"
#include "backend/gpu/modules.h"

typedef struct {
    kq_device_info info;
    int handle, multiprocessors, shared_bytes, bytes_a_nanosecond;
    bool hopper;             /* whether its code has Hopper's kernels */
    bool shares_host_memory; /* whether what it allocates may be taken from the host */
    const kq_gpu_image *image;
    const char *dots, *tiles; /* the instructions of the kernels for quantized products and for attention */
} kq_gpu_card;

typedef struct {
    const kq_backend *backend;
    const char *emulator; /* the variant that names the tests' emulator, or NULL */
    /* Loads the driver, and fails if it has no GPU. */
    kq_status (*start)(bool emulated, kq_driver *driver, int *count);
    kq_status (*describe)(const kq_driver *driver, int ordinal, bool emulated, kq_gpu_card *card);
} kq_gpu_vendor;

extern const kq_gpu_vendor kq_nvidia, kq_amd;
