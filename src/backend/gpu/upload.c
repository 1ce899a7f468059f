/* Sending file blocks to the device, which packs them into tiles. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "backend/gpu/matrices.h"

/* One thread cannot fault in and copy a mapped file as fast as the bus takes it. */
enum { MOST_COPIERS = 12, COPIER_BYTES = 1 << 20 };

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} share;

static void *copy_share(void *argument) {
    const share *own = argument;
    return memcpy(own->to, own->from, own->size);
}

static void copy_in_parallel(uint8_t *to, const uint8_t *from, size_t size) {
    const size_t processors = (size_t)sysconf(_SC_NPROCESSORS_ONLN);
    const size_t count = KQ_MAX(KQ_MIN(KQ_MIN(processors, MOST_COPIERS), size / COPIER_BYTES), 1);
    share shares[MOST_COPIERS];
    pthread_t threads[MOST_COPIERS];
    size_t started = 0;
    for (size_t i = 0; i < count; i++) {
        const size_t first = size * i / count;
        shares[i] = (share){to + first, from + first, size * (i + 1) / count - first};
        if (i + 1 < count && !pthread_create(threads + started, NULL, copy_share, shares + i)) started++;
        else copy_share(shares + i);
    }
    while (started) pthread_join(threads[--started], NULL);
}

size_t kq_gpu_weight_bytes(const kq_device *device, const kq_weight *weight) {
    (void)device;
    return kq_gpu_matrix_of(weight).expert_bytes * (size_t)weight->experts;
}

static kq_status stage(kq_gpu *gpu, const void *blocks, size_t size) {
    void **pinned = &gpu->pinned[gpu->next_pinned].data, **sent = &gpu->pinned[gpu->next_pinned].sent;
    gpu->next_pinned = (gpu->next_pinned + 1) % KQ_STAGING_BUFFERS;
    if (!*pinned) KQ_TRY(KQ_DRIVE(gpu, pin, pinned, KQ_STAGING_BYTES, 0));
    if (!*sent) KQ_TRY(KQ_DRIVE(gpu, event_create, sent, KQ_CU_EVENT_UNTIMED));
    kq_gpu_count_transfer(gpu);
    KQ_TRY(KQ_DRIVE(gpu, event_wait, *sent));
    copy_in_parallel(*pinned, blocks, size);
    KQ_TRY(KQ_DRIVE(gpu, write, gpu->staging, *pinned, size, gpu->stream));
    return KQ_DRIVE(gpu, event_record, *sent, gpu->stream);
}

static kq_status send(kq_gpu *gpu, const kq_weight *weight, kq_weight_part part) {
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    KQ_TRY(stage(gpu, part.blocks, row_bytes * part.rows * part.experts));
    const kq_gpu_matrix matrix = kq_gpu_matrix_of(weight);
    const size_t first =
        part.expert * matrix.expert_bytes + (size_t)(part.first_row / KQ_TILE_ROWS) * matrix.tile_bytes;
    const kq_pack_args args = {gpu->staging,   (uint8_t *)weight->data + first,
                               matrix.format,  weight->columns,
                               part.rows,      part.experts,
                               (int)row_bytes, matrix.tile_bytes};
    const int warps = part.experts * KQ_DIVIDE_UP(part.rows, KQ_TILE_ROWS) * KQ_DIVIDE_UP(weight->columns, KQ_STEP);
    kq_gpu_queue queue = {gpu, gpu->stream};
    return kq_gpu_launch(&queue, KQ_KERNEL_pack, kq_blocks_for_warps(warps, KQ_PACK_THREADS), KQ_PACK_THREADS, 0,
                         &args);
}

static kq_status send_in_pieces(kq_gpu *gpu, const kq_weight *weight, const kq_weight_part *part) {
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    const int room = (int)(KQ_STAGING_BYTES / row_bytes / KQ_TILE_ROWS * KQ_TILE_ROWS),
              experts = KQ_MAX(room / part->rows, 1);
    for (int expert = 0; expert < part->experts; expert += experts)
        for (int row = 0; row < part->rows; row += room) {
            const kq_weight_part piece = {part->expert + expert, part->first_row + row, KQ_MIN(room, part->rows - row),
                                          KQ_MIN(experts, part->experts - expert),
                                          (const uint8_t *)part->blocks +
                                              ((size_t)expert * part->rows + row) * row_bytes};
            KQ_TRY(send(gpu, weight, piece));
        }
    return KQ_OK;
}

kq_status kq_gpu_upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    kq_gpu *gpu = kq_gpu_of(device);
    return KQ_IN_CONTEXT(gpu, send_in_pieces(gpu, weight, part));
}
