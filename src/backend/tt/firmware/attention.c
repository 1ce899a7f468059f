/* Fixed-point attention, with the reference's bits. What is done for each position is the matrix and
 * vector units' (tensix/attention.c). The core prepares a token's vectors, and takes the few steps that a span needs.
 */
#include <math.h>

#include "backend/tt/firmware/firmware.h"

enum { KEY, VALUE, FIRST_QUERY }; /* the vectors of a token's KV head */
enum { SQUARES = KQ_MAX_HEAD_SIZE / KQ_TT_SIDE, PAGES = KQ_SPAN / KQ_TT_SIDE, CODE_BIAS = 1 << 15, MATRIX = 256 };

typedef struct {
    _Alignas(64) float units[2][KQ_TT_SIDE];
    uint8_t squares[2 * SQUARES][KQ_TT_SQUARE];
} page;

typedef struct {
    page spans[2][PAGES];
    kq_tt_fixed_vector vector;
    kq_tt_attention_sums total, group;
    kq_tt_softmax softmax;
    _Alignas(64) float x[KQ_MAX_HEAD_SIZE], other[KQ_MAX_HEAD_SIZE];
    float weights[PAGES][KQ_TT_SIDE], weighted[SQUARES][KQ_TT_SIDE]; /* planes of the vector unit's */
    uint8_t pieces[2 * KQ_MAX_HEAD_SIZE];
} buffers;

#define OWN IN_ARENA(buffers)
#define ROUTINES (MAILBOX->routines.attention)

/* Outside the arena, since their unused rows stay zero. */
static kq_tt_digits query_digits[SQUARES], weight_digits[PAGES];

static int vectors_of_kv_head(const kq_tt_attention *op) { return FIRST_QUERY + op->heads / op->kv_heads; }

static kq_tt_address vector_at(const kq_tt_attention *op, int token, int kv_head, int which) {
    const uint64_t index = (token * op->kv_heads + kv_head) * vectors_of_kv_head(op) + which;
    return op->vectors + index * sizeof(kq_tt_fixed_vector);
}

static kq_tt_address page_at(const kq_tt_attention *op, int slot, int kv_head, int position) {
    const uint64_t index = position / KQ_TT_SIDE * op->kv_heads + kv_head;
    return element_at(op->memory, slot, 0) + index * kq_tt_cache_page_bytes(op->head_size);
}

static kq_tt_address query_at(const kq_tt_attention *op, int token, int head) {
    return element_at(op->query, token, head * op->head_size * (1 + op->gated));
}

/* ---- Vectors to fixed point, and into the cache ---- */

static void turn(const kq_tt_attention *op, float *x, uint32_t position) {
    const uint32_t *steps = (const uint32_t *)OWN->other;
    load(OWN->other, op->rope_steps, op->rope_pairs * sizeof *steps);
    for (int pair = 0; pair < op->rope_pairs; pair++) {
        float *a = x + (pair << op->rope_adjacent), *b = a + (op->rope_adjacent ? 1 : op->rope_pairs);
        const float sine = kq_sine(position * steps[pair]) * op->rope_gain;
        const float cosine = kq_cosine(position * steps[pair]) * op->rope_gain, turned = *a * cosine - *b * sine;
        *b = *a * sine + *b * cosine;
        *a = turned;
    }
}

static void to_fixed_point(float *x, int size, bool is_value, kq_tt_fixed_vector *out) {
    const float squares = sum_of_squares(x, size);
    out->finite = kq_is_finite(squares);
    uint32_t largest = 0;
    for (int c = 0; out->finite && c < size; c++) largest = KQ_MAX(largest, kq_magnitude_bits(x[c]));
    out->unit = is_value ? kq_value_unit(kq_float_of(largest))
                         : kq_query_key_unit(kq_float_of(largest), out->finite ? squares : 0);
    for (int c = 0; c < size; c++) out->code[c] = out->finite ? (int16_t)rintf(x[c] / out->unit) : 0;
}

/* A key's matrices are [position and byte][channel], and a value's [position][channel and byte]. */
static void put_in_cache(const kq_tt_attention *op, kq_tt_address to, int position, int which) {
    const int channels = which == KEY ? 16 : 8, squares = kq_tt_squares(op->head_size), lane = kq_tt_lane_at(position);
    const int own = which == KEY ? position / 8 * MATRIX + position % 8 * 32
                                 : squares * KQ_TT_SQUARE + lane / 16 * 8 * MATRIX + lane % 16 * 16;
    for (int first = 0; first < op->head_size; first += channels) {
        uint8_t *piece = OWN->pieces + 2 * first;
        for (int i = 0; i < channels; i++) {
            const uint32_t code = OWN->vector.code[first + i] + CODE_BIAS;
            piece[which == KEY ? i : 2 * i] = (uint8_t)code;
            piece[which == KEY ? i + 16 : 2 * i + 1] = (uint8_t)(code >> 8);
        }
        const int matrix = first % KQ_TT_SIDE / channels * (which == KEY ? 8 : 1);
        begin_store(to + KQ_TT_PAGE_UNITS + own + (uint64_t)first / KQ_TT_SIDE * KQ_TT_SQUARE +
                        (uint64_t)matrix * MATRIX,
                    piece, 2 * channels);
    }
    store(to + (uint64_t)(which * KQ_TT_SIDE + lane) * sizeof(float), &OWN->vector.unit, sizeof(float));
}

static void prepare_vector(const kq_tt_attention *op, int token, int kv_head, int which) {
    const kq_tt_batch_entry entry = batch_entry(token);
    const int size = op->head_size, head = kv_head * (op->heads / op->kv_heads) + which - FIRST_QUERY;
    float *x = OWN->x;
    load(x,
         which >= FIRST_QUERY ? query_at(op, token, head)
                              : element_at(which == KEY ? op->key : op->value, token, kv_head * size),
         size * sizeof *x);
    if (which != VALUE) {
        if (op->query_norm) rms_norm(x, size, which == KEY ? op->key_norm : op->query_norm, op->epsilon);
        turn(op, x, entry.position);
        if (op->balance) load(OWN->other, op->balance + (uint64_t)kv_head * size * sizeof *x, size * sizeof *x);
        for (int c = 0; op->balance && c < size; c++) x[c] = which == KEY ? x[c] / OWN->other[c] : x[c] * OWN->other[c];
    }
    to_fixed_point(x, size, which == VALUE, &OWN->vector);
    store(vector_at(op, token, kv_head, which), &OWN->vector, sizeof OWN->vector);
    if (which < FIRST_QUERY)
        put_in_cache(op, page_at(op, entry.slot, kv_head, entry.position), entry.position % KQ_TT_SIDE, which);
}

/* ---- Dots ---- */

/* Coefficients lie `apart`. Those past `count` are zero, so that whatever the cache holds there drops out. Returns what
 * takes the codes' bias out of each dot. */
static inline uint32_t to_digits(const int16_t *coefficients, int apart, int count, kq_tt_digits *out) {
    uint32_t sum = 0;
    for (int i = 0; i < KQ_ROUND_UP(count, KQ_TT_SIDE); i++) {
        const int value = i < count ? coefficients[i * apart] : 0, sign = value < 0 ? 128 : 0;
        const int magnitude = value < 0 ? -value : value;
        KQ_UNROLL
        for (int digit = 0; digit < 3; digit++)
            out[i / KQ_TT_SIDE].digit[i % KQ_TT_SIDE / KQ_TT_SLICE][digit][i % KQ_TT_SLICE] =
                (uint8_t)(sign | (magnitude >> 7 * digit & 127));
        sum += value;
    }
    return -sum * CODE_BIAS;
}

/* Leaves 64 dots in Dst, over `count` squares that lie `stride` bytes apart. */
static void take_dots(kq_tt_routine add, const uint8_t *squares, size_t stride, const kq_tt_digits *digits, int count) {
    call(ROUTINES.clear_dots, NULL, NULL, 0);
    for (int i = 0; i < count; i++) call(add, NULL, squares + i * stride, (uintptr_t)&digits[i]);
}

/* ---- One query ---- */

typedef struct {
    const kq_tt_attention *op;
    int token, head, kv_head, slot, visible;
    float logit_unit;
    uint32_t unbias;
} query;

static query load_query(const kq_tt_attention *op, int index) {
    const int token = index / op->heads, head = index % op->heads, shared = op->heads / op->kv_heads;
    const kq_tt_batch_entry entry = batch_entry(token);
    query own = {op, token, head, head / shared, entry.slot, entry.position + 1};
    bool finite = true;
    for (int which = 0; which < vectors_of_kv_head(op); which++) {
        load(&OWN->vector, vector_at(op, token, own.kv_head, which), offsetof(kq_tt_fixed_vector, code));
        finite &= OWN->vector.finite;
    }
    load(&OWN->vector, vector_at(op, token, own.kv_head, FIRST_QUERY + head % shared), sizeof OWN->vector);
    own.logit_unit = finite ? kq_logit_unit(OWN->vector.unit, op->scale) : kq_float_of(KQ_NAN_BITS);
    OWN->softmax.logit_unit = own.logit_unit;
    OWN->softmax.score_limit = -0x1p10f * KQ_NO_MAX / fabsf(own.logit_unit);
    own.unbias = to_digits(OWN->vector.code, 1, op->head_size, query_digits);
    return own;
}

/* The last step of a tally, across its lanes. */
static float total_of(kq_tt_tally which) {
    float lanes[KQ_SPAN_LANES], top = kq_float_of(KQ_TT_MINUS_INFINITY);
    for (int i = 0; i < KQ_SPAN_LANES; i++) lanes[i] = OWN->softmax.tallies[which / 2][i][which % 2];
    if (which == KQ_TT_POWER_SUM || which == KQ_TT_WEIGHT_SUM) return tree_sum(lanes, KQ_SPAN_LANES);
    for (int i = 0; i < KQ_SPAN_LANES; i++) top = kq_max(lanes[i], top);
    return top;
}

static float lowered(float x) { return x * (1 / KQ_TT_RAISE); }

static void call_for_page(kq_tt_routine routine, const page *pages, int index, int count) {
    OWN->softmax.visible = count - index * KQ_TT_SIDE;
    call(routine, &OWN->softmax, pages[index].units, (uintptr_t)OWN->weights[index]);
}

/* Leaves the codes of a span's weights in the low halves of OWN->weights, and returns their unit. */
static float weigh(const query *with, const page *pages, int count, kq_softmax *softmax) {
    const int squares = kq_tt_squares(with->op->head_size), used = KQ_DIVIDE_UP(count, KQ_TT_SIDE);
    call(ROUTINES.start_span, NULL, NULL, 0);
    OWN->softmax.unbias = with->unbias;
    for (int i = 0; i < used; i++) {
        take_dots(ROUTINES.add_key_dots, pages[i].squares[0], KQ_TT_SQUARE, query_digits, squares);
        call_for_page(ROUTINES.score, pages, i, count);
    }
    softmax->max = kq_span_max(total_of(KQ_TT_TOP_SCORE), with->logit_unit);
    OWN->softmax.minus_max = -softmax->max;
    for (int i = 0; i < used; i++) call_for_page(ROUTINES.weigh, pages, i, count);
    softmax->sum = lowered(total_of(KQ_TT_POWER_SUM));
    const float unit = kq_weight_unit(lowered(total_of(KQ_TT_TOP_WEIGHT)), lowered(total_of(KQ_TT_WEIGHT_SUM)));
    OWN->softmax.inverse_unit = lowered(1.0f / unit);
    for (int i = 0; i < used; i++) call_for_page(ROUTINES.encode, pages, i, count);
    return unit;
}

static void attend_span(const query *with, const page *pages, int count) {
    const int squares = kq_tt_squares(with->op->head_size), used = KQ_DIVIDE_UP(count, KQ_TT_SIDE);
    kq_softmax softmax;
    const float unit = weigh(with, pages, count, &softmax);
    const kq_merge_factors factors = kq_softmax_merge(&OWN->group.softmax, softmax);
    OWN->softmax.old_factor = factors.old;
    OWN->softmax.dot_factor = unit * factors.part * KQ_TT_RAISE;
    OWN->softmax.unbias = to_digits((const int16_t *)OWN->weights, 2, used * KQ_TT_SIDE, weight_digits);
    for (int i = 0; i < squares; i++) {
        take_dots(ROUTINES.add_value_dots, pages->squares[squares + i], sizeof *pages, weight_digits, used);
        call(ROUTINES.merge, &OWN->softmax, NULL, (uintptr_t)OWN->weighted[i]);
    }
}

static void begin_span(const query *with, int first, int end) {
    for (int i = 0; i < PAGES && first + i * KQ_TT_SIDE < end; i++)
        begin_load(&OWN->spans[first / KQ_SPAN % 2][i],
                   page_at(with->op, with->slot, with->kv_head, first + i * KQ_TT_SIDE),
                   kq_tt_cache_page_bytes(with->op->head_size));
}

static void attend_group(const query *with, int group) {
    const int start = group * KQ_SPAN_GROUP, end = KQ_MIN(with->visible, start + KQ_SPAN_GROUP);
    begin_span(with, start, end);
    OWN->group.softmax = (kq_softmax){KQ_NO_MAX, 0};
    memset(OWN->weighted, 0, kq_tt_squares(with->op->head_size) * sizeof *OWN->weighted);
    for (int first = start; first < end; first += KQ_SPAN) {
        finish_transfers();
        begin_span(with, first + KQ_SPAN, end);
        attend_span(with, OWN->spans[first / KQ_SPAN % 2], KQ_MIN(KQ_SPAN, end - first));
    }
    for (int c = 0; c < with->op->head_size; c++)
        OWN->group.weighted[c] = lowered(OWN->weighted[c / KQ_TT_SIDE][kq_tt_lane_at(c % KQ_TT_SIDE)]);
}

/* Merges the groups, which are at `parts` unless that is 0. */
static void answer(const query *with, kq_tt_address parts) {
    const kq_tt_attention *op = with->op;
    const int size = op->head_size;
    float *total = OWN->total.weighted;
    OWN->total.softmax = (kq_softmax){KQ_NO_MAX, 0};
    memset(total, 0, size * sizeof *total);
    for (int group = 0; group * KQ_SPAN_GROUP < with->visible; group++) {
        if (parts) load(&OWN->group, parts + (uint64_t)group * sizeof OWN->group, sizeof OWN->group);
        else attend_group(with, group);
        const kq_merge_factors factors = kq_softmax_merge(&OWN->total.softmax, OWN->group.softmax);
        for (int c = 0; c < size; c++) total[c] = kq_fma(OWN->group.weighted[c], factors.part, total[c] * factors.old);
    }
    float *x = OWN->x, *gate = OWN->other;
    if (op->gated) load(gate, query_at(op, with->token, with->head) + (uint64_t)size * sizeof *x, size * sizeof *x);
    for (int c = 0; c < size; c++) {
        x[c] = kq_attention_finish(total[c], OWN->total.softmax.sum, with->logit_unit);
        if (op->gated) x[c] *= kq_sigmoid(gate[c]);
    }
    store(element_at(op->output, with->token, with->head * size), x, size * sizeof *x);
}

void run_attention(const kq_tt_attention *op) {
    const int each = vectors_of_kv_head(op), queries = step.tokens * op->heads;
    FOR_JOBS(job, step.tokens * op->kv_heads * each)
        prepare_vector(op, job / each / op->kv_heads, job / each % op->kv_heads, job % each);
    barrier();

    const int groups = KQ_DIVIDE_UP(step.depth, KQ_SPAN_GROUP);
    const bool split = groups > 1 && step.tokens <= KQ_TT_SPLIT_TOKENS;
    if (split) {
        FOR_JOBS(job, queries * groups) {
            const query with = load_query(op, job % queries);
            attend_group(&with, job / queries);
            const uint64_t part = job % queries * groups + job / queries;
            store(op->parts + part * sizeof OWN->group, &OWN->group, sizeof OWN->group);
        }
        barrier();
    }
    FOR_JOBS(job, queries) {
        const query with = load_query(op, job);
        answer(&with, split ? op->parts + (uint64_t)job * groups * sizeof OWN->group : 0);
    }
}
