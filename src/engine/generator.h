/* The generator's insides. generator.c takes requests, reuse.c finds what need not be computed again, batching.c runs a
 * step, and drafting.c and mtp.c guess the tokens that the next step checks. */
#pragma once

#include "engine/engine.h"
#include "engine/pace.h"

enum { KQ_MAX_STOPS = 16, KQ_STEP_TOKENS = 1 + KQ_MAX_DRAFTS };

_Static_assert((int)KQ_STEP_TOKENS <= KQ_JOURNAL_TOKENS, "all of a step's tokens can be tentative");

/* A request under way. */
typedef struct {
    kq_request request;  /* without its arrays */
    kq_event event;      /* with an id of 0 once the request has ended */
    kq_sampler *sampler; /* NULL if the device's pick will do */
    kq_token *imposed_drafts;
    int known;     /* tokens of the prompt and the answer; the sequence has not read them all */
    uint64_t turn; /* the lowest goes first */

    int stops[KQ_MAX_STOPS], stop_count; /* the lengths that still want a checkpoint, the longest first */

    /* After the known tokens come `guesses`. The first `drafts` of them are run; one that is not is still scored. */
    int guesses, drafts, match;
    int steps_to_probe; /* until the MTP block is tried again, while it does not pay */
    kq_record record;

    /* In this step's batch: */
    kq_run run;
    int first_output, outputs;
} kq_job;

/* A sequence, and what the generator knows of it from one request to the next. */
typedef struct {
    kq_sequence *sequence;
    kq_job job;
    kq_token *text; /* [context + KQ_STEP_TOKENS] */
    uint64_t last_used;
    int settled; /* a prompt that shares this many tokens goes on from the last one */
    int mtp_end; /* the position after the last that the MTP block has read */
    int mtp_lag; /* how many positions before that it has not */
    kq_token fresh[KQ_STEP_TOKENS];
    kq_logprob logprobs[KQ_STEP_TOKENS * (1 + KQ_MAX_TOP_LOGPROBS)];
} kq_slot;

/* A recurrent state serves any sequence whose attention cache starts with the same tokens. */
typedef struct {
    kq_token *tokens; /* [context] */
    int length;       /* 0 if it holds nothing */
    uint64_t last_used;
} kq_checkpoint;

struct kq_generator {
    kq_model *model;
    const kq_model_info *info;
    const kq_tokenizer *tokenizer;
    bool recurrent;
    int active;
    uint64_t last_id;
    uint64_t uses;       /* of slots and checkpoints so far: the clock of `last_used` */
    uint64_t tokens_run; /* the clock of `turn` */

    kq_slot *slots;
    kq_checkpoint *checkpoints;
    kq_token *texts; /* of both */

    kq_slot **batched; /* the slots in this step, in the order of their runs */
    int batched_count;
    kq_event *events;
    float *logits;            /* one row */
    kq_shortlist *shortlists; /* for each output, if the device makes them */
    kq_costs costs;

    /* With an MTP block: */
    float *hidden; /* [batch][width] */
    int *hidden_rows;
    void *norms[KQ_STAGE_DRAFT + 1]; /* of the two stages that leave hidden states */
};

static inline bool kq_is_busy(const kq_slot *slot) { return slot->job.event.id; }
static inline int kq_answered(const kq_job *job) { return job->known - job->request.count; }

/* Whether a step must compute the last one's accepted drafts again, for the recurrent state to remember them. */
static inline bool kq_recomputes_drafts(const kq_generator *generator) {
    return generator->recurrent && !generator->model->forecast.program.journals;
}

void kq_end_job(kq_generator *generator, kq_slot *slot);

/* Chooses an idle slot, and leaves its sequence holding as much of the prompt as can be had, short of the last token.
 */
kq_status kq_claim_slot(kq_generator *generator, const kq_request *request, kq_slot **slot);
/* Chooses the job's stops. */
void kq_plan_checkpoints(kq_generator *generator, kq_slot *slot, const kq_request *request);
/* Saves the state if the sequence has reached the job's next stop. */
kq_status kq_save_checkpoint(kq_generator *generator, kq_slot *slot);

/* The most drafts that a job's next run has room for. */
int kq_draft_room(const kq_generator *generator, const kq_job *job);
/* Guesses the next tokens of each job in the batch just run, and counts the rounds of the MTP block. */
kq_status kq_draft(kq_generator *generator, int *rounds);
kq_status kq_mtp_guess(kq_generator *generator, int *rounds);

/* Fills logprobs[0] for `token`, and the `top` that follow with the likeliest tokens. */
void kq_find_logprobs(const float *logits, int vocabulary, kq_token token, int top, kq_logprob *logprobs);
