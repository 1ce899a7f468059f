/* A bounds-checked GGUF reader. It knows no model. kq_file_open maps every shard and checks that each tensor lies
 * inside its file; all that these functions return points into the kq_file. */
#pragma once

#include <string.h>

#include "keepquant.h"

typedef struct {
    const char *data; /* not NUL-terminated */
    size_t size;
} kq_string;

static inline bool kq_string_is(kq_string string, const char *text) {
    return string.size == strlen(text) && !memcmp(string.data, text, string.size);
}

/* For "%.*s" in a message: how much of a file's string is short, and safe on a terminal. */
static inline int kq_string_shown(kq_string string) {
    int size = 0;
    while (size < 64 && (size_t)size < string.size && string.data[size] >= ' ' && string.data[size] <= '~') size++;
    return size;
}

typedef enum {
    KQ_GGUF_U8,
    KQ_GGUF_I8,
    KQ_GGUF_U16,
    KQ_GGUF_I16,
    KQ_GGUF_U32,
    KQ_GGUF_I32,
    KQ_GGUF_F32,
    KQ_GGUF_BOOL,
    KQ_GGUF_STRING,
    KQ_GGUF_ARRAY,
    KQ_GGUF_U64,
    KQ_GGUF_I64,
    KQ_GGUF_F64,
} kq_gguf_type;

/* A metadata value. A scalar reads as an array of one. */
typedef struct {
    const char *key;
    kq_gguf_type type; /* of the elements */
    bool is_array;
    size_t count;
    const void *elements; /* for the accessors below */
} kq_gguf_value;

/* A file past one of these limits is refused. */
enum {
    KQ_GGUF_MAX_DIMENSIONS = 4,
    KQ_GGUF_MAX_NAME = 1024, /* bytes in a key or in a tensor's name */
    KQ_GGUF_MAX_VALUES = 1 << 16,
    KQ_GGUF_MAX_TENSORS = 1 << 18, /* over all shards */
    KQ_GGUF_MAX_HEADER = 256 << 20,
    KQ_GGUF_MAX_SHARDS = 9999,
};

/* How a shard's name ends: its number, from 1, and the count. */
#define KQ_GGUF_SHARD_SUFFIX "-%05d-of-%05d.gguf"

typedef struct {
    const char *name;
    uint32_t type;
    int64_t shape[KQ_GGUF_MAX_DIMENSIONS]; /* contiguous dimension first; 1 where unused */
    const uint8_t *data;                   /* mapped, and perhaps unaligned */
    size_t size;                           /* 0 if the type is unknown: admission refuses those by name */
} kq_gguf_tensor;

const char *kq_gguf_path(const kq_file *file);

/* NULL if absent. */
const kq_gguf_value *kq_gguf_find(const kq_file *file, const char *key);
const kq_gguf_tensor *kq_gguf_find_tensor(const kq_file *file, const char *name);

/* By index from 0, in file order; NULL past the last. Values are the first shard's, tensors those of all shards. */
const kq_gguf_value *kq_gguf_value_at(const kq_file *file, size_t index);
const kq_gguf_tensor *kq_gguf_tensor_at(const kq_file *file, size_t index);

/* Element `index`. These fail, naming the key, if it is out of range or of another kind. An integer may be stored in
 * any width or as a bool, and a real as any number. */
kq_status kq_gguf_integer(const kq_gguf_value *value, size_t index, int64_t *integer);
kq_status kq_gguf_real(const kq_gguf_value *value, size_t index, double *real);
kq_status kq_gguf_string(const kq_gguf_value *value, size_t index, kq_string *string);

/* The mapping that holds a tensor's bytes. */
const struct kq_mapping *kq_gguf_mapping_of(const kq_file *file, const void *data);

/* Drops mapped pages from the process's resident set. They can still be read. Only for a tensor's own bytes. */
void kq_gguf_release(const void *data, size_t size);
