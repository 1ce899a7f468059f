/* The primitives on AMD GPUs, from RDNA2 on, in waves of 32 lanes. cuda.h says what each does. */
#pragma once

/* RDNA's steady counter runs at 100 MHz. */
KQ_INLINE void kq_stamp(uint64_t *stamp) {
    __hip_atomic_fetch_max(stamp, 10 * __builtin_readsteadycounter(), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

/* The body reads its arguments where they are: a copy that is indexed would go to scratch memory. A work-group
 * processor has twice the registers of NVIDIA's multiprocessor, so `blocks` sets no bound. */
#define KQ_KERNEL(name, type, threads, blocks) KQ_KERNEL_EXPANDED(name, type, threads)
#define KQ_KERNEL_EXPANDED(name, type, threads)                                                                    \
    KQ_INLINE void name##_body(const type *args);                                                                  \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void name(type, uint64_t *stamp) { \
        name##_body((const type *)__builtin_amdgcn_kernarg_segment_ptr());                                         \
        if (stamp && __builtin_amdgcn_workitem_id_x() == 0) kq_stamp(stamp);                                       \
    }                                                                                                              \
    KQ_INLINE void name##_body(const type *args)

#define KQ_SHARED __attribute__((shared, aligned(128)))
/* A load through a pointer of unknown kind also counts as one of shared memory, and every shuffle waits for it. */
#define KQ_GLOBAL __attribute__((address_space(1)))

KQ_INLINE uint8_t *kq_shared(void) {
    extern KQ_SHARED uint8_t launch_shared[];
    return launch_shared;
}

/* WMMA adds up the products of lanes 16 apart, and kq_mma those of neighbours. So the kernels' lanes are the
 * hardware's with bits 0 and 4 exchanged. This turns either number into the other. */
KQ_INLINE int kq_renumber(int lane) { return (lane & ~17) | (lane >> 4 & 1) | (lane & 1) << 4; }
KQ_INLINE int kq_hardware_lane(void) { return (int)(__builtin_amdgcn_workitem_id_x() % KQ_WARP); }
KQ_INLINE int kq_own_lane(void) { return kq_renumber(kq_hardware_lane()); }

/* The compiler learns that a warp's number is one scalar. It does not learn that the lane is the same at every call, or
 * it would work out every format's addresses ahead of the loops, and run out of registers. */
KQ_INLINE int kq_thread(void) {
    const int warp = __builtin_amdgcn_readfirstlane((int)__builtin_amdgcn_workitem_id_x() / KQ_WARP);
    int lane = kq_own_lane();
    asm volatile("" : "+v"(lane));
    return (warp & 31) * KQ_WARP | (lane & 31);
}

KQ_INLINE int kq_threads(void) { return __builtin_amdgcn_workgroup_size_x(); }
KQ_INLINE int kq_block(void) { return (int)__builtin_amdgcn_workgroup_id_x(); }
/* The first hidden argument, from version 5 of the code object. */
KQ_INLINE int kq_blocks(void) { return *(const int *)__builtin_amdgcn_implicitarg_ptr(); }

KQ_INLINE void kq_sync_block(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KQ_INLINE void kq_sync_warp(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/* Kernels do not overlap here. */
KQ_INLINE void kq_await_previous(void) {}
KQ_INLINE void kq_release_next(void) {}

/* ---- Within a warp ---- */

KQ_INLINE uint32_t kq_shuffle(uint32_t x, int lane) {
    const int source = kq_renumber(lane & (KQ_WARP - 1));
    if (__builtin_constant_p(source)) return __builtin_amdgcn_readlane(x, source);
    return __builtin_amdgcn_ds_bpermute(4 * source, x);
}

KQ_INLINE uint32_t kq_swap(uint32_t x, int mask) {
    enum { ROW_XOR = 0x160, ALL = 15 };
    switch (__builtin_constant_p(mask) ? kq_renumber(mask) : 0) {
    case 1: return __builtin_amdgcn_update_dpp(0u, x, ROW_XOR + 1, ALL, ALL, true);
    case 2: return __builtin_amdgcn_update_dpp(0u, x, ROW_XOR + 2, ALL, ALL, true);
    case 4: return __builtin_amdgcn_update_dpp(0u, x, ROW_XOR + 4, ALL, ALL, true);
    case 8: return __builtin_amdgcn_update_dpp(0u, x, ROW_XOR + 8, ALL, ALL, true);
    case 16: return __builtin_amdgcn_permlanex16(x, x, 0x76543210, 0xfedcba98, false, true);
    default: return kq_shuffle(x, kq_own_lane() ^ mask);
    }
}

KQ_INLINE uint32_t kq_ballot(bool x) { return __builtin_amdgcn_ballot_w32(kq_shuffle(x, kq_hardware_lane())); }
KQ_INLINE int kq_lowest_bit(uint32_t x) { return __builtin_ffs((int)x) - 1; }

KQ_INLINE uint32_t kq_warp_max(uint32_t x) {
    KQ_UNROLL
    for (int mask = 1; mask < KQ_WARP; mask *= 2) x = __builtin_elementwise_max(x, kq_swap(x, mask));
    return x;
}

/* ---- Arithmetic ---- */

KQ_INLINE uint32_t kq_permute(uint32_t low, uint32_t high, uint32_t selector) {
    const uint32_t spread = (selector & 0xff) | (selector & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (spread | spread << 4) & 0x07070707);
}

KQ_INLINE int kq_dot(uint32_t a, bool a_signed, uint32_t b, int sum) {
#ifdef __GFX10__
    /* RDNA2 cannot mix signs. An unsigned byte is 128 more than the signed one with its top bit flipped. */
    const uint32_t tops = 0x80808080;
    if (a_signed) return __builtin_amdgcn_sdot4(a, b, sum, false);
    return __builtin_amdgcn_sdot4(a ^ tops, b, sum, false) - __builtin_amdgcn_sdot4(tops, b, 0, false);
#else
    return a_signed ? __builtin_amdgcn_sudot4(true, a, true, b, sum, false)
                    : __builtin_amdgcn_sudot4(false, a, true, b, sum, false);
#endif
}

KQ_INLINE uint32_t kq_small_halves(uint32_t pair) {
    typedef _Float16 halves __attribute__((ext_vector_type(2)));
    return __builtin_bit_cast(uint32_t, __builtin_bit_cast(halves, pair | 0x64006400) - (_Float16)1024);
}

#include "backend/gpu/kernels/amd_mma.h"

/* ---- Memory ---- */

typedef uint32_t kq_four_words __attribute__((ext_vector_type(4)));

KQ_INLINE kq_four_words kq_load_global(const uint8_t *address) { return *(const KQ_GLOBAL kq_four_words *)address; }

KQ_INLINE int kq_atomic_add(int32_t *counter, int amount) {
    return __hip_atomic_fetch_add(counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

KQ_INLINE kq_quad kq_load_once(const uint8_t *address) { return __builtin_bit_cast(kq_quad, kq_load_global(address)); }
KQ_INLINE void kq_prefetch(const void *, int) {}

/* A copy passes through registers, and is done when it returns. */
KQ_INLINE void kq_copy_barrier_init(kq_barrier *, int) {}
KQ_INLINE void kq_yield_shared(void) {}
KQ_INLINE void kq_see_earlier(void) {}
KQ_INLINE void kq_linger(void) {}
KQ_INLINE void kq_barrier_wait(kq_barrier *, int) { kq_sync_warp(); }

KQ_INLINE void kq_copy_start(kq_barrier *, void *to, const void *from, int bytes, bool) {
    enum { IN_FLIGHT = 5, STRIDE = 16 * KQ_WARP }; /* enough for a step of 4-bit weights */
    KQ_NO_UNROLL
    for (int first = 0; first < bytes; first += IN_FLIGHT * STRIDE) {
        const int own = first + 16 * kq_hardware_lane();
        kq_four_words loaded[IN_FLIGHT];
        KQ_UNROLL
        for (int i = 0; i < IN_FLIGHT; i++)
            loaded[i] = kq_load_global((const uint8_t *)from + (unsigned)KQ_MIN(own + i * STRIDE, bytes - 16));
        KQ_UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) /* lanes past the end repeat the last 16 bytes, and so need no branch */
            *(kq_four_words *)((uint8_t *)to + KQ_MIN(own + i * STRIDE, bytes - 16)) = loaded[i];
    }
}
