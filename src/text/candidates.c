#include "text/candidates.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/exact.h"

#if !defined(__x86_64__) || defined(KQ_NO_CLONES)
#define VECTORIZED static
#elif __GNUC__ >= 12
#define VECTORIZED static __attribute__((target_clones("avx512f", "arch=x86-64-v3", "default")))
#else
#define VECTORIZED static __attribute__((target_clones("avx512f", "fma", "default")))
#endif

#define EACH_LANE(lane) \
    _Pragma("omp simd") for (size_t lane = 0; lane < LANES; lane++) /* NOLINT(bugprone-macro-parentheses) */

enum {
    LANES = 16,          /* partial sums, whatever the width of the vectors */
    RUN = 32,            /* lists are padded to a multiple of this */
    PIVOTS = 8,          /* that one pass weighs the candidates against */
    PASSES_A_GATHER = 3, /* which leave about one candidate in a hundred */
};

static const float least_exponent = -27.7258872f; /* ln 2^-40 */

bool kq_candidates_allocate(kq_candidates *list, size_t room) {
    const size_t bytes = KQ_ROUND_UP(room, RUN) * sizeof(float);
    *list = (kq_candidates){aligned_alloc(LANES * sizeof(float), 3 * bytes)};
    if (!list->logits) return false;
    list->weights = list->logits + bytes / sizeof(float);
    list->places = (int32_t *)(list->weights + bytes / sizeof(float));
    return true;
}

void kq_candidates_free(kq_candidates *list) { free(list->logits); }

static void set_count(kq_candidates *list, size_t count, bool gathered) {
    list->count = count;
    list->gathered = gathered;
    for (; count % RUN; count++) {
        list->logits[count] = -INFINITY;
        list->weights[count] = 0;
    }
}

/* With the bounds as arguments, GCC clamps in two instructions. */
VECTORIZED void copy_row(const float *from, size_t count, float low, float high, float *to, float *peaks) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        const float logit = kq_min(kq_max(from[i], low), high);
        to[i] = logit;
        peaks[i] = kq_max(logit, peaks[i]);
    }
}

float kq_fill(kq_candidates *list, const float *logits, size_t count, kq_candidates *peaks) {
    set_count(list, count, false);
    set_count(peaks, KQ_MIN(count, KQ_COLUMNS), false);
    for (size_t i = 0; i < peaks->count; i++) peaks->logits[i] = -INFINITY;
    for (size_t first = 0; first < count; first += KQ_COLUMNS)
        copy_row(logits + first, KQ_MIN(count - first, KQ_COLUMNS), -INFINITY, FLT_MAX, list->logits + first,
                 peaks->logits);
    float best = -INFINITY;
    for (size_t i = 0; i < peaks->count; i++) best = kq_max(peaks->logits[i], best);
    return best;
}

/* As a tree, so that the additions overlap. */
KQ_INLINE double sum_lanes(float *lanes) {
    KQ_UNROLL
    for (size_t half = LANES / 2; half; half /= 2) {
#pragma omp simd
        for (size_t i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

/* The difference of two halves cannot overflow. */
KQ_INLINE float weight_of(float logit, float best, float rate, float floor) {
    const float exponent = kq_fma(logit, 0.5f, -0.5f * best) * (2 * rate), weight = kq_exp(exponent);
    return ((logit >= floor) & (exponent >= least_exponent)) ? weight : 0;
}

VECTORIZED double weigh_block(const float *logits, size_t count, float best, float rate, float floor, float *weights) {
    float sums[LANES] = {0};
    for (size_t i = 0; i < count; i += LANES)
        EACH_LANE(lane) sums[lane] += weights[i + lane] = weight_of(logits[i + lane], best, rate, floor);
    return sum_lanes(sums);
}

double kq_weigh(kq_candidates *list, float best, float rate, float floor, double *sums) {
    double total = 0;
    for (size_t first = 0; first < list->count; first += KQ_CANDIDATE_BLOCK)
        total += *sums++ = weigh_block(list->logits + first, KQ_MIN(list->count - first, KQ_CANDIDATE_BLOCK), best,
                                       rate, floor, list->weights + first);
    return total;
}

VECTORIZED double share_above(const kq_candidates *list, float best, float floor, float pivot) {
    double above = 0, total = 0;
    for (size_t first = 0; first < list->count; first += KQ_CANDIDATE_BLOCK) {
        float aboves[LANES] = {0}, totals[LANES] = {0};
        for (size_t i = first; i < KQ_MIN(list->count, first + KQ_CANDIDATE_BLOCK); i += LANES) EACH_LANE(lane) {
                const float logit = list->logits[i + lane], weight = weight_of(logit, best, 1, floor);
                totals[lane] += weight;
                aboves[lane] += logit >= pivot ? weight : 0;
            }
        above += sum_lanes(aboves);
        total += sum_lanes(totals);
    }
    return (above - weight_of(pivot, best, 1, floor)) / total;
}

double kq_share_of_rivals(const kq_candidates *list, float best, float floor, size_t candidate) {
    return share_above(list, best, floor, list->logits[candidate]);
}

VECTORIZED size_t gather(const kq_candidates *from, float low, float high, bool weighed, kq_candidates *to) {
    uint32_t bits[RUN];
    for (size_t i = 0; i < RUN; i++) bits[i] = 1u << i;
    const kq_candidates source = *from, target = *to;
    size_t count = 0;
    for (size_t first = 0; first < source.count; first += RUN) {
        const float *logits = source.logits + first;
        uint32_t marks = 0;
        for (size_t i = 0; i < RUN; i++) marks |= bits[i] & -(uint32_t)((logits[i] >= low) & (logits[i] <= high));
        for (; marks; marks &= marks - 1, count++) {
            const size_t i = first + (size_t)__builtin_ctz(marks);
            target.logits[count] = source.logits[i];
            if (weighed) target.weights[count] = source.weights[i];
            target.places[count] = source.gathered ? source.places[i] : (int32_t)i;
        }
    }
    return count;
}

void kq_gather(const kq_candidates *from, float low, float high, bool weighed, kq_candidates *to) {
    set_count(to, gather(from, low, high, weighed, to), true);
}

/* Adds the weight of the candidates at or above each pivot. */
VECTORIZED void tally(const kq_candidates *list, const float *pivots, double *weights) {
    for (size_t first = 0; first < list->count; first += KQ_CANDIDATE_BLOCK) {
        float sums[PIVOTS][LANES] = {0};
        for (size_t i = first; i < KQ_MIN(list->count, first + KQ_CANDIDATE_BLOCK); i += LANES) EACH_LANE(lane) {
                const float logit = list->logits[i + lane], weight = list->weights[i + lane];
                KQ_UNROLL
                for (size_t p = 0; p < PIVOTS; p++)
                    sums[p][lane] = logit >= pivots[p] ? sums[p][lane] + weight : sums[p][lane];
            }
        KQ_UNROLL
        for (size_t p = 0; p < PIVOTS; p++) weights[p] += sum_lanes(sums[p]);
    }
}

/* Logits between which the cut lies, and the weight of the candidates above them. */
typedef struct {
    float low, high;
    double above;
} band;

/* Shrinks the band to one of PIVOTS parts. All but the lowest lie within `reach` of its top. False if the candidates
 * from its bottom up weigh less than `goal`. */
static bool narrow(const kq_candidates *list, double goal, double reach, band *within) {
    const double step = KQ_MIN((double)within->high - within->low, reach) / PIVOTS;
    float pivots[PIVOTS] = {within->low};
    for (int p = 1; p < PIVOTS; p++) pivots[p] = (float)(within->high - (PIVOTS - p) * step);
    double weights[PIVOTS] = {0};
    tally(list, pivots, weights);
    int p = PIVOTS - 1;
    for (; p > 0 && weights[p] < goal; p--) {
        within->high = nextafterf(pivots[p], -INFINITY);
        within->above = weights[p];
    }
    within->low = pivots[p];
    return weights[p] >= goal;
}

static band bounds_of(const kq_candidates *list) {
    band all = {INFINITY, -INFINITY};
    for (size_t i = 0; i < list->count; i++)
        all = (band){kq_min(list->logits[i], all.low), kq_max(list->logits[i], all.high)};
    return all;
}

float kq_cut(kq_candidates *list, float best, float floor, double goal, kq_candidates *spare) {
    kq_candidates rest = *list;
    rest.gathered = false;
    band within = {floor, best};
    if (!narrow(&rest, goal, -least_exponent, &within)) return floor;
    do {
        for (int pass = 1; pass < (rest.gathered ? 2 : PASSES_A_GATHER); pass++) narrow(&rest, goal, INFINITY, &within);
        kq_gather(&rest, within.low, within.high, true, spare);
        rest = *spare;
        goal -= within.above;
        floor = within.low;
        within = bounds_of(&rest);
    } while (within.low < within.high);

    for (size_t i = 0; i < rest.count; goal -= rest.weights[i++])
        if (goal <= 0) list->logits[rest.places[i]] = -INFINITY;
    return floor;
}
