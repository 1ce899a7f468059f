/* Attention on any tensor cores. A block takes a tile of rows through spans, with the cache going from memory straight
 * into registers. A product is a byte product for each pair of planes. It is compiled once for each KQ_CACHE_BITS. */
#include "backend/gpu/kernels/cache.h"

enum { PLANES = KQ_CACHE_BITS / 8, ROWS = KQ_ATTENTION_ROWS, ROW_GROUPS = ROWS / 8, PART_CHANNELS = 2 };

typedef struct {
    int32_t scores[ROWS][KQ_SPAN + 8];
    uint8_t weights[2][ROWS][KQ_SPAN + 64]; /* high bytes, low bytes */
    float units[2][KQ_SPAN];                /* of keys, of values */
    float spare[KQ_ATTENTION_THREADS / KQ_WARP][KQ_SPAN];
    kq_softmax group[ROWS];
    kq_merge_factors factors[ROWS];
} block_memory;

typedef struct {
    const kq_attention_args *args;
    block_memory *shared;
    kq_row_tile tile;
    int kv_head;
    size_t first_row; /* in the workspace */
} block_work;

/* 16 rows by 64 columns of the cache: [plane][rows 0-7 or 8-15]. */
typedef struct {
    kq_quad quad[PLANES][2];
} operand;

/* What a lane has of the weighted values: [16 channels][8 rows][as kq_mma's c]. */
typedef struct {
    float value[PART_CHANNELS][ROW_GROUPS][4];
} weighted_values;

KQ_INLINE operand load_operand(const uint8_t *high, int plane_bytes, int first_row, int first_column, int width) {
    const uint8_t *at = high + kq_byte_at(first_row + kq_lane_id() / 4, first_column + kq_lane_id() % 4 * 16, width);
    operand loaded;
    KQ_UNROLL
    for (int i = 0; i < 2 * PLANES; i++)
        loaded.quad[i / 2][i % 2] = kq_load_once(at + (i / 2 * plane_bytes + i % 2 * 8 * width));
    return loaded;
}

/* Adds to the sums of high x high, mixed and (with two planes) low x low products. */
KQ_INLINE void multiply(int sums[3][4], const operand *a, kq_quad high, kq_quad low) {
    KQ_UNROLL
    for (int i = 0; i < 4 * PLANES; i++) {
        const int a_low = i % PLANES, b_low = i / PLANES % 2, word = i / (2 * PLANES) * 2;
        const kq_quad *rows = a->quad[a_low];
        const uint32_t a_words[4] = {rows[0].word[word], rows[1].word[word], rows[0].word[word + 1],
                                     rows[1].word[word + 1]};
        kq_mma(sums[a_low + b_low], a_words, !a_low, b_low ? &low.word[word] : &high.word[word], !b_low);
    }
}

KQ_INLINE int join(int sums[3][4], int i) {
    const uint32_t upper = ((uint32_t)sums[0][i] << 8) + sums[1][i];
    return (int)(PLANES == 1 ? upper : (upper << 8) + sums[2][i]);
}

/* A warp takes 16 positions. */
KQ_INLINE void load_keys(const block_work *work, const uint8_t *span, operand keys[4]) {
    const int size = work->args->head_size;
    KQ_UNROLL
    for (int k = 0; k < 4; k++)
        if (64 * k < size) keys[k] = load_operand(span, kq_plane_bytes(size), 16 * kq_warp_id(), 64 * k, size);
    work->shared->units[kq_thread() / KQ_SPAN][kq_thread() % KQ_SPAN] =
        ((const float *)(span + kq_units_at(size, PLANES)))[kq_thread()];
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
            values[i] = load_operand(span + (size_t)PLANES * plane, plane, first_channel(i / 2), i % 2 * 64, KQ_SPAN);
}

/* A warp turns rows w, 8 + w and so on from scores into weights. Rows past the tile's end are left as they are: they
 * reach only results that nobody stores. */
KQ_INLINE int own_row(int row_group) { return 8 * row_group + kq_warp_id(); }

/* Lane i has the logit unit and the visible positions of row i. */
typedef struct {
    float logit_unit;
    int visible;
} row_facts;

KQ_INLINE row_facts load_row_facts(const block_work *work) {
    const row_facts facts = {work->args->logit_units[work->first_row + KQ_MIN(kq_lane_id(), work->tile.rows - 1)],
                             kq_visible(work->args, &work->tile, kq_lane_id())};
    return facts;
}

KQ_INLINE float warp_max(float x) {
    const uint32_t key = kq_warp_max(kq_bits_of(x) ^ ((uint32_t)((int32_t)kq_bits_of(x) >> 31) | 0x80000000u));
    return kq_float_of(key ^ ((uint32_t)((int32_t)~key >> 31) | 0x80000000u));
}

/* A lane takes four neighbouring positions. The sums, whose order is by position mod 8, go through shared memory. */
KQ_INLINE kq_attention_part weigh(const block_work *work, int span, int row, row_facts facts) {
    block_memory *shared = work->shared;
    const int lane = kq_lane_id(), seen = kq_shuffle_int(facts.visible, row) - span * KQ_SPAN - 4 * lane;
    const float logit_unit = kq_shuffle_float(facts.logit_unit, row);
    const kq_quad scores = ((const kq_quad *)shared->scores[row])[lane];
    const kq_float_quad key_units = ((const kq_float_quad *)shared->units[0])[lane];
    const kq_float_quad value_units = ((const kq_float_quad *)shared->units[1])[lane];
    kq_float_quad exps, weights;
    float top = -kq_float_of(KQ_INFINITY_BITS), largest = 0;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        weights.value[i] = (float)(int32_t)scores.word[i] * key_units.value[i];
        if (i < seen) top = kq_max(weights.value[i], top);
    }
    const float max = kq_span_max(warp_max(top), logit_unit);
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        exps.value[i] = i < seen ? kq_softmax_exp2(kq_fma(weights.value[i], logit_unit, -max)) : 0;
        weights.value[i] = i < seen ? exps.value[i] * value_units.value[i] : 0;
        largest = kq_max(weights.value[i], largest);
    }
    ((kq_float_quad *)shared->scores[row])[lane] = exps;
    ((kq_float_quad *)shared->spare[kq_warp_id()])[lane] = weights;
    kq_sync_warp();
    const float *addends =
        (lane & 8 ? shared->spare[kq_warp_id()] : (const float *)shared->scores[row]) + lane % KQ_SPAN_LANES;
    float sum = 0;
    KQ_UNROLL
    for (int i = 0; i < KQ_SPAN; i += KQ_SPAN_LANES) sum += addends[i];
    sum = kq_tree_sum(sum, KQ_SPAN_LANES);
    const kq_attention_part part = {
        max, kq_shuffle_float(sum, 0),
        kq_weight_unit(kq_float_of(kq_warp_max(kq_bits_of(largest))), kq_shuffle_float(sum, 8))};
    const float inverse = kq_reciprocal(part.unit);
    KQ_UNROLL
    for (int i = 0; i < 4; i += 2) {
        const uint32_t pair = kq_permute(kq_weight_code(weights.value[i], inverse),
                                         kq_weight_code(weights.value[i + 1], inverse), 0x5140);
        const int column = kq_value_column(4 * lane + i);
        *(uint16_t *)&shared->weights[0][row][column] = (uint16_t)(pair >> 16);
        *(uint16_t *)&shared->weights[1][row][column] = (uint16_t)pair;
    }
    kq_sync_warp();
    return part;
}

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

KQ_INLINE void store_values(const block_work *work, int index, int part, int row_group, const float four[4]) {
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        if (result_row(row_group, i) < work->tile.rows)
            work->args->part_values[part_index(work, result_row(row_group, i), index) * work->args->head_size +
                                    result_channel(part, i)] = four[i];
}

KQ_INLINE block_work find_work(const kq_attention_args *args, block_memory *shared, int item, int tile_rows) {
    const int kv_head = item % args->kv_heads;
    const kq_row_tile tile = kq_find_row_tile(args, item / args->kv_heads, tile_rows);
    const block_work work = {args, shared, tile, kv_head, kq_row_index(args, kv_head, tile.run.first, tile.first)};
    return work;
}

KQ_INLINE int visible_spans(const block_work *work) {
    return KQ_DIVIDE_UP(kq_visible(work->args, &work->tile, ROWS), KQ_SPAN);
}

/* For few rows: each span is a part, and the blocks share out as many as the batch has. */
KQ_KERNEL(KQ_JOIN(kq_attend_spans_, KQ_CACHE_BITS), kq_attention_args, KQ_ATTENTION_THREADS, 2) {
    KQ_SHARED block_memory shared;
    kq_release_next();
    const int tiles = args->row_tiles * args->kv_heads, items = tiles * (args->step->last_position / KQ_SPAN + 1);
    for (int item = kq_block(); item < items; item += kq_blocks()) {
        const block_work work = find_work(args, &shared, item % tiles, args->tile_rows);
        const int index = item / tiles;
        if (index >= visible_spans(&work)) continue;
        const uint8_t *span = kq_span_at(args, PLANES, work.tile.run.slot, work.kv_head, index);
        const int warp_bytes = kq_span_bytes(args->head_size, PLANES) / 8;
        /* The registers hold two planes: keys and values together, or else the values take the keys' place. */
        operand keys[8 / PLANES], *values = PLANES == 1 ? keys + 4 : keys;
        const bool growing = (index + 1) * KQ_SPAN > work.tile.run.position; /* older spans are not being written */
        if (item == kq_block() && (growing || items <= kq_blocks()) && kq_lane_id() == 0)
            kq_prefetch(span + (size_t)kq_warp_id() * warp_bytes, warp_bytes);
        if (growing) kq_await_previous();
        load_keys(&work, span, keys);
        if (PLANES == 1) load_values(&work, span, values);
        kq_await_previous();
        const row_facts facts = load_row_facts(&work);
        score(&work, keys);
        if (PLANES == 2) load_values(&work, span, values);
        kq_sync_block();
        for (int row = own_row(0); row < work.tile.rows; row += 8) {
            const kq_attention_part part = weigh(&work, index, row, facts);
            if (kq_lane_id() == 0) args->parts[part_index(&work, row, index)] = part;
        }
        kq_sync_block();
        EACH_RESULT(&work, part, row_group) {
            float dots[4];
            apply_weights(&work, part ? values + 2 : values, row_group, dots);
            store_values(&work, index, part, row_group, dots);
        }
    }
    kq_await_previous();
}

KQ_INLINE void add_group(const block_work *work, int first_span, int end_span, row_facts facts, weighted_values *sums) {
    kq_softmax softmax = {KQ_NO_MAX, 0}; /* lane i of a warp keeps row group i */
    for (int index = first_span; index < end_span; index++) {
        const uint8_t *span = kq_span_at(work->args, PLANES, work->tile.run.slot, work->kv_head, index);
        operand cached[4];
        load_keys(work, span, cached);
        score(work, cached);
        load_values(work, span, cached);
        kq_sync_block();
        kq_attention_part own = {KQ_NO_MAX, 0, 0};
        for (int row_group = 0; own_row(row_group) < work->tile.rows; row_group++) {
            const kq_attention_part part = weigh(work, index, own_row(row_group), facts);
            if (kq_lane_id() == row_group) own = part;
        }
        const kq_softmax added = {own.max, own.sum};
        kq_merge_factors merged = kq_softmax_merge(&softmax, added);
        merged.part *= own.unit;
        if (kq_lane_id() < ROW_GROUPS)
            work->shared->factors[own_row(kq_lane_id())] = merged, work->shared->group[own_row(kq_lane_id())] = softmax;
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

/* Lane i has row i's `sum` and `logit_unit`. The values pass through shared memory, eight rows at a time, so that a
 * warp finishes a whole row. */
KQ_INLINE void finish_rows(const block_work *work, const weighted_values *totals, float sum, float logit_unit) {
    enum { PITCH = KQ_MAX_HEAD_SIZE + 4, EACH = KQ_MAX_HEAD_SIZE / KQ_WARP };
    const kq_attention_args *args = work->args;
    float *staged = (float *)work->shared->scores;
    KQ_UNROLL
    for (int row_group = 0; row_group < ROW_GROUPS; row_group++) {
        const int row = KQ_MIN(own_row(row_group), work->tile.rows - 1);
        const kq_row_ends ends = kq_ends_of(args, work->kv_head, work->tile.run.first, work->tile.first + row);
        float gates[EACH];
        KQ_UNROLL
        for (int i = 0; i < EACH; i++)
            gates[i] = kq_gate_at(ends, KQ_MIN(i * KQ_WARP + kq_lane_id(), args->head_size - 1));
        const float row_sum = kq_shuffle_float(sum, row), row_unit = kq_shuffle_float(logit_unit, row);
        kq_sync_block();
        KQ_UNROLL
        for (int i = 0; i < 4 * PART_CHANNELS; i++)
            staged[result_row(0, i % 4) * PITCH + result_channel(i / 4, i % 4)] =
                totals->value[i / 4][row_group][i % 4];
        kq_sync_block();
        KQ_UNROLL
        for (int i = 0; i < EACH; i++) {
            const int channel = i * KQ_WARP + kq_lane_id();
            const float output =
                kq_gated_output(args, gates[i], staged[kq_warp_id() * PITCH + channel], row_sum, row_unit);
            if (row == own_row(row_group) && channel < args->head_size) ends.output[channel] = output;
        }
    }
}

/* A block takes one group of spans as a part or, if the work is not split, all of them to the end. */
KQ_KERNEL(KQ_JOIN(kq_attend_, KQ_CACHE_BITS), kq_attention_args, KQ_ATTENTION_THREADS, 1) {
    enum { GROUP_SPANS = KQ_SPAN_GROUP / KQ_SPAN };
    KQ_SHARED block_memory shared;
    kq_begin();
    /* Later rows see more, so they start first. */
    const int tiles = args->row_tiles * args->kv_heads, index = kq_block() / tiles;
    const block_work work = find_work(args, &shared, tiles - 1 - kq_block() % tiles, ROWS);
    const int spans = visible_spans(&work);
    const row_facts facts = load_row_facts(&work);
    kq_softmax total = {KQ_NO_MAX, 0}; /* lane i keeps row i */
    weighted_values totals = {{{{0}}}};
    for (int first = index * GROUP_SPANS; first < spans; first += GROUP_SPANS) {
        weighted_values sums = {{{{0}}}};
        add_group(&work, first, KQ_MIN(first + GROUP_SPANS, spans), facts, &sums);
        const kq_softmax group = shared.group[kq_lane_id()];
        if (args->part_spans) {
            const kq_attention_part whole = {group.max, group.sum, 1};
            if (kq_thread() < work.tile.rows) args->parts[part_index(&work, kq_thread(), index)] = whole;
            EACH_RESULT(&work, part, row_group)
            store_values(&work, index, part, row_group, sums.value[part][row_group]);
            return;
        }
        const kq_merge_factors own = kq_softmax_merge(&total, group);
        kq_sync_block();
        if (kq_thread() < ROWS) shared.factors[kq_thread()] = own;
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
    if (!args->part_spans) finish_rows(&work, &totals, total.sum, facts.logit_unit);
}
