#include "engine/pace.h"

#include "base/compiler.h"

static const float DRAFT_DECAY = 0.96f;
static const double STEP_DECAY = 0.97;
static const double PRIOR_WEIGHT = 2;     /* in observations */
static const double PRIOR_ROW_COST = 0.1; /* as a share of a step */
static const double LEAST_CHANCE = 0.2;   /* below this, noise in the timings would decide */

/* The chance that a draft of each kind is right, before any was seen. */
static const double prior_chances[KQ_DRAFT_KINDS] = {0.6, 0.25, 0.4, 0.55, 0.7};

static int kind_of(int match, int index) {
    if (match == KQ_MTP_MATCH) return 0;
    const int length = match + index;
    return 1 + (length >= 3) + (length >= 4) + (length >= KQ_LONGEST_MATCH);
}

void kq_record_draft(kq_record *record, int match, int index, bool right) {
    const int kind = kind_of(match, index);
    record->hits[kind] = record->hits[kind] * DRAFT_DECAY + (float)right;
    record->trials[kind] = record->trials[kind] * DRAFT_DECAY + 1;
}

static double chance_of(const kq_record *record, int kind) {
    return (record->hits[kind] + PRIOR_WEIGHT * prior_chances[kind]) / (record->trials[kind] + PRIOR_WEIGHT);
}

/* The cost of a row is fitted to changes between steps, so that the slow growth of the context does not count. No row
 * costs more than its share of a step: a larger change is the machine being busy. */
void kq_note_step(kq_costs *costs, kq_step_cost step) {
    costs->seconds = costs->seconds * STEP_DECAY + step.model_seconds + step.draft_seconds;
    costs->tokens = costs->tokens * STEP_DECAY + step.tokens;
    costs->products *= STEP_DECAY;
    costs->squares *= STEP_DECAY;
    if (costs->last_rows && step.rows != costs->last_rows) {
        const double rows = step.rows - costs->last_rows, slope = (step.model_seconds - costs->last_seconds) / rows;
        const double bound = KQ_MIN(step.model_seconds, costs->last_seconds) / KQ_MIN(step.rows, costs->last_rows);
        costs->products += rows * rows * KQ_MAX(-bound, KQ_MIN(slope, bound));
        costs->squares += rows * rows;
    }
    costs->last_rows = step.rows;
    costs->last_seconds = step.model_seconds;
    if (!step.rounds) return;
    const double round = step.draft_seconds / step.rounds;
    costs->round_seconds = costs->round_seconds ? KQ_MIN(round, 0.75 * costs->round_seconds + 0.25 * round) : round;
}

static double row_seconds(const kq_costs *costs) {
    const double prior = costs->last_seconds * KQ_MIN(PRIOR_ROW_COST, 0.5 / KQ_MAX(costs->last_rows, 1));
    return KQ_MAX((costs->products + PRIOR_WEIGHT * prior) / (costs->squares + PRIOR_WEIGHT), 0);
}

int kq_paying_drafts(const kq_costs *costs, const kq_record *record, int match, int most, int requests,
                     bool recomputes) {
    const double row = row_seconds(costs), round = match == KQ_MTP_MATCH ? costs->round_seconds / requests : 0;
    double chance = 1;
    for (int index = 0; index < most; index++) {
        chance *= chance_of(record, kind_of(match, index));
        const double seconds = round + row * (recomputes ? 1 + chance : 1);
        if (chance < LEAST_CHANCE || chance * costs->seconds < seconds * costs->tokens) return index;
    }
    return most;
}
