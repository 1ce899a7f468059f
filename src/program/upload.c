#include "program/upload.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/half.h"

enum { HOST_PART_BYTES = 4 << 20, ACCELERATOR_PART_BYTES = 32 << 20, DECODED_AT_ONCE = 16 * KQ_WIDE_BLOCK };

static void expand(const kq_format *format, const uint8_t *blocks, int64_t weights, uint16_t *halves) {
    float floats[DECODED_AT_ONCE];
    for (int64_t first = 0; first < weights; first += DECODED_AT_ONCE) {
        const int64_t count = KQ_MIN(weights - first, DECODED_AT_ONCE);
        kq_decode_row(format, blocks + kq_row_bytes(format, first), count, floats);
        for (int64_t i = 0; i < count; i++) halves[first + i] = kq_to_bf16(floats[i]);
    }
}

/* Puts rows that lie `stride` bytes apart one after the other, in the weight's format. */
static void restage(const kq_weight *weight, const kq_format *format, const uint8_t *blocks, size_t stride,
                    int64_t rows, uint8_t *staging) {
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    for (int64_t row = 0; row < rows; row++, blocks += stride, staging += row_bytes) {
        if (weight->format == format) memcpy(staging, blocks, row_bytes);
        else expand(format, blocks, weight->columns, (uint16_t *)staging);
    }
}

static bool needs_staging(const kq_weight *weight, const kq_weight_source *source) {
    return weight->format != source->format || source->skipped_rows;
}

static size_t row_stride_of(const kq_weight *weight, const kq_weight_source *source) {
    return kq_row_bytes(source->format, weight->columns) * (size_t)(1 + source->skipped_rows);
}

static size_t expert_stride_of(const kq_weight *weight, const kq_weight_source *source) {
    return source->expert_stride ? source->expert_stride : row_stride_of(weight, source) * (size_t)weight->rows;
}

/* Sends parts no larger than `most`, through `staging` unless that is NULL. */
static kq_status send_parts(kq_device *device, const kq_weight *weight, const kq_weight_source *source,
                            kq_weight_part most, uint8_t *staging) {
    const size_t row_bytes = kq_row_bytes(source->format, weight->columns);
    const size_t row_stride = row_stride_of(weight, source), expert_stride = expert_stride_of(weight, source);
    for (int64_t expert = 0; expert < weight->experts; expert += most.experts) {
        for (int64_t row = 0; row < weight->rows; row += most.rows) {
            const uint8_t *blocks = (const uint8_t *)source->blocks + expert * expert_stride + row * row_stride;
            const kq_weight_part part = {
                .expert = (int)expert,
                .experts = (int)KQ_MIN(most.experts, weight->experts - expert),
                .first_row = (int)row,
                .rows = (int)KQ_MIN(most.rows, weight->rows - row),
                .blocks = staging ? staging : blocks,
                .read = staging ? NULL : source->read,
                .file = source->file,
            };
            const int64_t rows = (int64_t)part.experts * part.rows;
            if (staging) restage(weight, source->format, blocks, row_stride, rows, staging);
            KQ_TRY(device->backend->upload(device, weight, &part));
            if (source->sent) source->sent(source->user, blocks, rows * row_bytes);
        }
    }
    return KQ_OK;
}

kq_status kq_upload_weight(kq_device *device, const kq_weight *weight, const kq_weight_source *source) {
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    const size_t part_bytes = device->host_memory ? HOST_PART_BYTES : ACCELERATOR_PART_BYTES;
    const size_t rows = KQ_MAX(part_bytes / row_bytes / KQ_UPLOAD_ROWS, 1) * KQ_UPLOAD_ROWS;
    kq_weight_part most = {.rows = (int)KQ_MIN(rows, (size_t)weight->rows), .experts = 1};
    if (!source->expert_stride) most.experts = (int)KQ_MIN(rows / (size_t)most.rows, (size_t)weight->experts);
    if (!needs_staging(weight, source)) return send_parts(device, weight, source, most, NULL);

    uint8_t *staging = malloc(row_bytes * (size_t)most.rows * (size_t)most.experts);
    if (!staging) return kq_out_of_memory();
    const kq_status status = send_parts(device, weight, source, most, staging);
    free(staging);
    return status;
}

kq_status kq_defer_weight(const kq_device *device, kq_weight *weight, const kq_weight_source *source) {
    const kq_backend *backend = device->backend;
    if (!source->read || needs_staging(weight, source) || !backend->can_defer || !backend->can_defer(device, weight))
        return KQ_OK;
    weight->deferred = calloc(1, sizeof(kq_deferred) + (size_t)weight->experts * sizeof *weight->deferred->places);
    if (!weight->deferred) return kq_out_of_memory();
    *weight->deferred =
        (kq_deferred){source->read, source->file, source->blocks, expert_stride_of(weight, source), weight->rows};
    return KQ_OK;
}
