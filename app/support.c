#include "support.h"

#include <ctype.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

#include "progress.h"

/* A name from a file or a server, or the carriage return of a script saved on Windows, must not drive the terminal. */
static void print_error(const char *format, va_list arguments) {
    char *message;
    if (vasprintf(&message, format, arguments) < 0) message = NULL;
    progress_clear();
    fflush(stdout);
    fputs("keepquant: ", stderr);
    for (const char *at = message ? message : "out of host memory"; *at; at++) {
        if (*at == '\r') fputs("\\r", stderr);
        else fputc(iscntrl((unsigned char)*at) && *at != '\n' ? '?' : *at, stderr);
    }
    free(message);
}

#define PRINT_ERROR(format)             \
    do {                                \
        va_list arguments;              \
        va_start(arguments, format);    \
        print_error(format, arguments); \
        va_end(arguments);              \
    } while (0)

bool report_error(const char *format, ...) {
    PRINT_ERROR(format);
    fputc('\n', stderr);
    return false;
}

void fail(const char *format, ...) {
    PRINT_ERROR(format);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void fail_usage(const char *format, ...) {
    PRINT_ERROR(format);
    fputs(" (see --help)\n", stderr);
    exit(EXIT_USAGE);
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

json_t *json_text(const char *text) {
    json_t *string = json_string(text);
    if (string) return string;
    char *ascii = allocate(strlen(text) + 1, 1);
    if (!ascii) return NULL;
    for (size_t i = 0; text[i]; i++) ascii[i] = (unsigned char)text[i] < 0x80 ? text[i] : '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

json_t *json_tokens(const kq_token *tokens, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++) json_array_append_new(array, json_integer(tokens[i]));
    return array;
}

void print_json(json_t *value, size_t flags) {
    if (!value || json_dumpf(value, stdout, flags | JSON_REAL_PRECISION(9))) fail("cannot write the result as JSON");
    putchar('\n');
    json_decref(value);
}
