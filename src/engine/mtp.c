/* Running the MTP block. At position t it reads the model's hidden state there and token t + 1, and guesses token t
 * + 2. It has an attention cache of its own. Further guesses start from its own hidden state and its last guess. */
#include "engine/generator.h"

enum { RECENT_TOKENS = 32, RARE_SHARE = 5 };

/* Makes the block's input from rows of a stage's hidden state. The block wants them after the stage's final norm, but
 * normalizes them again, so only that norm's weights matter. */
static kq_status pass_hidden(kq_generator *generator, kq_stage_id from, int count) {
    kq_model *model = generator->model;
    const kq_value *input = model->forecast.program.draft_input;
    const int *rows = generator->hidden_rows;
    const size_t width = input->stride;
    const float *norm = generator->norms[from];
    float *hidden = generator->hidden;
    KQ_TRY(kq_read_rows(model, kq_stage_of(model, from)->hidden, rows[0], rows[count - 1] + 1 - rows[0], hidden));
    for (int i = 0; i < count; i++) {
        const float *row = hidden + (rows[i] - rows[0]) * width;
        for (size_t c = 0; c < width; c++) hidden[i * width + c] = row[c] * norm[c];
    }
    return model->device->backend->write(model->device, input->data, hidden, count * width * sizeof *hidden);
}

/* The short head cannot name a rare token, so text that is full of them gets the whole one. */
static kq_stage_id choose_head(const kq_generator *generator) {
    const int common = kq_stage_of(generator->model, KQ_STAGE_SHORT_HEAD)->logits->width;
    int rare = 0, seen = 0;
    for (int i = 0; i < generator->batched_count; i++) {
        const kq_slot *slot = generator->batched[i];
        if (!slot->job.guesses || slot->job.imposed_drafts) continue;
        for (int at = KQ_MAX(slot->job.known - RECENT_TOKENS, 0); at < slot->job.known; at++, seen++)
            rare += slot->text[at] >= common;
    }
    return rare * RARE_SHARE > seen ? KQ_STAGE_WHOLE_HEAD : KQ_STAGE_SHORT_HEAD;
}

/* Adds positions `first` to `end` of a slot, whose hidden states are the rows from `row` on. The block's cache closes
 * up over positions that it was not shown, which costs its guesses a little and can do no other harm. */
static void add_positions(kq_generator *generator, kq_batch *batch, kq_slot *slot, int first, int end, int row) {
    slot->mtp_lag = KQ_MIN(slot->mtp_lag + KQ_MAX(first - slot->mtp_end, 0), first);
    for (int i = 0; i < end - first; i++) generator->hidden_rows[batch->tokens + i] = row + i;
    const kq_run run = {slot->sequence->slot, first - slot->mtp_lag, .count = end - first};
    kq_add_run(generator->model, batch, run, slot->text + first + 1, slot->job.guesses > 0);
    slot->job.run = batch->runs[batch->run_count - 1];
    slot->mtp_end = end;
}

/* The positions that the model's last batch has settled: all of a prompt's, and an answer's if guesses are wanted. */
static kq_batch catch_up(kq_generator *generator) {
    kq_batch batch = kq_empty_batch(generator->model);
    for (int i = 0; i < generator->batched_count; i++) {
        kq_slot *slot = generator->batched[i];
        const kq_job *job = &slot->job;
        const kq_run run = job->run;
        const bool in_prompt = kq_answered(job) == job->event.count;
        if (job->event.end || (!in_prompt && !job->guesses)) continue;
        const int first = in_prompt ? run.position : job->known - 1 - job->event.count;
        const int end = KQ_MIN(run.position + run.count, job->known - 1);
        add_positions(generator, &batch, slot, first, end, run.first + first - run.position);
    }
    return batch;
}

/* Takes each job's guess number `round`, and gives the batch that makes the next. */
static kq_batch take_guesses(kq_generator *generator, int round) {
    kq_batch batch = kq_empty_batch(generator->model);
    const int32_t *pick = generator->model->picks;
    for (int i = 0; i < generator->batched_count; i++) {
        kq_slot *slot = generator->batched[i];
        const kq_job *job = &slot->job;
        if (job->guesses <= round) continue;
        const int position = job->known + round - 1;
        const kq_token guess = *pick++;
        slot->text[position + 1] = KQ_MAX(guess, 0); /* any token is a harmless guess */
        if (job->guesses == round + 1) continue;
        add_positions(generator, &batch, slot, position, position + 1, job->run.first + job->run.count - 1);
    }
    return batch;
}

kq_status kq_mtp_guess(kq_generator *generator, int *rounds) {
    const kq_stage_id head = choose_head(generator);
    for (kq_batch batch = catch_up(generator); batch.tokens; batch = take_guesses(generator, (*rounds)++)) {
        KQ_TRY(pass_hidden(generator, *rounds ? KQ_STAGE_DRAFT : KQ_STAGE_MODEL, batch.tokens));
        KQ_TRY(kq_run_stage(generator->model, KQ_STAGE_DRAFT, 0, &batch));
        if (batch.outputs) KQ_TRY(kq_run_stage(generator->model, head, 0, &batch));
    }
    return KQ_OK;
}
