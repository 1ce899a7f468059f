/* A streaming GGUF writer: declare metadata and tensors, begin, write the tensors' bytes in any order, finish.
 *
 * The file grows as PATH.partial, and takes its name only when complete. A declaration that fails is reported by
 * kq_gguf_begin, so that a long list of them needs no checks. */
#pragma once

#include "gguf/gguf.h"

typedef struct kq_gguf_writer kq_gguf_writer;

kq_status kq_gguf_writer_create(kq_gguf_writer **writer);
/* Removes an unfinished file. */
void kq_gguf_writer_free(kq_gguf_writer *writer);

/* The elements of KQ_GGUF_STRING are kq_string. */
void kq_gguf_put(kq_gguf_writer *writer, const char *key, kq_gguf_type type, const void *element);
void kq_gguf_put_array(kq_gguf_writer *writer, const char *key, kq_gguf_type type, const void *elements, size_t count);

void kq_gguf_put_u32(kq_gguf_writer *writer, const char *key, uint32_t integer);
void kq_gguf_put_f32(kq_gguf_writer *writer, const char *key, float real);
void kq_gguf_put_bool(kq_gguf_writer *writer, const char *key, bool flag);
void kq_gguf_put_text(kq_gguf_writer *writer, const char *key, const char *text);

/* Returns where the tensor starts, for kq_gguf_write. */
uint64_t kq_gguf_add_tensor(kq_gguf_writer *writer, const char *name, uint32_t type,
                            const int64_t shape[KQ_GGUF_MAX_DIMENSIONS]);

kq_status kq_gguf_begin(kq_gguf_writer *writer, const char *path);

/* Writes each byte of each tensor once; NULL leaves zeros. Several threads may call it at a time. */
kq_status kq_gguf_write(kq_gguf_writer *writer, uint64_t offset, const void *bytes, size_t size);

/* With `durable`, waits until the disk has the file, so that not even a power cut leaves a part under its name. */
kq_status kq_gguf_finish(kq_gguf_writer *writer, bool durable);
