/* The highest logits of a row. They are all that a sampler with a small top-k needs from a device. */
#pragma once

#include <stdint.h>

enum { KQ_SHORTLIST = 128 };

/* In the order of their tokens, and of equal logits the earlier. A device that gives up leaves tokens[0] at -1. */
typedef struct {
    int32_t tokens[KQ_SHORTLIST];
    float logits[KQ_SHORTLIST];
} kq_shortlist;
