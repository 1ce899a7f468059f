/* A downloaded file, mapped for reading. The converter reads its input this way too. */
#pragma once

#include <inttypes.h>

#include "gguf/gguf.h"

typedef struct {
    const uint8_t *bytes;
    size_t size;
} kq_mapping;

/* The message of a failure names the path. An empty file is one. */
kq_status kq_map(const char *path, kq_mapping *mapping);
void kq_unmap(kq_mapping *mapping);

/* The file without a byte order mark. */
kq_string kq_mapping_text(const kq_mapping *mapping);

bool kq_mapping_starts(const kq_mapping *mapping, size_t offset, const char *text);

/* For a file that does not parse: what it is and how to get the real one, to follow its path in a message, if it is
 * what a failed download leaves. Otherwise NULL. */
const char *kq_failed_download(const kq_mapping *mapping);

/* Takes the size, "" or "at least ", and the size needed. */
#define KQ_TRUNCATED "is truncated: it has %zu bytes and needs %s%" PRIu64 "; download it again"
