/* The part of tt-kmd's ioctl interface (version 2) that the card transport uses. */
#pragma once

#include <stdint.h>

enum {
    KQ_TT_DEVICE_INFO = 0xfa00,
    KQ_TT_ALLOCATE_WINDOW = 0xfa0b,
    KQ_TT_AIM_WINDOW = 0xfa0d,
    KQ_TT_WRITE_ON_CLOSE = 0xfa0e,
};

enum { KQ_TT_VENDOR = 0x1e52, KQ_TT_BLACKHOLE = 0xb140, KQ_TT_STRICT_ORDER = 1 };

typedef struct {
    uint32_t room; /* for the fields that follow */
    uint32_t filled;
    uint16_t vendor, device, unused[6];
} kq_tt_device_info;

typedef struct {
    uint64_t size, reserved;
    uint32_t id, padding;
    uint64_t uncached_offset, combining_offset, spare;
} kq_tt_window_request;

typedef struct {
    uint32_t id, padding;
    uint64_t base;
    uint16_t x, y, multicast_x, multicast_y;
    uint8_t network, multicast, ordering, unused[21];
} kq_tt_window_target;

typedef struct {
    uint32_t size, flags;
    uint8_t enabled, x, y, network;
    uint32_t padding;
    uint64_t address, word;
} kq_tt_closing_write;
