/* How many tokens are worth drafting, from how often drafts were right and what steps cost. Nothing here can change an
 * answer. Both structures start zeroed. */
#pragma once

#include <stdbool.h>

enum { KQ_DRAFT_KINDS = 5, KQ_MTP_MATCH = 0, KQ_LONGEST_MATCH = 8 };

/* A request's recent drafts, by kind. A draft's `match` is how many tokens before it repeat earlier text, or
 * KQ_MTP_MATCH. */
typedef struct {
    float hits[KQ_DRAFT_KINDS], trials[KQ_DRAFT_KINDS];
} kq_record;

/* Notes how draft number `index` of a step fared, when all before it were right. */
void kq_record_draft(kq_record *record, int match, int index, bool right);

/* Recent steps in which no prompt was read. */
typedef struct {
    double seconds, tokens;   /* decaying sums of whole steps, and of what they yielded */
    double products, squares; /* the same, of changes from one step to the next: in rows by seconds, and by rows */
    double last_seconds;
    int last_rows;
    double round_seconds; /* of one round of the MTP block */
} kq_costs;

typedef struct {
    int rows, tokens; /* computed and yielded */
    int rounds;
    double model_seconds, draft_seconds;
} kq_step_cost;

void kq_note_step(kq_costs *costs, kq_step_cost step);

/* The drafts, up to `most`, that each yield tokens faster than steps do now. `requests` share a round of the MTP block.
 * If it `recomputes`, an accepted draft is computed again by the next step. */
int kq_paying_drafts(const kq_costs *costs, const kq_record *record, int match, int most, int requests,
                     bool recomputes);
