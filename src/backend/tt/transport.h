/* The host's only way to a Blackhole: a window of 2 MiB that can be aimed at any tile. Nothing above this knows whether
 * a card or the simulator is behind it. */
#pragma once

#include "keepquant.h"

enum { KQ_TT_WINDOW = 2 << 20 };

typedef struct kq_tt_transport kq_tt_transport;

struct kq_tt_transport {
    /* `base` is a multiple of KQ_TT_WINDOW. Accesses through the window arrive in order. */
    kq_status (*aim)(kq_tt_transport *transport, uint32_t tile, uint64_t base);
    void (*read)(kq_tt_transport *transport, uint32_t offset, void *host, uint32_t size);
    void (*write)(kq_tt_transport *transport, uint32_t offset, const void *host, uint32_t size);
    /* Optional: has a word written if the process dies. */
    kq_status (*write_on_exit)(kq_tt_transport *transport, uint32_t tile, uint32_t address, uint32_t word);
    /* Lets the device work for a moment. One that shows no progress over `patience` of these has stopped. */
    void (*idle)(kq_tt_transport *transport);
    int patience;
    void (*close)(kq_tt_transport *transport);
};

/* Whether the tt-kmd node at `path` is a Blackhole. It leaves the card's power state alone. */
kq_status kq_tt_probe_card(const char *path);
kq_status kq_tt_open_card(const char *path, kq_tt_transport **transport);

/* `path` is libttsim.so. A process has one simulated chip, which keeps its contents from one opening to the next. */
kq_status kq_tt_open_simulator(const char *path, kq_tt_transport **transport);
