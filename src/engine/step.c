/* A step: cutting the feeds into batches, running them and fetching the results. Nothing here allocates. */
#include <string.h>

#include "engine/engine.h"

kq_status kq_check_tokens(const kq_model *model, const kq_token *tokens, int count) {
    const int vocabulary = model->forecast.info.vocabulary;
    for (int i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            return kq_fail(KQ_ERROR_ARGUMENT, "token id %d is outside the vocabulary of %d", tokens[i], vocabulary);
    return KQ_OK;
}

static kq_status check_feed(const kq_model *model, const kq_feed *feed) {
    const kq_model_info *info = &model->forecast.info;
    const kq_sequence *sequence = feed->sequence;
    if (!sequence || sequence->model != model)
        return kq_fail(KQ_ERROR_ARGUMENT, "a feed's sequence is not one of this model's");
    if (sequence->is_fed) return kq_fail(KQ_ERROR_ARGUMENT, "sequence %d is fed twice in one step", sequence->slot);
    if (feed->count < 0 || (feed->count && !feed->tokens) || feed->outputs < 0 || feed->outputs > feed->count)
        return kq_fail(KQ_ERROR_ARGUMENT, "a feed asks for %d outputs from %d tokens", feed->outputs,
                       feed->tokens ? feed->count : 0);
    if (feed->count > info->context - sequence->length)
        return kq_fail(KQ_ERROR_CONTEXT, "%lld tokens do not fit in a context of %d",
                       (long long)sequence->length + feed->count, info->context);
    return kq_check_tokens(model, feed->tokens, feed->count);
}

kq_status kq_check_feeds(const kq_model *model, const kq_feed *feeds, int count) {
    if (count < 0 || (count && !feeds))
        return kq_fail(KQ_ERROR_ARGUMENT, "a step was given no array of %d feeds", count);
    kq_status status = KQ_OK;
    int checked = 0;
    for (; checked < count; checked++) {
        status = check_feed(model, &feeds[checked]);
        if (status) break;
        feeds[checked].sequence->is_fed = true;
    }
    for (int i = 0; i < checked; i++) feeds[i].sequence->is_fed = false;
    return status;
}

void kq_add_run(kq_model *model, kq_batch *batch, kq_run run, const kq_token *tokens, int outputs) {
    run.first = batch->tokens;
    model->runs[batch->run_count++] = run;
    memcpy(model->ids + run.first, tokens, (size_t)run.count * sizeof *tokens);
    batch->tokens += run.count;
    for (int row = batch->tokens - outputs; row < batch->tokens; row++) model->output_tokens[batch->outputs++] = row;
}

void kq_extend(kq_sequence *sequence, kq_batch *batch, const kq_token *tokens, int count, int outputs, int tentative) {
    const kq_run run = {sequence->slot, sequence->length, .count = count, .tentative = tentative};
    kq_add_run(sequence->model, batch, run, tokens, outputs);
    memmove(sequence->tokens + sequence->length, tokens, (size_t)count * sizeof *tokens);
    sequence->length += count - tentative;
}

kq_status kq_read_rows(kq_model *model, const kq_value *value, int first, int count, void *host) {
    return model->device->backend->read(model->device, host, (const float *)value->data + first * value->stride,
                                        count * value->stride * sizeof(float));
}

kq_status kq_run_stage(kq_model *model, kq_stage_id id, int first, const kq_batch *batch) {
    KQ_TRY(model->device->backend->run(model->device, &model->schedules[id], first, batch));
    const kq_value *picks = kq_stage_of(model, id)->picks;
    return picks && batch->outputs ? kq_read_rows(model, picks, 0, batch->outputs, model->picks) : KQ_OK;
}

/* Hands over the results that the head has just computed. */
static kq_status deliver(kq_model *model, const kq_destination *destinations, int count) {
    for (int i = 0; i < count; i++) {
        if (model->picks[i] < 0) return kq_explain_nonfinite_logits(&model->forecast.program);
        if (destinations[i].pick) *destinations[i].pick = model->picks[i];
    }
    const kq_value *computed = kq_stage_of(model, KQ_STAGE_MODEL)->logits;
    for (int first = 0, rows = 1; first < count; first += rows, rows = 1) {
        float *logits = destinations[first].logits;
        if (!logits) continue;
        while (first + rows < count && destinations[first + rows].logits == logits + rows * computed->stride) rows++;
        KQ_TRY(kq_read_rows(model, computed, first, rows, logits));
    }
    return KQ_OK;
}

/* Runs the whole model once, and its head again for as many outputs as it has no room for. */
static kq_status run_batch(kq_model *model, kq_batch batch) {
    const int outputs = batch.outputs;
    int done = 0;
    do {
        batch.output_tokens = model->output_tokens + done;
        batch.outputs = KQ_MIN(outputs - done, kq_limits_of(model)->outputs);
        KQ_TRY(kq_run_stage(model, KQ_STAGE_MODEL, done ? model->schedules[KQ_STAGE_MODEL].head : 0, &batch));
        KQ_TRY(deliver(model, model->destinations + done, batch.outputs));
        done += batch.outputs;
    } while (done < outputs);
    return KQ_OK;
}

/* Adds `count` of a feed's tokens, from `first` on, to the batch and to their sequence. */
static void gather(kq_model *model, kq_batch *batch, const kq_feed *feed, int first, int count) {
    const size_t vocabulary = (size_t)model->forecast.info.vocabulary;
    const int first_output = feed->count - feed->outputs;
    int outputs = 0;
    for (int token = KQ_MAX(first, first_output); token < first + count; token++) {
        const size_t output = (size_t)(token - first_output);
        model->destinations[batch->outputs + outputs++] = (kq_destination){
            feed->logits ? feed->logits + output * vocabulary : NULL, feed->picks ? feed->picks + output : NULL};
    }
    kq_extend(feed->sequence, batch, feed->tokens + first, count, outputs, 0);
}

static kq_status run_feeds(kq_model *model, const kq_feed *feeds, int count) {
    const int room = kq_limits_of(model)->tokens;
    kq_batch batch = kq_empty_batch(model);
    for (const kq_feed *feed = feeds; feed < feeds + count; feed++) {
        for (int first = 0, taken; first < feed->count; first += taken) {
            taken = KQ_MIN(feed->count - first, room - batch.tokens);
            gather(model, &batch, feed, first, taken);
            if (batch.tokens < room) continue;
            KQ_TRY(run_batch(model, batch));
            batch = kq_empty_batch(model);
        }
    }
    return batch.tokens ? run_batch(model, batch) : KQ_OK;
}

kq_status kq_model_step(kq_model *model, const kq_feed *feeds, int count) {
    KQ_TRY(kq_check_feeds(model, feeds, count));
    const kq_status status = run_feeds(model, feeds, count);
    if (status)
        for (int i = 0; i < count; i++) kq_sequence_clear(feeds[i].sequence);
    return status;
}
