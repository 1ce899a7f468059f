/* The checks of routing, of combining the experts' results, of the greedy pick and of shortlists. */
#include <stdio.h>

#include "backend/choose_math.h"
#include "base/error.h"
#include "base/random.h"
#include "selftest/extremes.h"
#include "selftest/trial.h"

enum { GAP = 4 };

/* Every kind of extreme row, which bring ties and non-finite values, and then rows that peak at either end. */
enum { PEAK_FIRST = KQ_EXTREME_ROWS, PEAK_LAST, ALL_NEGATIVE, LOGIT_ROWS };

static const kq_value *logits(kq_rig *rig, int width) {
    const kq_port *port = kq_rig_port(rig, (kq_port){"logits", width, .gap = GAP, .input = true});
    if (rig->status != KQ_OK) return &port->value;
    for (int kind = 0; kind < KQ_EXTREME_ROWS; kind++)
        kq_extreme_row(kind, kq_port_token(port, kind), width, &rig->random);
    kq_port_token(port, PEAK_FIRST)[0] = 9;
    kq_port_token(port, PEAK_LAST)[width - 1] = 9;
    for (int i = 0; i < width; i++) kq_port_token(port, ALL_NEGATIVE)[i] -= 200;
    return &port->value;
}

void kq_check_route(kq_suite *suite, const kq_kernel *kernel) {
    const struct {
        int experts, slots;
    } cases[] = {{1, 1},
                 {4, 4},
                 {8, 2},
                 {60, 4},
                 {128, 8},
                 {256, 8},
                 {300, KQ_MAX_SLOTS},
                 {512, 10},
                 {kernel->size_limit ? kernel->size_limit : 2500, 8}};
    const int *counts = KQ_SIZES(1, 2, 3, 9, 65);
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        const int experts = cases[i].experts, slots = cases[i].slots;
        if (!kq_kernel_takes(suite->device, kernel, experts)) continue;
        kq_trial trial;
        kq_trial_begin(&trial, suite, kernel, LOGIT_ROWS, kq_sizes_max(counts), "%d of %d experts", slots, experts);
        kq_rig *rig = &trial.rig;
        kq_route_op *op = &rig->op.route;
        op->slots = slots;
        op->logits = logits(rig, experts);
        op->expert_ids = &kq_rig_port(rig, (kq_port){"ids", slots, .output = true, .integers = true})->value;
        op->weights = &kq_rig_port(rig, (kq_port){"weights", slots, .output = true})->value;
        kq_check_counts(&trial, counts);
        kq_trial_end(&trial);
    }
}

void kq_check_combine(kq_suite *suite, const kq_kernel *kernel) {
    static const struct {
        int width, slots;
        bool shared;
    } cases[] = {{2048, 8, true}, {256, 8, false}, {37, 1, true}, {100, KQ_MAX_SLOTS, false}, {1301, 3, true}};
    const int *counts = KQ_SIZES(1, 2, 9, 33);
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        const int width = cases[i].width, slots = cases[i].slots;
        kq_trial trial;
        kq_trial_begin(&trial, suite, kernel, KQ_EXTREME_ROWS, kq_sizes_max(counts), "%d slots of %d%s", slots, width,
                       cases[i].shared ? ", shared expert" : "");
        kq_rig *rig = &trial.rig;
        kq_combine_op *op = &rig->op.combine;
        const kq_port *experts = kq_rig_port(rig, (kq_port){"experts", width, slots, GAP, .input = true});
        for (int kind = 0; kind < KQ_EXTREME_ROWS && rig->status == KQ_OK; kind++)
            kq_extreme_row(kind, kq_port_token(experts, kind), width, &rig->random);
        op->slots = slots;
        op->experts = &experts->value;
        op->weights = &kq_rig_port(rig, (kq_port){"weights", slots, .input = true})->value;
        op->output = &kq_rig_port(rig, (kq_port){"output", width, .gap = GAP, .input = true, .output = true})->value;
        if (cases[i].shared) {
            op->shared = &kq_rig_port(rig, (kq_port){"shared", width, .gap = GAP, .input = true})->value;
            op->shared_gate = &kq_rig_port(rig, (kq_port){"shared gate", 1, .input = true})->value;
        }
        kq_check_counts(&trial, counts);
        kq_trial_end(&trial);
    }
}

static bool is_shortlist_of(const kq_shortlist *list, const float *row, int width) {
    uint64_t least = UINT64_MAX;
    for (int i = 0, before = -1; i < KQ_SHORTLIST; before = list->tokens[i++]) {
        const int token = list->tokens[i];
        if (token <= before || token >= width || kq_bits_of(list->logits[i]) != kq_bits_of(row[token])) return false;
        least = KQ_MIN(least, kq_rank(row[token], token));
    }
    int as_good = 0;
    for (int token = 0; token < width; token++) as_good += kq_rank(row[token], token) >= least;
    return as_good == KQ_SHORTLIST;
}

/* A device may give up on an extreme row, and one that is not finite has no shortlist. */
static kq_status check_shortlists(kq_trial *trial, int tokens, const int *sources) {
    kq_rig *rig = &trial->rig;
    const kq_port *rows = &rig->ports[0], *picks = &rig->ports[1];
    kq_shortlist lists[LOGIT_ROWS];
    KQ_TRY(rig->device->backend->read_shortlists(rig->device, &rig->schedule, tokens, lists));
    for (int i = 0; i < tokens; i++) {
        const bool excused = lists[i].tokens[0] < 0 && (sources[i] < KQ_EXTREME_ROWS || rows->width < KQ_SHORTLIST);
        if (excused || (int32_t)*kq_port_result(picks, i) < 0) continue;
        if (!is_shortlist_of(&lists[i], kq_port_token(rows, sources[i]), rows->width))
            snprintf(trial->failure, sizeof trial->failure, "the shortlist of row %d is wrong", i);
    }
    return KQ_OK;
}

void kq_check_pick(kq_suite *suite, const kq_kernel *kernel) {
    const int *widths = KQ_SIZES(1, 37, 1024, 5003, suite->device_class <= KQ_EMULATOR ? 40011 : 248320);
    const int *counts = KQ_SIZES(1, 2, LOGIT_ROWS);
    for (; *widths; widths++) {
        kq_trial trial;
        kq_trial_begin(&trial, suite, kernel, LOGIT_ROWS, LOGIT_ROWS, "%d logits", *widths);
        if (suite->device->backend->read_shortlists) trial.check_further = check_shortlists;
        kq_rig *rig = &trial.rig;
        rig->op.pick.logits = logits(rig, *widths);
        rig->op.pick.output = &kq_rig_port(rig, (kq_port){"pick", 1, .output = true, .integers = true})->value;
        kq_check_counts(&trial, counts);
        kq_trial_end(&trial);
    }
}
