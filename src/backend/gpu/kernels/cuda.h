/* The primitives on NVIDIA GPUs, from sm_75 on. */
#pragma once

/* For the timeline: raises *stamp to the time in nanoseconds. */
KQ_INLINE void kq_stamp(unsigned long long *stamp) {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    atomicMax(stamp, now);
}

/* Opens the definition of a kernel, whose body has `const type *args`. At least `blocks` blocks of at most `threads`
 * threads fit on a multiprocessor. */
#define KQ_KERNEL(name, type, threads, blocks) KQ_KERNEL_EXPANDED(name, type, threads, blocks)
#define KQ_KERNEL_EXPANDED(name, type, threads, blocks)                      \
    KQ_INLINE void name##_body(const type *args);                            \
    extern "C" __global__ void __launch_bounds__(threads, blocks)            \
        name(const __grid_constant__ type args, unsigned long long *stamp) { \
        name##_body(&args);                                                  \
        if (stamp && threadIdx.x == 0) kq_stamp(stamp);                      \
    }                                                                        \
    KQ_INLINE void name##_body(const type *args)

#define KQ_SHARED __shared__ __align__(128)

/* The shared memory that the launch asked for. */
KQ_INLINE uint8_t *kq_shared(void) {
    extern KQ_SHARED uint8_t launch_shared[];
    return launch_shared;
}

KQ_INLINE int kq_thread(void) { return __builtin_assume(threadIdx.x < 1024), (int)threadIdx.x; }
KQ_INLINE int kq_threads(void) { return (int)blockDim.x; }
KQ_INLINE int kq_block(void) { return (int)blockIdx.x; }
KQ_INLINE int kq_blocks(void) { return (int)gridDim.x; }
KQ_INLINE void kq_sync_block(void) { __syncthreads(); }
KQ_INLINE void kq_sync_warp(void) { __syncwarp(); }

/* A kernel may start while the one before it runs. It must await that one before it touches what a step writes. */
KQ_INLINE void kq_await_previous(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

KQ_INLINE void kq_release_next(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Before a kernel reads, without waiting, what ended before the previous one let it start. */
KQ_INLINE void kq_see_earlier(void) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
    asm volatile("fence.acquire.gpu;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

/* Keeps a block's place until the next kernel's blocks have all been given theirs. */
KQ_INLINE void kq_linger(void) {
#if __CUDA_ARCH__ >= 900
    __nanosleep(1500);
#endif
}

/* ---- Within a warp ---- */

KQ_INLINE uint32_t kq_shuffle(uint32_t x, int lane) { return __shfl_sync(~0u, x, lane); }
/* The value of lane ^ mask. */
KQ_INLINE uint32_t kq_swap(uint32_t x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
KQ_INLINE uint32_t kq_ballot(bool x) { return __ballot_sync(~0u, x); }
KQ_INLINE int kq_lowest_bit(uint32_t x) { return __ffs((int)x) - 1; }

KQ_INLINE uint32_t kq_warp_max(uint32_t x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, x);
#else
    for (int mask = 1; mask < KQ_WARP; mask *= 2) x = max(x, kq_swap(x, mask));
    return x;
#endif
}

/* ---- Arithmetic ---- */

/* Byte i of the result is the byte of high:low that nibble i of `selector` names. */
KQ_INLINE uint32_t kq_permute(uint32_t low, uint32_t high, uint32_t selector) {
    return __byte_perm(low, high, selector);
}

/* sum + the dot of four bytes with four signed bytes. */
KQ_INLINE int kq_dot(uint32_t a, bool a_signed, uint32_t b, int sum) {
    if (a_signed) return __dp4a((int)a, (int)b, sum);
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

/* Two 16-bit integers below 1024 to two f16. */
KQ_INLINE uint32_t kq_small_halves(uint32_t pair) {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair | 0x64006400), "r"(0x64006400));
    return pair;
}

#if __CUDA_ARCH__ >= 800
#define KQ_MMA(types)                                                                                               \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#else
#define KQ_MMA(types)                                                                      \
    KQ_UNROLL                                                                              \
    for (int i = 0; i < 4; i++)                                                            \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
        : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])                                       \
        : "r"(a[i]), "r"(b[i / 2]))
#endif

/* C += A B over bytes, 16 x 32 by 32 x 8. Lane 4g + t has, of A, bytes 4t to 4t + 3 of half i / 2 of row g + 8 (i mod
 * 2) in a[i]; of B, those of half i of column g in b[i]; and of C, column 2t + i mod 2 of row g + 8 (i / 2) in c[i]. */
KQ_INLINE void kq_mma(int c[4], const uint32_t a[4], bool a_signed, const uint32_t b[2], bool b_signed) {
    if (a_signed && b_signed) {
        KQ_MMA("s8.s8");
    } else if (a_signed) {
        KQ_MMA("s8.u8");
    } else if (b_signed) {
        KQ_MMA("u8.s8");
    } else {
        KQ_MMA("u8.u8");
    }
}

/* The same with pairs of f16 in place of four bytes. Only for whole numbers whose sums stay below 2^24: those are
 * exact in any order. */
KQ_INLINE void kq_mma_whole_f16(float c[4], const uint32_t a[4], const uint32_t b[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}

/* ---- Memory ---- */

KQ_INLINE int kq_atomic_add(int32_t *counter, int amount) { return atomicAdd(counter, amount); }

/* From global memory that this block will not read again. */
KQ_INLINE kq_quad kq_load_once(const uint8_t *address) {
    kq_quad quad;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(quad.word[0]), "=r"(quad.word[1]), "=r"(quad.word[2]), "=r"(quad.word[3])
                 : "l"(address)
                 : "memory");
    return quad;
}

/* A hint from one thread, that a multiple of 16 bytes will be read from the L2 cache. */
KQ_INLINE void kq_prefetch(const void *address, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

KQ_INLINE uint32_t kq_shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

/* One thread sets up a barrier whose phases each end after `copies` calls of kq_copy_start. */
KQ_INLINE void kq_copy_barrier_init(kq_barrier *barrier, int copies) {
#if __CUDA_ARCH__ >= 800
    const int arrivals = __CUDA_ARCH__ >= 900 ? copies : copies * KQ_WARP;
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(kq_shared_address(barrier)), "r"(arrivals) : "memory");
#endif
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

/* Ends the thread's loads and stores of shared memory, before it lets the copy engine or a warpgroup's product at them.
 * A barrier alone does not: behind busy tensor cores, a load can wait until the next copy has landed. */
KQ_INLINE void kq_yield_shared(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* Whether weights come through rings in shared memory (see ring.h). The host plans those for Hopper alone. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define KQ_STAGES(ring_depth) true
#endif

#if __CUDA_ARCH__ >= 900
/* As kq_copy_start, for `count` pieces that are `stride` bytes apart. They land side by side. */
KQ_INLINE void kq_copy_pieces_start(kq_barrier *barrier, void *to, const void *from, int bytes, int count, int stride,
                                    bool streamed) {
    uint64_t policy;
    if (streamed) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    uint32_t elected;
    asm volatile("{.reg .pred leader; elect.sync _|leader, 0xffffffff; selp.u32 %0, 1, 0, leader;}" : "=r"(elected));
    if (!elected) return;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(kq_shared_address(barrier)),
                 "r"(count * bytes)
                 : "memory");
    KQ_NO_UNROLL
    for (int i = 0; i < count && bytes; i++, from = (const uint8_t *)from + (unsigned)stride)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%1], [%2], %3, "
                     "[%0], %4;" ::"r"(kq_shared_address(barrier)),
                     "r"(kq_shared_address(to) + i * bytes), "l"(from), "r"(bytes), "l"(policy)
                     : "memory");
}
#endif

/* A warp starts to copy a multiple of 16 bytes, perhaps none, from global to shared memory. They are `streamed` if
 * nobody else will want them from the cache. */
KQ_INLINE void kq_copy_start(kq_barrier *barrier, void *to, const void *from, int bytes, bool streamed) {
#if __CUDA_ARCH__ >= 900
    kq_copy_pieces_start(barrier, to, from, bytes, 1, 0, streamed);
#elif __CUDA_ARCH__ >= 800
    for (int at = kq_thread() % KQ_WARP * 16; at < bytes; at += KQ_WARP * 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(kq_shared_address(to) + at),
                     "l"((const uint8_t *)from + at)
                     : "memory");
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(kq_shared_address(barrier)) : "memory");
#else
    for (int i = kq_thread() % KQ_WARP; i < bytes / 16; i += KQ_WARP) ((kq_quad *)to)[i] = ((const kq_quad *)from)[i];
#endif
}

/* Waits until the phase of this parity has ended. If another warp started the copy, the block must have synchronized
 * since. */
KQ_INLINE void kq_barrier_wait(kq_barrier *barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define KQ_POLL "mbarrier.try_wait.parity.shared.b64"
#else
#define KQ_POLL "mbarrier.test_wait.parity.shared.b64"
#endif
#if __CUDA_ARCH__ >= 800
    asm volatile("{.reg .pred done;\nagain: " KQ_POLL
                 " done, [%0], %1;\n@!done bra again;}" ::"r"(kq_shared_address(barrier)),
                 "r"(parity)
                 : "memory");
#else
    kq_sync_warp();
#endif
}
