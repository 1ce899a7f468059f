/* Gated DeltaNet. All work on the state is the vector unit's, whose multiply-add is not quite fused, so the results are
 * close to the reference's and not equal to them. The convolution and the gates are the core's, and exact. */
#include "backend/tt/firmware/firmware.h"

enum { MOST = KQ_MAX_DELTA_HEAD_SIZE };

typedef struct {
    _Alignas(KQ_TT_GAIN_BYTES) float gain;
    _Alignas(KQ_TT_GAIN_BYTES) float planes[MOST / KQ_TT_BAND * MOST][KQ_TT_BAND];
} head_state;

typedef struct {
    head_state state;
    float history[MOST][KQ_CONV_TAPS], filter[MOST][KQ_CONV_TAPS];
    float key[MOST], query[MOST], value[MOST], gate[MOST], output[MOST];
    float steps[KQ_TT_BAND], sums[KQ_TT_TOKENS][KQ_TT_BAND];
} buffers;

#define OWN IN_ARENA(buffers)

static int head_count(const kq_tt_delta *op) { return 2 * op->key_heads + op->value_heads; }

static bool is_last_remembered(kq_run run, int token) { return token == run.first + run.count - run.tentative - 1; }

/* A head of queries, keys or values, over a whole run. */
static void convolve_head(const kq_tt_delta *op, kq_run run, int head) {
    const int size = op->head_size;
    const size_t bytes = size * sizeof *OWN->history;
    const kq_tt_address history = element_at(op->memory, run.slot, 0) + (uint64_t)head * bytes;
    load(OWN->filter, op->filter + (uint64_t)head * bytes, bytes);
    if (run.position) load(OWN->history, history, bytes);
    else memset(OWN->history, 0, bytes);
    for (int token = run.first; token < run.first + run.count; token++) {
        float *x = OWN->value;
        load(x, element_at(op->qkv, token, head * size), size * sizeof *x);
        for (int c = 0; c < size; c++) {
            float *taps = OWN->history[c];
            KQ_UNROLL
            for (int i = 0; i < KQ_CONV_TAPS; i++) taps[i] = i + 1 < KQ_CONV_TAPS ? taps[i + 1] : x[c];
            x[c] = kq_convolve(taps, OWN->filter[c]);
        }
        if (head < 2 * op->key_heads) {
            const float factor = kq_l2_factor(sum_of_squares(x, size), op->epsilon);
            for (int c = 0; c < size; c++) x[c] *= factor;
        }
        store(element_at(op->mixed, token, head * size), x, size * sizeof *x);
        if (is_last_remembered(run, token)) store(history, OWN->history, bytes);
    }
}

/* Runs `recall` or `update` over a band of the state, and returns its sums. */
static const float *sweep(kq_tt_routine routine, int band, int channels) {
    call(MAILBOX->routines.clear, NULL, NULL, 0);
    for (int first = 0; first < channels; first += KQ_TT_CHUNK)
        call(routine, OWN->key + first, OWN->state.planes[band * channels + first], (uintptr_t)OWN->steps);
    call(MAILBOX->routines.collect, NULL, OWN->sums, 0);
    return OWN->sums[0];
}

static void advance(const kq_tt_delta *op, int token, int head) {
    const int size = op->head_size, channels = KQ_ROUND_UP(size, KQ_TT_CHUNK), bands = KQ_DIVIDE_UP(size, KQ_TT_BAND);
    const size_t bytes = size * sizeof(float);
    load(OWN->query, element_at(op->mixed, token, head % op->key_heads * size), bytes);
    load(OWN->key, element_at(op->mixed, token, (op->key_heads + head % op->key_heads) * size), bytes);
    load(OWN->value, element_at(op->mixed, token, (2 * op->key_heads + head) * size), bytes);
    load(OWN->gate, element_at(op->gate, token, head * size), bytes);

    float *gain = &OWN->state.gain;
    *gain *= kq_decay(load_float(element_at(op->alpha, token, head)),
                      load_float(op->alpha_bias + (uint64_t)head * sizeof(float)),
                      load_float(op->decay_rate + (uint64_t)head * sizeof(float)));
    if (*gain < KQ_LEAST_GAIN) {
        for (int first = 0; first < bands * channels; first += KQ_TT_CHUNK)
            call(MAILBOX->routines.fold, gain, OWN->state.planes[first], 0);
        *gain = 1;
    }
    const float rate = kq_sigmoid(load_float(element_at(op->beta, token, head))) / *gain;
    const float output_gain = *gain * (1.0f / kq_scalar_sqrt((float)size));
    for (int band = 0; band < bands; band++) {
        const int first = band * KQ_TT_BAND, count = KQ_MIN(KQ_TT_BAND, size - first);
        const float *sums = sweep(MAILBOX->routines.recall, band, channels);
        for (int v = 0; v < KQ_TT_BAND; v++)
            OWN->steps[v] = v < count ? kq_delta_step(OWN->value[first + v], sums[v], *gain, rate) : 0;
        sums = sweep(MAILBOX->routines.update, band, channels);
        for (int v = 0; v < count; v++) OWN->output[first + v] = sums[v] * output_gain;
    }
    rms_norm(OWN->output, size, op->norm, op->epsilon);
    for (int v = 0; v < size; v++) OWN->output[v] *= kq_silu(OWN->gate[v]);
    store(element_at(op->output, token, head * size), OWN->output, bytes);
}

static void run_value_head(const kq_tt_delta *op, kq_run run, int head) {
    const uint32_t bytes = kq_tt_head_state_bytes(op->head_size);
    const kq_tt_address state = element_at(op->memory, run.slot, 0) +
                                kq_tt_history_bytes(head_count(op), op->head_size) + (uint64_t)head * bytes;
    for (int c = op->head_size; c % KQ_TT_CHUNK; c++) OWN->key[c] = OWN->query[c] = 0;
    if (run.position) {
        load(&OWN->state, state, bytes);
    } else {
        memset(&OWN->state, 0, bytes);
        OWN->state.gain = 1;
    }
    for (int token = run.first; token < run.first + run.count; token++) {
        advance(op, token, head);
        if (is_last_remembered(run, token)) store(state, &OWN->state, bytes);
    }
}

void run_delta(const kq_tt_delta *op) {
    FOR_JOBS(job, step.run_count * head_count(op))
        convolve_head(op, batch_entry(job / head_count(op)).run, job % head_count(op));
    barrier();
    FOR_JOBS(job, step.run_count * op->value_heads)
        run_value_head(op, batch_entry(job / op->value_heads).run, job % op->value_heads);
}
