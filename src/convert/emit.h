/* Writes a model's tensors, a few megabytes at a time on every core. */
#pragma once

#include "convert/blueprint.h"

/* One GGUF file, with its metadata already put. */
typedef struct {
    kq_gguf_writer *writer;
    const char *path;
    kq_part *parts;
    size_t count;
} kq_output;

/* Makes the blocks of some rows. Many threads call it at once; how rows are grouped does not depend on how many. */
typedef kq_status kq_row_maker(const void *source, const kq_part *part, int64_t first_row, int64_t rows, void *blocks);

typedef struct {
    kq_row_maker *make_rows; /* NULL leaves a hole in the file, which reads as zeros */
    const void *source;
    int threads;           /* 0 for every core */
    kq_progress *progress; /* in bytes, on the calling thread; may be NULL */
    void *progress_user;
} kq_emit_options;

/* Declares the parts, begins the files and fills them. The caller finishes them. */
kq_status kq_emit(const kq_output *outputs, size_t count, const kq_emit_options *options);
