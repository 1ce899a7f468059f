/* The CPU as a device. The files beside this one cut ops into items; a tier's kernels, in kernels/, do the items. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/tier.h"

typedef struct {
    kq_device device;
    const kq_tier *tier;
    kq_pool *pool;
    kq_kernel table[];
} kq_cpu;

static inline const kq_cpu *kq_cpu_of(const kq_device *device) { return (const kq_cpu *)device; }

/* A tier as users name it. */
typedef struct {
    const char *name;
    const kq_tier *tier;     /* NULL if this processor cannot run it */
    const char *description; /* the instructions that it uses, or needs */
} kq_tier_choice;

/* By index from 0, the best first; false past the last. */
bool kq_tier_at(size_t index, kq_tier_choice *choice);
kq_status kq_start_tier(const kq_tier *tier);

size_t kq_cpu_weight_bytes(const kq_device *device, const kq_weight *weight);
kq_status kq_cpu_upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part);
/* Repacks `rows` rows of file blocks into panels. */
void kq_cpu_pack(const kq_weight *weight, const uint8_t *blocks, size_t rows, size_t lanes, uint8_t *panels);

bool kq_cpu_can_defer(const kq_device *device, const kq_weight *weight);
/* Before a product: makes resident those of the sets' matrices that were read before, and lowers `*strip_rows` to what
 * can be staged of the others. This and the next take any weight, or NULL. */
kq_status kq_cpu_settle(const kq_cpu *cpu, const kq_weight *weight, const kq_row_set *sets, int count, int *strip_rows);
/* Fails if a read of the weight has since the last call. */
kq_status kq_cpu_check_reads(const kq_weight *weight);

kq_status kq_cpu_measure(kq_device *device, double *bytes_per_second, double *ops_per_second);
/* The loop that kq_cpu_measure times, over any whole number of mebibytes. */
void kq_cpu_read_all(const kq_cpu *cpu, void *data, size_t size);

size_t kq_cpu_matmul_workspace(const kq_cpu *cpu, const kq_matmul_op *op, const kq_limits *limits);
size_t kq_cpu_attention_memory(const kq_attention_op *op, int context);
size_t kq_cpu_attention_workspace(const kq_attention_op *op, const kq_limits *limits);

typedef kq_status kq_cpu_kernel(const kq_cpu *cpu, const kq_op *op, const kq_batch *batch, const kq_schedule *schedule);
kq_cpu_kernel kq_cpu_matmul, kq_cpu_attention;
