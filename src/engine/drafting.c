/* Guessing a job's next tokens: with the MTP block, or from what followed the same tokens earlier in its text. */
#include <string.h>
#include <wchar.h>

#include "engine/generator.h"

enum {
    SHORTEST_MATCH = 2,
    PROBE_INTERVAL = 24, /* steps */
    CHEAP_ROWS = 8,      /* that one pass over the weights multiplies */
    LEAST_ROOM = 3,
};

_Static_assert(sizeof(wchar_t) == sizeof(kq_token), "wmemchr searches tokens");

int kq_draft_room(const kq_generator *generator, const kq_job *job) {
    int room = KQ_MIN(KQ_MAX_DRAFTS, generator->info->context - job->known);
    if (job->request.limit) room = KQ_MIN(room, job->request.limit - kq_answered(job) - 1);
    return KQ_MAX(KQ_MIN(room, kq_limits_of(generator->model)->outputs / generator->active - 1), 0);
}

/* Finds the latest of the longest repeats of the text's end. Returns its length, and in *next what followed it. */
static int find_repeat(const kq_token *text, int length, const kq_token **next) {
    const kq_token *last = text + length - 1;
    int longest = 0;
    for (const kq_token *at = text; (at = (const kq_token *)wmemchr((const wchar_t *)at, *last, (size_t)(last - at)));
         at++) {
        int match = 1;
        while (match < KQ_LONGEST_MATCH && match <= at - text && at[-match] == last[-match]) match++;
        if (match >= longest) longest = match, *next = at + 1;
    }
    return longest;
}

static int count_drafts(const kq_generator *generator, const kq_slot *slot) {
    const kq_job *job = &slot->job;
    const int room = kq_draft_room(generator, job), unread = job->known - slot->sequence->length;
    if (job->request.drafts) return KQ_MIN(job->request.drafts, room);
    return kq_paying_drafts(&generator->costs, &job->record, job->match,
                            KQ_MIN(room, KQ_MAX(CHEAP_ROWS - unread, LEAST_ROOM)), generator->active,
                            kq_recomputes_drafts(generator));
}

/* A guess costs nothing here, so there is always one to score. */
static void look_up(const kq_generator *generator, kq_slot *slot) {
    kq_job *job = &slot->job;
    const kq_token *next = slot->text;
    job->match = find_repeat(slot->text, job->known, &next);
    if (job->imposed_drafts) job->match = KQ_LONGEST_MATCH;
    if (job->match < SHORTEST_MATCH) return;
    job->drafts = count_drafts(generator, slot);
    job->guesses = KQ_MAX(job->drafts, 1);
    for (int i = 0; i < job->guesses; i++) slot->text[job->known + i] = next[i]; /* it may run into its own guesses */
}

/* While the block does not pay, it makes one guess now and then, to see whether it would. */
static void plan_mtp(const kq_generator *generator, kq_slot *slot) {
    kq_job *job = &slot->job;
    job->match = KQ_MTP_MATCH;
    job->guesses = job->drafts = count_drafts(generator, slot);
    if (!job->drafts && kq_draft_room(generator, job) && job->steps_to_probe-- <= 0) job->guesses = 1;
    if (job->guesses) job->steps_to_probe = PROBE_INTERVAL;
}

kq_status kq_draft(kq_generator *generator, int *rounds) {
    for (int i = 0; i < generator->batched_count; i++) {
        kq_job *job = &generator->batched[i]->job;
        job->guesses = job->drafts = 0;
        if (!job->outputs || job->event.end || job->request.drafts == KQ_NO_DRAFTS) continue;
        (generator->info->mtp_loaded ? plan_mtp : look_up)(generator, generator->batched[i]);
    }
    if (generator->info->mtp_loaded) KQ_TRY(kq_mtp_guess(generator, rounds));
    for (int i = 0; i < generator->batched_count; i++) {
        const kq_job *job = &generator->batched[i]->job;
        if (job->imposed_drafts)
            memcpy(generator->batched[i]->text + job->known, job->imposed_drafts + kq_answered(job),
                   (size_t)job->guesses * sizeof *job->imposed_drafts);
    }
    return KQ_OK;
}
