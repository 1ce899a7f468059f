#include "output.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The partial path is empty unless a file is growing there. */
static char final_path[PATH_MAX], partial_path[PATH_MAX + sizeof ".4194304.partial"];

static void remove_partial(void) {
    if (*partial_path) unlink(partial_path);
}

static void check_writing(bool done, const char *path) {
    if (!done) fail("cannot write %s: %s", path, strerror(errno));
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

FILE *create_file(const char *path, const char *model_path) {
    struct stat old, other;
    const bool exists = !stat(path, &old);
    if (exists && !stat(model_path, &other) && is_same_file(&old, &other))
        fail("%s is the model itself, and writing there would destroy it", path);
    check_writing(exists ? !access(path, W_OK) : errno == ENOENT, path);

    const bool direct =
        exists && (!S_ISREG(old.st_mode) || (!fstat(STDOUT_FILENO, &other) && is_same_file(&old, &other)));
    if (!direct) {
        if (!realpath(path, final_path)) snprintf(final_path, sizeof final_path, "%s", path);
        snprintf(partial_path, sizeof partial_path, "%s.%d.partial", final_path, getpid());
        atexit(remove_partial);
    }
    FILE *file = direct ? fopen(path, "wb") : fopen(partial_path, "wbx");
    check_writing(file, path);
    if (exists && !direct) fchmod(fileno(file), old.st_mode & 0777);
    return file;
}

void write_items(FILE *file, const char *path, const void *items, size_t count, size_t size) {
    check_writing(fwrite(items, size, count, file) == count, path);
}

void close_file(FILE *file, const char *path) {
    const bool failed_before = ferror(file);
    check_writing(!fclose(file) && !failed_before && !(*partial_path && rename(partial_path, final_path)), path);
    *partial_path = 0;
}
