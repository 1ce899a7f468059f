/* FNV-1a 64, in which ggml's tables and decoded rows are recorded. */
#pragma once

#include <stddef.h>
#include <stdint.h>

static inline uint64_t fnv1a(const void *data, size_t size) {
    uint64_t digest = 0xcbf29ce484222325u;
    for (size_t i = 0; i < size; i++) digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001b3u;
    return digest;
}
