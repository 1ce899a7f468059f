/* Attention on any tensor cores. A block takes a tile of rows through spans, with the cache going from memory straight
 * into registers. A 16-bit product is four byte products. */
#include "backend/gpu/kernels/cache.h"

enum { ROWS = KQ_ATTENTION_ROWS, ROW_GROUPS = ROWS / 8, PART_CHANNELS = 2 };

typedef struct {
    int32_t scores[ROWS][KQ_SPAN + 8];
    uint8_t weights[2][ROWS][KQ_SPAN + 64]; /* high bytes, low bytes */
    float units[2][KQ_SPAN];                /* of keys, of values */
    kq_merge_factors factors[ROWS];
    float sums[ROWS];
} block_memory;

typedef struct {
    const kq_attention_args *args;
    block_memory *shared;
    kq_row_tile tile;
    int kv_head;
    size_t first_row; /* in the workspace */
} block_work;

/* 16 rows by 64 columns of a high and a low plane: [plane][rows 0-7 or 8-15]. */
typedef struct {
    kq_quad quad[2][2];
} operand;

/* What a lane has of the weighted values: [16 channels][8 rows][as kq_mma's c]. */
typedef struct {
    float value[PART_CHANNELS][ROW_GROUPS][4];
} weighted_values;

KQ_INLINE operand load_operand(const uint8_t *high, int plane_bytes, int first_row, int first_column, int width) {
    const uint8_t *at = high + kq_byte_at(first_row + kq_lane_id() / 4, first_column + kq_lane_id() % 4 * 16, width);
    operand loaded;
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        loaded.quad[i / 2][i % 2] = kq_load_once(at + (i / 2 * plane_bytes + i % 2 * 8 * width));
    return loaded;
}

/* Adds to the sums of high x high, mixed and low x low products. */
KQ_INLINE void multiply(int sums[3][4], const operand *a, kq_quad high, kq_quad low) {
    KQ_UNROLL
    for (int i = 0; i < 8; i++) {
        const int a_low = i % 2, b_low = i / 2 % 2, word = i / 4 * 2;
        const kq_quad *rows = a->quad[a_low];
        const uint32_t a_words[4] = {rows[0].word[word], rows[1].word[word], rows[0].word[word + 1],
                                     rows[1].word[word + 1]};
        kq_mma(sums[a_low + b_low], a_words, !a_low, b_low ? &low.word[word] : &high.word[word], !b_low);
    }
}

KQ_INLINE int join(int sums[3][4], int i) {
    return (int)(((uint32_t)sums[0][i] << 16) + ((uint32_t)sums[1][i] << 8) + sums[2][i]);
}

/* A warp takes 16 positions. */
KQ_INLINE void load_keys(const block_work *work, const uint8_t *span, operand keys[4]) {
    const int size = work->args->head_size;
    KQ_UNROLL
    for (int k = 0; k < 4; k++)
        if (64 * k < size) keys[k] = load_operand(span, kq_plane_bytes(size), 16 * kq_warp_id(), 64 * k, size);
    work->shared->units[kq_thread() / KQ_SPAN][kq_thread() % KQ_SPAN] =
        ((const float *)(span + (size_t)4 * kq_plane_bytes(size)))[kq_thread()];
}

KQ_INLINE void score(const block_work *work, const operand keys[4]) {
    const int size = work->args->head_size, g = kq_lane_id() / 4, t = kq_lane_id() % 4,
              position = 16 * kq_warp_id() + g;
    for (int first = 0; first < work->tile.rows; first += 8) {
        const size_t row = work->first_row + KQ_MIN(first + g, work->tile.rows - 1);
        const kq_quad *query = (const kq_quad *)(work->args->queries + row * 2 * size) + t;
        int sums[3][4] = {{0}};
        KQ_UNROLL
        for (size_t k = 0; k < 4; k++)
            if (64 * (int)k < size) multiply(sums, &keys[k], query[4 * k], query[size / 16 + 4 * k]);
        KQ_UNROLL
        for (int i = 0; i < 4; i++) work->shared->scores[first + 2 * t + i % 2][position + i / 2 * 8] = join(sums, i);
    }
}

/* A warp takes 16 channels, and those 128 further on. */
KQ_INLINE int first_channel(int part) { return 128 * part + 16 * kq_warp_id(); }

KQ_INLINE void load_values(const block_work *work, const uint8_t *span, operand values[4]) {
    const int size = work->args->head_size, plane = kq_plane_bytes(size);
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        if (first_channel(i / 2) < size)
            values[i] = load_operand(span + (size_t)2 * plane, plane, first_channel(i / 2), i % 2 * 64, KQ_SPAN);
}

/* Eight lanes take a row, and turn its scores into weights. */
KQ_INLINE int own_row(void) { return kq_thread() / KQ_SPAN_LANES; }

KQ_INLINE float own_logit_unit(const block_work *work) {
    return work->args->logit_units[work->first_row + KQ_MIN(own_row(), work->tile.rows - 1)];
}

KQ_INLINE kq_attention_part weigh(const block_work *work, int span, float logit_unit) {
    enum { EACH = KQ_SPAN / KQ_SPAN_LANES };
    block_memory *shared = work->shared;
    const int row = own_row(), first = kq_thread() % KQ_SPAN_LANES;
    const int seen = kq_visible(work->args, &work->tile, row) - span * KQ_SPAN - first;
    float weight[EACH], top = -kq_float_of(KQ_INFINITY_BITS), largest = 0, exp_sum = 0, weight_sum = 0;
    KQ_UNROLL
    for (int i = 0; i < EACH; i++) {
        weight[i] = (float)shared->scores[row][first + 8 * i] * shared->units[0][first + 8 * i];
        if (8 * i < seen) top = kq_max(weight[i], top);
    }
    const float max = kq_span_max(kq_lanes_max(top, KQ_SPAN_LANES), logit_unit);
    KQ_UNROLL
    for (int i = 0; i < EACH; i++) {
        const float e = 8 * i < seen ? kq_softmax_exp2(kq_fma(weight[i], logit_unit, -max)) : 0;
        weight[i] = 8 * i < seen ? e * shared->units[1][first + 8 * i] : 0;
        largest = kq_max(weight[i], largest), exp_sum += e, weight_sum += weight[i];
    }
    const kq_attention_part part = {
        max, kq_tree_sum(exp_sum, KQ_SPAN_LANES),
        kq_weight_unit(kq_lanes_max(largest, KQ_SPAN_LANES), kq_tree_sum(weight_sum, KQ_SPAN_LANES))};
    const float inverse = 1.0f / part.unit;
    KQ_UNROLL
    for (int i = 0; i < EACH; i++) {
        const uint32_t code = kq_weight_code(weight[i], inverse);
        const int column = kq_value_column(first) + kq_value_column(8 * i);
        shared->weights[0][row][column] = (uint8_t)(code >> 8), shared->weights[1][row][column] = (uint8_t)code;
    }
    return part;
}

/* Rows are multiplied in whole groups of eight, so those of a group's warps all take part. */
KQ_INLINE bool warp_weighs(const block_work *work) { return kq_warp_id() / 2 * 8 < work->tile.rows; }

KQ_INLINE void apply_weights(const block_work *work, const operand values[2], int row_group, float dots[4]) {
    const int row = 8 * row_group + kq_lane_id() / 4, t = kq_lane_id() % 4;
    int sums[3][4] = {{0}};
    KQ_UNROLL
    for (int k = 0; k < 2; k++)
        multiply(sums, &values[k], ((const kq_quad *)work->shared->weights[0][row])[4 * k + t],
                 ((const kq_quad *)work->shared->weights[1][row])[4 * k + t]);
    KQ_UNROLL
    for (int i = 0; i < 4; i++) dots[i] = (float)join(sums, i);
}

KQ_INLINE int result_row(int row_group, int i) { return 8 * row_group + kq_lane_id() % 4 * 2 + i % 2; }
KQ_INLINE int result_channel(int part, int i) { return first_channel(part) + kq_lane_id() / 4 + i / 2 * 8; }

/* Each of a lane's fours of results that exists. */
#define EACH_RESULT(work, part, row_group)                                           \
    KQ_UNROLL                                                                        \
    for (int at_ = 0, (part) = 0, (row_group) = 0; at_ < PART_CHANNELS * ROW_GROUPS; \
         at_++, (part) = at_ / ROW_GROUPS, (row_group) = at_ % ROW_GROUPS)           \
        if (first_channel(part) < (work)->args->head_size && 8 * (row_group) < (work)->tile.rows)

KQ_INLINE size_t part_index(const block_work *work, int row, int part) {
    return (work->first_row + row) * work->args->row_parts + part;
}

KQ_INLINE void store_part(const block_work *work, int index, kq_attention_part part) {
    if (kq_thread() % KQ_SPAN_LANES == 0 && own_row() < work->tile.rows)
        work->args->parts[part_index(work, own_row(), index)] = part;
}

KQ_INLINE void store_values(const block_work *work, int index, int part, int row_group, const float four[4]) {
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        if (result_row(row_group, i) < work->tile.rows)
            work->args->part_values[part_index(work, result_row(row_group, i), index) * work->args->head_size +
                                    result_channel(part, i)] = four[i];
}

KQ_INLINE block_work find_work(const kq_attention_args *args, block_memory *shared, int item) {
    const int kv_head = item % args->kv_heads;
    const kq_row_tile tile = kq_find_row_tile(args, item / args->kv_heads, ROWS);
    const block_work work = {args, shared, tile, kv_head, kq_row_index(args, kv_head, tile.run.first, tile.first)};
    return work;
}

KQ_INLINE int visible_spans(const block_work *work) {
    return KQ_DIVIDE_UP(kq_visible(work->args, &work->tile, ROWS), KQ_SPAN);
}

/* For few rows: each span is a part, and the blocks share out as many as the batch has. */
KQ_KERNEL(kq_attend_spans, kq_attention_args, KQ_ATTENTION_THREADS, 2) {
    KQ_SHARED block_memory shared;
    kq_release_next();
    const int tiles = args->row_tiles * args->kv_heads, items = tiles * (args->step->last_position / KQ_SPAN + 1);
    for (int item = kq_block(); item < items; item += kq_blocks()) {
        const block_work work = find_work(args, &shared, item % tiles);
        const int index = item / tiles;
        if (index >= visible_spans(&work)) continue;
        const uint8_t *span = kq_span_at(args, work.tile.run.slot, work.kv_head, index);
        operand cached[4];
        if ((index + 1) * KQ_SPAN > work.tile.run.position) kq_await_previous(); /* older spans are not being written */
        load_keys(&work, span, cached);
        kq_await_previous();
        const float logit_unit = own_logit_unit(&work);
        score(&work, cached);
        load_values(&work, span, cached);
        kq_sync_block();
        if (warp_weighs(&work)) store_part(&work, index, weigh(&work, index, logit_unit));
        kq_sync_block();
        EACH_RESULT(&work, part, row_group) {
            float dots[4];
            apply_weights(&work, part ? cached + 2 : cached, row_group, dots);
            store_values(&work, index, part, row_group, dots);
        }
    }
    kq_await_previous();
}

KQ_INLINE void add_group(const block_work *work, int first_span, int end_span, float logit_unit, kq_softmax *softmax,
                         weighted_values *sums) {
    for (int index = first_span; index < end_span; index++) {
        const uint8_t *span = kq_span_at(work->args, work->tile.run.slot, work->kv_head, index);
        operand cached[4];
        load_keys(work, span, cached);
        score(work, cached);
        load_values(work, span, cached);
        kq_sync_block();
        if (warp_weighs(work)) {
            const kq_attention_part part = weigh(work, index, logit_unit);
            const kq_softmax own = {part.max, part.sum};
            kq_merge_factors factors = kq_softmax_merge(softmax, own);
            factors.part *= part.unit;
            if (kq_thread() % KQ_SPAN_LANES == 0) work->shared->factors[own_row()] = factors;
        }
        kq_sync_block();
        EACH_RESULT(work, part, row_group) {
            float dots[4], *four = sums->value[part][row_group];
            apply_weights(work, part ? cached + 2 : cached, row_group, dots);
            KQ_UNROLL
            for (int i = 0; i < 4; i++) {
                const kq_merge_factors factors = work->shared->factors[result_row(row_group, i)];
                four[i] = kq_fma(dots[i], factors.part, four[i] * factors.old);
            }
        }
    }
}

/* A block takes one group of spans as a part or, if the work is not split, all of them to the end. */
KQ_KERNEL(kq_attend, kq_attention_args, KQ_ATTENTION_THREADS, 1) {
    enum { GROUP_SPANS = KQ_SPAN_GROUP / KQ_SPAN };
    KQ_SHARED block_memory shared;
    kq_begin();
    /* Later rows see more, so they start first. */
    const int tiles = args->row_tiles * args->kv_heads, index = kq_block() / tiles;
    const block_work work = find_work(args, &shared, tiles - 1 - kq_block() % tiles);
    const int spans = visible_spans(&work);
    const float logit_unit = own_logit_unit(&work);
    kq_softmax total = {KQ_NO_MAX, 0};
    weighted_values totals = {{{{0}}}};
    for (int first = index * GROUP_SPANS; first < spans; first += GROUP_SPANS) {
        kq_softmax group = {KQ_NO_MAX, 0};
        weighted_values sums = {{{{0}}}};
        add_group(&work, first, KQ_MIN(first + GROUP_SPANS, spans), logit_unit, &group, &sums);
        if (args->part_spans) {
            const kq_attention_part whole = {group.max, group.sum, 1};
            store_part(&work, index, whole);
            EACH_RESULT(&work, part, row_group)
            store_values(&work, index, part, row_group, sums.value[part][row_group]);
            return;
        }
        const kq_merge_factors own = kq_softmax_merge(&total, group);
        kq_sync_block();
        if (kq_thread() % KQ_SPAN_LANES == 0) shared.factors[own_row()] = own, shared.sums[own_row()] = total.sum;
        kq_sync_block();
        EACH_RESULT(&work, part, row_group) {
            KQ_UNROLL
            for (int i = 0; i < 4; i++) {
                const kq_merge_factors factors = shared.factors[result_row(row_group, i)];
                float *value = &totals.value[part][row_group][i];
                *value = kq_fma(sums.value[part][row_group][i], factors.part, *value * factors.old);
            }
        }
    }
    if (args->part_spans) return;
    EACH_RESULT(&work, part, row_group) {
        KQ_UNROLL
        for (int i = 0; i < 4; i++) {
            const int row = result_row(row_group, i), channel = result_channel(part, i);
            if (row >= work.tile.rows) continue;
            const kq_row_ends ends = kq_ends_of(args, work.kv_head, work.tile.run.first, work.tile.first + row);
            ends.output[channel] = kq_gated_output(args, kq_gate_at(ends, channel), totals.value[part][row_group][i],
                                                   shared.sums[row], args->logit_units[work.first_row + row]);
        }
    }
}
