#include "buffer.h"

#include <stdarg.h>
#include <string.h>

void buffer_append(buffer *out, const char *bytes, size_t size) {
    if (out->size + size >= out->room) {
        const size_t room = MAX(out->size + size + 1, 2 * out->room);
        char *grown = reallocate(out->data, room);
        if (!grown) return;
        out->data = grown;
        out->room = room;
    }
    if (size) memcpy(out->data + out->size, bytes, size);
    out->data[out->size += size] = 0;
}

void buffer_print(buffer *out, const char *format, ...) {
    char *piece;
    va_list arguments;
    va_start(arguments, format);
    const int size = vasprintf(&piece, format, arguments);
    va_end(arguments);
    if (size < 0) {
        run_out_of_memory();
        return;
    }
    buffer_append(out, piece, (size_t)size);
    free(piece);
}

static int append_dumped(const char *bytes, size_t size, void *out) {
    buffer_append(out, bytes, size);
    return 0;
}

void buffer_append_json(buffer *out, json_t *value) {
    if (json_dump_callback(value, append_dumped, out, JSON_COMPACT | JSON_REAL_PRECISION(9))) run_out_of_memory();
    json_decref(value);
}

json_t *buffer_take_string(buffer *text) {
    json_t *string = json_stringn(text->size ? text->data : "", text->size);
    text->size = 0;
    return string;
}
