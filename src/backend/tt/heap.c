#include "backend/tt/heap.h"

#include <stdlib.h>

#include "base/error.h"

struct kq_tt_block {
    uint64_t start, end;
    kq_tt_block *next;
};

kq_status kq_tt_allocate(kq_tt_heap *heap, size_t size, uint64_t *address) {
    const uint64_t length = size > heap->end ? size : KQ_ROUND_UP(KQ_MAX(size, 1), KQ_ALIGNMENT);
    uint64_t start = heap->start;
    kq_tt_block **link = &heap->blocks;
    for (; *link && (*link)->start - start < length; link = &(*link)->next) start = (*link)->end;
    if (heap->end - start < length)
        return kq_fail(KQ_ERROR_MEMORY, "device tt has no %zu bytes free in one piece", size);

    kq_tt_block *block = malloc(sizeof *block);
    if (!block) return kq_out_of_memory();
    *block = (kq_tt_block){start, start + length, *link};
    *link = block;
    heap->taken += length;
    *address = start;
    return KQ_OK;
}

void kq_tt_release(kq_tt_heap *heap, uint64_t address) {
    kq_tt_block **link = &heap->blocks;
    while (*link && (*link)->start != address) link = &(*link)->next;
    kq_tt_block *block = *link;
    if (!block) return;
    *link = block->next;
    heap->taken -= block->end - block->start;
    free(block);
}

void kq_tt_release_all(kq_tt_heap *heap) {
    while (heap->blocks) kq_tt_release(heap, heap->blocks->start);
}
