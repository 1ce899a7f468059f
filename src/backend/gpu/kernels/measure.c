/* The device's ceilings. The results are stored only so that the work is not optimized away. */
#include "backend/gpu/choose_args.h"
#include "backend/gpu/kernels/primitives.h"

KQ_KERNEL(kq_measure_reads, kq_measure_args, KQ_MEASURE_THREADS, 4) {
    kq_begin();
    const size_t threads = (size_t)kq_blocks() * kq_threads();
    uint32_t mixed = 0;
    for (size_t at = (size_t)kq_block() * kq_threads() + kq_thread(); at + 3 * threads < args->count;
         at += 4 * threads) {
        kq_quad quads[4];
        KQ_UNROLL
        for (size_t i = 0; i < 4; i++) quads[i] = kq_load_once((const uint8_t *)args->memory + 16 * (at + i * threads));
        KQ_UNROLL
        for (int i = 0; i < 16; i++) mixed ^= quads[i / 4].word[i % 4];
    }
    if (mixed == 0x9e3779b9) *args->memory = mixed;
}

KQ_KERNEL(kq_measure_products, kq_measure_args, KQ_MEASURE_THREADS, 1) {
    kq_begin();
    const uint32_t noise = 0x9e3779b9u * (uint32_t)(kq_thread() + 1), a[4] = {noise, noise * 3, noise * 5, noise * 7};
    int sums[KQ_MEASURE_CHAINS][4] = {{0}}, mixed = 0;
    KQ_UNROLL
    for (int i = 0; i < KQ_MEASURE_CHAINS; i++) sums[i][0] = i;
    for (size_t round = 0; round < args->count; round++) {
        KQ_UNROLL
        for (int i = 0; i < KQ_MEASURE_CHAINS; i++) {
            uint32_t b[2] = {a[i % 2], a[i % 2 + 1]};
#ifdef __HIP__
            asm volatile("" : "+v"(b[0]), "+v"(b[1])); /* or the chains would share their products */
#endif
            kq_mma(sums[i], a, true, b, true);
        }
    }
    KQ_UNROLL
    for (int i = 0; i < 4 * KQ_MEASURE_CHAINS; i++) mixed ^= sums[i / 4][i % 4];
    if (mixed == 0x1e3779b9) *args->memory = 0;
}
