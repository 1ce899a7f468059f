/* Threads that share out the items of one job at a time. A job ends when its items are done, whichever threads did
 * them: nobody waits for a thread that has claimed nothing. */
#pragma once

#include "base/error.h"

enum { KQ_LINE = 64, KQ_SCRATCH_BYTES = 512 << 10, KQ_STAGING_BYTES = 1 << 20 };

typedef struct kq_pool kq_pool;

/* `scratch` is the thread's own: KQ_SCRATCH_BYTES, aligned to a cache line, with any contents. */
typedef void kq_task(const void *job, int item, void *scratch);

/* KQ_STAGING_BYTES more of the same, which only deferred weights touch. */
static inline uint8_t *kq_staging(void *scratch) { return (uint8_t *)scratch + KQ_SCRATCH_BYTES; }

/* The caller of kq_pool_run is one of the `threads`. */
kq_status kq_pool_create(int threads, kq_pool **made);
void kq_pool_free(kq_pool *pool);

/* Each thread starts on its own stretch of consecutive items, so that it reads one stream of memory. */
void kq_pool_run(kq_pool *pool, kq_task *task, const void *job, int items);

/* The first item of a thread's stretch. With the number of threads for `thread`, the end of the last. */
int kq_pool_stretch(const kq_pool *pool, int items, int thread);

/* Memory for a thread to fetch into its cache while it waits, once it has done its part of the next job. This is only
 * a hint, and the memory need not stay mapped. */
void kq_pool_expect(kq_pool *pool, int thread, const void *data, size_t size);
