/* Loops that do nothing but read, or nothing but multiply bytes. */
#pragma once

#include "backend/cpu/kernels/dots.h"

/* `size` is a multiple of LINE. */
static uint32_t read_memory(const void *data, size_t size) {
    kq_lane sum = kq_lane_of(0);
    for (size_t at = 0; at < size; at += LINE) {
        fetch_near(data, at + FETCH_DISTANCE);
        UNROLLED (i, LINE / LANE_BYTES) sum += load((const uint8_t *)data + at + i * LANE_BYTES);
    }
    return reduce(add_integers, sum);
}

static uint32_t byte_dots(size_t multiplies) {
    enum { CHAINS = 12 };
    kq_lane partials[CHAINS], operand = kq_lane_of((uint32_t)multiplies), sum = kq_lane_of(0);
    UNROLLED (i, CHAINS) partials[i] = kq_lane_of((uint32_t)i);
    for (size_t done = 0; done < multiplies; done += (size_t)CHAINS * LANE_BYTES)
        UNROLLED (i, CHAINS) {
            PIN(operand);
            partials[i] = add_byte_products(partials[i], operand, LANES > 1 ? operand : partials[i]);
            PIN(partials[i]);
        }
    UNROLLED (i, CHAINS) sum += partials[i];
    return reduce(add_integers, sum);
}
