/* UTF-8 text that remembers which of its bytes came from outside the template. Those never become a control token. */
#pragma once

#include <string.h>

#include "chat/jinja/sandbox.h"

/* A view, whose bytes never change. */
typedef struct {
    const char *data;
    const bool *foreign; /* by byte; NULL if none is */
    size_t size;
    struct kq_marked_room *room; /* past the end of the storage's last user */
} kq_marked;

/* For a "%.*s" in a message. */
#define KQ_SHOWN(text) (int)KQ_MIN((text).size, 300), (text).data

static inline kq_marked kq_marked_of(const char *text) { return (kq_marked){text, NULL, strlen(text)}; }

static inline kq_marked kq_marked_part(kq_marked text, size_t start, size_t end) {
    return (kq_marked){text.data + start, text.foreign ? text.foreign + start : NULL, end - start, text.room};
}

static inline bool kq_marked_has_at(kq_marked text, size_t at, kq_marked part) {
    return at <= text.size && part.size <= text.size - at && !memcmp(text.data + at, part.data, part.size);
}

static inline bool kq_marked_equal(kq_marked a, kq_marked b) { return a.size == b.size && kq_marked_has_at(a, 0, b); }
static inline bool kq_marked_is(kq_marked text, const char *word) { return kq_marked_equal(text, kq_marked_of(word)); }

/* In amortized time of the piece's size, also for `set text = text + piece`. */
void kq_marked_append(kq_sandbox *box, kq_marked *text, kq_marked piece);
void kq_marked_append_bytes(kq_sandbox *box, kq_marked *text, const char *bytes, size_t size, bool foreign);
void kq_marked_append_point(kq_sandbox *box, kq_marked *text, int32_t point, bool foreign);
/* At most 63 bytes. */
__attribute__((format(printf, 3, 4))) void kq_marked_print(kq_sandbox *box, kq_marked *text, const char *format, ...);

static inline void kq_marked_put(kq_sandbox *box, kq_marked *text, const char *piece) {
    kq_marked_append(box, text, kq_marked_of(piece));
}

/* The code point at *at, which moves past it. */
int32_t kq_marked_next(kq_marked text, size_t *at);
size_t kq_marked_length(kq_sandbox *box, kq_marked text);
/* The offset of the character with that index, or the size. */
size_t kq_marked_offset(kq_sandbox *box, kq_marked text, size_t index);
/* The offset of `part` from `start` on, or SIZE_MAX. */
size_t kq_marked_find(kq_sandbox *box, kq_marked text, size_t start, kq_marked part);

enum { KQ_LEFT = 1, KQ_RIGHT = 2, KQ_BOTH_SIDES = 3 };

/* Python's str.isspace and str.strip. NULL `characters` strips white space. */
bool kq_is_space(int32_t point);
kq_marked kq_marked_strip(kq_sandbox *box, kq_marked text, int sides, const kq_marked *characters);
