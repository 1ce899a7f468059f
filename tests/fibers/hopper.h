/* Hopper's primitives on host fibers. Products finish at once, and a block starts only when the one before has ended.
 */
#pragma once

KQ_INLINE void kq_wgmma(int *c, int n, const uint32_t a[4], bool a_signed, uint64_t b, bool b_signed, bool add) {
    fiber_wgmma(c, n, a, a_signed ? FIBER_S8 : FIBER_U8, b, b_signed ? FIBER_S8 : FIBER_U8, add);
}

static inline void kq_wgmma_shared(int *c, uint64_t a, bool a_signed, uint64_t b, bool b_signed, bool add) {
    const int lane = kq_thread() % KQ_WARP, row = kq_thread() % KQ_WARPGROUP / KQ_WARP * 16 + lane / 4;
    uint32_t words[4];
    for (int i = 0; i < 4; i++) words[i] = fiber_operand_words(a, row + i % 2 * 8, i / 2)[lane % 4];
    kq_wgmma(c, 128, words, a_signed, b, b_signed, add);
}

static inline void kq_wgmma_whole_f16(float *c, int n, const uint32_t a[4], uint64_t b) {
    int sums[64];
    fiber_wgmma(sums, n, a, FIBER_F16, b, FIBER_F16, false);
    for (int i = 0; i < n / 2; i++) c[i] = (float)sums[i];
}

KQ_INLINE void kq_copy_quad(void *to, const void *from) { *(kq_quad *)to = *(const kq_quad *)from; }
KQ_INLINE void kq_arrive_after_copies(kq_barrier *barrier) { kq_barrier_arrive(barrier); }

KQ_INLINE void kq_wgmma_begin(void) {}
KQ_INLINE void kq_wgmma_commit(void) {}
KQ_INLINE void kq_wgmma_wait(int running) { (void)running; }
KQ_INLINE void kq_pin(void *registers, int count) { (void)registers, (void)count; }
KQ_INLINE void kq_pin_floats(float *registers, int count) { (void)registers, (void)count; }
KQ_INLINE void kq_give_registers(void) {}
KQ_INLINE void kq_take_registers(int blocks) { (void)blocks; }

KQ_INLINE void kq_await_turn(int turn) { fiber_named_barrier(turn, 2 * KQ_WARPGROUP, true); }
KQ_INLINE void kq_give_turn(int turn) { fiber_named_barrier(turn, 2 * KQ_WARPGROUP, false); }

KQ_INLINE void kq_raise_flag(int32_t *flag, int value) {
    kq_sync_warp();
    *flag = value;
}

static inline void kq_await_flag(const int32_t *flag, int value) {
    while (*(const volatile int32_t *)flag != value) fiber_yield();
    kq_sync_warp();
}
