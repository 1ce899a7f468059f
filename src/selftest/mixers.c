#include "selftest/mixers.h"

#include "base/random.h"

enum { GAP = 8 };

int kq_mixer_head_size(const kq_suite *suite, const kq_kernel *kernel, int size) {
    if (size == KQ_SMALLEST_HEAD) size = kernel->size_step ? KQ_ROUND_UP(8, kernel->size_step) : 8;
    return kq_kernel_takes(suite->device, kernel, size) ? size : 0;
}

kq_port *kq_mixer_input(kq_rig *rig, int width) {
    return kq_rig_port(rig, (kq_port){"input", width, .gap = GAP, .input = true});
}

const kq_value *kq_mixer_output(kq_rig *rig, int width) {
    return &kq_rig_port(rig, (kq_port){"output", width, .gap = GAP, .output = true})->value;
}

void kq_scale_port(const kq_rig *rig, const kq_port *port, float factor) {
    for (size_t i = 0; i < (size_t)rig->pool_tokens * port->width; i++) port->pool[i] *= factor;
}

void kq_extreme_heads(kq_rig *rig, const kq_port *port, int head_size, int kinds) {
    for (size_t i = 0; i < (size_t)rig->pool_tokens * port->width; i += head_size)
        kq_extreme_row(kq_random(&rig->random) % kinds, port->pool + i, head_size, &rig->random);
}

void kq_check_batchings(kq_trial *trial) {
    if (trial->suite->device_class > KQ_EMULATOR)
        kq_check_sequences(trial, "whole runs", 1, KQ_SIZES(KQ_TRIAL_TOKENS), false);
    /* These add up to a span, so single tokens fall on both sides of every boundary. */
    kq_check_sequences(trial, "single tokens at the spans' ends", 1, KQ_SIZES(1, 1, 123, 1, 1, 1), false);
    if (trial->suite->device_class == KQ_SIMULATOR && trial->rig.pool_tokens > 100) return;
    kq_check_sequences(trial, "uneven runs in 3 slots", 3, KQ_SIZES(2, 29, 1, 77, 3, 10, 8, 17, 1, 65), false);
    if (kq_sizes_max(trial->lengths) <= 40)
        kq_check_sequences(trial, "single tokens in 8 slots", 8, KQ_SIZES(1), false);
    if (trial->suite->device_class > KQ_EMULATOR || trial->rig.pool_tokens < 100)
        kq_check_sequences(trial, "tentative tokens in 2 slots", 2, KQ_SIZES(4, 2, 9, 1, 70, 3, 24), true);
}

const int kq_short_sequences[] = {19, 1, 2, 33, 3, 5, 4, 9, 1, 12, 0};
