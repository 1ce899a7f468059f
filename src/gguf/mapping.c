#include "gguf/mapping.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/compiler.h"
#include "base/error.h"

enum { SPARE_DESCRIPTORS = 256 }; /* a model may have more shards than a process may have files open */

static kq_status map_descriptor(const char *path, int descriptor, kq_mapping *mapping) {
    struct stat facts;
    if (fstat(descriptor, &facts)) return kq_fail(KQ_ERROR_IO, "cannot read %s: %m", path);
    if (S_ISDIR(facts.st_mode))
        return kq_fail(KQ_ERROR_IO, "%s is a folder; name a file, or convert the folder with `keepquant quantize`",
                       path);
    if (!S_ISREG(facts.st_mode)) return kq_fail(KQ_ERROR_IO, "%s is not a regular file; save it to disk first", path);
    if (!facts.st_size) return kq_fail(KQ_ERROR_FORMAT, "%s is empty; download it again", path);
    const void *bytes = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED) {
        const kq_status status = errno == ENOMEM ? KQ_ERROR_MEMORY : KQ_ERROR_IO;
        return kq_fail(status, "cannot map %s: %m", path);
    }
    *mapping = (kq_mapping){bytes, (size_t)facts.st_size, -1, facts.st_mtim};
    return KQ_OK;
}

kq_status kq_map(const char *path, kq_mapping *mapping) {
    *mapping = (kq_mapping){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return kq_fail(KQ_ERROR_IO, "cannot open %s: %m; check the path", path);
    const kq_status status = map_descriptor(path, descriptor, mapping);
    if (status == KQ_OK && descriptor < SPARE_DESCRIPTORS) mapping->descriptor = descriptor;
    else close(descriptor);
    return status;
}

void kq_unmap(kq_mapping *mapping) {
    if (mapping->bytes) munmap((void *)mapping->bytes, mapping->size);
    if (mapping->bytes && mapping->descriptor >= 0) close(mapping->descriptor);
    *mapping = (kq_mapping){0};
}

int kq_mapping_read(const void *mapping, const void *bytes, size_t size, void *to) {
    const kq_mapping *file = mapping;
    const off_t offset = (const uint8_t *)bytes - file->bytes;
    for (size_t done = 0; done < size;) {
        const ssize_t count = pread(file->descriptor, (char *)to + done, size - done, offset + (off_t)done);
        if (!count) return ESTALE;
        if (count > 0) done += (size_t)count;
        else if (errno != EINTR) return errno;
    }
    /* A write sets the time before it changes a byte, so this comes after the read. */
    struct stat facts;
    if (fstat(file->descriptor, &facts)) return errno;
    const bool same_time =
        facts.st_mtim.tv_sec == file->modified.tv_sec && facts.st_mtim.tv_nsec == file->modified.tv_nsec;
    return same_time && (size_t)facts.st_size == file->size ? 0 : ESTALE;
}

const char *kq_failed_download(const kq_mapping *mapping) {
    static const char server_error[] =
        "is a server's error message, not a model; check the address and your access, and download it again";
    static const struct {
        const char *start, *verdict;
    } remains[] = {
        {"<",
         "is an HTML or XML page, not a model; download it again, from an address with /resolve/ in place of /blob/"},
        {"version https://git-lfs", "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"},
        {"{\"error", server_error},
        {"Entry not found", server_error},
        {"Invalid username", server_error},
        {"Access to model", server_error},
    };
    size_t at = mapping->size - kq_mapping_text(mapping).size;
    while (at < KQ_MIN(mapping->size, 1024) && isspace(mapping->bytes[at])) at++;
    for (size_t i = 0; i < KQ_COUNT(remains); i++)
        if (kq_mapping_starts(mapping, at, remains[i].start)) return remains[i].verdict;
    return NULL;
}

bool kq_mapping_starts(const kq_mapping *mapping, size_t offset, const char *text) {
    return offset + strlen(text) <= mapping->size && !memcmp(mapping->bytes + offset, text, strlen(text));
}

kq_string kq_mapping_text(const kq_mapping *mapping) {
    const size_t mark = kq_mapping_starts(mapping, 0, "\xef\xbb\xbf") ? 3 : 0;
    return (kq_string){(const char *)mapping->bytes + mark, mapping->size - mark};
}
