/* GGUF files built byte by byte, apart from the library's writer, so that they can be wrong in any way. */
#pragma once

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/compiler.h"
#include "gguf/gguf.h"
#include "support/test.h"

enum { TENSOR_BYTES = 16 };

typedef struct {
    uint8_t bytes[4096];
    size_t size;
} image;

static inline void add(image *file, const void *bytes, size_t size) {
    memcpy(file->bytes + file->size, bytes, size);
    file->size += size;
}

static inline void add_u32(image *file, uint32_t word) { add(file, &word, sizeof word); }
static inline void add_u64(image *file, uint64_t word) { add(file, &word, sizeof word); }

static inline void add_text(image *file, const char *text) {
    add_u64(file, strlen(text));
    add(file, text, strlen(text));
}

static inline image start(uint32_t version, uint64_t tensors, uint64_t values) {
    image file = {"GGUF", 4};
    add_u32(&file, version);
    add_u64(&file, tensors);
    add_u64(&file, values);
    return file;
}

static inline void add_key(image *file, const char *key, uint32_t type) {
    add_text(file, key);
    add_u32(file, type);
}

static inline void add_count(image *file, const char *key, uint32_t count) {
    add_key(file, key, KQ_GGUF_U32);
    add_u32(file, count);
}

static inline void add_array(image *file, const char *key, uint32_t type, uint64_t count) {
    add_key(file, key, KQ_GGUF_ARRAY);
    add_u32(file, type);
    add_u64(file, count);
}

static inline void add_tensor(image *file, const char *name, uint64_t columns, uint64_t rows, uint32_t type,
                              uint64_t offset) {
    add_key(file, name, 2);
    add_u64(file, columns);
    add_u64(file, rows);
    add_u32(file, type);
    add_u64(file, offset);
}

static inline void add_data(image *file, size_t alignment, char filler) {
    file->size = KQ_ROUND_UP(file->size, alignment);
    memset(file->bytes + file->size, filler, TENSOR_BYTES);
    file->size += TENSOR_BYTES;
}

static inline void save(const char *path, const void *bytes, size_t size) {
    unlink(path);
    FILE *stream = fopen(path, "w");
    assert_int_equal(fwrite(bytes, 1, size, stream), size);
    assert_int_equal(fclose(stream), 0);
}
