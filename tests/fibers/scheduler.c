#include "fibers/scheduler.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum {
    WARP = 32,
    WARPS = FIBER_MOST_THREADS / WARP,
    STACK_BYTES = (64 << 10) + 320,
    GUARD_BYTES = 64 << 10,
    SHARED_ROOM = 256 << 10
};

typedef struct {
    int arrived;
    unsigned phase;
} barrier;

typedef struct {
    jmp_buf resume;
    bool created, done;
} fiber;

fiber_place fiber_now;

static fiber fibers[FIBER_MOST_THREADS];
static jmp_buf scheduler;
static const fiber_kernel *running;
static const void *running_args;
static int live_threads;
static bool progressed, lanes_progressed;

static barrier block_barrier, named_barriers[2], warp_barriers[WARPS];
static fiber_offer offers[WARPS][2][WARP];

static void fail(const char *what) {
    fprintf(stderr, "fibers: %s, in block %d\n", what, fiber_now.block);
    abort();
}

void fiber_progress(void) { progressed = lanes_progressed = true; }

void fiber_yield(void) {
    if (!_setjmp(fibers[fiber_now.thread].resume)) _longjmp(scheduler, 1);
}

static void release_if_full(barrier *gate, int count) {
    if (gate->arrived < count) return;
    gate->arrived = 0;
    gate->phase++;
}

static void arrive(barrier *gate, int count, bool wait) {
    const unsigned phase = gate->phase;
    gate->arrived++;
    fiber_progress();
    release_if_full(gate, count);
    while (wait && gate->phase == phase) fiber_yield();
}

void fiber_sync_block(void) { arrive(&block_barrier, live_threads, true); }

void fiber_named_barrier(int index, int count, bool wait) { arrive(named_barriers + index, count, wait); }

const fiber_offer *fiber_exchange(fiber_offer offer) {
    barrier *gate = warp_barriers + fiber_now.thread / WARP;
    fiber_offer *all = offers[fiber_now.thread / WARP][gate->phase % 2];
    all[fiber_now.thread % WARP] = offer;
    arrive(gate, WARP, true);
    return all;
}

/* A fiber lives on from block to block, because making one takes system calls. */
static void fiber_main(void) {
    for (;;) {
        running->body(running_args);
        fibers[fiber_now.thread].done = true;
        release_if_full(&block_barrier, --live_threads);
        fiber_progress();
        fiber_yield();
    }
}

static uint8_t *map(size_t size) {
    uint8_t *memory = mmap(NULL, size + GUARD_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail("out of memory");
    mprotect(memory + size, GUARD_BYTES, PROT_NONE);
    return memory;
}

static void resume(int thread) {
    static uint8_t *stacks;
    fiber *next = fibers + thread;
    fiber_now.thread = thread;
    if (next->done || _setjmp(scheduler)) return;
    if (next->created) _longjmp(next->resume, 1);
    if (!stacks) stacks = map((size_t)FIBER_MOST_THREADS * STACK_BYTES);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks + (size_t)thread * STACK_BYTES, .ss_size = STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    next->created = true;
    setcontext(&context);
}

static bool run_warp(int warp) {
    lanes_progressed = false;
    for (int lane = 0; lane < WARP; lane++) resume(warp * WARP + lane);
    return lanes_progressed;
}

/* Each warp runs until it must wait for another. That is the schedule most likely to expose a missing barrier, and
 * blocks take turns at doing it backwards. One warp moves only when no other can, which exposes a phase that it misses.
 */
static void run_block(int threads) {
    static unsigned blocks_run;
    const int warps = threads / WARP, laggard = (int)(blocks_run++ % (unsigned)warps);
    live_threads = threads;
    block_barrier = named_barriers[0] = named_barriers[1] = (barrier){0};
    memset(warp_barriers, 0, sizeof warp_barriers);
    for (int thread = 0; thread < threads; thread++) fibers[thread].done = false;
    while (live_threads) {
        progressed = false;
        for (int i = 0; i < warps; i++) {
            const int warp = fiber_now.block % 2 ? warps - 1 - i : i;
            while (warp != laggard && run_warp(warp)) continue;
        }
        if (!progressed && !run_warp(laggard)) fail("deadlock");
    }
}

void fiber_run_grid(const fiber_kernel *kernel, const void *args, int blocks, int threads, size_t shared_bytes) {
    static uint8_t *shared;
    if (!shared) shared = map(SHARED_ROOM);
    running = kernel, running_args = args;
    shared_bytes = (shared_bytes + 15) / 16 * 16;
    for (int block = 0; block < blocks; block++) {
        fiber_now = (fiber_place){0, threads, block, blocks, shared + SHARED_ROOM - shared_bytes};
        memset(fiber_now.shared, 0xff, shared_bytes);
        run_block(threads);
    }
}
