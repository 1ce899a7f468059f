/* The first kernel of a product over several rows: it quantizes them, and sorts them by expert. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"

enum { AT_ONCE = 8 };

/* -1 past the last row. */
KQ_INLINE int bucket_of(const kq_gpu_routing *routing, int row) {
    return row < routing->rows ? 1 + kq_checked_expert(routing, *kq_id_of(routing, row)) : -1;
}

/* Counts each row in its bucket; with `places_them`, that count is its rank. */
KQ_INLINE void count_rows(const kq_gpu_routing *routing, int32_t *counters, const int32_t *gaps, bool places_them) {
    for (int first = kq_thread(); first < routing->rows; first += AT_ONCE * kq_threads()) {
        int buckets[AT_ONCE];
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) buckets[i] = bucket_of(routing, first + i * kq_threads());
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            if (buckets[i] < 0) continue;
            const int row = first + i * kq_threads(), rank = kq_atomic_add(counters + buckets[i], 1);
            if (!places_them) continue;
            routing->order[rank] = row;
            if (routing->places) routing->places[row] = rank + gaps[buckets[i]];
        }
    }
}

/* A counting sort. No result depends on the order within an expert, or of the jobs. Bad ids come in bucket 0. */
KQ_INLINE void sort_rows(const kq_gpu_routing *routing, int32_t *counters) {
    KQ_SHARED int32_t placed[2];                     /* rows, jobs */
    int32_t *gaps = counters + routing->experts + 1; /* from a row's rank to its place */
    for (int i = kq_thread(); i <= routing->experts; i += kq_threads()) counters[i] = 0;
    if (kq_thread() < 2) placed[kq_thread()] = 0;
    kq_sync_block();
    count_rows(routing, counters, gaps, false);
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
    count_rows(routing, counters, gaps, true);
    if (kq_thread() == 0) *routing->job_count = placed[1];
}

KQ_INLINE void quantize_row(const kq_quantize_args *args, bool plain, int wanted, float *squares) {
    const kq_gpu_input *input = &args->input;
    const int row = kq_block() - 1, copies = args->routing.input_divisor;
    const kq_first_steps norm = kq_first_norm(input, plain);
    const kq_row_work work = kq_row_work_of(input, row, plain);
    kq_begin();
    const kq_activation_forms forms = {
        wanted,
        {args->records[0], args->records[1], args->records[2]},
        {args->sheets[0], args->sheets[1], NULL},
        true,
        wanted & KQ_PLACED_FORM ? args->routing.places[(size_t)row * copies + KQ_MIN(kq_lane_id(), copies - 1)] : 0,
        copies};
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
        else if (args->forms == (SHEETS | KQ_PLACED_FORM)) quantize_row(args, true, SHEETS | KQ_PLACED_FORM, squares);
        else quantize_row(args, true, args->forms, squares);
        return;
    }
    kq_begin();
    for (int i = kq_thread(); i < args->zero_count; i += kq_threads()) args->zeros[i] = 0;
    if (args->sorts && 2 * args->routing.experts < KQ_SHARED_COUNTERS) sort_rows(&args->routing, scratch);
    else if (args->sorts) sort_rows(&args->routing, args->routing.counters);
}
