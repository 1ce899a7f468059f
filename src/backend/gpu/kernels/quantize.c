/* The first kernel of a product over several rows: it quantizes them, and sorts them by expert. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"

KQ_INLINE int bucket_of(const kq_gpu_routing *routing, int row) {
    const unsigned token = (unsigned)row / (unsigned)routing->slots;
    return 1 + kq_checked_expert(routing, routing->ids[token * routing->stride + (row - token * routing->slots)]);
}

/* A counting sort. No result depends on the order within an expert, or of the jobs. Bad ids come in bucket 0. */
KQ_INLINE void sort_rows(const kq_gpu_routing *routing, int32_t *counters) {
    KQ_SHARED int32_t placed[2];                     /* rows, jobs */
    int32_t *gaps = counters + routing->experts + 1; /* from a row's rank to its place */
    for (int i = kq_thread(); i <= routing->experts; i += kq_threads()) counters[i] = 0;
    if (kq_thread() < 2) placed[kq_thread()] = 0;
    kq_sync_block();
    KQ_UNROLL_BY(4)
    for (int row = kq_thread(); row < routing->rows; row += kq_threads())
        kq_atomic_add(counters + bucket_of(routing, row), 1);
    kq_sync_block();
    for (int i = kq_thread(); i <= routing->experts; i += kq_threads()) {
        const int count = counters[i], first = kq_atomic_add(placed, count);
        const int first_job = kq_atomic_add(placed + 1, KQ_DIVIDE_UP(count, routing->job_rows));
        kq_gpu_job *job = routing->jobs + first_job;
        for (int done = 0; done < count; done += routing->job_rows, job++)
            job->expert = i - 1, job->first = first + done, job->count = KQ_MIN(routing->job_rows, count - done);
        counters[i] = first;
        gaps[i] = first_job * routing->job_rows - first;
    }
    kq_sync_block();
    for (int row = kq_thread(); row < routing->rows; row += kq_threads()) {
        const int bucket = bucket_of(routing, row), rank = kq_atomic_add(counters + bucket, 1);
        routing->order[rank] = row;
        routing->order[routing->rows + rank] = row / routing->input_divisor;
        if (routing->places) routing->places[row] = rank + gaps[bucket];
    }
    if (kq_thread() == 0) *routing->job_count = placed[1];
}

KQ_INLINE void quantize_row(const kq_quantize_args *args, bool plain, int wanted, float *squares) {
    const kq_gpu_input *input = &args->input;
    const int row = kq_block() - 1, copies = args->routing.input_divisor;
    const kq_first_steps norm = kq_first_norm(input, plain);
    const kq_row_work work = kq_row_work_of(input, row, plain);
    const kq_activation_forms forms = {wanted,
                                       {args->records[0], args->records[1], args->records[2]},
                                       {args->sheets[0], args->sheets[1], NULL},
                                       true,
                                       wanted & KQ_PLACED_FORM ? args->routing.places + (size_t)row * copies : NULL,
                                       copies};
    kq_begin();
    kq_quantize_row(input, &work, row, &forms, squares, norm);
}

KQ_KERNEL(kq_quantize, kq_quantize_args, KQ_QUANTIZE_THREADS, 1) {
    KQ_SHARED int32_t scratch[KQ_SHARED_COUNTERS];
    if (kq_block() > 0) {
        enum { RECORDS = KQ_RECORD_FORM(KQ_FAMILY_WIDE), SHEETS = KQ_SHEET_FORM(KQ_FAMILY_WIDE) };
        float *squares = (float *)scratch;
        if (!args->input.plain) quantize_row(args, false, args->forms, squares);
        else if (args->forms == RECORDS) quantize_row(args, true, RECORDS, squares);
        else if (args->forms == SHEETS) quantize_row(args, true, SHEETS, squares);
        else quantize_row(args, true, args->forms, squares);
        return;
    }
    kq_begin();
    for (int i = kq_thread(); i < args->zero_count; i += kq_threads()) args->zeros[i] = 0;
    if (args->sorts)
        sort_rows(&args->routing, 2 * args->routing.experts < KQ_SHARED_COUNTERS ? scratch : args->routing.counters);
}
