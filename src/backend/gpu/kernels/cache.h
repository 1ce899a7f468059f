/* Finding things in the attention cache and workspace. */
#pragma once

#include "backend/gpu/kernels/primitives.h"
#include "backend/gpu/mixer_args.h"

/* In a plane whose rows have `width` bytes. */
KQ_INLINE int kq_byte_at(int row, int column, int width) {
    return row / 8 * 8 * width + column / 16 * 128 + row % 8 * 16 + column % 16;
}

/* A value plane's order of positions. With it, a tensor core's scores are already placed as the next product's A. */
KQ_INLINE int kq_value_column(int position) {
    return (position & ~15) + (position & 6) * 2 + (position & 8) / 4 + (position & 1);
}

KQ_INLINE uint8_t *kq_span_at(const kq_attention_args *args, int planes, int slot, int kv_head, int span) {
    return args->cache + slot * args->slot_bytes +
           ((size_t)kv_head * args->context_spans + span) * kq_span_bytes(args->head_size, planes);
}

/* A row's index in the workspace. */
KQ_INLINE size_t kq_row_index(const kq_attention_args *args, int kv_head, int token, int row) {
    return ((size_t)kv_head * args->tokens + token) * args->sharing + row;
}

/* Rows of one run and KV head. Row r of a run is query head r mod sharing of its token r / sharing. */
typedef struct {
    kq_run run;
    int first, rows;
} kq_row_tile;

KQ_INLINE kq_row_tile kq_find_row_tile(const kq_attention_args *args, int index, int tile_rows) {
    int run = 0;
    if (args->row_tiles == args->run_count) run = index, index = 0;
    for (;; run++) {
        const kq_run own = kq_step_entry(args->step, run)->run;
        const int rows = own.count * args->sharing, tiles = KQ_DIVIDE_UP(rows, tile_rows);
        const kq_row_tile tile = {own, index * tile_rows, KQ_MIN(tile_rows, rows - index * tile_rows)};
        if (index < tiles) return tile;
        index -= tiles;
    }
}

/* The positions that a row of the tile sees. Rows past its end count as its last. */
KQ_INLINE int kq_visible(const kq_attention_args *args, const kq_row_tile *tile, int row) {
    return tile->run.position + (tile->first + KQ_MIN(row, tile->rows - 1)) / args->sharing + 1;
}

typedef struct {
    float *output;
    const float *gate; /* NULL if there is none */
} kq_row_ends;

KQ_INLINE kq_row_ends kq_ends_of(const kq_attention_args *args, int kv_head, int first_token, int row) {
    const size_t token = (size_t)first_token + row / args->sharing, size = (size_t)args->head_size;
    const size_t head = (size_t)kv_head * args->sharing + row % args->sharing;
    const kq_row_ends ends = {kq_row(args->output, token) + head * size,
                              args->gated ? kq_row(args->query, token) + (2 * head + 1) * size : NULL};
    return ends;
}

KQ_INLINE float kq_gate_at(kq_row_ends ends, int channel) { return ends.gate ? ends.gate[channel] : 0; }

KQ_INLINE float kq_gated(const kq_attention_args *args, float gate, float x) {
    const float opening = kq_sigmoid(gate); /* computed either way, so that a loop of these has no branch */
    return x * (args->gated ? opening : 1);
}

KQ_INLINE float kq_gated_output(const kq_attention_args *args, float gate, float weighted, float sum,
                                float logit_unit) {
    return kq_gated(args, gate, kq_attention_finish(weighted, sum, logit_unit));
}

/* The low 16 bits of four words, as a word of high bytes and a word of low bytes. */
KQ_INLINE void kq_split_bytes(const uint32_t code[4], uint32_t *high, uint32_t *low) {
    const uint32_t first = kq_permute(code[0], code[1], 0x5140), second = kq_permute(code[2], code[3], 0x5140);
    *low = kq_permute(first, second, 0x5410);
    *high = kq_permute(first, second, 0x7632);
}
