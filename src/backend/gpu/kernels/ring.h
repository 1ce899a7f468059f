/* A warp's own ring of slots in shared memory, which its weights arrive in ahead of their use. */
#pragma once

#include "backend/gpu/kernels/primitives.h"
#include "backend/gpu/matmul_args.h"

typedef struct {
    kq_barrier *barriers;
    uint8_t *slots;
    int depth, slot_bytes;
    int to_fill, to_read, parity;
} kq_ring;

KQ_INLINE kq_ring kq_ring_open(const kq_matmul_args *args) {
    const int warp = kq_uniform(kq_warp_id());
    const kq_ring ring = {(kq_barrier *)kq_shared() + (size_t)warp * KQ_MAX_RING_DEPTH,
                          kq_shared() + (args->ring_at + warp * args->ring_depth * args->slot_bytes),
                          args->ring_depth,
                          args->slot_bytes,
                          0,
                          0,
                          0};
    if (kq_lane_id() < ring.depth) kq_copy_barrier_init(ring.barriers + kq_lane_id(), 1);
    kq_sync_warp();
    return ring;
}

/* The slot must be free: at most `depth` fills are ever ahead of the reads. */
KQ_INLINE void kq_ring_fill(kq_ring *ring, const uint8_t *from, int bytes, bool streamed) {
    kq_sync_warp();
    kq_copy_start(ring->barriers + ring->to_fill, ring->slots + (size_t)(ring->to_fill * ring->slot_bytes), from, bytes,
                  streamed);
    if (++ring->to_fill == ring->depth) ring->to_fill = 0;
}

KQ_INLINE const uint8_t *kq_ring_read(kq_ring *ring) {
    const int slot = ring->to_read;
    kq_barrier_wait(ring->barriers + slot, ring->parity);
    if (++ring->to_read == ring->depth) ring->to_read = 0, ring->parity ^= 1;
    return ring->slots + (size_t)(slot * ring->slot_bytes);
}
