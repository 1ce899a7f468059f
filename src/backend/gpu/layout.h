/* How weights and quantized activations lie in GPU memory. The host and the kernels both read this.
 *
 * A matrix is tiles of 16 rows, and a tile is chunks of columns, each the size that those weights have in the file.
 * Lane 4g + t of a warp owns rows 2g and 2g + 1, in the order that a tensor core's A operand wants them:
 *
 *   wide    256 columns. The lane has groups 2t and 2t + 1, so it decodes a quarter of the scales.
 *           | first groups' words | second groups' words | aux bits | a head for each row |
 *   narrow  slabs of 64 columns, a block's worth or one. A product may not mix groups, so the lane has code words t and
 *           4 + t of both groups and both rows, packed as if they were one group.
 *           | each slab's words | a head for each row and block |
 *   float   64 columns: | for each 16 bytes of a row: the even rows, the odd rows |
 *
 * A lane's words lie in planes, [lane][16 bytes] and then narrower ones, so that every load is wide and coalesced. */
#pragma once

#include "format/format.h"

enum {
    KQ_WARP = 32,
    KQ_TILE_ROWS = 16,
    KQ_SLAB = 64,
    KQ_STEP = 256, /* the columns that a warp multiplies at a time */
    KQ_STEP_SLABS = KQ_STEP / KQ_SLAB,
    KQ_FAMILIES = 3,
};

KQ_INLINE int kq_chunk_columns(const kq_format *format) { return KQ_MAX(format->type.block_weights, KQ_SLAB); }

KQ_INLINE int kq_tile_bytes(const kq_format *format, int columns) {
    return KQ_ROUND_UP(columns, kq_chunk_columns(format)) / format->type.block_weights * format->type.block_bytes *
           KQ_TILE_ROWS;
}

KQ_INLINE int kq_step_terms(const kq_format *format) {
    return KQ_STEP / (format->family == KQ_FAMILY_FLOAT ? KQ_FLOAT_SPAN : format->term_span);
}

/* A record is one step of one activation row. Its codes are in the weights' order: the 16 words that lane t multiplies,
 * four at a time. Then come, if wide, the sum of each 16 codes and d; if narrow, each group's d, and each group's sum.
 * A float record is the 256 floats. */
enum {
    KQ_RECORD_SUMS = 256,
    KQ_RECORD_WIDE_D = 288,
    KQ_RECORD_NARROW_D = 256,
    KQ_RECORD_NARROW_SUM = 288,
};

KQ_INLINE int kq_record_bytes(int family) { return family == KQ_FAMILY_FLOAT ? 4 * KQ_STEP : 320; }

/* A sheet is one step of 128 activation rows, as Hopper's tensor cores read them from shared memory. It has a bundle
 * for each 8 rows, with 32 bytes of each row at a time: eight times codes, and then, if wide, the sums as f16. If
 * narrow, the groups' d are in that place. The margin after the bundles has the wide d or the narrow sums. */
enum {
    KQ_SHEET_ROWS = 128,
    KQ_BUNDLE_ROWS = 8,
    KQ_BUNDLE_CODES = 2048,
    KQ_BUNDLE_BYTES = 2304,
    KQ_SHEET_MARGIN = KQ_SHEET_ROWS / KQ_BUNDLE_ROWS * KQ_BUNDLE_BYTES,
    KQ_SHEET_BYTES = KQ_SHEET_MARGIN + KQ_SHEET_ROWS * 32,
};
