/* One GGUF file on disk, mapped and parsed: a whole model, or one shard of it. For src/gguf alone. */
#pragma once

#include "gguf/gguf.h"
#include "gguf/mapping.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "GGUF numbers are read in place");

#define KQ_GGUF_MAGIC "GGUF"

enum { KQ_GGUF_DEFAULT_ALIGNMENT = 32 };

typedef struct {
    char magic[4];
    uint32_t version;
    uint64_t tensors, values;
} kq_gguf_head;

typedef struct {
    kq_mapping file;
    kq_gguf_value *values; /* in file order; the elements of strings are kq_string */
    size_t value_count;
    kq_gguf_tensor *tensors;
    size_t tensor_count;
} kq_shard;

/* The message of a failure starts with the path. Close the shard either way. */
kq_status kq_shard_open(const char *path, kq_shard *shard);
void kq_shard_close(kq_shard *shard);

/* An integer from 0 to `most`. Leaves *integer as it is if the key is absent. */
kq_status kq_shard_integer(const kq_shard *shard, const char *key, int64_t most, int64_t *integer);

/* 0 for strings and arrays. */
size_t kq_gguf_element_size(kq_gguf_type type);

/* Sets tensor->size from the type and the shape, or fails if they make no tensor. */
kq_status kq_gguf_measure(kq_gguf_tensor *tensor);
