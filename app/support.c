#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#define PRINT_ERROR(format)                  \
    do {                                     \
        va_list arguments;                   \
        va_start(arguments, format);         \
        fflush(stdout);                      \
        fputs("keepquant: ", stderr);        \
        vfprintf(stderr, format, arguments); \
        va_end(arguments);                   \
    } while (0)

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

void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory) fail("out of host memory");
    return memory;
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
    for (size_t i = 0; text[i]; i++) ascii[i] = (unsigned char)text[i] < 0x80 ? text[i] : '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

json_t *json_tokens(const kq_token *tokens, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        if (json_array_append_new(array, json_integer(tokens[i]))) fail("out of host memory");
    return array;
}

void print_json(json_t *value, size_t flags) {
    if (!value || json_dumpf(value, stdout, flags | JSON_REAL_PRECISION(9))) fail("cannot write the result as JSON");
    putchar('\n');
    json_decref(value);
}

FILE *create_file(const char *path, const char *model_path) {
    struct stat output, model;
    if (!stat(path, &output) && !stat(model_path, &model) && output.st_dev == model.st_dev &&
        output.st_ino == model.st_ino)
        fail("%s is the model itself, and writing there would destroy it", path);
    FILE *file = fopen(path, "wb");
    if (!file) fail("cannot write %s: %s", path, strerror(errno));
    return file;
}

void write_items(FILE *file, const char *path, const void *items, size_t count, size_t size) {
    if (fwrite(items, size, count, file) != count) fail("cannot write %s: %s", path, strerror(errno));
}

void close_file(FILE *file, const char *path) {
    const bool failed_before = ferror(file);
    if (fclose(file) || failed_before) fail("cannot write %s: %s", path, strerror(errno));
}
