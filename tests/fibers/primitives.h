/* The GPU primitives on host fibers. src/backend/gpu/kernels/cuda.h says what each does. */
#pragma once

#include <string.h>

#include "fibers/products.h"
#include "fibers/scheduler.h"

#define KQ_KERNEL(name, type, threads, blocks) KQ_KERNEL_EXPANDED(name, type, threads)
#define KQ_KERNEL_EXPANDED(name, type, threads)                                                             \
    static void name##_body(const type *args);                                                              \
    static void name##_entry(const void *args) { name##_body(args); }                                       \
    __attribute__((visibility("default"))) const fiber_kernel name = {name##_entry, sizeof(type), threads}; \
    static void name##_body(const type *args)

#define KQ_SHARED static __attribute__((aligned(128)))

KQ_INLINE uint8_t *kq_shared(void) { return fiber_now.shared; }
KQ_INLINE int kq_thread(void) { return fiber_now.thread; }
KQ_INLINE int kq_threads(void) { return fiber_now.threads; }
KQ_INLINE int kq_block(void) { return fiber_now.block; }
KQ_INLINE int kq_blocks(void) { return fiber_now.blocks; }
KQ_INLINE void kq_sync_block(void) { fiber_sync_block(); }
KQ_INLINE void kq_sync_warp(void) { fiber_shuffle(0, 0); }
KQ_INLINE void kq_await_previous(void) {}
KQ_INLINE void kq_release_next(void) {}

KQ_INLINE uint32_t kq_shuffle(uint32_t x, int lane) { return fiber_shuffle(x, lane); }
KQ_INLINE uint32_t kq_swap(uint32_t x, int mask) { return fiber_shuffle(x, kq_thread() ^ mask); }
KQ_INLINE uint32_t kq_ballot(bool x) { return fiber_ballot(x); }
KQ_INLINE uint32_t kq_warp_max(uint32_t x) { return fiber_warp_max(x); }
KQ_INLINE int kq_lowest_bit(uint32_t x) { return __builtin_ctz(x); }

KQ_INLINE uint32_t kq_permute(uint32_t low, uint32_t high, uint32_t selector) {
    return fiber_permute(low, high, selector);
}
KQ_INLINE int kq_dot(uint32_t a, bool a_signed, uint32_t b, int sum) { return sum + fiber_dot(a, a_signed, b); }
KQ_INLINE uint32_t kq_small_halves(uint32_t pair) {
    return kq_to_f16((float)(pair & 0xffff)) | (uint32_t)kq_to_f16((float)(pair >> 16)) << 16;
}

KQ_INLINE void kq_mma(int c[4], const uint32_t a[4], bool a_signed, const uint32_t b[2], bool b_signed) {
    fiber_mma(c, a, a_signed ? FIBER_S8 : FIBER_U8, b, b_signed ? FIBER_S8 : FIBER_U8);
}

KQ_INLINE void kq_mma_whole_f16(float c[4], const uint32_t a[4], const uint32_t b[2]) {
    int sums[4] = {0};
    fiber_mma(sums, a, FIBER_F16, b, FIBER_F16);
    for (int i = 0; i < 4; i++) c[i] += (float)sums[i];
}

KQ_INLINE int kq_atomic_add(int32_t *counter, int amount) { return (*counter += amount) - amount; }
KQ_INLINE kq_quad kq_load_once(const uint8_t *address) { return *(const kq_quad *)address; }
KQ_INLINE uint32_t kq_shared_address(const void *pointer) { return (uint32_t)((const uint8_t *)pointer - kq_shared()); }

/* It touches the last byte, so that a range past a guarded buffer faults. */
KQ_INLINE void kq_prefetch(const void *address, int bytes) { (void)((const volatile uint8_t *)address)[bytes - 1]; }

typedef struct {
    uint16_t expected, arrived, phase;
} fiber_copy_barrier;

KQ_INLINE void kq_copy_barrier_init(kq_barrier *barrier, int copies) {
    *(fiber_copy_barrier *)barrier = (fiber_copy_barrier){(uint16_t)copies, 0, 0};
}

static inline void kq_barrier_arrive(kq_barrier *barrier) {
    fiber_copy_barrier *own = (fiber_copy_barrier *)barrier;
    if (++own->arrived == own->expected) own->arrived = 0, own->phase++;
    fiber_progress();
}

KQ_INLINE void kq_yield_shared(void) {}
KQ_INLINE void kq_see_earlier(void) {}
KQ_INLINE void kq_linger(void) {}

#define KQ_STAGES(ring_depth) ((ring_depth) > 0)

static inline void kq_copy_pieces_start(kq_barrier *barrier, void *to, const void *from, int bytes, int count,
                                        int stride, bool streamed) {
    (void)streamed;
    if (kq_thread() % KQ_WARP) return;
    for (size_t i = 0; i < (size_t)count && bytes; i++) {
        if (!from || ((uintptr_t)to | (uintptr_t)from | (uintptr_t)bytes | (uintptr_t)stride) % 16) __builtin_trap();
        memcpy((uint8_t *)to + i * bytes, (const uint8_t *)from + i * stride, (size_t)bytes);
    }
    kq_barrier_arrive(barrier);
}

KQ_INLINE void kq_copy_start(kq_barrier *barrier, void *to, const void *from, int bytes, bool streamed) {
    kq_copy_pieces_start(barrier, to, from, bytes, 1, 0, streamed);
}

static inline void kq_barrier_wait(kq_barrier *barrier, int parity) {
    while (((volatile fiber_copy_barrier *)barrier)->phase % 2 == parity) fiber_yield();
    kq_sync_warp();
}
