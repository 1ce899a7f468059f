/* Comparing a device's step with a solved trial, and saying what differs. */
#pragma once

#include "selftest/trial.h"

/* As kq_rig_step. A wrong result is no failed call: it is told in trial->failure. */
kq_status kq_trial_step(kq_trial *trial, kq_batch batch, const int *sources);
/* Appends to trial->failure. */
__attribute__((format(printf, 2, 3))) void kq_explain(kq_trial *trial, const char *format, ...);
