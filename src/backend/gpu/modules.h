/* The compiled kernels: which there are, and loading them. */
#pragma once

#include "backend/gpu/driver.h"
#include "backend/gpu/format_index.h"

/* X(module, kernel, whether it would rather have cache than share a multiprocessor with its neighbours) */
#define KQ_PORTABLE_KERNELS(X)                     \
    X(pack, pack, true)                            \
    X(pack, embed, false)                          \
    X(quantize, quantize, false)                   \
    X(matvec, matvec, false)                       \
    X(mixture, mixture, false)                     \
    X(mixture, mixture_tiles, false)               \
    X(split_1, split_1, false)                     \
    X(split_4, split_4, false)                     \
    X(floats, floats_32, false)                    \
    X(floats, floats_64, false)                    \
    X(sweep, sweep, true)                          \
    X(attention_prepare, attention_prepare, false) \
    X(attention_prepare, attention_mix, false)     \
    X(attention_8, attend_spans_8, false)          \
    X(attention_8, attend_8, true)                 \
    X(attention_16, attend_spans_16, false)        \
    X(attention_16, attend_16, true)               \
    X(attention_merge, attention_merge, false)     \
    X(delta_short, delta_token, false)             \
    X(delta_short, delta_few, false)               \
    X(delta, delta_convolve, false)                \
    X(delta, delta_finish, false)                  \
    X(delta_run, delta_run_32, false)              \
    X(delta_run, delta_run_64, false)              \
    X(delta_run, delta_run_96, false)              \
    X(delta_run, delta_run_128, false)             \
    X(choose, route, false)                        \
    X(choose, combine, false)                      \
    X(choose, rank_parts, false)                   \
    X(choose, pick, false)                         \
    X(shortlist, shortlist_rows, false)            \
    X(measure, measure_reads, true)                \
    X(measure, measure_products, true)

#define KQ_HOPPER_KERNELS(X)                        \
    X(hopper_attention_8, hopper_attend_8, false)   \
    X(hopper_attention_16, hopper_attend_16, false) \
    X(hopper_measure, hopper_measure_products, false)

/* Hopper has these for each quantized format. */
typedef enum { KQ_RELAY_1, KQ_RELAY_4, KQ_HOPPER_64, KQ_HOPPER_128, KQ_HOPPER_KINDS } kq_hopper_kind;

#define KQ_KERNEL_ID(module, name, cached) KQ_KERNEL_##name,
typedef enum {
    KQ_PORTABLE_KERNELS(KQ_KERNEL_ID) KQ_HOPPER_KERNELS(KQ_KERNEL_ID)
        KQ_KERNEL_hopper_matmul, /* the first of the formats' */
    KQ_KERNEL_COUNT = KQ_KERNEL_hopper_matmul + KQ_HOPPER_KINDS * KQ_GPU_FLOAT_FORMATS,
} kq_gpu_kernel;

typedef struct {
    void *functions[KQ_KERNEL_COUNT];
    void *loaded[KQ_KERNEL_COUNT]; /* each module, at the first of its kernels */
} kq_gpu_modules;

/* What the build embeds, up to an entry without a module. `target` is ten times the compute capability, or AMD's
 * number read as hexadecimal: 0x1100 for gfx1100. */
typedef struct {
    const char *module;
    int target;
    bool portable; /* PTX, which the driver compiles for any later GPU too */
    const void *code;
} kq_gpu_image;

extern const kq_gpu_image kq_gpu_images[];

enum { KQ_HOPPER_TARGET = 90 };

/* An image of the best code for this target, or NULL if the build has none. */
const kq_gpu_image *kq_gpu_best_image(int target, bool takes_ptx);

/* Loads all modules built as `like` was. With NULL the driver brings its own kernels, as an emulator does. */
kq_status kq_gpu_load_modules(const kq_driver *driver, const kq_gpu_image *like, bool hopper, int shared_bytes,
                              kq_gpu_modules *modules);
void kq_gpu_unload_modules(const kq_driver *driver, kq_gpu_modules *modules);

const char *kq_gpu_kernel_name(kq_gpu_kernel kernel);
