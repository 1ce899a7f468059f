/* What every command needs: ending with a message, memory, a clock and JSON output. */
#pragma once

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "allocation.h"
#include "keepquant.h"

enum { EXIT_USAGE = 2 };

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Prints a message to standard error, and returns false. */
__attribute__((format(printf, 1, 2))) bool report_error(const char *format, ...);
/* These do so and exit, with EXIT_FAILURE and EXIT_USAGE. */
__attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void fail_usage(const char *format, ...);

static inline void check(kq_status status) {
    if (status) fail("%s", kq_last_error());
}

double seconds_now(void);
static inline double mebibytes(uint64_t bytes) { return (double)bytes / (1 << 20); }

/* A JSON string. Bytes outside ASCII become '?' if the text is not UTF-8, as names in files and paths may not be. */
json_t *json_text(const char *text);
json_t *json_tokens(const kq_token *tokens, size_t count);
/* Prints to standard output, and releases `value`. */
void print_json(json_t *value, size_t flags);
