/* Picks a token: penalties, top-k, top-p, min-p, temperature, then one draw. Probabilities are integers made with
 * kq_exp, so their sums are exact and the pick is the same on every machine. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/exact.h"
#include "base/random.h"
#include "text/sampling.h"

/* The weight of the likeliest token. Weights of MAX_VOCABULARY tokens add up to less than 2^63. */
#define FULL_WEIGHT 0x1p40f
enum { MAX_VOCABULARY = 1 << 22, SCAN_BLOCK = 64, MIN_SPARE_CANDIDATES = 192 };

typedef struct {
    uint32_t key; /* lower for a higher logit */
    kq_token token;
} candidate;

struct kq_sampler {
    kq_sampling settings;
    size_t vocabulary, keep, room;
    candidate *candidates, *spare; /* [room] */
    uint64_t *sums;                /* [keep]: running totals of the candidates' weights */
    float *penalized;              /* [vocabulary], with penalties only */
    uint32_t *occurrences;         /* the same; all zero between calls */
};

kq_status kq_sampler_create(const kq_sampling *sampling, int vocabulary, kq_sampler **sampler) {
    *sampler = NULL;
    KQ_TRY(kq_sampling_check(sampling));
    if (vocabulary < 1 || vocabulary > MAX_VOCABULARY)
        return kq_fail(KQ_ERROR_ARGUMENT, "a sampler takes 1 to %d tokens, not %d", MAX_VOCABULARY, vocabulary);
    kq_sampler *made = calloc(1, sizeof *made);
    if (!made) return kq_out_of_memory();

    const int top_k = kq_sampling_keeps_one(sampling) ? 1 : sampling->top_k;
    made->settings = *sampling;
    made->vocabulary = vocabulary;
    made->keep = top_k ? KQ_MIN(top_k, vocabulary) : vocabulary;
    made->room = KQ_MIN(2 * made->keep + MIN_SPARE_CANDIDATES, made->vocabulary + 1);
    made->candidates = calloc(made->room, sizeof *made->candidates);
    made->spare = calloc(made->room, sizeof *made->spare);
    made->sums = calloc(made->keep, sizeof *made->sums);
    bool allocated = made->candidates && made->spare && made->sums;
    if (kq_sampling_has_penalties(sampling)) {
        made->penalized = calloc(vocabulary, sizeof *made->penalized);
        made->occurrences = calloc(vocabulary, sizeof *made->occurrences);
        allocated = allocated && made->penalized && made->occurrences;
    }
    if (!allocated) {
        kq_sampler_free(made);
        return kq_out_of_memory();
    }
    *sampler = made;
    return KQ_OK;
}

void kq_sampler_free(kq_sampler *sampler) {
    if (!sampler) return;
    free(sampler->candidates);
    free(sampler->spare);
    free(sampler->sums);
    free(sampler->penalized);
    free(sampler->occurrences);
    free(sampler);
}

static const float *penalize(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length) {
    const kq_sampling *settings = &sampler->settings;
    const size_t window = settings->penalty_window < 0 ? length : KQ_MIN(length, (size_t)settings->penalty_window);
    const float repeat = settings->repeat_penalty != 0 ? settings->repeat_penalty : 1;
    memcpy(sampler->penalized, logits, sampler->vocabulary * sizeof *logits);

    for (size_t i = length - window; i < length; i++)
        if ((size_t)history[i] < sampler->vocabulary) sampler->occurrences[history[i]]++;
    for (size_t i = length - window; i < length; i++) {
        const size_t token = (size_t)history[i];
        if (token >= sampler->vocabulary || !sampler->occurrences[token]) continue;
        const float logit = logits[token] > 0 ? logits[token] / repeat : logits[token] * repeat;
        const float cost = (float)sampler->occurrences[token] * settings->frequency_penalty;
        sampler->penalized[token] = logit - (cost + settings->presence_penalty);
        sampler->occurrences[token] = 0;
    }
    return sampler->penalized;
}

/* A stable radix sort, so that the lower token wins a tie. Returns how many candidates to keep. */
static size_t sort_candidates(kq_sampler *sampler, size_t count) {
    for (int shift = 0; shift < 32; shift += 8) {
        candidate *from = sampler->candidates, *to = sampler->spare;
        uint32_t starts[257] = {0};
        for (size_t i = 0; i < count; i++) starts[(from[i].key >> shift & 255) + 1]++;
        for (int digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++) to[starts[from[i].key >> shift & 255]++] = from[i];
        sampler->candidates = to;
        sampler->spare = from;
    }
    return KQ_MIN(count, sampler->keep);
}

static bool any_above(const float *block, float bar) {
    typedef float four_floats __attribute__((vector_size(16), aligned(4), may_alias));
    int32_t __attribute__((vector_size(16))) any = {0};
    KQ_UNROLL
    for (int i = 0; i < SCAN_BLOCK / 4; i++) any |= ((const four_floats *)block)[i] > bar;
    return any[0] | any[1] | any[2] | any[3];
}

/* Sorts the best tokens into sampler->candidates. Each time they fill up, the worst one kept sets the bar for the rest,
 * so most blocks are passed over. A NaN or minus infinity never clears the bar. */
static size_t select_candidates(kq_sampler *sampler, const float *logits) {
    float bar = -kq_float_of(KQ_INFINITY_BITS);
    size_t count = 0;
    for (size_t first = 0; first < sampler->vocabulary; first += SCAN_BLOCK) {
        const size_t end = KQ_MIN(first + SCAN_BLOCK, sampler->vocabulary);
        if (end - first == SCAN_BLOCK && !any_above(logits + first, bar)) continue;
        for (size_t token = first; token < end; token++) {
            if (!(logits[token] > bar)) continue;
            sampler->candidates[count++] = (candidate){~kq_order_key(logits[token]), (kq_token)token};
            if (count < sampler->room) continue;
            count = sort_candidates(sampler, count);
            bar = logits[sampler->candidates[count - 1].token];
        }
    }
    return sort_candidates(sampler, count);
}

/* Fills sampler->sums, and returns how many of the candidates weigh anything. The first always does. */
static size_t weigh(kq_sampler *sampler, const float *logits, size_t count, float temperature) {
    const float best = logits[sampler->candidates[0].token];
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        const float logit = logits[sampler->candidates[i].token];
        const int64_t weight = (int64_t)((logit == best ? 1 : kq_exp((logit - best) / temperature)) * FULL_WEIGHT);
        if (!weight) return i;
        sampler->sums[i] = total += weight;
    }
    return count;
}

/* Applies top-p and min-p, which both look at the probabilities before temperature. */
static size_t cut_tail(kq_sampler *sampler, const float *logits, size_t count) {
    const kq_sampling *settings = &sampler->settings;
    if (settings->top_p == 1 && settings->min_p == 0) return count;
    count = weigh(sampler, logits, count, 1);
    const uint64_t *sums = sampler->sums, least = (uint64_t)(settings->min_p * FULL_WEIGHT);
    const double enough = (double)settings->top_p * (double)sums[count - 1];
    size_t kept = 1;
    while (kept < count && (double)sums[kept - 1] < enough && sums[kept] - sums[kept - 1] >= least) kept++;
    return kept;
}

/* The number for a position needs none of the earlier ones, so a position may be sampled again or out of turn. */
static uint64_t random_at(uint64_t seed, size_t position) {
    uint64_t state = kq_random(&seed) ^ position;
    return kq_random(&state);
}

kq_token kq_sample(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length) {
    if (sampler->penalized) logits = penalize(sampler, logits, history, length);
    size_t count = select_candidates(sampler, logits), pick = 0;
    if (!count) return -1;
    if (count > 1) {
        count = weigh(sampler, logits, cut_tail(sampler, logits, count), sampler->settings.temperature);
        const uint64_t random = random_at(sampler->settings.seed, length);
        const uint64_t point = (uint64_t)((unsigned __int128)random * sampler->sums[count - 1] >> 64);
        while (sampler->sums[pick] <= point) pick++;
    }
    return sampler->candidates[pick].token;
}
