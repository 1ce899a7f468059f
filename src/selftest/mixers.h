/* What the checks of the two ops with memory share: attention and the delta rule. */
#pragma once

#include "selftest/extremes.h"
#include "selftest/trial.h"

enum { KQ_SMALLEST_HEAD = 0 }; /* stands for the least size that a kernel takes */

/* Lengths, ending with 0. */
extern const int kq_short_sequences[];

/* 0 if the kernel does not take this size. */
int kq_mixer_head_size(const kq_suite *suite, const kq_kernel *kernel, int size);

kq_port *kq_mixer_input(kq_rig *rig, int width);
const kq_value *kq_mixer_output(kq_rig *rig, int width);
void kq_scale_port(const kq_rig *rig, const kq_port *port, float factor);
/* Gives each head of each token one of the first `kinds` kinds of row. */
void kq_extreme_heads(kq_rig *rig, const kq_port *port, int head_size, int kinds);

/* The trial's sequences, cut into runs in every way that the device has time for. */
void kq_check_batchings(kq_trial *trial);
