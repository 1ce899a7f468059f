/* The ceiling of Hopper's warpgroup products, which its ordinary ones do not reach. */
#include "backend/gpu/choose_args.h"
#include "backend/gpu/kernels/hopper.h"

KQ_KERNEL(kq_hopper_measure_products, kq_measure_args, KQ_MEASURE_THREADS, 1) {
    enum { SUMS = 64 };
    kq_begin();
    const uint32_t noise = 0x9e3779b9u * (uint32_t)(kq_thread() + 1), a[4] = {noise, noise * 3, noise * 5, noise * 7};
    for (int i = kq_thread(); i < KQ_MEASURE_SHARED / 4; i += kq_threads()) ((uint32_t *)kq_shared())[i] = noise * i;
    kq_yield_shared();
    kq_sync_block();
    int sums[SUMS] = {0}, mixed = 0;
    for (size_t round = 0; round < args->count; round += 128 / 8) {
        kq_wgmma_begin();
        KQ_UNROLL
        for (int i = 0; i < KQ_MEASURE_CHAINS; i++)
            kq_wgmma(sums, 128, a, true, kq_operand(kq_shared_address(kq_shared()), 256, 0), true, true);
        kq_wgmma_commit();
        kq_wgmma_wait(0);
    }
    kq_pin(sums, SUMS);
    KQ_UNROLL
    for (int i = 0; i < SUMS; i++) mixed ^= sums[i];
    if (mixed == 0x1e3779b9) *args->memory = 0;
}
