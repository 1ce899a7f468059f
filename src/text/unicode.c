/* UTF-8 validation, and NFC over utf8proc's tables. */
#include "text/unicode.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/error.h"

/* For each byte of text, NFC makes at most this many code points on the way, and this many bytes in the end. */
enum { MAX_POINTS_PER_BYTE = 2, MAX_BYTES_PER_BYTE = 3 };
enum { COMBINING_CLASSES = 256 };

/* It composes with nothing, but utf8proc 2.8 swallows it after a Hangul syllable. So a run ends before it. */
enum { HANGUL_O_YAE = 0x11a7 };

kq_utf8_kind kq_utf8_measure(const char *text, size_t size, size_t *length) {
    const uint8_t *bytes = (const uint8_t *)text, lead = bytes[0];
    *length = 1;
    if (lead < 0x80) return KQ_UTF8_VALID;
    if (lead < 0xc2 || lead > 0xf4) return KQ_UTF8_INVALID;

    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (const size_t whole = 2 + (lead >= 0xe0) + (lead >= 0xf0); *length < whole; ++*length) {
        if (*length == size) return KQ_UTF8_UNFINISHED;
        if (bytes[*length] < low || bytes[*length] > high) return KQ_UTF8_INVALID;
        low = 0x80;
        high = 0xbf;
    }
    return KQ_UTF8_VALID;
}

kq_status kq_utf8_check(kq_string text) {
    for (size_t at = 0, length; at < text.size; at += length)
        if (kq_utf8_measure(text.data + at, text.size - at, &length) != KQ_UTF8_VALID)
            return kq_fail(KQ_ERROR_ARGUMENT, "the text is not valid UTF-8: byte 0x%02x at offset %zu",
                           (uint8_t)text.data[at], at);
    return KQ_OK;
}

static int combining_class(int32_t point) { return utf8proc_get_property(point)->combining_class; }

/* A stable counting sort, because utf8proc's own ordering is quadratic in a run of marks. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare) {
    size_t starts[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++) starts[combining_class(marks[i]) + 1]++;
    for (int i = 1; i < COMBINING_CLASSES; i++) starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++) spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static void order_marks(int32_t *points, size_t count, int32_t *spare) {
    for (size_t first = 0, end; first < count; first = end + 1) {
        bool ordered = true;
        int previous = 0, current;
        for (end = first; end < count && (current = combining_class(points[end])); end++) {
            ordered &= previous <= current;
            previous = current;
        }
        if (!ordered) sort_marks(points + first, end - first, spare);
    }
}

static bool is_ascii(char byte) { return (uint8_t)byte < 0x80; }

/* Decomposes the character at *at and those after it, up to one that cannot combine with what precedes it. */
static size_t decompose_run(kq_string text, size_t *at, int32_t *points) {
    size_t count = 0;
    do {
        int32_t point;
        const ssize_t length = utf8proc_iterate((const uint8_t *)text.data + *at, (ssize_t)(text.size - *at), &point);
        if (count && point == HANGUL_O_YAE) break;
        count += utf8proc_decompose_char(point, points + count, MAX_POINTS_PER_BYTE * length, UTF8PROC_COMPOSE, NULL);
        *at += length;
    } while (*at < text.size && !is_ascii(text.data[*at]));
    return count;
}

kq_status kq_compose(kq_string text, char **composed, size_t *size) {
    /* Room for a run and for sorting it. Only the longest run's share is ever touched. */
    int32_t *points = malloc((text.size + 1) * 2 * MAX_POINTS_PER_BYTE * sizeof *points);
    char *output = malloc(text.size * MAX_BYTES_PER_BYTE + 1);
    if (!points || !output) {
        free(points);
        free(output);
        return kq_out_of_memory();
    }

    size_t written = 0;
    for (size_t at = 0; at < text.size;) {
        if (is_ascii(text.data[at]) && (at + 1 == text.size || is_ascii(text.data[at + 1]))) {
            output[written++] = text.data[at++];
            continue;
        }
        const size_t count = decompose_run(text, &at, points);
        order_marks(points, count, points + count);
        const ssize_t kept = utf8proc_normalize_utf32(points, (ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (ssize_t i = 0; i < kept; i++) written += utf8proc_encode_char(points[i], (uint8_t *)output + written);
    }
    free(points);
    *composed = output;
    *size = written;
    return KQ_OK;
}
