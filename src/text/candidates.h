/* The tokens that a sampler chooses among. Nothing is sorted: a cut is found by a few passes that vector units run at
 * the speed of the cache. Floats are summed in one written order, so every machine gets the same results. */
#pragma once

#include "keepquant.h"

enum { KQ_CANDIDATE_BLOCK = 1024, KQ_COLUMNS = 2048 };

/* In the order of their tokens. A logit of minus infinity is no candidate. */
typedef struct {
    float *logits, *weights;
    int32_t *places; /* where each was before kq_gather */
    size_t count;
    bool gathered;
} kq_candidates;

bool kq_candidates_allocate(kq_candidates *list, size_t room);
void kq_candidates_free(kq_candidates *list);

/* Takes the logits, which may be the list's own, with NaN as minus infinity and infinity as the largest float. Logit i
 * counts toward peak i mod KQ_COLUMNS. Returns the highest. */
float kq_fill(kq_candidates *list, const float *logits, size_t count, kq_candidates *peaks);

/* Sets each weight to e^((logit - best) * rate), or to zero below `floor` or 2^-40. Returns their sum, and leaves that
 * of each KQ_CANDIDATE_BLOCK in `sums`. */
double kq_weigh(kq_candidates *list, float best, float rate, float floor, double *sums);

/* The probability, at a rate of 1, of the other candidates that are at least as good as this one. */
double kq_share_of_rivals(const kq_candidates *list, float best, float floor, size_t candidate);

/* Copies the candidates from `low` to `high`, with their weights if `weighed`. `to` may be `from`. */
void kq_gather(const kq_candidates *from, float low, float high, bool weighed, kq_candidates *to);

/* Keeps the fewest best candidates that weigh `goal` together, the earlier on a tie, and none below `floor`. Each of
 * the others is masked, or is below the new floor that this returns. `spare` has the room of `list`. */
float kq_cut(kq_candidates *list, float best, float floor, double goal, kq_candidates *spare);
