/* Gated DeltaNet, token by token. */
#include <string.h>

#include "backend/delta_math.h"
#include "backend/ref/ref.h"

/* A slot holds the last inputs of each channel, oldest first, then each value head's gain and S[value][key]. */
static size_t channels(const kq_delta_op *op) { return (size_t)op->head_size * (2 * op->key_heads + op->value_heads); }
static size_t head_floats(const kq_delta_op *op) { return 1 + (size_t)op->head_size * op->head_size; }

size_t kq_ref_delta_memory(const kq_delta_op *op) {
    return (channels(op) * KQ_CONV_TAPS + op->value_heads * head_floats(op)) * sizeof(float);
}

size_t kq_ref_delta_workspace(const kq_delta_op *op) { return channels(op) * sizeof(float) + kq_ref_delta_memory(op); }

static void convolve(const kq_delta_op *op, const float *input, float *history, float *mixed) {
    for (size_t c = 0; c < channels(op); c++, history += KQ_CONV_TAPS) {
        memmove(history, history + 1, (KQ_CONV_TAPS - 1) * sizeof *history);
        history[KQ_CONV_TAPS - 1] = input[c];
        mixed[c] = kq_convolve(history, (const float *)op->filter->data + c * KQ_CONV_TAPS);
    }
    for (int head = 0; head < 2 * op->key_heads; head++, mixed += op->head_size) {
        const float factor = kq_l2_factor(kq_ref_sum_of_squares(mixed, op->head_size), op->epsilon);
        for (int c = 0; c < op->head_size; c++) mixed[c] *= factor;
    }
}

static float dot(const float *row, const float *x, int size) {
    float chains[KQ_DELTA_CHAINS] = {0};
    for (int c = 0; c < size; c++) {
        float *chain = chains + c / KQ_DELTA_RUN % KQ_DELTA_CHAINS;
        *chain = kq_fma(row[c], x[c], *chain);
    }
    return kq_ref_tree_sum(chains, KQ_DELTA_CHAINS);
}

static void step_head(const kq_delta_op *op, size_t token, size_t head, const float *mixed, float *gain) {
    const size_t size = (size_t)op->head_size, key_heads = (size_t)op->key_heads;
    const float *query = mixed + head % key_heads * size, *key = query + key_heads * size;
    const float *value = mixed + (2 * key_heads + head) * size, *gate = kq_ref_row(op->gate, token) + head * size;
    float *state = gain + 1, *output = kq_ref_row(op->output, token) + head * size;

    *gain *= kq_decay(kq_ref_row(op->alpha, token)[head], ((const float *)op->alpha_bias->data)[head],
                      ((const float *)op->decay_rate->data)[head]);
    if (*gain < KQ_LEAST_GAIN) {
        for (size_t i = 0; i < size * size; i++) state[i] = kq_fold_gain(state[i], *gain);
        *gain = 1;
    }
    const float rate = kq_sigmoid(kq_ref_row(op->beta, token)[head]) / *gain;
    const float output_gain = *gain * (1.0f / kq_scalar_sqrt((float)size));
    for (size_t v = 0; v < size; v++) {
        float *row = state + v * size;
        const float step = kq_delta_step(value[v], dot(row, key, op->head_size), *gain, rate);
        for (size_t c = 0; c < size; c++) row[c] = kq_fma(step, key[c], row[c]);
        output[v] = dot(row, query, op->head_size) * output_gain;
    }
    kq_ref_rms_norm(output, op->head_size, op->norm, op->epsilon);
    for (size_t v = 0; v < size; v++) output[v] *= kq_silu(gate[v]);
}

void kq_ref_delta(const kq_op *whole, const kq_batch *batch, void *workspace) {
    const kq_delta_op *op = &whole->delta;
    for (const kq_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        float *history = (float *)((uint8_t *)whole->memory + run->slot * whole->memory_stride);
        float *heads = history + channels(op) * KQ_CONV_TAPS;
        if (run->position == 0) {
            memset(history, 0, kq_ref_delta_memory(op));
            for (int head = 0; head < op->value_heads; head++) heads[head * head_floats(op)] = 1;
        }
        for (int token = run->first; token < run->first + run->count; token++) {
            if (token == run->first + run->count - run->tentative) { /* go on in a copy */
                history = memcpy((float *)workspace + channels(op), history, kq_ref_delta_memory(op));
                heads = history + channels(op) * KQ_CONV_TAPS;
            }
            convolve(op, kq_ref_row(op->qkv, (size_t)token), history, workspace);
            for (int head = 0; head < op->value_heads; head++)
                step_head(op, (size_t)token, (size_t)head, workspace, heads + head * head_floats(op));
        }
    }
}
