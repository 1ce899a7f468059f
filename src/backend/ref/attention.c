/* Fixed-point attention. A span's term depends on no other span, and merging an empty span changes nothing, so a
 * kernel may split the work by span or by group. */
#include <math.h>
#include <string.h>

#include "backend/attention_math.h"
#include "backend/ref/ref.h"

typedef struct {
    float unit;
    int16_t code[]; /* int8_t in a byte cache */
} fixed_vector;

typedef struct {
    kq_softmax softmax;
    float weighted[KQ_MAX_HEAD_SIZE];
} sums;

typedef enum { QUERY, KEY, VALUE } role;

/* The cache of a slot is [position][kv_head][key, value]. */
static size_t vector_bytes(const kq_attention_op *op) {
    return sizeof(float) + op->head_size * kq_cached_code_bytes(op);
}

size_t kq_ref_attention_memory(const kq_attention_op *op, int context) {
    return vector_bytes(op) * 2 * op->kv_heads * context;
}

static fixed_vector *cached(const kq_attention_op *op, uint8_t *cache, size_t position, int kv_head, role which) {
    return (fixed_vector *)(cache + ((position * op->kv_heads + kv_head) * 2 + (which == VALUE)) * vector_bytes(op));
}

static int cached_code(const kq_attention_op *op, const fixed_vector *vector, int channel) {
    return op->byte_cache ? ((const int8_t *)vector->code)[channel] : vector->code[channel];
}

static void mix(float *x, int size) {
    for (int apart = 1; apart < kq_mix_size(size); apart *= 2)
        for (int c = 0; c < size; c++) {
            if (c & apart) continue;
            const float a = x[c], b = x[c + apart];
            x[c] = a + b;
            x[c + apart] = a - b;
        }
}

static void rotate(const kq_attention_op *op, float *x, int position) {
    const int pairs = op->rope_steps ? op->rope_steps->length : 0;
    for (int i = 0; i < pairs; i++) {
        const uint32_t phase = (uint32_t)position * ((const uint32_t *)op->rope_steps->data)[i];
        const float cosine = kq_cosine(phase) * op->rope_gain, sine = kq_sine(phase) * op->rope_gain;
        const int at = op->rope_adjacent ? 2 * i : i, partner = op->rope_adjacent ? at + 1 : i + pairs;
        const float a = x[at], b = x[partner];
        x[at] = a * cosine - b * sine;
        x[partner] = a * sine + b * cosine;
    }
}

/* Returns whether the vector was finite. */
static bool prepare(const kq_attention_op *op, role which, const float *source, int position, int kv_head,
                    fixed_vector *out) {
    const int size = op->head_size;
    float x[KQ_MAX_HEAD_SIZE], largest = 0;
    memcpy(x, source, size * sizeof *x);
    if (which != VALUE) {
        if (op->query_norm) kq_ref_rms_norm(x, size, which == QUERY ? op->query_norm : op->key_norm, op->epsilon);
        rotate(op, x, position);
        for (int c = 0; op->balance && c < size; c++) {
            const float balance = ((const float *)op->balance->data)[kv_head * size + c];
            x[c] = which == QUERY ? x[c] * balance : x[c] / balance;
        }
    }
    const bool bytes = op->byte_cache && which != QUERY;
    if (op->byte_cache) mix(x, size);
    for (int c = 0; bytes && c < size; c++) x[c] /= (float)kq_mix_size(size);
    const float squares = kq_ref_sum_of_squares(x, size);
    const bool finite = kq_is_finite(squares);
    if (!finite) memset(x, 0, sizeof x);
    for (int c = 0; c < size; c++) largest = kq_max(fabsf(x[c]), largest);
    out->unit = bytes            ? kq_byte_unit(largest)
                : which == VALUE ? kq_value_unit(largest)
                                 : kq_query_key_unit(largest, finite ? squares : 0);
    for (int c = 0; c < size; c++) {
        const float code = rintf(x[c] / out->unit);
        if (bytes) ((int8_t *)out->code)[c] = (int8_t)code;
        else out->code[c] = (int16_t)code;
    }
    return finite;
}

static void merge(sums *total, kq_softmax softmax, const float *weighted, float unit, int size) {
    const kq_merge_factors factors = kq_softmax_merge(&total->softmax, softmax);
    for (int c = 0; c < size; c++)
        total->weighted[c] = kq_fma(weighted[c], unit * factors.part, total->weighted[c] * factors.old);
}

static void add_span(const kq_attention_op *op, uint8_t *cache, int kv_head, const int16_t *query, float logit_unit,
                     size_t first, int count, sums *group) {
    const int size = op->head_size;
    float score[KQ_SPAN], top = -INFINITY;
    for (int j = 0; j < count; j++) {
        const fixed_vector *key = cached(op, cache, first + j, kv_head, KEY);
        int32_t dot = 0;
        for (int c = 0; c < size; c++) dot += query[c] * cached_code(op, key, c);
        score[j] = (float)dot * key->unit;
        top = kq_max(score[j], top);
    }

    const float max = kq_span_max(top, logit_unit);
    float weight[KQ_SPAN], largest = 0, exp_sums[KQ_SPAN_LANES] = {0}, weight_sums[KQ_SPAN_LANES] = {0};
    for (int j = 0; j < count; j++) {
        const float e = kq_softmax_exp2(kq_fma(score[j], logit_unit, -max));
        weight[j] = e * cached(op, cache, first + j, kv_head, VALUE)->unit;
        largest = kq_max(weight[j], largest);
        exp_sums[j % KQ_SPAN_LANES] += e;
        weight_sums[j % KQ_SPAN_LANES] += weight[j];
    }

    const float unit = kq_weight_unit(largest, kq_ref_tree_sum(weight_sums, KQ_SPAN_LANES));
    int32_t dots[KQ_MAX_HEAD_SIZE] = {0};
    for (int j = 0; j < count; j++) {
        const int16_t code = (int16_t)kq_weight_code(weight[j], 1.0f / unit);
        const fixed_vector *value = cached(op, cache, first + j, kv_head, VALUE);
        for (int c = 0; c < size; c++) dots[c] += code * cached_code(op, value, c);
    }
    float weighted[KQ_MAX_HEAD_SIZE];
    for (int c = 0; c < size; c++) weighted[c] = (float)dots[c];
    merge(group, (kq_softmax){max, kq_ref_tree_sum(exp_sums, KQ_SPAN_LANES)}, weighted, unit, size);
}

static void attend(const kq_attention_op *op, uint8_t *cache, int kv_head, const int16_t *query, float logit_unit,
                   int visible, sums *total) {
    for (int first = 0; first < visible; first += KQ_SPAN_GROUP) {
        sums group = {{KQ_NO_MAX, 0}};
        for (int span = first; span < KQ_MIN(visible, first + KQ_SPAN_GROUP); span += KQ_SPAN)
            add_span(op, cache, kv_head, query, logit_unit, (size_t)span, KQ_MIN(KQ_SPAN, visible - span), &group);
        merge(total, group.softmax, group.weighted, 1, op->head_size);
    }
}

static void run_kv_head(const kq_attention_op *op, uint8_t *cache, size_t token, int position, int kv_head,
                        fixed_vector *queries) {
    const size_t size = (size_t)op->head_size, shared = (size_t)(op->heads / op->kv_heads);
    const size_t query_step = op->gated ? 2 * size : size;
    const float *query = kq_ref_row(op->query, token) + kv_head * shared * query_step;
    bool finite = prepare(op, KEY, kq_ref_row(op->key, token) + kv_head * size, position, kv_head,
                          cached(op, cache, (size_t)position, kv_head, KEY));
    finite &= prepare(op, VALUE, kq_ref_row(op->value, token) + kv_head * size, position, kv_head,
                      cached(op, cache, (size_t)position, kv_head, VALUE));
    for (size_t i = 0; i < shared; i++)
        finite &= prepare(op, QUERY, query + i * query_step, position, kv_head, queries);

    for (size_t i = 0; i < shared; i++, query += query_step) {
        prepare(op, QUERY, query, position, kv_head, queries);
        const float logit_unit = finite ? kq_logit_unit(queries->unit, op->scale) : NAN;
        sums total = {{KQ_NO_MAX, 0}};
        attend(op, cache, kv_head, queries->code, logit_unit, position + 1, &total);
        float *output = kq_ref_row(op->output, token) + (kv_head * shared + i) * size;
        for (size_t c = 0; c < size; c++)
            output[c] = kq_attention_finish(total.weighted[c], total.softmax.sum, logit_unit);
        if (op->byte_cache) mix(output, op->head_size);
        for (size_t c = 0; op->gated && c < size; c++) output[c] *= kq_sigmoid(query[size + c]);
    }
}

void kq_ref_attention(const kq_op *op, const kq_batch *batch, void *workspace) {
    for (const kq_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        uint8_t *cache = (uint8_t *)op->memory + run->slot * op->memory_stride;
        for (int i = 0; i < run->count; i++)
            for (int kv_head = 0; kv_head < op->attention.kv_heads; kv_head++)
                run_kv_head(&op->attention, cache, (size_t)run->first + i, run->position + i, kv_head, workspace);
    }
}
