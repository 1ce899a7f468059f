/* Measuring the device's ceilings. */
#include <time.h>

#include "backend/gpu/choose_args.h"
#include "backend/gpu/queue.h"

enum { LAUNCHES = 8, TRIES = 3, ROUNDS = 1 << 14, MMA_OPS = 2 * 16 * 8 * 32 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static kq_status best_rate(kq_gpu *gpu, kq_gpu_kernel kernel, int blocks, const kq_measure_args *args, double work,
                           double *rate) {
    *rate = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        kq_gpu_queue queue = {gpu, gpu->stream};
        KQ_TRY(kq_gpu_wait(&gpu->base, gpu->stream));
        const double start = now();
        for (int i = 0; i < LAUNCHES; i++)
            KQ_TRY(kq_gpu_launch(&queue, kernel, blocks, KQ_MEASURE_THREADS, KQ_MEASURE_SHARED, args));
        KQ_TRY(kq_gpu_wait(&gpu->base, gpu->stream));
        const double measured = work * LAUNCHES / (now() - start);
        *rate = KQ_MAX(*rate, measured);
    }
    return KQ_OK;
}

static kq_status measure(kq_gpu *gpu, void *memory, size_t size, double *bytes_per_second, double *ops_per_second) {
    const int blocks = gpu->multiprocessors;
    const size_t at_once = (size_t)4 * 4 * blocks * KQ_MEASURE_THREADS, loads = size / 16 / at_once * at_once;
    KQ_TRY(best_rate(gpu, KQ_KERNEL_measure_reads, 4 * blocks, &(kq_measure_args){memory, loads}, 16.0 * (double)loads,
                     bytes_per_second));
    const double ops = (double)blocks * KQ_MEASURE_THREADS / KQ_WARP * ROUNDS * KQ_MEASURE_CHAINS * MMA_OPS;
    return best_rate(gpu, gpu->hopper ? KQ_KERNEL_hopper_measure_products : KQ_KERNEL_measure_products, blocks,
                     &(kq_measure_args){memory, ROUNDS}, ops, ops_per_second);
}

kq_status kq_gpu_measure(kq_device *device, double *bytes_per_second, double *ops_per_second) {
    kq_gpu *gpu = kq_gpu_of(device);
    const uint64_t half_free = kq_gpu_free_bytes(device) / 2;
    const size_t size = KQ_MIN(half_free, (size_t)4 << 30);
    void *memory = NULL;
    KQ_TRY(kq_gpu_allocate(device, size, false, &memory));
    const kq_status status = KQ_IN_CONTEXT(gpu, measure(gpu, memory, size, bytes_per_second, ops_per_second));
    kq_gpu_release(device, memory, size, false);
    return status;
}
