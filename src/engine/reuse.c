/* Prompt reuse. An attention cache can be cut back to any length; a recurrent state only to where it was saved. */
#include <string.h>

#include "engine/generator.h"

enum {
    POSITIONS_COPIED_PER_TOKEN = 1024, /* of a cache, in less time than one token is computed */
    UNSETTLED_TOKENS = 16, /* at the end of a prompt without boundaries, which the next may spell otherwise */
};

/* What one slot can give a prompt. */
typedef struct {
    kq_slot *slot;
    int shared, length;        /* tokens that agree, and that need not be computed */
    kq_checkpoint *checkpoint; /* NULL for the slot's own state */
} offer;

static int shared_length(const kq_token *a, const kq_token *b, int most) {
    int length = 0;
    while (length < most && a[length] == b[length]) length++;
    return length;
}

/* The longest checkpoint that the first `length` tokens start with; NULL if there is none. */
static kq_checkpoint *find_checkpoint(const kq_generator *generator, const kq_token *tokens, int length) {
    kq_checkpoint *best = NULL;
    for (int i = 0; i < generator->info->checkpoints; i++) {
        kq_checkpoint *saved = &generator->checkpoints[i];
        if (saved->length > (best ? best->length : 0) && saved->length <= length &&
            !memcmp(saved->tokens, tokens, (size_t)saved->length * sizeof *tokens))
            best = saved;
    }
    return best;
}

/* A recurrent op keeps the checkpoints in further slots, after those of the sequences. */
static int memory_slot_of(const kq_generator *generator, const kq_checkpoint *checkpoint) {
    return generator->info->sequences + (int)(checkpoint - generator->checkpoints);
}

static offer offer_of(const kq_generator *generator, kq_slot *slot, const kq_request *request) {
    const kq_sequence *sequence = slot->sequence;
    offer made = {slot, shared_length(sequence->tokens, request->tokens, KQ_MIN(sequence->length, request->count))};
    made.length = KQ_MIN(made.shared, request->count - 1);
    if (!generator->recurrent || made.length == sequence->length) return made;
    made.checkpoint = find_checkpoint(generator, request->tokens, made.length);
    made.length = made.checkpoint ? made.checkpoint->length : 0;
    return made;
}

/* Whether the prompt goes on from the slot's last one, so that nobody will miss what it overwrites. */
static bool continues(offer made) {
    return !kq_is_busy(made.slot) && made.shared &&
           made.shared >= KQ_MIN(made.slot->settled, made.slot->sequence->length);
}

static kq_status restore(kq_generator *generator, kq_slot *slot, offer source, const kq_token *tokens) {
    kq_sequence *sequence = slot->sequence;
    kq_sequence_clear(sequence);
    if (!source.length) return KQ_OK;
    const int from = source.slot->sequence->slot;
    if (source.checkpoint) source.checkpoint->last_used = ++generator->uses;
    KQ_TRY(kq_copy_slot(generator->model, KQ_OP_ATTENTION, sequence->slot, from));
    KQ_TRY(kq_copy_slot(generator->model, KQ_OP_DELTA, sequence->slot,
                        source.checkpoint ? memory_slot_of(generator, source.checkpoint) : from));
    memcpy(sequence->tokens, tokens, (size_t)source.length * sizeof *tokens);
    sequence->length = source.length;
    slot->mtp_end = source.slot->mtp_end;
    slot->mtp_lag = source.slot->mtp_lag;
    return KQ_OK;
}

/* A prompt takes over the slot that it continues, or else the one idle for longest. It copies from any other that has
 * enough more of it, as when conversations share their system message. */
kq_status kq_claim_slot(kq_generator *generator, const kq_request *request, kq_slot **slot) {
    offer best = {0}, continued = {0}, oldest = {0};
    for (int i = 0; i < generator->info->sequences; i++) {
        const offer made = offer_of(generator, &generator->slots[i], request);
        if (made.length > best.length) best = made;
        if (continues(made) && made.shared > continued.shared) continued = made;
        if (!kq_is_busy(made.slot) && (!oldest.slot || made.slot->last_used < oldest.slot->last_used)) oldest = made;
    }
    const offer own = continued.slot ? continued : oldest;
    if (!own.slot) return kq_fail(KQ_ERROR_MEMORY, "all %d sequences are in use", generator->info->sequences);
    *slot = own.slot;
    own.slot->settled = request->boundary_count ? request->boundaries[request->boundary_count - 1]
                                                : KQ_MAX(request->count - UNSETTLED_TOKENS, request->count / 2);
    const bool worth_copying = best.length - own.length > generator->info->context / POSITIONS_COPIED_PER_TOKEN;
    return restore(generator, own.slot, worth_copying ? best : own, request->tokens);
}

/* Whether these tokens' state is saved. It then counts as used. */
static bool renew(kq_generator *generator, const kq_token *tokens, int length) {
    kq_checkpoint *saved = find_checkpoint(generator, tokens, length);
    if (!saved || saved->length != length) return false;
    saved->last_used = ++generator->uses;
    return true;
}

static void add_stop(kq_generator *generator, kq_slot *slot, int length) {
    kq_job *job = &slot->job;
    if (renew(generator, slot->text, length) || length <= slot->sequence->length || length >= job->known) return;
    int at = 0;
    while (at < job->stop_count && job->stops[at] > length) at++;
    if (at < job->stop_count && job->stops[at] == length) return;
    memmove(job->stops + at + 1, job->stops + at, (size_t)(job->stop_count++ - at) * sizeof *job->stops);
    job->stops[at] = length;
}

/* A request gets its share of the checkpoints, for what is likeliest to follow it: the next turn, the same prompt, an
 * edit of the last message, another conversation with its first message, and then edits further back. */
void kq_plan_checkpoints(kq_generator *generator, kq_slot *slot, const kq_request *request) {
    const int *boundaries = request->boundaries;
    int wanted[KQ_MAX_STOPS], count = 0, last = request->boundary_count - 1;
    if (last >= 0) wanted[count++] = boundaries[last--];
    wanted[count++] = request->count - 1;
    if (last >= 0) wanted[count++] = boundaries[last--];
    if (last >= 0) wanted[count++] = boundaries[0];
    while (last > 0 && count < KQ_MAX_STOPS) wanted[count++] = boundaries[last--];
    const int share = KQ_DIVIDE_UP(generator->info->checkpoints, generator->info->sequences);
    for (int i = 0; i < KQ_MIN(count, share); i++) add_stop(generator, slot, wanted[i]);
}

kq_status kq_save_checkpoint(kq_generator *generator, kq_slot *slot) {
    kq_job *job = &slot->job;
    const int length = slot->sequence->length;
    if (!job->stop_count || job->stops[job->stop_count - 1] != length) return KQ_OK;
    job->stop_count--;
    if (renew(generator, slot->text, length)) return KQ_OK;
    kq_checkpoint *oldest = generator->checkpoints;
    for (kq_checkpoint *saved = oldest; saved < generator->checkpoints + generator->info->checkpoints; saved++)
        if (saved->last_used < oldest->last_used) oldest = saved;
    oldest->length = 0;
    KQ_TRY(kq_copy_slot(generator->model, KQ_OP_DELTA, memory_slot_of(generator, oldest), slot->sequence->slot));
    memcpy(oldest->tokens, slot->text, (size_t)length * sizeof *slot->text);
    *oldest = (kq_checkpoint){oldest->tokens, length, ++generator->uses};
    return KQ_OK;
}
