/* Weights and activations at the edges of what their formats hold. */
#pragma once

#include "format/format.h"

/* The kinds of activation row. Those before KQ_MODERATE_ROWS stay within 128 of zero. */
typedef enum {
    KQ_ROW_RANDOM,
    KQ_ROW_ZERO,
    KQ_ROW_HIGHEST,    /* every code is 127 */
    KQ_ROW_LOWEST,     /* every code is -127 */
    KQ_ROW_BOTH_SIGNS, /* the largest magnitude is tied, with either sign first */
    KQ_ROW_HALFWAY,    /* ties for the rounding */
    KQ_ROW_ONE_TINY,   /* 127 / max overflows */
    KQ_ROW_SUBNORMAL,
    KQ_ROW_OUTLIERS,
    KQ_ROW_ZERO_BLOCKS, /* with zeros of both signs */
    KQ_ROW_SMALL,       /* each group has its own size, many with factors that are subnormal or zero in f16 */
    KQ_ROW_THRESHOLD,   /* blocks that peak at KQ_TINY, and just below it */
    KQ_MODERATE_ROWS,
    KQ_ROW_SUM_PAST_F16 = KQ_MODERATE_ROWS,
    KQ_ROW_SCALE_PAST_F16,
    KQ_ROW_HUGE,
    KQ_ROW_INFINITY,
    KQ_ROW_NAN,
    KQ_EXTREME_ROWS,
} kq_row_kind;

void kq_extreme_row(kq_row_kind kind, float *row, int width, uint64_t *random);

/* Rewrites rows of blocks with the highest and lowest codes and scales, under factors from zero to the largest. */
void kq_extreme_blocks(const kq_format *format, uint8_t *blocks, int columns, int rows, uint64_t *random);
