/* The scalar steps of choosing experts and tokens. */
#pragma once

#include "base/exact.h"

/* Higher logits rank first, and lower indices among equals. */
KQ_INLINE uint64_t kq_rank(float logit, int index) { return (uint64_t)kq_order_key(logit) << 32 | ~(uint32_t)index; }
KQ_INLINE int32_t kq_ranked_index(uint64_t rank) { return (int32_t) ~(uint32_t)rank; }

/* A chosen expert's weight, before it is divided by their sum. A NaN or an infinity ranks first, and makes all NaN. */
KQ_INLINE float kq_route_weight(float logit, float highest) { return kq_exp(logit - highest) + highest * 0.0f; }
