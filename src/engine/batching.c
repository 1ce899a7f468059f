/* One step of a generator: fill a batch, run it, and turn its outputs into tokens. Nothing here allocates. */
#include <stdlib.h>

#include "base/clock.h"
#include "engine/generator.h"
#include "text/sampler.h"

/* Answers go before prompts, which take what room is left. */
static int compare_turns(const void *first, const void *second) {
    const kq_job *a = &(*(kq_slot *const *)first)->job, *b = &(*(kq_slot *const *)second)->job;
    const bool a_answers = kq_answered(a) > 0, b_answers = kq_answered(b) > 0;
    if (a_answers != b_answers) return a_answers ? -1 : 1;
    if (a->turn != b->turn) return a->turn < b->turn ? -1 : 1;
    return a->event.id < b->event.id ? -1 : 1;
}

/* A run is the known tokens that the sequence has not read, up to its next checkpoint, and then the drafts. What
 * follows the point that the state must stop at is tentative, so a checkpoint before the last token costs no step. */
static void add_job(kq_generator *generator, kq_slot *slot, kq_batch *batch) {
    kq_job *job = &slot->job;
    const int start = slot->sequence->length, reach = start + generator->info->batch - batch->tokens;
    const int stop = job->stop_count ? job->stops[job->stop_count - 1] : job->known;
    const bool answers = stop >= job->known - 1 && reach >= job->known;
    job->drafts = answers ? KQ_MIN(KQ_MIN(job->drafts, kq_draft_room(generator, job)), reach - job->known) : 0;
    const int end = answers ? job->known + job->drafts : KQ_MIN(stop, reach);
    job->first_output = batch->outputs;
    job->outputs = answers ? 1 + job->drafts : 0;
    job->event.drafted += job->drafts;
    job->event.count = 0;
    const int tentative = answers && generator->recurrent ? end - stop : 0;
    kq_extend(slot->sequence, batch, slot->text + start, end - start, job->outputs, tentative);
    job->run = batch->runs[batch->run_count - 1];
}

static kq_batch fill_batch(kq_generator *generator) {
    int waiting = 0;
    for (int i = 0; i < generator->info->sequences; i++)
        if (kq_is_busy(&generator->slots[i])) generator->batched[waiting++] = &generator->slots[i];
    qsort(generator->batched, (size_t)waiting, sizeof(kq_slot *), compare_turns);
    kq_batch batch = kq_empty_batch(generator->model);
    while (batch.run_count < waiting && batch.tokens < generator->info->batch)
        add_job(generator, generator->batched[batch.run_count], &batch);
    generator->batched_count = batch.run_count;
    generator->tokens_run += (uint64_t)batch.tokens;
    return batch;
}

static bool wants_shortlists(const kq_generator *generator, const kq_job *job) {
    return generator->shortlists && job->outputs && job->sampler && !job->request.logprobs &&
           kq_sampler_takes_shortlists(job->sampler);
}

static kq_status read_shortlists(kq_generator *generator) {
    kq_model *model = generator->model;
    int outputs = 0;
    for (int i = 0; i < generator->batched_count; i++) {
        const kq_job *job = &generator->batched[i]->job;
        if (wants_shortlists(generator, job)) outputs = job->first_output + job->outputs;
    }
    if (!outputs) return KQ_OK;
    return model->device->backend->read_shortlists(model->device, &model->schedules[KQ_STAGE_MODEL], outputs,
                                                   generator->shortlists);
}

/* The token that follows the known ones, or -1 if the logits are not finite. */
static kq_status choose_token(kq_generator *generator, kq_slot *slot, int output, kq_token *token) {
    kq_model *model = generator->model;
    const kq_job *job = &slot->job;
    *token = model->picks[output];
    if (*token < 0 || (!job->sampler && !job->request.logprobs)) return KQ_OK;
    if (wants_shortlists(generator, job)) {
        *token = kq_sample_shortlist(job->sampler, &generator->shortlists[output], slot->text, (size_t)job->known);
        if (*token >= 0) return KQ_OK;
    }
    KQ_TRY(kq_read_rows(model, kq_stage_of(model, KQ_STAGE_MODEL)->logits, output, 1, generator->logits));
    if (job->sampler) *token = kq_sample(job->sampler, generator->logits, slot->text, (size_t)job->known);
    if (*token >= 0 && job->request.logprobs)
        kq_find_logprobs(generator->logits, generator->info->vocabulary, *token, job->request.top_logprobs,
                         slot->logprobs + (ptrdiff_t)job->event.count * (1 + job->request.top_logprobs));
    return KQ_OK;
}

static kq_end end_after(const kq_generator *generator, const kq_job *job, kq_token token) {
    if (generator->tokenizer && !job->request.ignore_end && kq_token_ends_text(generator->tokenizer, token))
        return KQ_END_TOKEN;
    if (kq_answered(job) == job->request.limit) return KQ_END_LIMIT;
    return job->known > generator->info->context ? KQ_END_CONTEXT : KQ_END_NONE;
}

static void fail_job(kq_slot *slot) {
    slot->job.event.end = KQ_END_FAILURE;
    kq_sequence_clear(slot->sequence);
}

/* Each token is chosen as it would be without drafts. A draft that equals it only makes the next output count too. */
static kq_status take_tokens(kq_generator *generator, kq_slot *slot) {
    kq_job *job = &slot->job;
    kq_event *event = &job->event;
    if (!kq_recomputes_drafts(generator)) slot->sequence->length += job->run.tentative;
    for (int i = 0; i < job->outputs && !event->end; i++) {
        kq_token token;
        KQ_TRY(choose_token(generator, slot, job->first_output + i, &token));
        if (token < 0) {
            kq_explain_nonfinite_logits(&generator->model->forecast.program);
            fail_job(slot);
            break;
        }
        const bool guessed = slot->text[job->known] == token;
        if (i < job->guesses) kq_record_draft(&job->record, job->match, i, guessed);
        if (!i && job->guesses && guessed) job->steps_to_probe = 0;
        slot->fresh[event->count++] = slot->text[job->known++] = token;
        event->end = end_after(generator, job, token);
        job->turn = generator->tokens_run;
        if (!guessed || i == job->drafts) break;
        event->accepted++;
    }
    slot->sequence->length = KQ_MIN(slot->sequence->length, job->known - 1);
    return KQ_OK;
}

static kq_status run_step(kq_generator *generator) {
    const double start = kq_seconds_now();
    const kq_batch batch = fill_batch(generator);
    const bool reads_prompt = !kq_answered(&generator->batched[batch.run_count - 1]->job);
    kq_step_cost cost = {batch.tokens};
    KQ_TRY(kq_run_stage(generator->model, KQ_STAGE_MODEL, 0, &batch));
    KQ_TRY(read_shortlists(generator));
    for (int i = 0; i < generator->batched_count; i++) {
        KQ_TRY(kq_save_checkpoint(generator, generator->batched[i]));
        KQ_TRY(take_tokens(generator, generator->batched[i]));
        cost.tokens += generator->batched[i]->job.event.count;
    }
    if (!generator->info->speculation) return KQ_OK;
    cost.model_seconds = kq_seconds_now() - start;
    KQ_TRY(kq_draft(generator, &cost.rounds));
    cost.draft_seconds = kq_seconds_now() - start - cost.model_seconds;
    if (!reads_prompt) kq_note_step(&generator->costs, cost);
    return KQ_OK;
}

/* After a device's failure, nothing that it wrote in this step can be trusted. */
static void fail_batch(kq_generator *generator) {
    for (int i = 0; i < generator->batched_count; i++) fail_job(generator->batched[i]);
    for (int i = 0; i < generator->info->checkpoints; i++) generator->checkpoints[i].length = 0;
}

int kq_generator_step(kq_generator *generator, const kq_event **events) {
    *events = generator->events;
    if (!generator->active) return 0;
    if (run_step(generator)) fail_batch(generator);
    int count = 0;
    for (int i = 0; i < generator->batched_count; i++) {
        kq_slot *slot = generator->batched[i];
        if (slot->job.event.count || slot->job.event.end) generator->events[count++] = slot->job.event;
        if (slot->job.event.end) kq_end_job(generator, slot);
    }
    return count;
}
