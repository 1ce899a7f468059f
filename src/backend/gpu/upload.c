/* Sending file blocks to the device, which packs them into tiles. */
#include <stdatomic.h>
#include <string.h>

#include "backend/cores.h"
#include "backend/gpu/matrices.h"

/* One thread cannot copy a file as fast as the bus takes it. */
enum { MOST_COPIERS = 12, ITEM_BYTES = 512 << 10 };

typedef struct {
    const kq_weight_part *part;
    uint8_t *to;
    size_t size;
    atomic_int *error;
} copying;

static void copy_item(const void *job, int item, void *scratch) {
    (void)scratch;
    const copying *copy = job;
    const kq_weight_part *part = copy->part;
    const size_t first = (size_t)item * ITEM_BYTES, size = KQ_MIN(copy->size - first, (size_t)ITEM_BYTES);
    const uint8_t *from = (const uint8_t *)part->blocks + first;
    int error = 0;
    if (part->read) error = part->read(part->file, from, size, copy->to + first);
    else memcpy(copy->to + first, from, size);
    if (error) atomic_store(copy->error, error);
}

size_t kq_gpu_weight_bytes(const kq_device *device, const kq_weight *weight) {
    (void)device;
    return kq_gpu_matrix_of(weight).expert_bytes * (size_t)weight->experts;
}

static kq_status stage(kq_gpu *gpu, const kq_weight *weight, const kq_weight_part *part, size_t size) {
    void **pinned = &gpu->pinned[gpu->next_pinned].data, **sent = &gpu->pinned[gpu->next_pinned].sent;
    gpu->next_pinned = (gpu->next_pinned + 1) % KQ_UPLOAD_BUFFERS;
    if (!*pinned) KQ_TRY(KQ_DRIVE(gpu, pin, pinned, KQ_UPLOAD_BYTES, 0));
    if (!*sent) KQ_TRY(KQ_DRIVE(gpu, event_create, sent, KQ_CU_EVENT_UNTIMED));
    if (!gpu->copiers) KQ_TRY(kq_pool_create(KQ_MIN(kq_usable_threads(), MOST_COPIERS), &gpu->copiers));
    kq_gpu_count_transfer(gpu);
    KQ_TRY(KQ_DRIVE(gpu, event_wait, *sent));
    atomic_int error = 0;
    kq_pool_run(gpu->copiers, copy_item, &(copying){part, *pinned, size, &error}, (int)KQ_DIVIDE_UP(size, ITEM_BYTES));
    KQ_TRY(kq_check_read(error, weight->name));
    KQ_TRY(KQ_DRIVE(gpu, write, gpu->staging, *pinned, size, gpu->stream));
    return KQ_DRIVE(gpu, event_record, *sent, gpu->stream);
}

static kq_status send(kq_gpu *gpu, const kq_weight *weight, kq_weight_part part) {
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    KQ_TRY(stage(gpu, weight, &part, row_bytes * part.rows * part.experts));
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
    const int room = (int)(KQ_UPLOAD_BYTES / row_bytes / KQ_TILE_ROWS * KQ_TILE_ROWS),
              experts = KQ_MAX(room / part->rows, 1);
    for (int expert = 0; expert < part->experts; expert += experts)
        for (int row = 0; row < part->rows; row += room) {
            kq_weight_part piece = *part;
            piece.expert += expert, piece.experts = KQ_MIN(experts, part->experts - expert);
            piece.first_row += row, piece.rows = KQ_MIN(room, part->rows - row);
            piece.blocks = (const uint8_t *)part->blocks + ((size_t)expert * part->rows + row) * row_bytes;
            KQ_TRY(send(gpu, weight, piece));
        }
    return KQ_OK;
}

kq_status kq_gpu_upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    kq_gpu *gpu = kq_gpu_of(device);
    return KQ_IN_CONTEXT(gpu, send_in_pieces(gpu, weight, part));
}
