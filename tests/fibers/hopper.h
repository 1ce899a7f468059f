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
#define KQ_KEEP_REGISTERS(count) (void)(count)
#define KQ_TAKE_REGISTERS(count) (void)(count)

KQ_INLINE int kq_shuffle_in_quad(int x, int t) { return kq_shuffle_int(x, kq_lane_id() / 4 * 4 + t); }

static inline kq_quad kq_load_across(const void *own) {
    const uint32_t *words = own;
    const fiber_offer *all = fiber_exchange((fiber_offer){{words[0], words[1], words[2], words[3]}});
    kq_quad quad;
    for (int i = 0; i < 4; i++) quad.word[i] = all[8 * i + kq_lane_id() / 4].word[kq_lane_id() % 4];
    return quad;
}

static inline uint32_t kq_select_by_nibbles(const uint32_t table[2], uint32_t nibbles, int high) {
    uint32_t selected = 0;
    for (int i = 0; i < 4; i++) {
        const uint32_t nibble = nibbles >> (8 * i + 4 * high), byte = ((const uint8_t *)table)[nibble & 7];
        selected |= (nibble & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return selected;
}

static inline uint32_t kq_nanoseconds(void) {
    static uint32_t now;
    return now += 100;
}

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
