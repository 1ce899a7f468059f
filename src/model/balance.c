/* Chooses attention's balance from the weights.
 *
 * A score's rounding error grows with |q| |k|, the product of the two vectors' lengths. Multiplying a query channel by
 * b and dividing the key's by b leaves the score alone, and that product is least where b^4 is the ratio of the key's
 * mean square to the query's. Those are estimated here as if the layer's input, before its norm weights, were white. */
#include "model/balance.h"

#include <math.h>
#include <stdlib.h>

#include "base/compiler.h"
#include "base/error.h"

/* A fourth root forgives a rough estimate, so each row is judged by one stretch of its columns. */
enum { SAMPLE_COLUMNS = KQ_WIDE_BLOCK, MAX_EXPONENT = 20 };

/* No channel counts as weaker than this share of the mean, so a dead one gets no extreme factor. */
#define LEAST_SHARE 0x1p-24

/* RoPE mixes a fast pair evenly, but a slow one hardly at all until deep in a context. An f16 cache gains from that, so
 * the slower half counts as turned by an eighth of a radian, which stays near the best choice at any depth. */
#define SLOW_PAIR_SHARE 0x1p-6

typedef struct {
    int first, count;
    double gain; /* from a sum over the sample to one over the row */
} column_sample;

static double sum_of_squares(const float *x, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)x[i] * x[i];
    return sum;
}

/* The stretch that the input's norm weights favour most. */
static column_sample choose_sample(const kq_balance_source *source) {
    column_sample sample = {.count = KQ_MIN(source->columns, SAMPLE_COLUMNS)};
    double most = 0;
    for (int first = 0; first + sample.count <= source->columns; first += sample.count) {
        const double energy = sum_of_squares(source->input_norm + first, sample.count);
        if (energy > most) {
            most = energy;
            sample.first = first;
        }
    }
    sample.gain = most > 0 ? sum_of_squares(source->input_norm, source->columns) / most : 0;
    return sample;
}

static double row_power(const kq_balance_source *source, const kq_projection *projection, column_sample sample,
                        size_t row) {
    const kq_format *format = projection->format;
    const size_t offset = row * kq_row_bytes(format, source->columns) + kq_row_bytes(format, sample.first);
    float weights[SAMPLE_COLUMNS];
    kq_decode_row(format, (const uint8_t *)projection->blocks + offset, sample.count, weights);
    for (int i = 0; i < sample.count; i++) weights[i] *= source->input_norm[sample.first + i];
    const double bias = projection->bias ? projection->bias[row] : 0;
    return sum_of_squares(weights, sample.count) * sample.gain + bias * bias;
}

static double mean(const double *x, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += x[i];
    return sum / count;
}

/* How much of a channel's power RoPE hands to its partner. A byte cache has no precision to spare for a pair that turns
 * further than was assumed, so there each pair counts as turned as far as the context's end takes it. */
static double turned_share(const kq_balance_source *source, int pair) {
    if (!source->rope_steps) return 2 * pair < source->rope_pairs ? 0.5 : SLOW_PAIR_SHARE;
    const double radians = source->rope_steps[pair] * (2 * M_PI * 0x1p-32) * source->context;
    return KQ_MIN(KQ_MAX(radians * radians, SLOW_PAIR_SHARE), 0.5);
}

/* Each channel's mean square where it meets the other side, averaged over the heads that go with one key head. */
static void estimate_power(const kq_balance_source *source, const kq_projection *projection, column_sample sample,
                           int key_head, double *power, double *head_power) {
    const int size = source->head_size, shared = projection->heads / source->key.heads;
    for (int c = 0; c < size; c++) power[c] = 0;
    for (int head = key_head * shared; head < (key_head + 1) * shared; head++) {
        for (int c = 0; c < size; c++)
            head_power[c] = row_power(source, projection, sample, (size_t)head * projection->row_step + c);
        const double head_mean = mean(head_power, size);
        for (int c = 0; c < size; c++) {
            const float *norm = projection->head_norm;
            if (norm && head_mean > 0) head_power[c] = head_power[c] / head_mean * norm[c] * norm[c];
            power[c] += head_power[c] / shared;
        }
    }

    /* RoPE turns each channel of a pair into the other. */
    for (int pair = 0; pair < source->rope_pairs; pair++) {
        const int at = source->rope_adjacent ? 2 * pair : pair;
        const int partner = at + (source->rope_adjacent ? 1 : source->rope_pairs);
        const double share = turned_share(source, pair);
        const double own = power[at], other = power[partner];
        power[at] = own * (1 - share) + other * share;
        power[partner] = other * (1 - share) + own * share;
    }
    const double least = mean(power, size) * LEAST_SHARE;
    for (int c = 0; c < size; c++) power[c] += least;
}

/* The power of two nearest the fourth root of key / query. It is 1 if either is NaN, or both are 0. */
static float balance_of(double query, double key) {
    float balance = 1;
    for (int i = 0; i < MAX_EXPONENT && key > 4 * query; i++, key /= 16) balance *= 2;
    for (int i = 0; i < MAX_EXPONENT && query > 4 * key; i++, query /= 16) balance /= 2;
    return balance;
}

kq_status kq_attention_balance(const kq_balance_source *source, float *balance) {
    const size_t size = source->head_size;
    double *query = calloc(3 * size, sizeof *query);
    if (!query) return kq_out_of_memory();
    double *key = query + size, *scratch = key + size;

    const column_sample sample = choose_sample(source);
    for (int head = 0; head < source->key.heads; head++) {
        estimate_power(source, &source->query, sample, head, query, scratch);
        estimate_power(source, &source->key, sample, head, key, scratch);
        for (size_t c = 0; c < size; c++) balance[head * size + c] = balance_of(query[c], key[c]);
    }
    free(query);
    return KQ_OK;
}
