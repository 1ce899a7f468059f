/* Runs a grid on one host thread: its blocks one after another, and a block's threads as fibers that switch only when
 * they wait. A deadlock aborts. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FIBER_MOST_THREADS = 1024, FIBER_MOST_SHARED = 227 * 1024 };

typedef struct {
    void (*body)(const void *args);
    size_t args_size;
    int most_threads;
} fiber_kernel;

typedef struct {
    int thread, threads, block, blocks;
    uint8_t *shared; /* poisoned, and followed by a guard page */
} fiber_place;

extern fiber_place fiber_now;

void fiber_run_grid(const fiber_kernel *kernel, const void *args, int blocks, int threads, size_t shared_bytes);

/* For a wait on memory: lets the others run. fiber_progress says that something they might wait for has happened. */
void fiber_yield(void);
void fiber_progress(void);

void fiber_sync_block(void);

/* Barrier 0 or 1, which ends a phase when `count` threads have arrived. */
void fiber_named_barrier(int index, int count, bool wait);

/* What each lane of a warp brings to an exchange. */
typedef struct {
    uint32_t word[6];
} fiber_offer;

/* Waits for the whole warp, and returns its 32 offers. They last until the next exchange but one. */
const fiber_offer *fiber_exchange(fiber_offer offer);
