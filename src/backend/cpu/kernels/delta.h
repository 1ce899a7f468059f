/* Gated DeltaNet. An item is one value head of one run, from the convolution to the gated norm, so the op has no
 * barrier inside. For that each value head keeps its own history of its query and key.
 *
 * Lanes run over value channels. The state is [strip of values][key channel, in the order of the dots' chains][value],
 * and one pass over a strip updates it for a token, and takes its dots with that token's query and the next one's key.
 */
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/delta_math.h"

enum {
    STRIP_VECTORS = KQ_MIN(KQ_DELTA_STRIP / LANES, 4),
    STRIP_VALUES = STRIP_VECTORS * LANES,
    DELTA_TOKENS = 16, /* that a strip takes while it is in the first-level cache */
    HISTORY = KQ_CONV_TAPS - 1,
    DELTA_ROW = KQ_MAX_DELTA_HEAD_SIZE + LINE / sizeof(float),
};

typedef enum { DELTA_QUERY, DELTA_KEY, DELTA_VALUE, DELTA_STREAMS } delta_stream;

enum { DELTA_ALPHA = DELTA_STREAMS, DELTA_BETA, DELTA_INPUTS };

/* A head's share of an input: in the batch, or in the journal. */
typedef struct {
    float *first;
    size_t stride;
} delta_input;

typedef kq_float_lane strip_row[STRIP_VECTORS];

typedef struct {
    _Alignas(LINE) float taps[DELTA_STREAMS][KQ_CONV_TAPS][DELTA_ROW];
    float mixed[DELTA_STREAMS][DELTA_TOKENS + 1][DELTA_ROW]; /* the outputs replace the values */
    float fold[DELTA_TOKENS + 1];                            /* a gain to fold into the state first, or 1 */
    float gain[DELTA_TOKENS], rate[DELTA_TOKENS];
    _Alignas(
        LINE) float copy[(DELTA_STREAMS * HISTORY + KQ_MAX_DELTA_HEAD_SIZE) * DELTA_ROW]; /* for tentative tokens */
} delta_scratch;

_Static_assert(sizeof(delta_scratch) <= KQ_SCRATCH_BYTES, "scratch is too small");
_Static_assert((int)KQ_JOURNAL_TOKENS <= DELTA_TOKENS, "a journal is replayed in one go");

typedef struct {
    const kq_delta_op *op;
    size_t index, size, padded;
    size_t channel[DELTA_STREAMS]; /* the first in a row of qkv */
    delta_scratch *scratch;
    delta_input inputs[DELTA_INPUTS];
    float *gain, *history; /* [stream][age][padded] */
    int32_t *position;     /* of the token that the state takes next */
    strip_row *state;
} delta_head;

KQ_INLINE float *input_at(const delta_head *head, size_t input, size_t token) {
    return head->inputs[input].first + token * head->inputs[input].stride;
}

static void transpose_taps(const delta_head *head, delta_stream stream) {
    const float *filter = (const float *)head->op->filter->data + head->channel[stream] * KQ_CONV_TAPS;
    for (size_t c = 0; c < head->size; c += LANES) {
        kq_lane in[KQ_CONV_TAPS];
        UNROLLED (i, KQ_CONV_TAPS) {
            const size_t at = c * KQ_CONV_TAPS + i * LANES, end = head->size * KQ_CONV_TAPS;
            in[i] = at < end ? kq_lane_bits(load_some(filter + at, end - at)) : kq_lane_of(0);
        }
        float(*taps)[DELTA_ROW] = head->scratch->taps[stream];
        store(taps[0] + c, evens(evens(in[0], in[1]), evens(in[2], in[3])));
        store(taps[1] + c, evens(odds(in[0], in[1]), odds(in[2], in[3])));
        store(taps[2] + c, odds(evens(in[0], in[1]), evens(in[2], in[3])));
        store(taps[3] + c, odds(odds(in[0], in[1]), odds(in[2], in[3])));
    }
}

static void convolve(const delta_head *head, delta_stream stream, size_t token, size_t tokens) {
    const size_t size = head->size, stride = head->inputs[stream].stride;
    const float *source = input_at(head, stream, token);
    float(*mixed)[DELTA_ROW] = head->scratch->mixed[stream];
    float *history = head->history + (size_t)stream * HISTORY * head->padded;
    for (size_t c = 0; c < size; c += LANES) {
        kq_float_lane taps[KQ_CONV_TAPS], input[KQ_CONV_TAPS];
        UNROLLED (i, KQ_CONV_TAPS) taps[i] = load_floats(head->scratch->taps[stream][i] + c);
        UNROLLED (i, HISTORY) input[i] = load_floats(history + i * head->padded + c);
        for (size_t t = 0; t < tokens; t++) {
            input[HISTORY] = load_some(source + t * stride + c, size - c);
            store_floats(mixed[t] + c, kq_convolve(input, taps));
            UNROLLED (i, HISTORY) input[i] = input[i + 1];
        }
        UNROLLED (i, HISTORY) store_floats(history + i * head->padded + c, input[i]);
    }
    if (stream == DELTA_VALUE) {
        for (size_t t = 0; size < head->padded && t < tokens; t++)
            memset(mixed[t] + size, 0, (head->padded - size) * sizeof(float));
        return;
    }
    float factors[DELTA_TOKENS];
    for (size_t t = 0; t < tokens; t++) factors[t] = kq_l2_factor(sum_of_squares(mixed[t], size), head->op->epsilon);
    for (size_t t = 0; t < tokens; t++)
        for (size_t c = 0; c < size; c += LANES) store_floats(mixed[t] + c, load_floats(mixed[t] + c) * factors[t]);
}

static void find_gains(const delta_head *head, size_t token, size_t tokens) {
    const kq_delta_op *op = head->op;
    delta_scratch *s = head->scratch;
    float decays[DELTA_TOKENS] = {0}, betas[DELTA_TOKENS] = {0}, gain = *head->gain;
    for (size_t t = 0; t < tokens; t++) {
        decays[t] = *input_at(head, DELTA_ALPHA, token + t);
        betas[t] = *input_at(head, DELTA_BETA, token + t);
    }
    const kq_float_lane bias = broadcast_float((const float *)op->alpha_bias->data + head->index);
    const kq_float_lane rate = broadcast_float((const float *)op->decay_rate->data + head->index);
    for (size_t t = 0; t < tokens; t += LANES) {
        store_floats(decays + t, kq_decay(load_floats(decays + t), bias, rate));
        store_floats(betas + t, kq_sigmoid(load_floats(betas + t)));
    }
    for (size_t t = 0; t < tokens; t++) {
        gain *= decays[t];
        s->fold[t] = gain < KQ_LEAST_GAIN ? gain : 1;
        if (gain < KQ_LEAST_GAIN) gain = 1;
        s->gain[t] = gain;
        s->rate[t] = betas[t] / gain;
    }
    *head->gain = gain;
}

/* What a pass over a strip does to each element, in this order. */
typedef struct {
    const float *key, *query; /* if `updates` */
    const float *next_key;    /* if `recalls` */
    float fold;               /* if `folds` */
    strip_row step, output, recalled;
} strip_pass;

KQ_INLINE void add_chains(strip_row chains[KQ_DELTA_CHAINS], strip_row sum) {
    UNROLLED (v, STRIP_VECTORS)
        sum[v] = ((chains[0][v] + chains[1][v]) + (chains[2][v] + chains[3][v])) +
                 ((chains[4][v] + chains[5][v]) + (chains[6][v] + chains[7][v]));
}

KQ_INLINE void pass_strip(bool updates, bool folds, bool recalls, strip_row *row, size_t size, strip_pass *pass) {
    strip_row outputs[KQ_DELTA_CHAINS], recollections[KQ_DELTA_CHAINS];
    const float *key = pass->key, *query = pass->query, *next_key = pass->next_key, fold = pass->fold;
    strip_row step;
    UNROLLED (v, STRIP_VECTORS) step[v] = updates ? pass->step[v] : KQ_SPLAT(0);
    KQ_NO_UNROLL
    for (size_t chain = 0; chain < KQ_DELTA_CHAINS; chain++) {
        strip_row output, recalled;
        UNROLLED (v, STRIP_VECTORS) output[v] = recalled[v] = KQ_SPLAT(0);
        for (size_t c = chain * KQ_DELTA_RUN; c < size;
             c += (size_t)KQ_DELTA_CHAINS * KQ_DELTA_RUN, row += KQ_DELTA_RUN)
            UNROLLED (i, KQ_DELTA_RUN) {
                const kq_float_lane k = updates ? broadcast_float(key + c + i) : KQ_SPLAT(0);
                const kq_float_lane q = updates ? broadcast_float(query + c + i) : k;
                const kq_float_lane next = recalls ? broadcast_float(next_key + c + i) : k;
                UNROLLED (v, STRIP_VECTORS) {
                    kq_float_lane element = row[i][v];
                    if (!updates) fetch_near(&row[i][v], FETCH_DISTANCE);
                    if (updates) element = kq_fma(step[v], k, element), output[v] = kq_fma(element, q, output[v]);
                    if (folds) element = kq_fold_gain(element, fold);
                    if (recalls) recalled[v] = kq_fma(element, next, recalled[v]);
                    if (updates || folds) row[i][v] = element;
                }
            }
        UNROLLED (v, STRIP_VECTORS) outputs[chain][v] = output[v], recollections[chain][v] = recalled[v];
    }
    if (updates) add_chains(outputs, pass->output);
    if (recalls) add_chains(recollections, pass->recalled);
}

/* A strip's share of what this token's ending and the next tokens' convolution will touch. */
KQ_INLINE void fetch_strip(const delta_head *head, size_t first_value, size_t token) {
    const kq_delta_op *op = head->op;
    UNROLLED (line, STRIP_VALUES * sizeof(float) / LINE) {
        const size_t at = first_value * sizeof(float) + line * LINE;
        UNROLLED (stream, DELTA_STREAMS) fetch_far(kq_row(op->qkv, token + DELTA_TOKENS) + head->channel[stream], at);
        fetch_far(kq_row(op->gate, token) + head->index * head->size, at);
        fetch_far(kq_row(op->output, token) + head->index * head->size, at);
    }
}

static void step_strip(const delta_head *head, size_t first_value, size_t token, size_t tokens) {
    delta_scratch *s = head->scratch;
    const size_t size = head->size;
    const float scale = 1.0f / kq_scalar_sqrt((float)size);
    strip_row *state = head->state + first_value / STRIP_VALUES * size;
    strip_pass pass = {.next_key = s->mixed[DELTA_KEY][0], .fold = s->fold[0]};
    if (pass.fold < 1) pass_strip(false, true, true, state, size, &pass);
    else pass_strip(false, false, true, state, size, &pass);
    for (size_t t = 0; t < tokens; t++) {
        float *values = s->mixed[DELTA_VALUE][t] + first_value;
        UNROLLED (v, STRIP_VECTORS)
            pass.step[v] = kq_delta_step(load_floats(values + v * LANES), pass.recalled[v], s->gain[t], s->rate[t]);
        pass.key = pass.next_key, pass.query = s->mixed[DELTA_QUERY][t];
        pass.next_key = s->mixed[DELTA_KEY][t + 1], pass.fold = s->fold[t + 1];
        if (t + 1 == tokens) pass_strip(true, false, false, state, size, &pass);
        else if (pass.fold < 1) pass_strip(true, true, true, state, size, &pass);
        else pass_strip(true, false, true, state, size, &pass);
        UNROLLED (v, STRIP_VECTORS) store_floats(values + v * LANES, pass.output[v] * (s->gain[t] * scale));
        fetch_strip(head, first_value, token + t);
    }
}

static void store_gated(const delta_head *head, size_t token, size_t tokens) {
    const kq_delta_op *op = head->op;
    const size_t size = head->size;
    for (size_t t = 0; t < tokens; t++) rms_norm(head->scratch->mixed[DELTA_VALUE][t], size, op->norm, op->epsilon);
    for (size_t t = 0; t < tokens; t++) {
        const float *gate = kq_row(op->gate, token + t) + head->index * size, *x = head->scratch->mixed[DELTA_VALUE][t];
        float *output = kq_row(op->output, token + t) + head->index * size;
        for (size_t c = 0; c < size; c += LANES)
            store_some(output + c, size - c, load_floats(x + c) * kq_silu(load_some(gate + c, size - c)));
    }
}

static void place_head(delta_head *head, float *memory) {
    head->gain = memory;
    head->position = (int32_t *)(memory + 1);
    head->history = memory + LINE / sizeof(float);
    head->state = (strip_row *)(head->history + head->padded * DELTA_STREAMS * HISTORY);
}

static void advance(const delta_head *head, size_t token, size_t tokens) {
    for (delta_stream stream = 0; stream < DELTA_STREAMS; stream++) convolve(head, stream, token, tokens);
    find_gains(head, token, tokens);
    for (size_t value = 0; value < head->size; value += STRIP_VALUES) step_strip(head, value, token, tokens);
}

static void step_tokens(const delta_head *head, size_t first, size_t end) {
    for (size_t token = first; token < end; token += DELTA_TOKENS) {
        const size_t tokens = KQ_MIN(DELTA_TOKENS, end - token);
        advance(head, token, tokens);
        store_gated(head, token, tokens);
    }
}

static delta_input columns_from(const kq_value *value, size_t first) {
    return (delta_input){kq_row(value, 0) + first, value->stride};
}

static void read_from_batch(delta_head *head) {
    for (size_t i = 0; i < DELTA_STREAMS; i++) head->inputs[i] = columns_from(head->op->qkv, head->channel[i]);
    head->inputs[DELTA_ALPHA] = columns_from(head->op->alpha, head->index);
    head->inputs[DELTA_BETA] = columns_from(head->op->beta, head->index);
}

static void read_from_journal(delta_head *head) {
    const kq_value rows = {.stride = kq_journal_row_floats(head->op),
                           .data = head->gain + kq_delta_head_floats(head->op)};
    for (size_t i = 0; i < DELTA_STREAMS; i++) head->inputs[i] = columns_from(&rows, i * head->padded);
    head->inputs[DELTA_ALPHA] = columns_from(&rows, DELTA_STREAMS * head->padded);
    head->inputs[DELTA_BETA] = columns_from(&rows, DELTA_STREAMS * head->padded + 1);
}

/* The state takes the last run's tentative tokens that this run starts after, and this run's replace them. */
static void keep_journal(const delta_head *head, kq_run run) {
    delta_head journal = *head;
    read_from_journal(&journal);
    const int64_t accepted = KQ_MIN((int64_t)run.position - *head->position, KQ_JOURNAL_TOKENS);
    if (accepted > 0) advance(&journal, 0, (size_t)accepted);

    const int kept = run.count - run.tentative;
    *head->position = run.position + kept;
    for (int t = 0; t < KQ_MIN(run.tentative, KQ_JOURNAL_TOKENS); t++)
        for (size_t i = 0; i < DELTA_INPUTS; i++)
            memcpy(input_at(&journal, i, (size_t)t), input_at(head, i, (size_t)run.first + kept + t),
                   (i < DELTA_STREAMS ? head->size : 1) * sizeof(float));
}

static void delta(const void *argument, int item, void *scratch) {
    const kq_op_job *job = argument;
    const kq_delta_op *op = &job->op->delta;
    const kq_run run = job->batch->runs[item / op->value_heads];
    const size_t index = (size_t)(item % op->value_heads), size = (size_t)op->head_size, keys = (size_t)op->key_heads;
    const size_t bytes = kq_delta_head_floats(op) * sizeof(float), key = index % keys;
    delta_head head = {op,
                       index,
                       size,
                       KQ_ROUND_UP(size, KQ_DELTA_STRIP),
                       {key * size, (keys + key) * size, (2 * keys + index) * size},
                       scratch};
    float *memory = (float *)((uint8_t *)job->op->memory + run.slot * job->op->memory_stride);
    place_head(&head, memory + index * kq_delta_head_stride(op));
    read_from_batch(&head);
    if (run.position == 0) {
        memset(head.gain, 0, bytes);
        *head.gain = 1;
    }
    for (delta_stream stream = 0; stream < DELTA_STREAMS; stream++) transpose_taps(&head, stream);
    if (op->journals) keep_journal(&head, run);
    const size_t end = (size_t)run.first + run.count, kept = end - run.tentative;
    step_tokens(&head, (size_t)run.first, kept);
    if (kept == end) return;
    place_head(&head, memcpy(head.scratch->copy, head.gain, bytes));
    step_tokens(&head, kept, end);
}
