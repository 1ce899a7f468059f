/* Reading UTF-8, and Unicode's composed normal form (NFC). */
#pragma once

#include "gguf/gguf.h"

typedef enum { KQ_UTF8_VALID, KQ_UTF8_INVALID, KQ_UTF8_UNFINISHED } kq_utf8_kind;

/* Measures the first character of `size` > 0 bytes. A bad or unfinished one is as long as the bytes that could begin a
 * character, and at least one: the unit that Unicode replaces with one U+FFFD. */
kq_utf8_kind kq_utf8_measure(const char *text, size_t size, size_t *length);

/* Fails with the offset of the first bad byte. */
kq_status kq_utf8_check(kq_string text);

/* Normalizes valid UTF-8 in linear time. The caller frees *composed. */
kq_status kq_compose(kq_string text, char **composed, size_t *size);
