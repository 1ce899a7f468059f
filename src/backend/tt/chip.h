/* A Blackhole behind a transport: its memory, and starting, driving and stopping the firmware. */
#pragma once

#include "backend/tt/abi.h"
#include "backend/tt/transport.h"

/* The card's own firmware keeps the top 16 MiB of each bank. */
#define KQ_TT_MEMORY_BYTES (KQ_TT_BANKS * 0xff000000ull)

typedef struct {
    kq_tt_transport *transport;
    kq_tt_mailbox mailbox; /* as every tile gets it, but for the rank */
    uint32_t steps;
    bool started, lost;

    bool aimed, unconfirmed;
    uint32_t tile, last_write;
    uint64_t base;
} kq_tt_chip;

/* What goes into each tile. */
typedef struct {
    const void *firmware, *routines;
    size_t firmware_bytes, routine_bytes;
    kq_tt_common_routines common;
} kq_tt_image;

/* The chip owns the transport from here on. Call kq_tt_stop after a failure too. */
kq_status kq_tt_start(kq_tt_chip *chip, kq_tt_transport *transport, int tiles, const kq_tt_image *image);
void kq_tt_stop(kq_tt_chip *chip);

kq_status kq_tt_read_tile(kq_tt_chip *chip, uint32_t tile, uint64_t address, void *host, size_t size);
kq_status kq_tt_write_tile(kq_tt_chip *chip, uint32_t tile, uint64_t address, const void *host, size_t size);
kq_status kq_tt_read(kq_tt_chip *chip, void *host, kq_tt_address from, size_t size);
kq_status kq_tt_write(kq_tt_chip *chip, kq_tt_address to, const void *host, size_t size);

/* Rings the doorbell, and waits for the step's end. Once the chip has stopped answering, every call fails. */
kq_status kq_tt_run(kq_tt_chip *chip, const kq_tt_step *step);
