/* Picks a token: penalties, top-k, top-p, min-p, temperature, then one draw. */
#include "text/sampler.h"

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

/* The part of a history that penalties see. */
typedef struct {
    const kq_token *tokens;
    size_t count;
} window;

static window count_occurrences(kq_sampler *sampler, const kq_token *history, size_t length) {
    const int most = sampler->settings.penalty_window;
    const size_t count = most < 0 ? length : KQ_MIN(length, (size_t)most);
    const window seen = {count ? history + length - count : NULL, count};
    for (size_t i = 0; i < count; i++)
        if ((size_t)seen.tokens[i] < sampler->vocabulary) sampler->occurrences[seen.tokens[i]]++;
    return seen;
}

static void forget_occurrences(kq_sampler *sampler, window seen) {
    for (size_t i = 0; i < seen.count; i++)
        if ((size_t)seen.tokens[i] < sampler->vocabulary) sampler->occurrences[seen.tokens[i]] = 0;
}

static float penalized(const kq_sampler *sampler, kq_token token, float logit) {
    const kq_sampling *settings = &sampler->settings;
    if (!sampler->occurrences[token]) return logit;
    const float repeat = settings->repeat_penalty != 0 ? settings->repeat_penalty : 1;
    const float cost = (float)sampler->occurrences[token] * settings->frequency_penalty;
    return (logit > 0 ? logit / repeat : logit * repeat) - (cost + settings->presence_penalty);
}

static const float *penalize_row(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length) {
    const window seen = count_occurrences(sampler, history, length);
    memcpy(sampler->list.logits, logits, sampler->vocabulary * sizeof *logits);
    for (size_t i = 0; i < seen.count; i++) {
        const kq_token token = seen.tokens[i];
        if ((size_t)token < sampler->vocabulary) sampler->list.logits[token] = penalized(sampler, token, logits[token]);
    }
    forget_occurrences(sampler, seen);
    return sampler->list.logits;
}

static const float *penalize_shortlist(kq_sampler *sampler, const kq_shortlist *shortlist, const kq_token *history,
                                       size_t length) {
    const window seen = count_occurrences(sampler, history, length);
    for (int i = 0; i < KQ_SHORTLIST; i++)
        sampler->list.logits[i] = penalized(sampler, shortlist->tokens[i], shortlist->logits[i]);
    forget_occurrences(sampler, seen);
    return sampler->list.logits;
}

static float cut_to_count(kq_sampler *sampler, kq_candidates *list, float best, float floor) {
    kq_weigh(list, best, 0, floor, sampler->sums);
    return kq_cut(list, best, floor, (double)sampler->top_k, &sampler->spare);
}

/* Returns the floor. A small top-k leaves its tokens alone in the list, so no later sum depends on what else was there.
 */
static float apply_top_k(kq_sampler *sampler, float best) {
    kq_candidates *list = &sampler->list;
    const bool is_small = sampler->top_k < sampler->peaks.count;
    float floor = -FLT_MAX;
    if (is_small) {
        /* The peaks are logits too, so at least k tokens are as good as the kth of them, and seldom many more. */
        floor = cut_to_count(sampler, &sampler->peaks, best, floor);
        kq_gather(list, floor, best, false, list);
    }
    if (sampler->top_k < list->count) floor = cut_to_count(sampler, list, best, floor);
    if (is_small) kq_gather(list, floor, best, false, list);
    return is_small ? -FLT_MAX : floor;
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

static float least_of(const float *logits, size_t count) {
    float least = INFINITY;
    for (size_t i = 0; i < count; i++) least = kq_min(logits[i], least);
    return least;
}

/* Returns an index into `logits`, or -1 if none is a candidate. It sets any *least_kept if top-k kept k. */
static int32_t choose(kq_sampler *sampler, const float *logits, size_t count, size_t position, float *least_kept) {
    const kq_candidates *list = &sampler->list;
    const float best = kq_fill(&sampler->list, logits, count, &sampler->peaks);
    if (best == -INFINITY) return -1;
    const float floor = apply_top_k(sampler, best);
    if (least_kept && list->count == sampler->top_k) *least_kept = least_of(list->logits, list->count);
    /* A position's numbers need none of the earlier ones, so it may be sampled again or out of turn. */
    uint64_t seed = sampler->settings.seed, random = kq_random(&seed) ^ position;
    const size_t pick = draw_within_top_p(sampler, best, floor, &random);
    return list->gathered ? list->places[pick] : (int32_t)pick;
}

kq_token kq_sample(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length) {
    if (sampler->occurrences) logits = penalize_row(sampler, logits, history, length);
    return choose(sampler, logits, sampler->vocabulary, length, NULL);
}

bool kq_sampler_takes_shortlists(const kq_sampler *sampler) {
    const kq_sampling *settings = &sampler->settings;
    const bool raises = (settings->repeat_penalty > 0 && settings->repeat_penalty < 1) ||
                        settings->presence_penalty < 0 || settings->frequency_penalty < 0;
    return sampler->top_k < KQ_SHORTLIST && !(sampler->occurrences && raises);
}

/* No token off the list is above its least logit, and none gains from a penalty. */
kq_token kq_sample_shortlist(kq_sampler *sampler, const kq_shortlist *shortlist, const kq_token *history,
                             size_t length) {
    if (shortlist->tokens[0] < 0 || !kq_sampler_takes_shortlists(sampler)) return -1;
    const float *logits =
        sampler->occurrences ? penalize_shortlist(sampler, shortlist, history, length) : shortlist->logits;
    float least_kept = -INFINITY;
    const int32_t index = choose(sampler, logits, KQ_SHORTLIST, length, &least_kept);
    return least_kept > least_of(shortlist->logits, KQ_SHORTLIST) ? shortlist->tokens[index] : -1;
}
