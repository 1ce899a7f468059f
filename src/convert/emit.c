#include "convert/emit.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"

enum { CHUNK_BYTES = 4 << 20, MAX_THREADS = 256 };

typedef struct {
    size_t part;
    int64_t row;
} place;

typedef struct {
    const kq_output *outputs;
    size_t count, largest_chunk;
    const kq_emit_options *options;
    uint64_t total;

    pthread_mutex_t lock; /* over the rest */
    place *next;          /* for each output */
    size_t workers;
    uint64_t done;
    kq_status status;
    char *message; /* of the first failure, which another thread may have had */
} job;

static size_t row_bytes(const kq_part *part) { return kq_row_bytes(part->format, part->shape[0]); }

static int64_t chunk_rows(const kq_part *part) {
    return KQ_MIN(kq_part_rows(part), (int64_t)KQ_DIVIDE_UP((size_t)CHUNK_BYTES, row_bytes(part)));
}

/* Takes the output's next chunk, and returns its rows: none at the end or after a failure. */
static int64_t take_chunk(job *work, size_t output, place *taken) {
    int64_t rows = 0;
    pthread_mutex_lock(&work->lock);
    place *next = &work->next[output];
    *taken = *next;
    if (work->status == KQ_OK && next->part < work->outputs[output].count) {
        const kq_part *part = &work->outputs[output].parts[next->part];
        rows = KQ_MIN(chunk_rows(part), kq_part_rows(part) - next->row);
        next->row += rows;
        if (next->row == kq_part_rows(part)) *next = (place){next->part + 1, 0};
    }
    pthread_mutex_unlock(&work->lock);
    return rows;
}

/* Returns the bytes done so far. */
static uint64_t record(job *work, kq_status status, size_t bytes) {
    pthread_mutex_lock(&work->lock);
    if (work->status == KQ_OK && status != KQ_OK) {
        work->status = status;
        work->message = strdup(kq_last_error());
    }
    const uint64_t done = work->done += bytes;
    pthread_mutex_unlock(&work->lock);
    return done;
}

static void write_chunks(job *work, kq_progress *progress) {
    const kq_emit_options *options = work->options;
    void *blocks = malloc(work->largest_chunk);
    if (!blocks) record(work, kq_out_of_memory(), 0);

    /* The kernel lets one thread at a time write to a file, so each starts on another. */
    const size_t first = __atomic_fetch_add(&work->workers, 1, __ATOMIC_RELAXED);
    for (size_t turn = 0; turn < work->count; turn++) {
        const size_t index = (first + turn) % work->count;
        const kq_output *output = &work->outputs[index];
        place at;
        for (int64_t rows; (rows = take_chunk(work, index, &at));) {
            const kq_part *part = &output->parts[at.part];
            const size_t size = (size_t)rows * row_bytes(part), skipped = (size_t)at.row * row_bytes(part);
            kq_row_maker *make = options->make_rows;
            kq_status status = make ? make(options->source, part, at.row, rows, blocks) : KQ_OK;
            if (!status) status = kq_gguf_write(output->writer, part->offset + skipped, make ? blocks : NULL, size);
            const uint64_t done = record(work, status, size);
            if (progress && status == KQ_OK && done < work->total) progress(options->progress_user, done, work->total);
        }
    }
    free(blocks);
}

static void *help(void *work) {
    write_chunks(work, NULL);
    return NULL;
}

static int core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}

kq_status kq_emit(const kq_output *outputs, size_t count, const kq_emit_options *options) {
    job work = {outputs, count, 1, options, .lock = PTHREAD_MUTEX_INITIALIZER};
    for (const kq_output *output = outputs; output < outputs + count; output++) {
        for (kq_part *part = output->parts; part < output->parts + output->count; part++) {
            part->offset = kq_gguf_add_tensor(output->writer, part->name, part->format->type.id, part->shape);
            work.total += (uint64_t)kq_part_rows(part) * row_bytes(part);
            work.largest_chunk = KQ_MAX(work.largest_chunk, (size_t)chunk_rows(part) * row_bytes(part));
        }
        KQ_TRY(kq_gguf_begin(output->writer, output->path));
    }
    work.next = calloc(count + 1, sizeof *work.next);
    if (!work.next) return kq_out_of_memory();

    /* A thread that cannot start only leaves more to the others. */
    pthread_t helpers[MAX_THREADS];
    const int threads = options->threads > 0 ? options->threads : core_count();
    int started = 0;
    while (started + 1 < KQ_MIN(threads, MAX_THREADS) && !pthread_create(&helpers[started], NULL, help, &work))
        started++;
    write_chunks(&work, options->progress);
    while (started) pthread_join(helpers[--started], NULL);

    if (work.status != KQ_OK) kq_set_error("%s", work.message ? work.message : "out of host memory");
    if (work.status == KQ_OK && options->progress) options->progress(options->progress_user, work.total, work.total);
    free(work.message);
    free(work.next);
    return work.status;
}
