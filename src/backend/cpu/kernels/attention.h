/* Attention over the cache, a block of queries and a span at a time. Unused positions of a span go through the integer
 * dots with the rest: their scores are masked, and their weights are zero. */
#pragma once

#include "backend/cpu/kernels/cache.h"

/* For each query: a softmax so far, and its weighted sum of values. */
typedef struct {
    float max[KQ_BLOCK_QUERIES], sum[KQ_BLOCK_QUERIES];
    _Alignas(LINE) float weighted[KQ_BLOCK_QUERIES][KQ_MAX_HEAD_SIZE + LINE / sizeof(float)];
} query_sums;

typedef struct {
    query_sums group, total;
    /* The current span. */
    _Alignas(LINE) float scores[KQ_BLOCK_QUERIES][KQ_SPAN + LINE / sizeof(float)];
    _Alignas(LINE) int16_t weights[KQ_BLOCK_QUERIES][KQ_SPAN];
    float max[KQ_BLOCK_QUERIES], sum[KQ_BLOCK_QUERIES], unit[KQ_BLOCK_QUERIES];
    float largest[KQ_BLOCK_QUERIES], weight_sum[KQ_BLOCK_QUERIES];
    float old_factor[KQ_BLOCK_QUERIES], new_factor[KQ_BLOCK_QUERIES];
} attention_scratch;

_Static_assert(sizeof(attention_scratch) <= KQ_SCRATCH_BYTES, "scratch is too small");

/* Queries that go through the cache together. */
typedef struct {
    const kq_attention_job *job;
    kq_token_block block;
    size_t kv_head;
    size_t skipped, count; /* of the block's queries */
    size_t first;          /* in the job's arrays */
    attention_scratch *scratch;
} query_block;

enum { WORD_TILE_ROWS = 6 };

#ifndef OWN_WORD_SUMS
typedef kq_lane word_sum;
#define extend_word_sum add_word_products
#define finish_word_sum(sum) (sum)
#endif

/* Rows of words times a band of the cache. The dots past the end of a narrow band mean nothing. */
typedef struct {
    const uint8_t *band, *rows;
    size_t band_width, row_bytes, words;
    bool byte_band;
    kq_lane dots[WORD_TILE_ROWS][WORD_TILE_VECTORS];
} word_tile;

KQ_INLINE void multiply_word_rows(word_tile *tile, size_t rows, bool byte_band) {
    word_sum dots[WORD_TILE_ROWS][WORD_TILE_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, WORD_TILE_VECTORS) dots[r][v] = (word_sum){0};
    const size_t row_bytes = tile->row_bytes, pair_bytes = byte_band ? 2 : 4, vector_bytes = LANES * pair_bytes;
    const uint8_t *band = tile->band;
    KQ_NO_UNROLL
    for (size_t word = 0; word < tile->words; word++, band += tile->band_width * pair_bytes) {
        kq_lane cached[WORD_TILE_VECTORS];
        UNROLLED (v, WORD_TILE_VECTORS) {
            cached[v] = byte_band ? load_byte_pairs(band + v * vector_bytes) : load(band + v * vector_bytes);
            if (v * vector_bytes % LINE == 0) fetch_near(band, FETCH_DISTANCE + v * vector_bytes);
        }
        UNROLLED (r, rows) {
            const kq_lane pair = broadcast(tile->rows + r * row_bytes + word * 4);
            UNROLLED (v, WORD_TILE_VECTORS) dots[r][v] = extend_word_sum(dots[r][v], cached[v], pair);
        }
    }
    UNROLLED (r, rows)
        UNROLLED (v, WORD_TILE_VECTORS) tile->dots[r][v] = finish_word_sum(dots[r][v]);
}

KQ_INLINE void multiply_any_rows(word_tile *tile, size_t rows, bool byte_band) {
    switch (rows) {
    case 1: multiply_word_rows(tile, 1, byte_band); break;
    case 2: multiply_word_rows(tile, 2, byte_band); break;
    case 3: multiply_word_rows(tile, 3, byte_band); break;
    case 4: multiply_word_rows(tile, 4, byte_band); break;
    case 5: multiply_word_rows(tile, 5, byte_band); break;
    default: multiply_word_rows(tile, WORD_TILE_ROWS, byte_band); break;
    }
}

OUT_OF_LINE void multiply_words(word_tile *tile, size_t rows) {
    if (tile->byte_band) multiply_any_rows(tile, rows, true);
    else multiply_any_rows(tile, rows, false);
}

/* Even tiles, since a tile of few rows is slow. */
KQ_INLINE size_t word_tile_rows(size_t left) { return KQ_DIVIDE_UP(left, KQ_DIVIDE_UP(left, WORD_TILE_ROWS)); }

static void score_span(const query_block *q, cached_span span, size_t positions) {
    const size_t size = q->job->size;
    word_tile tile;
    tile.row_bytes = size * sizeof(int16_t), tile.words = size / 2, tile.band_width = BAND;
    tile.byte_band = q->job->op->byte_cache;
    for (size_t first = 0; first < positions; first += BAND) {
        tile.band = span.keys + first * size * kq_cached_code_bytes(q->job->op);
        for (size_t row = 0, rows; row < q->count; row += rows) {
            rows = word_tile_rows(q->count - row);
            tile.rows = (const uint8_t *)(q->job->queries + (q->first + row) * size);
            multiply_words(&tile, rows);
            for (size_t r = 0; r < rows; r++)
                UNROLLED (v, WORD_TILE_VECTORS) {
                    const size_t at = first + v * LANES;
                    store_floats(q->scratch->scores[row + r] + at,
                                 to_floats(tile.dots[r][v]) * load_floats(span.key_units + at));
                }
        }
    }
}

/* Position mod KQ_SPAN_LANES, then the pairwise tree. */
KQ_INLINE float span_sum(const float *x, size_t count) {
    float __attribute__((vector_size(4 * KQ_SPAN_LANES))) sums = {0}, next;
    for (size_t at = 0; at < count; at += KQ_SPAN_LANES) {
        memcpy(&next, x + at, sizeof next);
        sums += next;
    }
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

/* Scores to weights' codes. Each step runs over all the queries, so that their latencies overlap. `positions` is a
 * multiple of KQ_HEAD_STEP. */
KQ_INLINE void weigh_span(const query_block *q, cached_span span, bool causal, size_t seen_by_first, size_t positions) {
    attention_scratch *s = q->scratch;
    const float *logit_units = q->job->logit_units + q->first;
    const size_t heads = sharing_heads(q->job->op);
    for (size_t row = 0; row < q->count; row++) {
        const size_t visible = causal ? seen_by_first + (q->skipped + row) / heads : positions;
        kq_float_lane top = KQ_SPLAT(-__builtin_inff());
        for (size_t at = 0; at < visible; at += LANES) {
            const kq_float_lane scores = load_floats(s->scores[row] + at);
            top = kq_max(causal ? choose(first_lanes(visible - at), scores, top) : scores, top);
        }
        s->max[row] = kq_span_max(kq_float_of(reduce(float_max, kq_lane_bits(top))), logit_units[row]);
    }
    for (size_t row = 0; row < q->count; row++) {
        const size_t visible = causal ? seen_by_first + (q->skipped + row) / heads : positions;
        const kq_float_lane logit_unit = KQ_SPLAT(logit_units[row]), max = KQ_SPLAT(-s->max[row]);
        _Alignas(LINE) float exponentials[KQ_SPAN];
        kq_float_lane largest = KQ_SPLAT(0);
        for (size_t at = 0; at < positions; at += LANES) {
            kq_float_lane e = kq_softmax_exp2(kq_fma(load_floats(s->scores[row] + at), logit_unit, max));
            kq_float_lane weight = e * load_floats(span.value_units + at);
            if (causal) {
                const kq_lane seen = first_lanes(visible - KQ_MIN(at, visible));
                e = masked(e, seen), weight = masked(weight, seen);
            }
            store_floats(exponentials + at, e);
            store_floats(s->scores[row] + at, weight);
            largest = kq_max(weight, largest);
        }
        s->largest[row] = kq_float_of(reduce(float_max, kq_lane_bits(largest)));
        s->sum[row] = span_sum(exponentials, positions);
        s->weight_sum[row] = span_sum(s->scores[row], positions);
    }
    for (size_t row = 0; row < q->count; row += LANES)
        store_floats(s->unit + row, kq_weight_unit(load_floats(s->largest + row), load_floats(s->weight_sum + row)));
    for (size_t row = 0; row < q->count; row++) {
        const kq_float_lane inverse = KQ_SPLAT(1.0f / s->unit[row]);
        for (size_t at = 0; at < positions; at += LANES)
            store_halves(s->weights[row] + at, kq_weight_code(load_floats(s->scores[row] + at), inverse));
    }
}

/* Merges softmaxes into `sums`, and leaves the factors for their weighted sums in the scratch. */
static void merge_softmaxes(const query_block *q, query_sums *sums, const float *max, const float *sum,
                            const float *unit) {
    for (size_t row = 0; row < q->count; row += LANES) {
        kq_softmax total = {load_floats(sums->max + row), load_floats(sums->sum + row)};
        const kq_merge_factors factors =
            kq_softmax_merge(&total, (kq_softmax){load_floats(max + row), load_floats(sum + row)});
        store_floats(sums->max + row, total.max);
        store_floats(sums->sum + row, total.sum);
        store_floats(q->scratch->old_factor + row, factors.old);
        store_floats(q->scratch->new_factor + row, unit ? load_floats(unit + row) * factors.part : factors.part);
    }
}

KQ_INLINE void merge_vector(const attention_scratch *s, size_t row, float *weighted, kq_float_lane part) {
    store_floats(weighted, kq_fma(part, KQ_SPLAT(s->new_factor[row]), load_floats(weighted) * s->old_factor[row]));
}

static void merge_row(const query_block *q, query_sums *sums, size_t row, const float *weighted) {
    for (size_t c = 0; c < q->job->size; c += LANES)
        merge_vector(q->scratch, row, sums->weighted[row] + c, load_floats(weighted + c));
}

/* Merges the span's integer sums into the group's or, if the span is a part of its own, leaves them in their place. */
static void sum_values(const query_block *q, cached_span span, size_t positions, bool alone) {
    attention_scratch *s = q->scratch;
    const size_t size = q->job->size;
    word_tile tile;
    tile.row_bytes = sizeof *s->weights, tile.words = positions / 2, tile.byte_band = q->job->op->byte_cache;
    for (size_t first = 0; first < size; first += BAND) {
        tile.band = span.values + first * KQ_SPAN * kq_cached_code_bytes(q->job->op);
        tile.band_width = KQ_MIN(BAND, size - first);
        for (size_t row = 0, rows; row < q->count; row += rows) {
            rows = word_tile_rows(q->count - row);
            tile.rows = (const uint8_t *)s->weights[row];
            multiply_words(&tile, rows);
            for (size_t r = 0; r < rows; r++)
                UNROLLED (v, WORD_TILE_VECTORS) {
                    float *weighted = s->group.weighted[row + r] + first + v * LANES;
                    if (alone) store_floats(weighted, to_floats(tile.dots[r][v]));
                    else merge_vector(s, row + r, weighted, to_floats(tile.dots[r][v]));
                }
        }
    }
}

static void clear_sums(const query_block *q, query_sums *sums) {
    for (size_t row = 0; row < q->count; row += LANES) {
        store_floats(sums->max + row, KQ_SPLAT(KQ_NO_MAX));
        store_floats(sums->sum + row, KQ_SPLAT(0));
    }
    for (size_t row = 0; row < q->count; row++)
        memset(sums->weighted[row], 0, KQ_ROUND_UP(q->job->size, BAND) * sizeof(float));
}

static void close_group(const query_block *q) {
    attention_scratch *s = q->scratch;
    merge_softmaxes(q, &s->total, s->group.max, s->group.sum, NULL);
    for (size_t row = 0; row < q->count; row++) merge_row(q, &s->total, row, s->group.weighted[row]);
}

KQ_INLINE size_t visible_positions(const query_block *q) { return (size_t)q->block.position + q->block.count; }

static void add_cached_span(const query_block *q, size_t first, bool alone) {
    attention_scratch *s = q->scratch;
    const cached_span span = span_at(q->job, q->block.cache, first, q->kv_head);
    const size_t positions = KQ_ROUND_UP(KQ_MIN(KQ_SPAN, visible_positions(q) - first), KQ_HEAD_STEP);
    UNROLLED (line, sizeof(float) * 2 * KQ_SPAN / LINE) fetch_near(span.key_units, line * LINE);
    score_span(q, span, positions);
    const size_t seen_by_first = q->block.position + 1 - first;
    if (seen_by_first >= KQ_SPAN) weigh_span(q, span, false, KQ_SPAN, KQ_SPAN);
    else weigh_span(q, span, true, seen_by_first, positions);
    if (!alone) merge_softmaxes(q, &s->group, s->max, s->sum, s->unit);
    sum_values(q, span, positions, alone);
}

static void sum_group(const query_block *q, size_t first) {
    clear_sums(q, &q->scratch->group);
    for (size_t span = first; span < KQ_MIN(visible_positions(q), first + KQ_SPAN_GROUP); span += KQ_SPAN)
        add_cached_span(q, span, false);
}

static void store_outputs(const query_block *q, query_sums *sums) {
    const kq_attention_op *op = q->job->op;
    const size_t size = (size_t)op->head_size, heads = sharing_heads(op);
    for (size_t row = 0; row < q->count; row++) {
        const size_t token = q->block.first + (q->skipped + row) / heads;
        const size_t head = q->kv_head * heads + (q->skipped + row) % heads;
        const kq_float_lane sum = KQ_SPLAT(sums->sum[row]), logit_unit = KQ_SPLAT(q->job->logit_units[q->first + row]);
        const float *gate = query_source(op, token, head) + size;
        float *output = kq_row(op->output, token) + head * size, *weighted = sums->weighted[row];
        for (size_t c = 0; c < size; c += LANES)
            store_floats(weighted + c, kq_attention_finish(load_floats(weighted + c), sum, logit_unit));
        if (op->byte_cache) mix(weighted, size);
        for (size_t c = 0; c < size; c += LANES) {
            kq_float_lane result = load_floats(weighted + c);
            if (op->gated) result *= kq_sigmoid(load_some(gate + c, size - c));
            store_some(output + c, size - c, result);
        }
    }
}

KQ_INLINE kq_attention_part *part_at(const query_block *q, size_t row, size_t part) {
    return (kq_attention_part *)(q->job->partials + ((q->first + row) * q->job->parts + part) * q->job->part_bytes);
}

static void attend_whole(const query_block *q, size_t part) {
    (void)part;
    clear_sums(q, &q->scratch->total);
    for (size_t first = 0; first < visible_positions(q); first += KQ_SPAN_GROUP) {
        sum_group(q, first);
        close_group(q);
    }
    store_outputs(q, &q->scratch->total);
}

static void attend_part(const query_block *q, size_t index) {
    const attention_scratch *s = q->scratch;
    const size_t first = index * q->job->part_positions;
    const bool one_span = q->job->part_positions == KQ_SPAN;
    if (first >= visible_positions(q)) return;
    if (one_span) add_cached_span(q, first, true);
    else sum_group(q, first);
    for (size_t row = 0; row < q->count; row++) {
        kq_attention_part *part = part_at(q, row, index);
        *part = one_span ? (kq_attention_part){s->max[row], s->sum[row], s->unit[row]}
                         : (kq_attention_part){s->group.max[row], s->group.sum[row], 1};
        memcpy(part->weighted, s->group.weighted[row], q->job->size * sizeof(float));
    }
}

/* A part that is a whole group passes through the empty group unchanged. */
static void merge_parts(const query_block *q, size_t part) {
    attention_scratch *s = q->scratch;
    clear_sums(q, &s->total);
    for (size_t first = 0; first < visible_positions(q); first += KQ_SPAN_GROUP) {
        clear_sums(q, &s->group);
        for (; part * q->job->part_positions < KQ_MIN(visible_positions(q), first + KQ_SPAN_GROUP); part++) {
            for (size_t row = 0; row < q->count; row++) {
                const kq_attention_part *stored = part_at(q, row, part);
                s->max[row] = stored->max, s->sum[row] = stored->sum, s->unit[row] = stored->unit;
            }
            merge_softmaxes(q, &s->group, s->max, s->sum, s->unit);
            for (size_t row = 0; row < q->count; row++) merge_row(q, &s->group, row, part_at(q, row, part)->weighted);
        }
        close_group(q);
    }
    store_outputs(q, &s->total);
}

/* `index` counts the blocks of one KV head, and then those of the next. */
static void for_queries(const kq_attention_job *job, int index, void *scratch,
                        void (*work)(const query_block *, size_t), size_t part) {
    query_block q = {job, job->blocks[index % job->block_count], (size_t)(index / job->block_count),
                     .scratch = scratch};
    for (const size_t all = q.block.count * sharing_heads(job->op); q.skipped < all; q.skipped += q.count) {
        q.count = KQ_MIN(KQ_BLOCK_QUERIES, all - q.skipped);
        q.first = first_query(job, (size_t)q.block.first, q.kv_head) + q.skipped;
        work(&q, part);
    }
}

static void attend(const void *argument, int item, void *scratch) {
    const kq_attention_job *job = argument;
    for_queries(job, item / job->parts, scratch, job->parts > 1 ? attend_part : attend_whole,
                (size_t)(item % job->parts));
}

static void merge(const void *job, int item, void *scratch) { for_queries(job, item, scratch, merge_parts, 0); }
