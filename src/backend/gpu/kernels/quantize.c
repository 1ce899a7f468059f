/* The first kernel of a product over several rows: it quantizes them, and sorts them by expert. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"

/* A counting sort. No result depends on the order within an expert, or of the jobs. Bad ids come in bucket 0. */
KQ_INLINE void sort_rows(const kq_gpu_routing *routing, int32_t *counters) {
    KQ_SHARED int32_t placed[2]; /* rows, jobs */
    for (int i = kq_thread(); i <= routing->experts; i += kq_threads()) counters[i] = 0;
    if (kq_thread() < 2) placed[kq_thread()] = 0;
    kq_sync_block();
    for (int row = kq_thread(); row < routing->rows; row += kq_threads())
        kq_atomic_add(counters + 1 + kq_expert_of(routing, row), 1);
    kq_sync_block();
    for (int i = kq_thread(); i <= routing->experts; i += kq_threads()) {
        const int count = counters[i], first = kq_atomic_add(placed, count);
        kq_gpu_job *job = routing->jobs + kq_atomic_add(placed + 1, KQ_DIVIDE_UP(count, routing->job_rows));
        for (int done = 0; done < count; done += routing->job_rows, job++)
            job->expert = i - 1, job->first = first + done, job->count = KQ_MIN(routing->job_rows, count - done);
        counters[i] = first;
    }
    kq_sync_block();
    for (int row = kq_thread(); row < routing->rows; row += kq_threads())
        routing->order[kq_atomic_add(counters + 1 + kq_expert_of(routing, row), 1)] = row;
    if (kq_thread() == 0) *routing->job_count = placed[1];
}

KQ_KERNEL(kq_quantize, kq_quantize_args, KQ_QUANTIZE_THREADS, 1) {
    KQ_SHARED int32_t scratch[KQ_SHARED_COUNTERS];
    const kq_eight norm = kq_first_norm(&args->input);
    kq_begin();
    if (kq_block() == 0) {
        for (int i = kq_thread(); i < args->zero_count; i += kq_threads()) args->zeros[i] = 0;
        if (args->routing.order)
            sort_rows(&args->routing, args->routing.experts < KQ_SHARED_COUNTERS ? scratch : args->routing.counters);
        return;
    }
    const kq_activation_forms forms = {
        {args->records[0], args->records[1], args->records[2]}, {args->sheets[0], args->sheets[1], NULL}, true};
    const int first = (kq_block() - 1) * args->block_rows;
    kq_quantize_rows(&args->input, first, KQ_MIN(args->block_rows, args->input.rows - first), &forms, (float *)scratch,
                     norm);
}
