/* Rotary position embedding: each pair's step, with the file's divisors and linear or YaRN scaling. */
#pragma once

#include "model/net.h"

/* Gives kq_attention_op's `rope_steps` and `rope_gain` for the current layer. */
const kq_vector *kq_rope(kq_net *net, int head_size, float *gain);
