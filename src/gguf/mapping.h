/* A downloaded file, mapped for reading. The converter reads its input this way too. */
#pragma once

#include <inttypes.h>
#include <time.h>

#include "gguf/gguf.h"

typedef struct kq_mapping {
    const uint8_t *bytes;
    size_t size;
    int descriptor; /* for kq_mapping_read; -1 if the process has too many open to spare one */
    struct timespec modified;
} kq_mapping;

/* The message of a failure names the path. An empty file is one. */
kq_status kq_map(const char *path, kq_mapping *mapping);
void kq_unmap(kq_mapping *mapping);

/* Copies mapped bytes through the descriptor, which neither faults nor adds to the resident set. Returns 0, or an
 * errno: ESTALE if the file was written to after it was mapped. */
int kq_mapping_read(const void *mapping, const void *bytes, size_t size, void *to);

/* The file without a byte order mark. */
kq_string kq_mapping_text(const kq_mapping *mapping);

bool kq_mapping_starts(const kq_mapping *mapping, size_t offset, const char *text);

/* For a file that does not parse: what it is and how to get the real one, to follow its path in a message, if it is
 * what a failed download leaves. Otherwise NULL. */
const char *kq_failed_download(const kq_mapping *mapping);

/* Takes the size, "" or "at least ", and the size needed. */
#define KQ_TRUNCATED "is truncated: it has %zu bytes and needs %s%" PRIu64 "; download it again"
