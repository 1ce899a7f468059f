/* A step: cutting the feeds into batches, running them and fetching the results. Nothing here allocates. */
#include <string.h>

#include "engine/engine.h"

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
    for (int i = 0; i < feed->count; i++)
        if (feed->tokens[i] < 0 || feed->tokens[i] >= info->vocabulary)
            return kq_fail(KQ_ERROR_ARGUMENT, "token id %d is outside the vocabulary of %d", feed->tokens[i],
                           info->vocabulary);
    return KQ_OK;
}

static kq_status check_feeds(const kq_model *model, const kq_feed *feeds, int count) {
    if (count < 0 || (count && !feeds))
        return kq_fail(KQ_ERROR_ARGUMENT, "a step was given no array of %d feeds", count);
    kq_status status = KQ_OK;
    int checked = 0;
    while (checked < count && !(status = check_feed(model, &feeds[checked]))) feeds[checked++].sequence->is_fed = true;
    while (checked) feeds[--checked].sequence->is_fed = false;
    return status;
}

/* Reads the results that the head has just computed. */
static kq_status fetch(kq_model *model, const kq_destination *destinations, int count) {
    kq_device *device = model->device;
    const kq_program *program = &model->forecast.program;
    KQ_TRY(device->backend->read(device, model->picks, program->picks->data, (size_t)count * sizeof *model->picks));
    for (int i = 0; i < count; i++) {
        if (model->picks[i] < 0) return kq_explain_nonfinite_logits(program);
        if (destinations[i].pick) *destinations[i].pick = model->picks[i];
    }
    const size_t width = program->logits->stride;
    for (int first = 0, rows = 1; first < count; first += rows, rows = 1) {
        float *logits = destinations[first].logits;
        if (!logits) continue;
        while (first + rows < count && destinations[first + rows].logits == logits + rows * width) rows++;
        KQ_TRY(device->backend->read(device, logits, (const float *)program->logits->data + first * width,
                                     rows * width * sizeof *logits));
    }
    return KQ_OK;
}

/* Runs the whole program once, and its head again for as many outputs as it has no room for. */
static kq_status run_batch(kq_model *model, kq_batch batch) {
    const kq_schedule *schedule = &model->schedule;
    const int outputs = batch.outputs;
    int done = 0;
    do {
        batch.output_tokens = model->output_tokens + done;
        batch.outputs = KQ_MIN(outputs - done, schedule->limits.outputs);
        KQ_TRY(model->device->backend->run(model->device, schedule, done ? schedule->head : 0, &batch));
        if (batch.outputs) KQ_TRY(fetch(model, model->destinations + done, batch.outputs));
        done += batch.outputs;
    } while (done < outputs);
    return KQ_OK;
}

/* Adds `count` of a feed's tokens, from `first` on, to the batch and to their sequence. */
static void gather(kq_model *model, kq_batch *batch, const kq_feed *feed, int first, int count) {
    kq_sequence *sequence = feed->sequence;
    const size_t vocabulary = (size_t)model->forecast.info.vocabulary, size = (size_t)count * sizeof *feed->tokens;
    const int first_output = feed->count - feed->outputs;
    for (int token = KQ_MAX(first, first_output); token < first + count; token++) {
        const size_t output = (size_t)(token - first_output);
        model->destinations[batch->outputs] = (kq_destination){feed->logits ? feed->logits + output * vocabulary : NULL,
                                                               feed->picks ? feed->picks + output : NULL};
        model->output_tokens[batch->outputs++] = batch->tokens + token - first;
    }
    model->runs[batch->run_count++] = (kq_run){sequence->slot, sequence->length, batch->tokens, count};
    memcpy(model->ids + batch->tokens, feed->tokens + first, size);
    memcpy(sequence->tokens + sequence->length, model->ids + batch->tokens, size);
    batch->tokens += count;
    sequence->length += count;
}

static kq_status run_feeds(kq_model *model, const kq_feed *feeds, int count) {
    const int room = model->schedule.limits.tokens;
    const kq_batch empty = {.ids = model->ids, .runs = model->runs};
    kq_batch batch = empty;
    for (const kq_feed *feed = feeds; feed < feeds + count; feed++) {
        for (int first = 0, taken; first < feed->count; first += taken) {
            taken = KQ_MIN(feed->count - first, room - batch.tokens);
            gather(model, &batch, feed, first, taken);
            if (batch.tokens < room) continue;
            KQ_TRY(run_batch(model, batch));
            batch = empty;
        }
    }
    return batch.tokens ? run_batch(model, batch) : KQ_OK;
}

kq_status kq_model_step(kq_model *model, const kq_feed *feeds, int count) {
    KQ_TRY(check_feeds(model, feeds, count));
    const kq_status status = run_feeds(model, feeds, count);
    if (status)
        for (int i = 0; i < count; i++) kq_sequence_clear(feeds[i].sequence);
    return status;
}
