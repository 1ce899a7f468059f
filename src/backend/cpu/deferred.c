/* Weights that the load left in their file. The first product with a matrix reads it through each thread's cache, which
 * is several times faster than filling fresh memory. The second makes it resident. */
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/layout.h"

enum { CACHED_BYTES = 256 << 10 }; /* that stay in the second-level cache from the read to the product */

static size_t row_bytes_of(const kq_weight *weight) { return kq_row_bytes(weight->format, weight->columns); }

bool kq_cpu_can_defer(const kq_device *device, const kq_weight *weight) {
    const kq_tier *tier = kq_cpu_of(device)->tier;
    return (size_t)(tier->tile_rows + tier->lanes) * row_bytes_of(weight) <= KQ_STAGING_BYTES;
}

static int rows_at_once(const kq_tier *tier, const kq_weight *weight) {
    int rows = KQ_ITEM_ROWS;
    while (rows > tier->tile_rows && rows * row_bytes_of(weight) > CACHED_BYTES) rows /= 2;
    return rows;
}

/* The blocks are staged one panel further on, so `to` may be the staging buffer itself. */
static void read_panels(const kq_weight *weight, kq_rows rows, size_t lanes, uint8_t *to, void *scratch) {
    kq_deferred *deferred = weight->deferred;
    const size_t row_bytes = row_bytes_of(weight);
    const uint8_t *from = deferred->blocks + rows.expert * deferred->expert_stride + rows.first * row_bytes;
    uint8_t *blocks = kq_staging(scratch) + lanes * row_bytes;
    const int error = deferred->read(deferred->file, from, rows.count * row_bytes, blocks);
    if (error) deferred->error = error;
    kq_cpu_pack(weight, blocks, rows.count, lanes, to);
}

const uint8_t *kq_cpu_stage(const kq_weight *weight, kq_rows rows, size_t lanes, void *scratch) {
    read_panels(weight, rows, lanes, kq_staging(scratch), scratch);
    return kq_staging(scratch);
}

kq_status kq_cpu_check_reads(const kq_weight *weight) {
    const int error = weight && weight->deferred ? weight->deferred->error : 0;
    if (!error) return KQ_OK;
    weight->deferred->error = 0;
    return kq_check_read(error, weight->name);
}

/* An item is `rows` rows of a set's matrix, if that has one of the places above `settled`. */
typedef struct {
    kq_weight whole;
    const kq_row_set *sets;
    int settled, lanes, rows, items_per_set;
} settle_job;

static bool starts_expert(const kq_row_set *sets, int set) { return !set || sets[set].expert != sets[set - 1].expert; }

static void settle_rows(const void *argument, int item, void *scratch) {
    const settle_job *job = argument;
    const int set = item / job->items_per_set, first = item % job->items_per_set * job->rows;
    const kq_rows rows = {job->sets[set].expert, first, KQ_MIN(job->rows, job->whole.rows - first)};
    if (starts_expert(job->sets, set) && job->whole.deferred->places[rows.expert] > job->settled)
        read_panels(&job->whole, rows, job->lanes, kq_panel(&job->whole, rows.expert, rows.first), scratch);
}

kq_status kq_cpu_settle(const kq_cpu *cpu, const kq_weight *weight, const kq_row_set *sets, int count,
                        int *strip_rows) {
    if (!weight || !weight->deferred) return KQ_OK;
    kq_deferred *deferred = weight->deferred;
    settle_job job = {*weight, sets, deferred->resident, cpu->tier->lanes, rows_at_once(cpu->tier, weight)};
    for (int set = 0; set < count; set++) {
        int32_t *place = &deferred->places[sets[set].expert];
        if (*place > 0 || !starts_expert(sets, set)) continue;
        if (*place == KQ_NEVER_READ) *strip_rows = KQ_MIN(*strip_rows, job.rows);
        *place = *place == KQ_NEVER_READ ? KQ_READ_ONCE : ++deferred->resident;
    }
    if (deferred->resident == job.settled) return KQ_OK;

    job.whole.rows = deferred->rows;
    job.items_per_set = KQ_DIVIDE_UP(deferred->rows, job.rows);
    kq_pool_run(cpu->pool, settle_rows, &job, count * job.items_per_set);
    const kq_status status = kq_cpu_check_reads(weight);
    if (status == KQ_OK) return KQ_OK;
    deferred->resident = job.settled;
    for (int expert = 0; expert < weight->experts; expert++)
        if (deferred->places[expert] > job.settled) deferred->places[expert] = KQ_READ_ONCE;
    return status;
}
