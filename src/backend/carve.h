/* Hands out aligned pieces of a workspace. With no memory it only adds up their sizes. */
#pragma once

#include "backend/backend.h"

typedef struct {
    uint8_t *memory;
    size_t used;
} kq_carving;

void *kq_carve(kq_carving *carving, size_t size);
