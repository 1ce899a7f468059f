/* The host's account of which GDDR is taken. */
#pragma once

#include "backend/backend.h"

typedef struct kq_tt_block kq_tt_block;

typedef struct {
    uint64_t start, end, taken;
    kq_tt_block *blocks; /* by address */
} kq_tt_heap;

kq_status kq_tt_allocate(kq_tt_heap *heap, size_t size, uint64_t *address);
void kq_tt_release(kq_tt_heap *heap, uint64_t address);
void kq_tt_release_all(kq_tt_heap *heap);
