/* Attention for many rows of 256 channels on Hopper. A block takes 128 rows through one group of spans, and then merges
 * its sums into the output, after the block that took the group before. The byte products of all pairs of planes
 * share one accumulator, highest first, with a shift between them. It is compiled once for each KQ_CACHE_BITS. */
#include "backend/gpu/kernels/cache.h"
#include "backend/gpu/kernels/hopper.h"

enum {
    SIZE = KQ_HOPPER_HEAD_SIZE,
    ROWS = KQ_HOPPER_ATTENTION_ROWS,
    WARPS = KQ_ATTENTION_THREADS / KQ_WARP,
    PLANES = KQ_CACHE_BITS / 8,
    PRODUCTS = 2 * PLANES,
    /* A span arrives in pieces: each key plane, and then the one value plane, or each half of the channels of two. */
    PIECE = KQ_SPAN * SIZE,
    PIECES = 2 * PLANES,
    SLOTS = PIECES + 1, /* with more, a span's units would land on those of the span two before, still in use */
    SUMS = KQ_SPAN / 2, /* that a lane has of one product */
};

typedef struct {
    uint8_t queries[2][PIECE]; /* high bytes, low bytes */
    uint8_t slots[SLOTS][PIECE];
    float units[2][2][KQ_SPAN]; /* [span mod 2][keys', values'] */
    kq_barrier filled[SLOTS];
    int32_t released[SLOTS];
} block_memory;

typedef struct {
    block_memory *shared;
    const uint8_t *first_span;
    int spans;
} feed;

KQ_INLINE void fetch(const feed *from, int piece) {
    if (piece >= PIECES * from->spans) return;
    const uint8_t *span = from->first_span + (size_t)(piece / PIECES) * kq_span_bytes(SIZE, PLANES);
    const int kind = piece % PIECES, first = kind < 2 ? kind * PIECE : (kind + 2) * (PIECE / 2);
    kq_barrier *barrier = from->shared->filled + piece % SLOTS;
    uint8_t *slot = from->shared->slots[piece % SLOTS];
    kq_copy_start(barrier, slot, span + first, PIECE / 2, false);
    kq_copy_start(barrier, slot + PIECE / 2, span + first + (kind < 2 ? PIECE / 2 : PIECE), PIECE / 2, false);
    kq_copy_start(barrier, from->shared->units[piece / PIECES % 2], span + kq_units_at(SIZE, PLANES),
                  kind ? 0 : (int)sizeof *from->shared->units, false);
}

KQ_INLINE uint32_t acquire(const feed *from, unsigned piece) {
    kq_barrier_wait(from->shared->filled + piece % SLOTS, (int)(piece / SLOTS & 1));
    return kq_shared_address(from->shared->slots[piece % SLOTS]);
}

/* The last warp to leave a slot refills it. */
KQ_INLINE void release(const feed *from, unsigned piece) {
    kq_sync_warp();
    const int before = kq_lane_id() == 0 ? kq_atomic_add(from->shared->released + piece % SLOTS, 1) : 0;
    if (kq_shuffle_int(before, 0) % WARPS == WARPS - 1) fetch(from, (int)piece + SLOTS);
}

/* The middle two of four products have the same weight, and are one batch. */
KQ_INLINE void end_product(int *sums, int product) {
    if (PRODUCTS == 4 && product == 1) return;
    kq_wgmma_commit();
    kq_wgmma_wait(0);
    kq_pin(sums, SUMS);
    if (product == PRODUCTS - 1) return;
    KQ_UNROLL
    for (int i = 0; i < SUMS; i++) sums[i] = (int)((uint32_t)sums[i] << 8);
    kq_pin(sums, SUMS);
}

KQ_INLINE void score(uint32_t queries, const uint32_t keys[PLANES], int *sums) {
    KQ_UNROLL
    for (int product = 0; product < PRODUCTS; product++) {
        const int query_low = product % 2, key_low = product / 2;
        if (product != 2) kq_wgmma_begin();
        KQ_UNROLL
        for (int k = 0; k < SIZE / 32; k++)
            kq_wgmma_shared(sums, kq_operand(queries + query_low * PIECE, 8 * SIZE, k), !query_low,
                            kq_operand(keys[key_low], 8 * SIZE, k), !key_low, product || k);
        end_product(sums, product);
    }
}

typedef struct {
    uint32_t word[2][SUMS / 4]; /* high bytes, low bytes */
} weight_operands;

KQ_INLINE void apply_weights(const weight_operands *weights, uint32_t values, int *sums) {
    KQ_UNROLL
    for (int product = 0; product < PRODUCTS; product++) {
        const int weight_low = product % 2, value_low = product / 2;
        if (product != 2) kq_wgmma_begin();
        KQ_UNROLL
        for (size_t k = 0; k < KQ_SPAN / 32; k++)
            kq_wgmma(sums, 128, weights->word[weight_low] + 4 * k, false,
                     kq_operand(values + value_low * (PIECE / 2), 8 * KQ_SPAN, (int)k), !value_low, product || k);
        end_product(sums, product);
    }
}

/* Scores to weights, for the lane's two rows. At an edge, row r sees seen[r] positions from the lane's first. */
KQ_INLINE void weigh(const int *scores, const float *units, const float logit_units[2], bool edge, const int seen[2],
                     weight_operands *operands, kq_attention_part parts[2]) {
    const kq_float_pair *pairs = (const kq_float_pair *)units + kq_lane_id() % 4;
    const float lowest = -kq_float_of(KQ_INFINITY_BITS);
    float weight[SUMS], top[2] = {lowest, lowest}, largest[2] = {0, 0}, exp_sums[4] = {0}, weight_sums[4] = {0},
                        inverse[2];
    kq_float_pair unit;
    KQ_UNROLL
    for (int i = 0; i < SUMS; i++) {
        if (i % 4 == 0) unit = pairs[i];
        weight[i] = edge && i / 4 * 8 + i % 2 >= seen[i / 2 % 2] ? lowest : (float)scores[i] * unit.value[i % 2];
        top[i / 2 % 2] = kq_max(weight[i], top[i / 2 % 2]);
    }
    KQ_UNROLL
    for (int row = 0; row < 2; row++) parts[row].max = kq_span_max(kq_lanes_max(top[row], 4), logit_units[row]);
    KQ_UNROLL
    for (int i = 0; i < SUMS; i++) {
        const int row = i / 2 % 2;
        if (i % 4 == 0) unit = pairs[KQ_SPAN / 2 + i];
        const float e = kq_softmax_exp2(kq_fma(weight[i], logit_units[row], -parts[row].max));
        weight[i] = edge && i / 4 * 8 + i % 2 >= seen[row] ? 0 : e * unit.value[i % 2];
        largest[row] = kq_max(weight[i], largest[row]), exp_sums[i % 4] += e, weight_sums[i % 4] += weight[i];
    }
    KQ_UNROLL
    for (size_t row = 0; row < 2; row++) {
        parts[row].sum = kq_tree_sum(exp_sums[2 * row] + exp_sums[2 * row + 1], 4);
        parts[row].unit = kq_weight_unit(kq_lanes_max(largest[row], 4),
                                         kq_tree_sum(weight_sums[2 * row] + weight_sums[2 * row + 1], 4));
        inverse[row] = kq_reciprocal(parts[row].unit);
    }
    KQ_UNROLL
    for (int word = 0; word < SUMS / 4; word++) {
        uint32_t code[4];
        KQ_UNROLL
        for (int i = 0; i < 4; i++)
            code[i] = kq_weight_code(weight[word / 2 * 8 + word % 2 * 2 + i / 2 * 4 + i % 2], inverse[word % 2]);
        kq_split_bytes(code, &operands->word[0][word], &operands->word[1][word]);
    }
}

KQ_INLINE void stage_queries(const kq_attention_args *args, size_t first_row, int rows, block_memory *shared) {
    KQ_UNROLL_BY(8)
    for (int i = kq_thread(); i < 2 * PIECE / 16; i += KQ_ATTENTION_THREADS) {
        const int plane = i / (PIECE / 16), at = i % (PIECE / 16), row = at / (SIZE / 2) * 8 + at % 8;
        const uint8_t *query = args->queries + ((first_row + KQ_MIN(row, rows - 1)) * 2 + plane) * SIZE;
        ((kq_quad *)shared->queries)[i] = ((const kq_quad *)query)[at / 8 % (SIZE / 16)];
    }
    kq_yield_shared();
    kq_sync_block();
}

/* One of the lane's rows joins the groups before, whose sums wait in the output. `weighted` is its first value. */
KQ_INLINE void merge_row(const kq_attention_args *args, kq_row_ends ends, kq_attention_part *kept, bool resume,
                         bool done, kq_softmax own, float logit_unit, const float *weighted) {
    enum { AT_ONCE = 8 };
    kq_softmax total = {resume ? kept->max : KQ_NO_MAX, resume ? kept->sum : 0};
    const kq_merge_factors factors = kq_softmax_merge(&total, own);
    KQ_UNROLL
    for (int first = 0; first < SIZE / 8; first += AT_ONCE) {
        kq_float_pair *output = (kq_float_pair *)ends.output + (4 * first + kq_lane_id() % 4);
        kq_float_pair pairs[AT_ONCE] = {{{0}}}, gates[AT_ONCE] = {{{0}}};
        KQ_UNROLL
        for (size_t i = 0; i < AT_ONCE; i++) {
            if (resume) pairs[i] = output[4 * i];
            if (done && ends.gate) gates[i] = ((const kq_float_pair *)ends.gate)[4 * (first + i) + kq_lane_id() % 4];
        }
        KQ_UNROLL
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            float *value = &pairs[i / 2].value[i % 2];
            *value = kq_fma(weighted[4 * (first + i / 2) + i % 2], factors.part, *value * factors.old);
        }
        if (done) {
            KQ_UNROLL
            for (int i = 0; i < 2 * AT_ONCE; i++)
                pairs[i / 2].value[i % 2] =
                    kq_gated_output(args, gates[i / 2].value[i % 2], pairs[i / 2].value[i % 2], total.sum, logit_unit);
        }
        KQ_UNROLL
        for (size_t i = 0; i < AT_ONCE; i++) output[4 * i] = pairs[i];
    }
    kept->max = total.max, kept->sum = total.sum;
}

KQ_KERNEL(KQ_JOIN(kq_hopper_attend_, KQ_CACHE_BITS), kq_attention_args, KQ_ATTENTION_THREADS, 1) {
    block_memory *shared = (block_memory *)kq_shared();
    if (kq_thread() < SLOTS) kq_copy_barrier_init(shared->filled + kq_thread(), 3), shared->released[kq_thread()] = 0;
    kq_await_previous();
    kq_sync_block();
    const int item = kq_block(), tiles = args->row_tiles * args->kv_heads;
    const int group = item / tiles, index = tiles - 1 - item % tiles, kv_head = index % args->kv_heads,
              warp = kq_uniform(kq_warp_id());
    const kq_row_tile tile = kq_find_row_tile(args, index / args->kv_heads, ROWS);
    const int start = group * KQ_SPAN_GROUP, visible = kq_visible(args, &tile, ROWS) - start;
    if (visible <= 0) return;
    const feed from = {shared, kq_span_at(args, PLANES, tile.run.slot, kv_head, start / KQ_SPAN),
                       KQ_DIVIDE_UP(KQ_MIN(visible, KQ_SPAN_GROUP), KQ_SPAN)};
    if (warp < SLOTS) fetch(&from, warp);
    const size_t first_row = kq_row_index(args, kv_head, tile.run.first, tile.first);
    stage_queries(args, first_row, tile.rows, shared);

    const int row = 16 * warp + kq_lane_id() / 4, seen_by_all = kq_visible(args, &tile, 0) - start;
    const float logit_units[2] = {args->logit_units[first_row + KQ_MIN(row, tile.rows - 1)],
                                  args->logit_units[first_row + KQ_MIN(row + 8, tile.rows - 1)]};
    const uint32_t queries = kq_shared_address(shared->queries) + warp / 4 * (PIECE / 2);
    kq_softmax softmax[2] = {{KQ_NO_MAX, 0}, {KQ_NO_MAX, 0}};
    float weighted[2 * SUMS] = {0};
    for (int span = 0; span < from.spans; span++) {
        int sums[SUMS];
        uint32_t keys[PLANES];
        KQ_UNROLL
        for (int plane = 0; plane < PLANES; plane++) keys[plane] = acquire(&from, PIECES * span + plane);
        score(queries, keys, sums);
        KQ_UNROLL
        for (int plane = 0; plane < PLANES; plane++) release(&from, PIECES * span + plane);

        weight_operands weights;
        kq_attention_part parts[2];
        const float *units = shared->units[span % 2][0];
        if ((span + 1) * KQ_SPAN <= seen_by_all) {
            weigh(sums, units, logit_units, false, NULL, &weights, parts);
        } else {
            const int before = start + span * KQ_SPAN + kq_lane_id() % 4 * 2;
            const int seen[2] = {kq_visible(args, &tile, row) - before, kq_visible(args, &tile, row + 8) - before};
            weigh(sums, units, logit_units, true, seen, &weights, parts);
        }
        kq_merge_factors factors[2];
        KQ_UNROLL
        for (int r = 0; r < 2; r++) {
            const kq_softmax own = {parts[r].max, parts[r].sum};
            factors[r] = kq_softmax_merge(&softmax[r], own);
            factors[r].part *= parts[r].unit;
        }
        if (kq_ballot(factors[0].old != 1 || factors[1].old != 1)) {
            KQ_UNROLL
            for (int i = 0; i < 2 * SUMS; i++) weighted[i] *= factors[i / 2 % 2].old;
        }
        kq_pin(weights.word, SUMS / 2);

        KQ_UNROLL
        for (int half = 0; half < 2; half++) {
            const int piece = PIECES * span + PLANES + (PLANES == 2 ? half : 0);
            apply_weights(&weights, acquire(&from, piece) + (PLANES == 2 ? 0 : half * (PIECE / 2)), sums);
            if (PLANES == 2 || half) release(&from, piece);
            KQ_UNROLL
            for (int i = 0; i < SUMS; i++)
                weighted[half * SUMS + i] = kq_fma((float)sums[i], factors[i / 2 % 2].part, weighted[half * SUMS + i]);
            kq_pin_floats(weighted, 2 * SUMS);
        }
    }

    int32_t *merged = args->flags + (index * WARPS + warp);
    kq_await_flag(merged, group);
    KQ_UNROLL
    for (int r = 0; r < 2; r++) {
        const int own = row + 8 * r; /* each lane keeps its own copy of the row's softmax */
        if (own < tile.rows)
            merge_row(args, kq_ends_of(args, kv_head, tile.run.first, tile.first + own),
                      args->parts + (first_row + own) * 4 + kq_lane_id() % 4, group > 0, visible <= KQ_SPAN_GROUP,
                      softmax[r], logit_units[r], r ? weighted + 2 : weighted);
    }
    kq_raise_flag(merged, group + 1);
}
