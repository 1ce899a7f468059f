#include "chat/jinja/marked.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

struct kq_marked_room {
    char *data;
    bool *foreign;
    size_t size;
};

static void write_into(struct kq_marked_room *room, kq_marked piece) {
    if (piece.size) memcpy(room->data, piece.data, piece.size);
    if (piece.foreign) memcpy(room->foreign, piece.foreign, piece.size);
    *room = (struct kq_marked_room){room->data + piece.size, room->foreign + piece.size, room->size - piece.size};
}

void kq_marked_append(kq_sandbox *box, kq_marked *text, kq_marked piece) {
    const size_t size = text->size + piece.size, limit = (size_t)KQ_SANDBOX_MAX_TEXT_MIB << 20;
    if (size > limit) kq_sandbox_raise(box, "a text is longer than %d MiB", KQ_SANDBOX_MAX_TEXT_MIB);
    kq_sandbox_scan(box, piece.size);
    struct kq_marked_room *room = text->room;
    if (!room || room->data != text->data + text->size || room->size < piece.size) {
        const size_t capacity = KQ_MIN(size + size / 2 + 32, limit);
        room = kq_sandbox_allocate(box, sizeof *room + 2 * capacity);
        *room = (struct kq_marked_room){(char *)(room + 1), (bool *)(room + 1) + capacity, capacity};
        const kq_marked moved = {room->data, room->foreign, text->size, room};
        write_into(room, *text);
        *text = moved;
    }
    write_into(room, piece);
    text->size = size;
}

void kq_marked_append_bytes(kq_sandbox *box, kq_marked *text, const char *bytes, size_t size, bool foreign) {
    kq_marked_append(box, text, (kq_marked){bytes, NULL, size});
    memset(text->room->foreign - size, foreign, size);
}

void kq_marked_append_point(kq_sandbox *box, kq_marked *text, int32_t point, bool foreign) {
    utf8proc_uint8_t bytes[4];
    const size_t size = (size_t)utf8proc_encode_char(point, bytes);
    kq_marked_append_bytes(box, text, (const char *)bytes, size, foreign);
}

void kq_marked_print(kq_sandbox *box, kq_marked *text, const char *format, ...) {
    char piece[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    kq_marked_put(box, text, piece);
}

int32_t kq_marked_next(kq_marked text, size_t *at) {
    int32_t point;
    const utf8proc_ssize_t size =
        utf8proc_iterate((const utf8proc_uint8_t *)text.data + *at, (utf8proc_ssize_t)(text.size - *at), &point);
    *at += (size_t)KQ_MAX(size, 1);
    return point;
}

static bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }

size_t kq_marked_length(kq_sandbox *box, kq_marked text) {
    size_t length = 0;
    kq_sandbox_scan(box, text.size);
    for (size_t at = 0; at < text.size; at++) length += starts_character(text.data[at]);
    return length;
}

size_t kq_marked_offset(kq_sandbox *box, kq_marked text, size_t index) {
    size_t at = 0;
    while (at < text.size && (!starts_character(text.data[at]) || index--)) at++;
    kq_sandbox_scan(box, at);
    return at;
}

size_t kq_marked_find(kq_sandbox *box, kq_marked text, size_t start, kq_marked part) {
    const char *found = memmem(text.data + start, text.size - start, part.data, part.size);
    const size_t at = found ? (size_t)(found - text.data) : SIZE_MAX;
    kq_sandbox_scan(box, KQ_MIN(at, text.size) - start + part.size);
    return at;
}

bool kq_is_space(int32_t point) {
    if (point < 0x80) return point == ' ' || (point >= '\t' && point <= '\r') || (point >= 0x1c && point <= 0x1f);
    const utf8proc_category_t category = utf8proc_category(point);
    return point == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* The end of the character at `start` if it is to be stripped, and otherwise 0. */
static size_t strips(kq_sandbox *box, kq_marked text, size_t start, const kq_marked *characters) {
    size_t end = start;
    const int32_t point = kq_marked_next(text, &end);
    kq_sandbox_spend(box, 1);
    if (!characters) return kq_is_space(point) ? end : 0;
    return kq_marked_find(box, *characters, 0, kq_marked_part(text, start, end)) != SIZE_MAX ? end : 0;
}

kq_marked kq_marked_strip(kq_sandbox *box, kq_marked text, int sides, const kq_marked *characters) {
    size_t start = 0, end = text.size;
    for (size_t next; sides & KQ_LEFT && start < end && (next = strips(box, text, start, characters));) start = next;
    while (sides & KQ_RIGHT && start < end) {
        size_t last = end - 1;
        while (last > start && !starts_character(text.data[last])) last--;
        if (!strips(box, text, last, characters)) break;
        end = last;
    }
    return kq_marked_part(text, start, end);
}
