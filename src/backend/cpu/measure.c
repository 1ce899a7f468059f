/* The ceilings of all the device's threads together: the best of a few passes each. */
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/host.h"
#include "base/clock.h"

enum {
    PASSES = 5,
    ITEM_BYTES = 1 << 20,
    READ_ITEMS = 512, /* more than the caches hold */
    DOT_ITEMS_PER_THREAD = 64,
    ITEM_MULTIPLIES_PER_LANE = 1 << 22,
};

typedef struct {
    const kq_tier *tier;
    uint8_t *data;
} measure_job;

static void fill(const void *argument, int item, void *scratch) {
    (void)scratch;
    memset(((const measure_job *)argument)->data + (size_t)item * ITEM_BYTES, 1, ITEM_BYTES);
}

static void read_item(const void *argument, int item, void *scratch) {
    const measure_job *job = argument;
    *(uint32_t *)scratch = job->tier->read(job->data + (size_t)item * ITEM_BYTES, ITEM_BYTES);
}

static void dot_item(const void *argument, int item, void *scratch) {
    (void)item;
    const kq_tier *tier = ((const measure_job *)argument)->tier;
    *(uint32_t *)scratch = tier->byte_dots((size_t)ITEM_MULTIPLIES_PER_LANE * tier->lanes);
}

static double items_per_second(kq_pool *pool, kq_task *task, const measure_job *job, int items) {
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = kq_seconds_now();
        kq_pool_run(pool, task, job, items);
        const double rate = items / (kq_seconds_now() - start);
        best = KQ_MAX(best, rate);
    }
    return best;
}

void kq_cpu_read_all(const kq_cpu *cpu, void *data, size_t size) {
    kq_pool_run(cpu->pool, read_item, &(measure_job){cpu->tier, data}, (int)(size / ITEM_BYTES));
}

kq_status kq_cpu_measure(kq_device *device, double *bytes_per_second, double *ops_per_second) {
    const kq_cpu *cpu = kq_cpu_of(device);
    void *data;
    KQ_TRY(kq_host_allocate(device, (size_t)READ_ITEMS * ITEM_BYTES, false, &data));
    const measure_job job = {cpu->tier, data};
    kq_pool_run(cpu->pool, fill, &job, READ_ITEMS);
    *bytes_per_second = items_per_second(cpu->pool, read_item, &job, READ_ITEMS) * ITEM_BYTES;
    kq_host_release(device, data, (size_t)READ_ITEMS * ITEM_BYTES, false);
    *ops_per_second = items_per_second(cpu->pool, dot_item, &job, DOT_ITEMS_PER_THREAD * device->info.threads) * 2 *
                      ITEM_MULTIPLIES_PER_LANE * cpu->tier->lanes;
    return KQ_OK;
}
