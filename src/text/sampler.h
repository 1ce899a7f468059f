/* Sampling from a device's shortlist, in place of the whole row of logits. */
#pragma once

#include "base/shortlist.h"
#include "keepquant.h"

/* Whether a shortlist will mostly do for these settings. */
bool kq_sampler_takes_shortlists(const kq_sampler *sampler);
/* The token that kq_sample picks from the shortlist's row, or -1 if it takes the row to tell. */
kq_token kq_sample_shortlist(kq_sampler *sampler, const kq_shortlist *shortlist, const kq_token *history,
                             size_t length);
