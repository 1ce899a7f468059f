/* Sending a weight's GGUF blocks to its device, in parts small enough that the host never holds much of it. */
#pragma once

#include "backend/backend.h"
#include "program/deferred.h"

typedef struct {
    const kq_format *format;
    const void *blocks;
    size_t expert_stride; /* bytes from one matrix to the next; 0 if they follow each other */
    /* Optional: hears of each stretch of `blocks` once it is done with. */
    void (*sent)(void *user, const void *blocks, size_t size);
    void *user;
    int skipped_rows; /* after each row of a plain matrix */
    /* Optional: a way to read `blocks` from their file, now or later. */
    kq_block_reader *read;
    const void *file;
} kq_weight_source;

/* Fills weight->data. The weight is in the source's format, or else in BF16, to which the blocks are then decoded. */
kq_status kq_upload_weight(kq_device *device, const kq_weight *weight, const kq_weight_source *source);

/* Sets weight->deferred, which the caller frees, if the source can be read later and the device can take it so.
 * Otherwise the weight still needs its upload. */
kq_status kq_defer_weight(const kq_device *device, kq_weight *weight, const kq_weight_source *source);
