#include "text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool print_into(char *buffer, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(buffer, size, format, arguments);
    va_end(arguments);
    return (size_t)length < size;
}

const char *environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

bool ends_with(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && !strcasecmp(text + strlen(text) - strlen(suffix), suffix);
}

bool has_control(const char *text) {
    while (*text && !iscntrl((unsigned char)*text)) text++;
    return *text;
}

bool is_hex(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}
