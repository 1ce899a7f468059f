/* The primitives that only Hopper has: products by a warpgroup of four warps, which run behind the code that asked for
 * them. KQ_HOPPER_PRIMITIVES names another header that defines the same. */
#pragma once

#include "backend/gpu/kernels/primitives.h"

enum { KQ_WARPGROUP = 4 * KQ_WARP, KQ_CORE_MATRIX_BYTES = 128 };

/* An operand in shared memory: core matrices of 8 rows by 16 bytes, consecutive along a row, with `stride` bytes from
 * one 8 rows to the next. Product `k` takes bytes 32k to 32k + 31 of each row. */
KQ_INLINE uint64_t kq_operand(uint32_t address, int stride, int k) {
    return (uint64_t)(stride / 16) << 32 |
           (address / 16 + (k * 2 * KQ_CORE_MATRIX_BYTES / 16 + (KQ_CORE_MATRIX_BYTES / 16 << 16)));
}

/* The same with a row's two parts of a product side by side, and swapped in rows 4 to 7. It is aligned to 256 bytes. */
KQ_INLINE uint64_t kq_swizzled_operand(uint32_t address, int stride, int k) {
    return (uint64_t)3 << 62 | kq_operand(address, stride, k);
}

#ifdef KQ_HOPPER_PRIMITIVES
#include KQ_HOPPER_PRIMITIVES
#else

/* clang-format off */
#define KQ_4(how, x, i) how(x[i]), how(x[i + 1]), how(x[i + 2]), how(x[i + 3])
#define KQ_16(how, x, i) KQ_4(how, x, i), KQ_4(how, x, i + 4), KQ_4(how, x, i + 8), KQ_4(how, x, i + 12)
#define KQ_32(how, x, i) KQ_16(how, x, i), KQ_16(how, x, i + 16)
#define KQ_LIST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define KQ_LIST_32 KQ_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define KQ_LIST_64 KQ_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                              ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define KQ_WGMMA "wgmma.mma_async.sync.aligned.m64n"

#define KQ_FROM_REGISTERS(kind, how, tail)                                                             \
    if (n == 64)                                                                                       \
        asm volatile(KQ_WGMMA "64" kind " {" KQ_LIST_32 "}, {%32,%33,%34,%35}, %36, " tail ";"         \
                     : KQ_32(how, c, 0) : KQ_4("r", a, 0), "l"(b));                                    \
    else                                                                                               \
        asm volatile(KQ_WGMMA "128" kind " {" KQ_LIST_64 "}, {%64,%65,%66,%67}, %68, " tail ";"        \
                     : KQ_32(how, c, 0), KQ_32(how, c, 32) : KQ_4("r", a, 0), "l"(b))

#define KQ_FROM_SHARED(kind, how, tail)                                                                \
    asm volatile(KQ_WGMMA "128" kind " {" KQ_LIST_64 "}, %64, %65, " tail ";"                          \
                 : KQ_32(how, c, 0), KQ_32(how, c, 32) : "l"(a), "l"(b))

#define KQ_ADD_OR_SET(form, types) \
    if (add) { form("k32.s32." types, "+r", "1"); } else { form("k32.s32." types, "=r", "0"); }

#define KQ_BY_SIGNS(form)                                             \
    if (a_signed && b_signed) { KQ_ADD_OR_SET(form, "s8.s8") }        \
    else if (a_signed) { KQ_ADD_OR_SET(form, "s8.u8") }               \
    else if (b_signed) { KQ_ADD_OR_SET(form, "u8.s8") }               \
    else { KQ_ADD_OR_SET(form, "u8.u8") }
/* clang-format on */

/* C (+)= A B over bytes, 64 x 32 by 32 x n, for n of 64 or 128. Each warp has 16 rows, and its a and each four of c
 * are as for kq_mma. */
KQ_INLINE void kq_wgmma(int *c, int n, const uint32_t a[4], bool a_signed, uint64_t b, bool b_signed, bool add) {
    KQ_BY_SIGNS(KQ_FROM_REGISTERS);
}

/* The same for n = 128, with A in shared memory too. */
KQ_INLINE void kq_wgmma_shared(int *c, uint64_t a, bool a_signed, uint64_t b, bool b_signed, bool add) {
    KQ_BY_SIGNS(KQ_FROM_SHARED);
}

/* C = A B, as kq_mma_whole_f16. */
KQ_INLINE void kq_wgmma_whole_f16(float *c, int n, const uint32_t a[4], uint64_t b) {
    KQ_FROM_REGISTERS("k16.f32.f16.f16", "=f", "0, 1, 1, 0");
}

/* Products come in batches between these two. kq_wgmma_wait leaves at most 0 or 1 batches running. */
KQ_INLINE void kq_wgmma_begin(void) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KQ_INLINE void kq_wgmma_commit(void) { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
KQ_INLINE void kq_wgmma_wait(int running) {
    if (running) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    else asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/* Keeps the compiler from moving work on these registers across a begin or a wait. */
KQ_INLINE void kq_pin(void *registers, int count) {
    KQ_UNROLL
    for (int i = 0; i < 128; i++)
        if (i < count) asm volatile("" : "+r"(((uint32_t *)registers)[i])::"memory");
}

KQ_INLINE void kq_pin_floats(float *registers, int count) {
    KQ_UNROLL
    for (int i = 0; i < 128; i++)
        if (i < count) asm volatile("" : "+f"(registers[i])::"memory");
}

/* A thread arrives at a barrier, as a warp does with a copy. */
KQ_INLINE void kq_barrier_arrive(kq_barrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(kq_shared_address(barrier)) : "memory");
}

/* A thread starts to copy 16 bytes from global to shared memory. It can then arrive at a barrier once all its copies
 * have landed. For short pieces this is much cheaper than kq_copy_start. */
KQ_INLINE void kq_copy_quad(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(kq_shared_address(to)), "l"(from) : "memory");
}

KQ_INLINE void kq_arrive_after_copies(kq_barrier *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(kq_shared_address(barrier)) : "memory");
}

/* A clock that wraps around. */
KQ_INLINE uint32_t kq_nanoseconds(void) {
    uint32_t now;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
    return now;
}

/* Two warpgroups take turns: one awaits turn 0 or 1, and the other gives it. */
KQ_INLINE void kq_await_turn(int turn) { asm volatile("bar.sync %0, 256;" ::"r"(1 + turn) : "memory"); }
KQ_INLINE void kq_give_turn(int turn) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + turn) : "memory"); }

/* Warpgroups that fetch give up all but `count` of their registers, and those that multiply take them. */
#define KQ_KEEP_REGISTERS(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 " #count ";")
#define KQ_TAKE_REGISTERS(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 " #count ";")

/* The value of lane t of the caller's four. */
KQ_INLINE int kq_shuffle_in_quad(int x, int t) { return __shfl_sync(~0u, x, t, 4); }

/* Lane 4g + t gets, in word i, word t of the 16 bytes of shared memory that lane 8i + g names. */
KQ_INLINE kq_quad kq_load_across(const void *own) {
    kq_quad quad;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(quad.word[0]), "=r"(quad.word[1]), "=r"(quad.word[2]), "=r"(quad.word[3])
                 : "r"(kq_shared_address(own))
                 : "memory");
    return quad;
}

/* Of eight constant bytes, those that the low (0) or high (1) nibbles of a stored word name. A nibble of 8 or more
 * gives the top bit of its byte in all places. */
KQ_INLINE uint32_t kq_select_by_nibbles(const uint32_t table[2], uint32_t nibbles, int high) {
    return kq_select_levels(table, kq_half_word(nibbles, high));
}

/* A warp hands what it has written to global memory to a warp of another block. */
KQ_INLINE void kq_raise_flag(int32_t *flag, int value) {
    __threadfence();
    kq_sync_warp();
    if (kq_lane_id() == 0) asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

/* Blocks start in the order of their numbers. So the flag must be a lower block's, or this could wait for ever on a
 * busy GPU. */
KQ_INLINE void kq_await_flag(const int32_t *flag, int value) {
    int seen;
    do asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    while (seen != value);
    kq_sync_warp();
}

#endif
