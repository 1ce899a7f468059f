/* Solving a trial on the reference, and putting it to the device in batches. */
#include "selftest/trial.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "program/bind.h"
#include "selftest/compare.h"

int kq_sizes_sum(const int *list) {
    int sum = 0;
    for (; *list; list++) sum += *list;
    return sum;
}

int kq_sizes_max(const int *list) {
    int most = 0;
    for (; *list; list++) most = KQ_MAX(most, *list);
    return most;
}

bool kq_kernel_takes(const kq_device *device, const kq_kernel *kernel, int size) {
    if (kernel->format && size % kernel->format->type.block_weights) return false;
    return kq_find_row(device, kernel, size) == kernel;
}

bool kq_suite_wants(const kq_suite *suite, const char *check) {
    return suite->status == KQ_OK && (!suite->filter || strstr(check, suite->filter));
}

void kq_suite_record(kq_suite *suite, const char *check, kq_status status, const char *failure) {
    if (status != KQ_OK) failure = kq_last_error();
    suite->checks++;
    suite->failures += failure != NULL;
    if (suite->report) suite->report(suite->user, check, failure);
    if (status != KQ_OK) suite->status = kq_fail(status, "%s: %s", check, kq_last_error());
}

void kq_trial_begin(kq_trial *trial, kq_suite *suite, const kq_kernel *kernel, int pool_tokens, int max_tokens,
                    const char *detail, ...) {
    *trial = (kq_trial){.suite = suite, .max_tokens = max_tokens};
    const char *variant = kernel->format ? kernel->format->type.name : kernel->byte_cache ? "8-bit" : "";
    snprintf(trial->subject, sizeof trial->subject, "%s%s%s", kq_op_name(kernel->op), *variant ? "/" : "", variant);
    va_list arguments;
    va_start(arguments, detail);
    vsnprintf(trial->detail, sizeof trial->detail, detail, arguments);
    va_end(arguments);

    trial->rig.op.kind = kernel->op;
    trial->rig.pool_tokens = pool_tokens;
    for (const char *c = trial->detail; *c; c++) trial->rig.random = trial->rig.random * 131 + (uint8_t)*c;
}

void kq_trial_end(kq_trial *trial) {
    for (int i = 0; i < trial->rig.port_count; i++) free(trial->expected[i]);
    kq_rig_free(&trial->rig);
}

/* ---- The reference's results ---- */

/* The whole pool as one batch, each sequence in a slot of its own. `order` counts from 0. */
static kq_status run_reference(kq_trial *trial, const int *order, kq_run *runs) {
    kq_rig *rig = &trial->rig;
    const int tokens = rig->pool_tokens, *lengths = trial->lengths ? trial->lengths : KQ_SIZES(tokens);
    int run_count = 0;
    for (int first = 0; first < tokens; first += lengths[run_count++])
        runs[run_count] = (kq_run){.slot = run_count, .first = first, .count = lengths[run_count]};
    KQ_TRY(kq_rig_mount(rig, trial->suite->reference, (kq_limits){tokens, tokens, kq_sizes_max(lengths), run_count}));
    const kq_batch batch = {tokens, run_count, kq_rig_over_outputs(rig) ? tokens : 0, NULL, runs, order};
    return kq_rig_step(rig, batch, order);
}

static kq_status solve(kq_trial *trial) {
    if (trial->solved) return KQ_OK;
    kq_rig *rig = &trial->rig;
    int *order = malloc(rig->pool_tokens * sizeof *order);
    kq_run *runs = malloc(rig->pool_tokens * sizeof *runs);
    for (int i = 0; order && i < rig->pool_tokens; i++) order[i] = i;
    const kq_status status = order && runs ? run_reference(trial, order, runs) : kq_out_of_memory();
    free(order);
    free(runs);
    KQ_TRY(status);

    for (int i = 0; i < rig->port_count; i++) {
        if (!rig->ports[i].output) continue;
        trial->expected[i] = rig->ports[i].image;
        rig->ports[i].image = NULL;
    }
    trial->solved = true;
    return KQ_OK;
}

/* ---- Checks ---- */

static bool begin_check(kq_trial *trial, const char *label, char name[KQ_CHECK_NAME]) {
    snprintf(name, KQ_CHECK_NAME, "%s/%s, %s", trial->subject, label, trial->detail);
    *trial->failure = 0;
    return kq_suite_wants(trial->suite, name);
}

static void end_check(kq_trial *trial, const char *name, kq_status status) {
    kq_suite_record(trial->suite, name, status, *trial->failure ? trial->failure : NULL);
}

static kq_status run_batch(kq_trial *trial, int tokens, const int *sources) {
    kq_rig *rig = &trial->rig;
    const int most = trial->max_tokens;
    if (!trial->solved) {
        KQ_TRY(solve(trial));
        KQ_TRY(kq_rig_mount(rig, trial->suite->device, (kq_limits){most, most, most, 1}));
    }
    /* The last token is an output, as in a model. A pick takes all the others too, and a matmul over outputs most. */
    int32_t output_tokens[KQ_TRIAL_TOKENS], outputs = 0;
    for (int i = 0; i < tokens; i++)
        if (i == tokens - 1 || rig->op.kind == KQ_OP_PICK || (kq_rig_over_outputs(rig) && i % 3))
            output_tokens[outputs++] = i;
    KQ_TRY(
        kq_trial_step(trial, (kq_batch){tokens, 1, outputs, NULL, &(kq_run){.count = tokens}, output_tokens}, sources));
    return trial->check_further ? trial->check_further(trial, tokens, sources) : KQ_OK;
}

void kq_check_batch(kq_trial *trial, const char *label, int tokens, const int *sources) {
    char name[KQ_CHECK_NAME];
    if (begin_check(trial, label, name)) end_check(trial, name, run_batch(trial, tokens, sources));
}

void kq_check_counts(kq_trial *trial, const int *counts) {
    for (; *counts; counts++) {
        int sources[KQ_TRIAL_TOKENS];
        for (int i = 0; i < *counts; i++) sources[i] = trial->next_token++ % trial->rig.pool_tokens;
        char label[32];
        snprintf(label, sizeof label, "%d token%s", *counts, *counts == 1 ? "" : "s");
        kq_check_batch(trial, label, *counts, sources);
    }
}

/* Where a slot is in its sequence. */
typedef struct {
    int first_token, position, length;
} cursor;

static kq_status run_sequences(kq_trial *trial, int slots, const int *chunks, bool drafts) {
    KQ_TRY(solve(trial));
    const kq_limits limits = {trial->max_tokens, slots, kq_sizes_max(trial->lengths), slots};
    KQ_TRY(kq_rig_mount(&trial->rig, trial->suite->device, limits));

    const bool journals = trial->rig.op.kind == KQ_OP_DELTA && trial->rig.op.delta.journals;
    cursor cursors[KQ_TRIAL_SLOTS] = {0};
    const int *waiting = trial->lengths, *chunk = chunks;
    for (int turn = 1, started_tokens = 0;; turn++) {
        int sources[KQ_TRIAL_TOKENS];
        kq_run runs[KQ_TRIAL_SLOTS];
        int32_t last_tokens[KQ_TRIAL_SLOTS]; /* with these as outputs, single tokens take a GPU's captured path */
        kq_batch batch = {.runs = runs, .output_tokens = last_tokens};
        for (int i = 0; i < slots && batch.tokens < limits.tokens; i++) {
            const int slot = (turn + i) % slots; /* so that a run's index is not its slot */
            cursor *at = &cursors[slot];
            if (at->position == at->length) {
                if (!*waiting) continue;
                *at = (cursor){.first_token = started_tokens, .length = *waiting++};
                started_tokens += at->length;
            }
            const int count = KQ_MIN(*chunk, KQ_MIN(at->length - at->position, limits.tokens - batch.tokens));
            chunk = chunk[1] ? chunk + 1 : chunks;
            const int tentative = drafts && count > 1 ? (turn * 5 + i) % count : 0, kept = count - tentative;
            runs[batch.run_count++] = (kq_run){slot, at->position, batch.tokens, count, tentative};
            for (int t = 0; t < count; t++) {
                /* Every other step's drafts are wrong, and must leave no trace. */
                const bool wrong = trial->unchecked[batch.tokens] = t >= kept && turn % 2;
                sources[batch.tokens++] =
                    (at->first_token + at->position + t + (wrong ? 5 : 0)) % trial->rig.pool_tokens;
            }
            const bool skips_right_drafts = journals && turn % 2 == 0;
            at->position += kept + (skips_right_drafts ? KQ_MIN(tentative, 1 + turn / 2 % KQ_JOURNAL_TOKENS) : 0);
            last_tokens[batch.outputs++] = batch.tokens - 1;
        }
        if (!batch.tokens) return KQ_OK;
        KQ_TRY(kq_trial_step(trial, batch, sources));
        if (!*trial->failure) continue;
        kq_explain(trial, "; step %d has", turn);
        for (const kq_run *run = runs; run < runs + batch.run_count; run++)
            kq_explain(trial, " (slot %d: %d from position %d, %d tentative)", run->slot, run->count, run->position,
                       run->tentative);
        return KQ_OK;
    }
}

void kq_check_sequences(kq_trial *trial, const char *label, int slots, const int *chunks, bool drafts) {
    char name[KQ_CHECK_NAME];
    if (begin_check(trial, label, name)) end_check(trial, name, run_sequences(trial, slots, chunks, drafts));
}
