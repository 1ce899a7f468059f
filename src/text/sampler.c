/* Picks a token: penalties, top-k, top-p, min-p, temperature, then one draw. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/exact.h"
#include "base/random.h"
#include "text/candidates.h"
#include "text/sampling.h"

enum { MAX_VOCABULARY = 1 << 22 };

struct kq_sampler {
    kq_sampling settings;
    size_t vocabulary, top_k;
    float least_gap; /* of a logit less the best, by min-p */
    kq_candidates list, spare, peaks;
    double *sums;          /* of the list's blocks */
    uint32_t *occurrences; /* [vocabulary], with penalties only; all zero between calls */
};

/* By bisection, since libm's logarithm differs between machines. */
static float logarithm(float share) {
    float low = -87, high = 0;
    for (int i = 0; i < 32; i++) *(kq_exp((low + high) / 2) < share ? &low : &high) = (low + high) / 2;
    return high;
}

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
    made->top_k = top_k ? top_k : vocabulary;
    made->least_gap = sampling->min_p > 0 ? logarithm(sampling->min_p) : -INFINITY;
    made->sums = calloc(KQ_DIVIDE_UP(vocabulary, KQ_CANDIDATE_BLOCK), sizeof *made->sums);
    const bool penalizes = kq_sampling_has_penalties(sampling);
    if (penalizes) made->occurrences = calloc(vocabulary, sizeof *made->occurrences);
    if (!made->sums || (penalizes && !made->occurrences) || !kq_candidates_allocate(&made->list, vocabulary) ||
        !kq_candidates_allocate(&made->spare, vocabulary) || !kq_candidates_allocate(&made->peaks, KQ_COLUMNS)) {
        kq_sampler_free(made);
        return kq_out_of_memory();
    }
    *sampler = made;
    return KQ_OK;
}

void kq_sampler_free(kq_sampler *sampler) {
    if (!sampler) return;
    kq_candidates_free(&sampler->list);
    kq_candidates_free(&sampler->spare);
    kq_candidates_free(&sampler->peaks);
    free(sampler->sums);
    free(sampler->occurrences);
    free(sampler);
}

static const float *penalize(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length) {
    const kq_sampling *settings = &sampler->settings;
    const size_t window = settings->penalty_window < 0 ? length : KQ_MIN(length, (size_t)settings->penalty_window);
    const float repeat = settings->repeat_penalty != 0 ? settings->repeat_penalty : 1;
    float *penalized = sampler->list.logits;
    memcpy(penalized, logits, sampler->vocabulary * sizeof *logits);

    for (size_t i = length - window; i < length; i++)
        if ((size_t)history[i] < sampler->vocabulary) sampler->occurrences[history[i]]++;
    for (size_t i = length - window; i < length; i++) {
        const size_t token = (size_t)history[i];
        if (token >= sampler->vocabulary || !sampler->occurrences[token]) continue;
        const float logit = logits[token] > 0 ? logits[token] / repeat : logits[token] * repeat;
        const float cost = (float)sampler->occurrences[token] * settings->frequency_penalty;
        penalized[token] = logit - (cost + settings->presence_penalty);
        sampler->occurrences[token] = 0;
    }
    return penalized;
}

static float cut_to_count(kq_sampler *sampler, kq_candidates *list, float best, float floor) {
    kq_weigh(list, best, 0, floor, sampler->sums);
    return kq_cut(list, best, floor, (double)sampler->top_k, &sampler->spare);
}

/* Returns the floor. */
static float apply_top_k(kq_sampler *sampler, float best) {
    float floor = -FLT_MAX;
    if (sampler->top_k < sampler->peaks.count) {
        /* The peaks are logits too, so at least k tokens are as good as the kth of them, and seldom many more. */
        floor = cut_to_count(sampler, &sampler->peaks, best, floor);
        kq_gather(&sampler->list, floor, best, false, &sampler->list);
    }
    return sampler->top_k < sampler->list.count ? cut_to_count(sampler, &sampler->list, best, floor) : floor;
}

/* The candidate at `point` along the weights. Where rounding leaves the point past the end, it is the last. */
static size_t find_point(const kq_candidates *list, const double *sums, double point) {
    size_t first = 0, found = 0;
    double within = point;
    for (size_t at = 0; at < list->count && point >= 0; at += KQ_CANDIDATE_BLOCK, point -= *sums++)
        if (*sums > 0) {
            first = at;
            within = point;
        }
    for (size_t i = first; i < KQ_MIN(list->count, first + KQ_CANDIDATE_BLOCK) && within >= 0;
         within -= list->weights[i++])
        if (list->weights[i] > 0) found = i;
    return found;
}

static size_t draw(kq_sampler *sampler, float best, float floor, uint64_t *random) {
    const float rate = 1 / kq_max(sampler->settings.temperature, FLT_MIN);
    const double total = kq_weigh(&sampler->list, best, rate, floor, sampler->sums);
    return find_point(&sampler->list, sampler->sums, (double)(kq_random(random) >> 11) * 0x1p-53 * total);
}

/* A draw that ignores top-p mostly lands within it, and to check that is cheaper than to find the cut. One that lands
 * outside is made again inside, so the odds are the same. Top-p and min-p see the probabilities before temperature. */
static size_t draw_within_top_p(kq_sampler *sampler, float best, float floor, uint64_t *random) {
    kq_candidates *list = &sampler->list;
    const float top_p = sampler->settings.top_p, likely = kq_max(best + sampler->least_gap, floor);
    const size_t pick = draw(sampler, best, likely, random);
    if (top_p == 0 || top_p == 1 || kq_share_of_rivals(list, best, floor, pick) < top_p) return pick;
    floor = kq_cut(list, best, likely, top_p * kq_weigh(list, best, 1, floor, sampler->sums), &sampler->spare);
    return list->logits[pick] >= floor ? pick : draw(sampler, best, floor, random);
}

kq_token kq_sample(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length) {
    if (sampler->occurrences) logits = penalize(sampler, logits, history, length);
    const float best = kq_fill(&sampler->list, logits, sampler->vocabulary, &sampler->peaks);
    if (best == -INFINITY) return -1;
    /* A position's numbers need none of the earlier ones, so it may be sampled again or out of turn. */
    uint64_t seed = sampler->settings.seed, random = kq_random(&seed) ^ length;
    const size_t pick = draw_within_top_p(sampler, best, apply_top_k(sampler, best), &random);
    return sampler->list.gathered ? sampler->list.places[pick] : (kq_token)pick;
}
