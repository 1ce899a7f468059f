/* How a weight lies in memory. Its rows form panels as wide as the tier's lanes, and the last panel of a matrix may be
 * narrower. A panel is its blocks in order. Within a block each field is stored for all the panel's rows side by side,
 * so that one vector load gets it for every row. The size is the file's.
 *
 * In a float format a block is one element. */
#pragma once

#include "program/deferred.h"

/* A narrow panel is read with whole vectors, which reach this far past its end. */
enum { KQ_PANEL_OVERHANG = 64 };

/* Where the fields of a quantized block start, in bytes for each row of the panel. The groups' words come first. Their
 * aux bits follow in planes of 16, 8, 4 and 2 bits, lowest first, as aux_bits has them. The two thin planes are one
 * field each, for all eight groups. */
typedef struct {
    size_t halves, bytes, nibbles, pairs, head;
} kq_block_layout;

KQ_INLINE kq_block_layout kq_layout_of(const kq_format *format) {
    kq_block_layout at = {(size_t)(format->type.block_weights / KQ_GROUP) * format->words * 4};
    at.bytes = at.halves + (format->aux_bits & 16);
    at.nibbles = at.bytes + (format->aux_bits & 8);
    at.pairs = at.nibbles + (format->aux_bits & 4);
    at.head = at.pairs + (format->aux_bits & 2);
    return at;
}

/* A deferred matrix's place is one of these until it is resident, and then counts from 1 in the order of arrival. So
 * experts that are never chosen leave whole pages untouched. */
enum { KQ_NEVER_READ = 0, KQ_READ_ONCE = -1 };

static inline bool kq_is_resident(const kq_weight *weight, size_t expert) {
    return !weight->deferred || weight->deferred->places[expert] > 0;
}

/* `row` is the panel's first. */
static inline uint8_t *kq_panel(const kq_weight *weight, size_t expert, size_t row) {
    const size_t place = weight->deferred ? (size_t)KQ_MAX(weight->deferred->places[expert] - 1, 0) : expert;
    return (uint8_t *)weight->data + (place * weight->rows + row) * kq_row_bytes(weight->format, weight->columns);
}

typedef struct {
    size_t expert, first, count;
} kq_rows;

/* Rows of a matrix that is not resident, as panels in the thread's staging buffer. A failed read leaves any bytes
 * there, and kq_cpu_check_reads reports it. */
const uint8_t *kq_cpu_stage(const kq_weight *weight, kq_rows rows, size_t lanes, void *scratch);
