/* For LD_PRELOAD: refuses the allocations that a test names, in a file that it shares with the process. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define HOOK __attribute__((visibility("default")))

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

/* NULL while the libraries start, which some cannot do without memory. */
static struct { _Atomic int64_t made, first_failing, last_failing, blocks; } * control;

__attribute__((constructor)) static void open_control(void) {
    const char *path = getenv("FAILING_ALLOCATOR");
    const int file = path ? open(path, O_RDWR) : -1;
    void *shared = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) abort();
    close(file);
    control = shared;
}

static bool refuses(void) {
    if (!control) return false;
    const int64_t number = ++control->made;
    if (number < control->first_failing || number > control->last_failing) return false;
    errno = ENOMEM;
    return true;
}

static void *counted(void *block) {
    if (control && block) control->blocks++;
    return block;
}

HOOK void *malloc(size_t size) { return refuses() ? NULL : counted(__libc_malloc(size)); }
HOOK void *calloc(size_t nmemb, size_t size) { return refuses() ? NULL : counted(__libc_calloc(nmemb, size)); }
HOOK void *realloc(void *ptr, size_t size) {
    return !ptr ? malloc(size) : refuses() ? NULL : __libc_realloc(ptr, size);
}
HOOK void *aligned_alloc(size_t alignment, size_t size) {
    return refuses() ? NULL : counted(__libc_memalign(alignment, size));
}

HOOK void free(void *ptr) {
    if (control && ptr) control->blocks--;
    __libc_free(ptr);
}
