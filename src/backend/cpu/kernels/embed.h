/* Rows of an embedding table, from the panels that its products read. */
#pragma once

#include "backend/cpu/kernels/strip.h"

KQ_INLINE uint32_t lane_at(const void *vector, size_t lane) { return kq_load32((const uint8_t *)vector + 4 * lane); }

/* One row of an unpacked slab, as kq_decode_row gives it. */
static void decode_lane(const kq_format *format, const weight_slab *slab, size_t lane, size_t words, float *output) {
    const dot_shape shape = shape_of(format);
    for (size_t span = 0; span < words / shape.span; span++) {
        const uint32_t scale = lane_at(slab->scale[span], lane);
        float step = kq_float_of(scale), base = 0;
        if (shape.wide) step = kq_float_of(lane_at(&slab->factors[0].d, lane)) * (float)(int16_t)scale;
        if (shape.has_min && shape.wide)
            base = kq_float_of(lane_at(&slab->factors[0].dmin, lane)) *
                   (float)(uint16_t)(lane_at(slab->min[span / 2], lane) >> span % 2 * 16);
        if (shape.has_min && !shape.wide) base = kq_float_of(lane_at(slab->min[span], lane));
        for (size_t word = span * shape.span; word < (span + 1) * shape.span; word++) {
            const uint32_t codes = lane_at(slab->code[word], lane);
            UNROLLED (i, 4) {
                const uint8_t code = (uint8_t)(codes >> 8 * i);
                *output++ = step * (float)(is_centered(format) ? (int8_t)code : code - format->offset) - base;
            }
        }
    }
}

static void embed(const void *argument, int token, void *scratch) {
    const kq_op_job *job = argument;
    const kq_weight *table = job->op->embed.table;
    const size_t row = (size_t)job->batch->ids[token], lane = row % LANES;
    const kq_rows rows = {0, row - lane, KQ_MIN(LANES, table->rows - (row - lane))};
    const matrix m = open_matrix(table, rows, scratch);
    weight_slab *slab = scratch;
    float *output = kq_row(job->op->embed.output, (size_t)token);
    for (size_t word = 0; word < m.words; word += SLAB_WORDS) {
        const size_t words = KQ_MIN(SLAB_WORDS, m.words - word);
        m.kernels.unpack(panel_at(&m, rows.count, 0, word), 0, words, slab, (early_fetch){m.data});
        if (table->format->family != KQ_FAMILY_FLOAT) decode_lane(table->format, slab, lane, words, output + 4 * word);
        else
            for (size_t i = 0; i < words; i++) output[word + i] = kq_float_of(lane_at(slab->code[i], lane));
    }
}
