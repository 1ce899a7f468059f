/* Small helpers for strings that end with a zero. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._"

/* snprintf that tells whether it all fitted. */
__attribute__((format(printf, 3, 4))) bool print_into(char *buffer, size_t size, const char *format, ...);
#define PRINT(array, ...) print_into(array, sizeof(array), __VA_ARGS__)

/* NULL if the variable is unset or empty. */
const char *environment(const char *name);

bool starts_with(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix); /* in any case */
bool has_control(const char *text);
bool is_hex(const char *text, size_t digits); /* false for NULL */
