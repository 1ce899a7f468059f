#include "backend/carve.h"

void *kq_carve(kq_carving *carving, size_t size) {
    void *piece = carving->memory ? carving->memory + carving->used : NULL;
    carving->used += KQ_ROUND_UP(size, KQ_ALIGNMENT);
    return piece;
}
