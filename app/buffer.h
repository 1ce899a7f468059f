/* Bytes that grow. A zeroed buffer is empty, and free(data) ends it. On a thread that survives failed
 * allocations, what does not fit is dropped. */
#pragma once

#include "support.h"

typedef struct {
    char *data; /* NUL-terminated from the first append on */
    size_t size, room;
} buffer;

void buffer_append(buffer *out, const char *bytes, size_t size);
__attribute__((format(printf, 2, 3))) void buffer_print(buffer *out, const char *format, ...);
/* Appends compact JSON, and releases `value`. */
void buffer_append_json(buffer *out, json_t *value);
/* Empties the buffer into a JSON string. NULL if it is not UTF-8. */
json_t *buffer_take_string(buffer *text);
