/* Storing a float as an element of a float format. kq_decode_row reads them back. */
#pragma once

#include <string.h>

#include "base/half.h"
#include "keepquant.h"

/* `elements` may be unaligned. */
static inline void kq_store_element(kq_element element, void *elements, size_t index, float x) {
    const uint16_t half = element == KQ_F16 ? kq_to_f16(x) : kq_to_bf16(x);
    if (element == KQ_F32) memcpy((char *)elements + index * sizeof x, &x, sizeof x);
    else memcpy((char *)elements + index * sizeof half, &half, sizeof half);
}
