/* The first kernel of a product over several rows: it quantizes them, and sorts them by expert. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/jobs.h"

enum { AT_ONCE = 8 };

/* A counting sort by expert, with bad ids in bucket 0. Each sorter counts all rows, and then ranks a slice of them. No
 * result depends on the order within an expert. */
typedef struct {
    const kq_gpu_routing *routing;
    int32_t *ranks; /* first each bucket's rows before the slice, then the rank of its next row */
    int32_t *gaps;  /* first its other rows, then what takes a rank to its place */
    int first, end;
} sorter;

KQ_INLINE void visit_rows(const sorter *sort, int start, int end, bool ranks_them) {
    const kq_gpu_routing *routing = sort->routing;
    for (int first = start + kq_thread(); first < end; first += AT_ONCE * kq_threads()) {
        int ids[AT_ONCE];
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) ids[i] = *kq_id_of(routing, KQ_MIN(first + i * kq_threads(), end - 1));
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const int row = first + i * kq_threads(), bucket = 1 + kq_checked_expert(routing, ids[i]);
            if (row >= end) continue;
            const int rank = kq_atomic_add((ranks_them || row < sort->first ? sort->ranks : sort->gaps) + bucket, 1);
            if (ranks_them) routing->order[rank] = row;
            if (ranks_them && routing->places) routing->places[row] = rank + sort->gaps[bucket];
        }
    }
}

/* The sum over this lane and those below. */
KQ_INLINE int running_sum(int x) {
    KQ_UNROLL
    for (int distance = 1; distance < KQ_WARP; distance *= 2) {
        const int below = kq_shuffle_int(x, KQ_MAX(kq_lane_id() - distance, 0));
        x += kq_lane_id() >= distance ? below : 0;
    }
    return x;
}

/* One warp does this. */
KQ_INLINE void find_starts(const sorter *sort) {
    const kq_gpu_routing *routing = sort->routing;
    int all_rows = 0, all_jobs = 0;
    for (int bucket = kq_lane_id(); bucket - kq_lane_id() <= routing->experts; bucket += KQ_WARP) {
        const bool exists = bucket <= routing->experts;
        const int count = exists ? sort->ranks[bucket] + sort->gaps[bucket] : 0;
        const int jobs = (int)KQ_DIVIDE_UP((unsigned)count, (unsigned)routing->job_rows);
        const int row_end = all_rows + running_sum(count), job_end = all_jobs + running_sum(jobs);
        const int first = row_end - count, first_job = job_end - jobs;
        if (exists) sort->ranks[bucket] += first, sort->gaps[bucket] = first_job * routing->job_rows - first;
        all_rows = kq_shuffle_int(row_end, KQ_WARP - 1), all_jobs = kq_shuffle_int(job_end, KQ_WARP - 1);
    }
    if (kq_thread() == 0 && kq_block() == 0) *routing->job_count = all_jobs;
}

/* Jobs with places follow those. Others are listed largest first, in KQ_MAX_TOKEN_GROUPS classes. `classes` is zeroed.
 */
KQ_INLINE void list_jobs(const sorter *sort, int32_t classes[2][KQ_MAX_TOKEN_GROUPS]) {
    const kq_gpu_routing *routing = sort->routing;
    for (int writes = routing->places != NULL; writes < 2; writes++) {
        for (int bucket = kq_thread(); bucket <= routing->experts; bucket += kq_threads()) {
            const int rows = routing->rows, next = sort->ranks[KQ_MIN(bucket + 1, routing->experts)];
            const int end = bucket < routing->experts ? next : rows;
            for (int first = sort->ranks[bucket]; first < end; first += routing->job_rows) {
                const kq_gpu_job job = {bucket - 1, first, KQ_MIN(routing->job_rows, end - first)};
                const int size = KQ_MIN((job.count - 1) / KQ_TOKEN_GROUP, KQ_MAX_TOKEN_GROUPS - 1);
                int index = routing->places ? (first + sort->gaps[bucket]) / routing->job_rows
                                            : kq_atomic_add(&classes[writes][size], 1);
                for (int larger = size + 1; writes && larger < KQ_MAX_TOKEN_GROUPS; larger++)
                    index += classes[0][larger];
                if (writes) routing->jobs[index] = job;
            }
        }
        kq_sync_block();
    }
}

KQ_INLINE void sort_rows(const kq_quantize_args *args, int32_t *counters) {
    const kq_gpu_routing *routing = &args->routing;
    const int buckets = routing->experts + 1, apart = args->sorters > 1; /* the first block then only lists the jobs */
    const int slice = KQ_DIVIDE_UP(routing->rows, args->sorters - apart), end = (kq_block() + 1 - apart) * slice;
    const sorter sort = {routing, counters, counters + buckets, KQ_MAX(end - slice, 0), KQ_MIN(end, routing->rows)};
    KQ_SHARED int32_t classes[2][KQ_MAX_TOKEN_GROUPS];
    if (kq_thread() < KQ_MAX_TOKEN_GROUPS) classes[0][kq_thread()] = classes[1][kq_thread()] = 0;
    for (int i = kq_thread(); i < 2 * buckets; i += kq_threads()) counters[i] = 0;
    kq_sync_block();
    visit_rows(&sort, 0, routing->rows, false);
    kq_sync_block();
    if (kq_warp_id() == 0) find_starts(&sort);
    kq_sync_block();
    if (kq_block() == 0) list_jobs(&sort, classes);
    visit_rows(&sort, sort.first, sort.end, true);
}

KQ_INLINE void quantize_row(const kq_quantize_args *args, bool plain, int wanted, float *squares) {
    const kq_gpu_input *input = &args->input;
    const int row = kq_block() - kq_leading_blocks(args), copies = args->routing.input_divisor;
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
    if (kq_block() >= kq_leading_blocks(args)) {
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
    for (int i = kq_thread(); i < args->zero_count && kq_block() == 0; i += kq_threads()) args->zeros[i] = 0;
    if (args->sorters && kq_counts_in_shared(&args->routing)) sort_rows(args, scratch);
    else if (args->sorters) sort_rows(args, args->routing.counters);
}
