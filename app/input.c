#include "input.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TEXT_SIZE = 256 << 20 };

/* NULL is standard input. */
static text read_bytes(const char *path, const char *name) {
    FILE *in = path ? fopen(path, "rb") : stdin;
    if (!in) fail("cannot read %s: %s", name, strerror(errno));
    text bytes = {0};
    for (size_t room = 1 << 16; !feof(in) && bytes.size <= MAX_TEXT_SIZE; room = MIN(2 * room, MAX_TEXT_SIZE + 1)) {
        bytes.data = reallocate(bytes.data, room);
        bytes.size += fread(bytes.data + bytes.size, 1, room - bytes.size, in);
        if (ferror(in)) fail("cannot read %s: %s", name, strerror(errno));
    }
    if (bytes.size > MAX_TEXT_SIZE) fail("%s is larger than the limit of %d MiB", name, MAX_TEXT_SIZE >> 20);
    if (path) fclose(in);
    return bytes;
}

static bool starts_with(text bytes, const char *mark) {
    return bytes.size >= strlen(mark) && !memcmp(bytes.data, mark, strlen(mark));
}

/* To UTF-8 without a byte order mark. */
static text decode(text bytes, const char *name) {
    const char *encoding = starts_with(bytes, "\xff\xfe") || starts_with(bytes, "\xfe\xff") ? "UTF-16" : "UTF-8";
    const size_t mark = starts_with(bytes, "\xef\xbb\xbf") ? 3 : 0;
    size_t in_left = bytes.size - mark, out_left = bytes.size + bytes.size / 2;
    text decoded = {allocate(out_left, 1)};
    char *in = bytes.data + mark, *out = decoded.data;
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) fail("cannot decode %s from %s: %s", name, encoding, strerror(errno));
    if (iconv(converter, &in, &in_left, &out, &out_left) == (size_t)-1)
        fail("%s is not %s at byte %zu; save it as UTF-8", name, encoding, bytes.size - in_left);
    iconv_close(converter);
    decoded.size = (size_t)(out - decoded.data);
    if (memchr(decoded.data, 0, decoded.size)) fail("%s holds a zero byte, so it is not text; save it as UTF-8", name);
    return decoded;
}

/* Every line end becomes LF, and the last goes: it is the editor's, not the text's. */
static void clean_line_ends(text *lines) {
    size_t size = 0;
    for (size_t i = 0; i < lines->size; i++) {
        const char byte = lines->data[i];
        if (byte == '\r' && i + 1 < lines->size && lines->data[i + 1] == '\n') continue;
        lines->data[size++] = byte == '\r' ? '\n' : byte;
    }
    lines->size = size - (size && lines->data[size - 1] == '\n');
}

text read_input(const options *flags) {
    if (!!flags->prompt + !!flags->text_path + !!flags->binary_path > 1)
        fail_usage("give only one of the flags for a text");
    if (flags->prompt) {
        const size_t size = strlen(flags->prompt);
        return (text){memcpy(allocate(size, 1), flags->prompt, size), size};
    }
    if (flags->binary_path) return read_bytes(flags->binary_path, flags->binary_path);

    const char *path = flags->text_path && strcmp(flags->text_path, "-") != 0 ? flags->text_path : NULL;
    if (!flags->text_path && isatty(STDIN_FILENO)) fail_usage("give a text, with a flag or on standard input");
    const char *name = path ? path : "standard input";
    const text bytes = read_bytes(path, name);
    text decoded = decode(bytes, name);
    free(bytes.data);
    clean_line_ends(&decoded);
    return decoded;
}
