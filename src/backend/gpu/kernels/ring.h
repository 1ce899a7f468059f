/* A warp's own ring of slots in shared memory, which its weights arrive in ahead of their use. That takes a copy
 * engine: on a GPU without one the ring has no slots, and the warp reads its weights where they are. */
#pragma once

#include "backend/gpu/kernels/primitives.h"
#include "backend/gpu/matmul_args.h"

#ifndef KQ_STAGES
#define KQ_STAGES(ring_depth) false
#endif

typedef struct {
    kq_barrier *barriers;
    uint8_t *slots;
    int depth, slot_bytes;
    int next;          /* to be read */
    uint32_t parities; /* of each slot's next phase */
} kq_ring;

/* The block's rings start at `at`. */
KQ_INLINE kq_ring kq_ring_open(int at, int depth, int slot_bytes) {
    const int warp = kq_uniform(kq_warp_id());
    const kq_ring ring = {(kq_barrier *)kq_shared() + (size_t)warp * KQ_MAX_RING_DEPTH,
                          kq_shared() + (at + warp * depth * slot_bytes),
                          depth,
                          slot_bytes,
                          0,
                          0};
    if (KQ_STAGES(depth) && kq_lane_id() < depth) kq_copy_barrier_init(ring.barriers + kq_lane_id(), 1);
    return ring;
}

KQ_INLINE uint8_t *kq_ring_slot(const kq_ring *ring, int slot) {
    return ring->slots + (size_t)(slot * ring->slot_bytes);
}

/* Starts to fill a slot. The warp must have stored all that it made of it, or else called kq_yield_shared. */
KQ_INLINE void kq_ring_fill(const kq_ring *ring, int slot, const uint8_t *from, int bytes, bool streamed) {
    kq_sync_warp();
    kq_copy_start(ring->barriers + slot, kq_ring_slot(ring, slot), from, bytes, streamed);
}

/* Waits for the next slot, and returns its index. */
KQ_INLINE int kq_ring_read(kq_ring *ring) {
    const int slot = ring->next;
    if (!KQ_STAGES(ring->depth)) return 0;
    kq_barrier_wait(ring->barriers + slot, (int)(ring->parities >> slot & 1));
    ring->parities ^= 1u << slot;
    ring->next = slot + 1 == ring->depth ? 0 : slot + 1;
    return slot;
}

/* Memory would idle between this kernel's last load and the next one's first. One warp of each block calls this. */
KQ_INLINE void kq_prefetch_upcoming(const kq_gpu_prefetch ranges[2]) {
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        if (ranges[i].block_bytes && kq_lane_id() == 0)
            kq_prefetch(ranges[i].data + (size_t)(kq_block() * ranges[i].block_bytes), ranges[i].block_bytes);
}
