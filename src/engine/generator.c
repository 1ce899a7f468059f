/* Making a generator, and taking and ending its requests. */
#include "engine/generator.h"

#include <stdlib.h>
#include <string.h>

#include "base/range.h"
#include "text/sampling.h"

static kq_status prepare_mtp(kq_generator *generator) {
    const kq_model *model = generator->model;
    const size_t rows = (size_t)generator->info->batch;
    generator->hidden = calloc(rows * model->forecast.program.draft_input->stride, sizeof *generator->hidden);
    generator->hidden_rows = calloc(rows, sizeof *generator->hidden_rows);
    if (!generator->hidden || !generator->hidden_rows) return kq_out_of_memory();
    for (size_t id = 0; id < KQ_COUNT(generator->norms); id++)
        KQ_TRY(kq_vector_elements(kq_stage_of(model, id)->norm, &generator->norms[id]));
    return KQ_OK;
}

static kq_status prepare(kq_generator *generator) {
    const kq_model_info *info = generator->info;
    const size_t slots = (size_t)info->sequences, checkpoints = (size_t)info->checkpoints;
    const size_t text_size = (size_t)info->context + KQ_STEP_TOKENS;
    generator->slots = calloc(slots, sizeof *generator->slots);
    generator->checkpoints = calloc(checkpoints + 1, sizeof *generator->checkpoints);
    generator->texts = calloc((slots + checkpoints) * text_size, sizeof *generator->texts);
    generator->batched = calloc(slots, sizeof(kq_slot *));
    generator->events = calloc(slots, sizeof *generator->events);
    generator->logits = calloc((size_t)info->vocabulary, sizeof *generator->logits);
    const bool shortlists = generator->model->device->backend->read_shortlists;
    if (shortlists)
        generator->shortlists = calloc((size_t)kq_limits_of(generator->model)->outputs, sizeof(kq_shortlist));
    if (!generator->slots || !generator->checkpoints || !generator->texts || !generator->batched ||
        !generator->events || !generator->logits || (shortlists && !generator->shortlists))
        return kq_out_of_memory();
    for (size_t i = 0; i < slots; i++) {
        generator->slots[i].sequence = kq_model_sequence(generator->model, (int)i);
        generator->slots[i].text = generator->texts + i * text_size;
        kq_sequence_clear(generator->slots[i].sequence);
    }
    for (size_t i = 0; i < checkpoints; i++)
        generator->checkpoints[i].tokens = generator->texts + (slots + i) * text_size;
    return info->mtp_loaded ? prepare_mtp(generator) : KQ_OK;
}

kq_status kq_generator_create(kq_model *model, const kq_tokenizer *tokenizer, kq_generator **generator) {
    *generator = malloc(sizeof **generator);
    if (!*generator) return kq_out_of_memory();
    const kq_model_info *info = kq_model_describe(model);
    **generator = (kq_generator){model, info, tokenizer, .recurrent = info->state_bytes > 0};
    const kq_status status = prepare(*generator);
    if (status) {
        kq_generator_free(*generator);
        *generator = NULL;
    }
    return status;
}

static void free_job(kq_job *job) {
    kq_sampler_free(job->sampler);
    free(job->imposed_drafts);
    *job = (kq_job){0};
}

void kq_generator_free(kq_generator *generator) {
    if (!generator) return;
    for (int i = 0; generator->slots && i < generator->info->sequences; i++) free_job(&generator->slots[i].job);
    for (size_t id = 0; id < KQ_COUNT(generator->norms); id++) free(generator->norms[id]);
    free(generator->slots);
    free(generator->checkpoints);
    free(generator->texts);
    free(generator->batched);
    free(generator->events);
    free(generator->logits);
    free(generator->shortlists);
    free(generator->hidden);
    free(generator->hidden_rows);
    free(generator);
}

static kq_status check_request(const kq_generator *generator, const kq_request *request) {
    const kq_model_info *info = generator->info;
    if (request->count < 1 || !request->tokens) return kq_fail(KQ_ERROR_ARGUMENT, "the prompt is empty");
    if (request->count > info->context)
        return kq_fail(KQ_ERROR_CONTEXT, "the prompt has %d tokens, more than the context of %d", request->count,
                       info->context);
    KQ_TRY(kq_check_tokens(generator->model, request->tokens, request->count));
    KQ_TRY(kq_check_range("the number of boundaries", request->boundary_count, 0, request->boundaries ? INT32_MAX : 0));
    for (int i = 0, before = 0; i < request->boundary_count; before = request->boundaries[i++])
        if (request->boundaries[i] < before || request->boundaries[i] > request->count)
            return kq_fail(KQ_ERROR_ARGUMENT, "the boundaries must ascend, and lie within the prompt");
    KQ_TRY(kq_check_range("the limit of new tokens", request->limit, 0, INT32_MAX));
    KQ_TRY(kq_check_range("the number of top logprobs", request->top_logprobs, 0,
                          KQ_MIN(KQ_MAX_TOP_LOGPROBS, info->vocabulary)));
    if (request->drafts != KQ_NO_DRAFTS)
        KQ_TRY(kq_check_range("the number of drafts", request->drafts, 0, KQ_MAX_DRAFTS));
    if (request->imposed_drafts) KQ_TRY(kq_check_tokens(generator->model, request->imposed_drafts, request->limit));
    return kq_sampling_check(&request->sampling);
}

static kq_status make_job(const kq_generator *generator, const kq_request *request, kq_job *job) {
    *job = (kq_job){*request, .known = request->count};
    job->request.tokens = job->request.imposed_drafts = NULL;
    job->request.boundaries = NULL;
    if (!kq_sampling_is_greedy(&request->sampling))
        KQ_TRY(kq_sampler_create(&request->sampling, generator->info->vocabulary, &job->sampler));
    if (!request->imposed_drafts || !request->limit) return KQ_OK;
    const size_t size = (size_t)request->limit * sizeof *job->imposed_drafts;
    job->imposed_drafts = malloc(size);
    if (!job->imposed_drafts) return kq_out_of_memory();
    memcpy(job->imposed_drafts, request->imposed_drafts, size);
    return KQ_OK;
}

kq_status kq_generator_submit(kq_generator *generator, const kq_request *request, uint64_t *id) {
    KQ_TRY(check_request(generator, request));
    kq_job job;
    kq_slot *slot = NULL;
    kq_status status = make_job(generator, request, &job);
    if (!status) status = kq_claim_slot(generator, request, &slot);
    if (status) {
        free_job(&job);
        return status;
    }
    const int cached = slot->sequence->length;
    job.event = (kq_event){++generator->last_id, request->user, slot->fresh, .cached = cached,
                           .logprobs = request->logprobs ? slot->logprobs : NULL};
    /* When its prompt would be read if it were alone: a short one passes a long one, but not for ever. */
    job.turn = generator->tokens_run + (uint64_t)(request->count - cached);
    slot->job = job;
    memcpy(slot->text, request->tokens, (size_t)request->count * sizeof *slot->text);
    kq_plan_checkpoints(generator, slot, request);
    generator->active++;
    if (id) *id = job.event.id;
    return KQ_OK;
}

void kq_end_job(kq_generator *generator, kq_slot *slot) {
    free_job(&slot->job);
    slot->last_used = ++generator->uses;
    generator->active--;
}

void kq_generator_cancel(kq_generator *generator, uint64_t id) {
    for (kq_slot *slot = generator->slots; slot < generator->slots + generator->info->sequences; slot++)
        if (id && slot->job.event.id == id) kq_end_job(generator, slot);
}

int kq_generator_active(const kq_generator *generator) { return generator->active; }
