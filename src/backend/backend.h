/* What a back end is: a table of kernels, and the memory they need. There is no supports(): an op is admitted by
 * finding its rows in the table. Nothing here allocates device memory except `allocate`. */
#pragma once

#include "base/shortlist.h"
#include "program/op.h"
#include "program/reader.h"

enum { KQ_ALIGNMENT = 256 }; /* of every weight, vector, planned value, op memory slot and workspace */

/* A row of the table. Embed and matmul have one for each format, and attention one for each width of cache; other
 * ops have one. */
typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding): tables are small, and written in this order */
    kq_op_kind op;
    const kq_format *format;
    const char *name;
    /* The op's size is a multiple of `size_step` and at most `size_limit`; 0 sets no bound. The size is head_size for
     * attention and delta, the expert count for route, and the columns for embed and matmul. */
    int size_step, size_limit;
    const void *entry; /* the back end's own */
    bool byte_cache;   /* as in kq_attention_op */
    bool inexact;      /* as in kq_kernel_info. Only a delta rule may be, on hardware without a fused multiply-add */
} kq_kernel;

/* Bound ops, ready to run. */
typedef struct {
    const kq_op *ops;
    int op_count;
    int head; /* the ops from here on run over outputs only, and may be run again for further outputs */
    kq_limits limits;
    void *workspace; /* the most that workspace_bytes asks for any op; it starts with any contents */
    void *prepared;  /* the back end's own */
    /* If set, a back end whose ops overlap waits for the step, and fills in the seconds from the end of each op to the
     * end of the next. Others leave it alone. */
    double *timeline;
} kq_schedule;

/* Rows of a weight on the host, in GGUF blocks of its resident format. */
typedef struct {
    int expert;
    int first_row, rows; /* first_row is a multiple of KQ_UPLOAD_ROWS, and so is `rows` unless they are the last */
    int experts;         /* more than 1 only with whole matrices, which then follow each other */
    const void *blocks;
    kq_block_reader *read; /* optional: a way to copy `blocks` that spares their page faults */
    const void *file;
} kq_weight_part;

enum { KQ_UPLOAD_ROWS = 64 };

typedef struct kq_backend kq_backend;

/* A back end's device begins with this. */
struct kq_device {
    const kq_backend *backend;
    kq_device_info info;
    const kq_kernel *kernels;
    size_t kernel_count;
    bool host_memory;        /* whether device pointers are host pointers */
    uint64_t transfers;      /* copies and waits between host and device so far */
    uint64_t step_transfers; /* those of them that fell between a step's first and last kernel */
};

struct kq_backend {
    const char *name; /* the part of a device's name before the colon */
    bool can_journal; /* see kq_delta_op */

    /* As kq_device_list. With nothing available it still gives one entry, which says why. */
    size_t (*list)(kq_device_info *devices, size_t room);
    /* `variant` is what follows the colon, or NULL for the best. */
    kq_status (*open)(const char *variant, int threads, kq_device **device);
    void (*close)(kq_device *device);
    uint64_t (*free_bytes)(const kq_device *device);
    kq_status (*measure)(kq_device *device, double *bytes_per_second, double *ops_per_second); /* optional */

    /* Planning, from shapes alone. */
    size_t (*weight_bytes)(const kq_device *device, const kq_weight *weight);
    size_t (*memory_bytes)(const kq_device *device, const kq_op *op, int context); /* for one slot */
    size_t (*workspace_bytes)(const kq_device *device, const kq_op *op, const kq_limits *limits);

    /* With `guarded`, touching a byte past the block's size, rounded up to KQ_ALIGNMENT, faults. That is for tests. */
    kq_status (*allocate)(kq_device *device, size_t size, bool guarded, void **data);
    void (*release)(kq_device *device, void *data, size_t size, bool guarded);

    /* These are ordered with `run`, and are done with the host's memory when they return. */
    kq_status (*upload)(kq_device *device, const kq_weight *weight, const kq_weight_part *part);
    kq_status (*write)(kq_device *device, void *to, const void *host, size_t size);
    kq_status (*read)(kq_device *device, void *host, const void *from, size_t size);
    kq_status (*copy)(kq_device *device, void *to, const void *from, size_t size);
    /* The codebooks as the kernels see them. */
    kq_status (*read_codebooks)(kq_device *device, kq_codebooks *host);

    /* Optional: once for a schedule, before it runs, and when it is done with. */
    kq_status (*prepare)(kq_device *device, kq_schedule *schedule);
    void (*forget)(kq_device *device, kq_schedule *schedule);

    /* Runs the ops from `first` on: 0 or schedule->head. Those from the head on are skipped if there are no outputs.
     * It may return before the work is done, and is done with `batch` when it does. */
    kq_status (*run)(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch);

    /* Optional: reads the shortlist of each output of a schedule that has just run, and that ends in a pick. */
    kq_status (*read_shortlists)(kq_device *device, const kq_schedule *schedule, int outputs, kq_shortlist *host);

    /* Optional: as `run`, for a schedule of matmuls over all their rows, queued on the caller's stream with no
     * transfer and no wait. `wait` waits for that stream. */
    kq_status (*enqueue)(kq_device *device, const kq_schedule *schedule, int tokens, void *stream);
    kq_status (*wait)(kq_device *device, void *stream);

    /* Optional: whether `run` can read this weight from its file, as program/deferred.h has it, with no upload. */
    bool (*can_defer)(const kq_device *device, const kq_weight *weight);
};

extern const kq_backend kq_ref_backend, kq_cpu_backend, kq_cuda_backend, kq_rocm_backend, kq_tt_backend;
