#include "gguf/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/list.h"
#include "gguf/shard.h"

/* The values or the tensor descriptions, as they will stand in the header. */
typedef struct {
    KQ_LIST_OF(uint8_t) bytes;
    uint64_t entries;
} section;

struct kq_gguf_writer {
    section values, tensors;
    kq_status declared; /* the first failure of a declaration */
    char *path, *partial_path;
    int descriptor;
    bool owns_partial;
    uint64_t data_start, data_size, tensor_bytes;
    atomic_uint_fast64_t written;
};

kq_status kq_gguf_writer_create(kq_gguf_writer **writer) {
    *writer = calloc(1, sizeof **writer);
    if (!*writer) return kq_out_of_memory();
    (*writer)->descriptor = -1;
    return KQ_OK;
}

void kq_gguf_writer_free(kq_gguf_writer *writer) {
    if (!writer) return;
    if (writer->owns_partial) unlink(writer->partial_path);
    if (writer->descriptor >= 0) close(writer->descriptor);
    free(writer->values.bytes.items);
    free(writer->tensors.bytes.items);
    free(writer->path);
    free(writer->partial_path);
    free(writer);
}

static void append(kq_gguf_writer *writer, section *to, const void *bytes, size_t size) {
    if (writer->declared != KQ_OK || !size) return;
    writer->declared = kq_list_reserve(&to->bytes, size);
    if (writer->declared != KQ_OK) return;
    memcpy(to->bytes.items + to->bytes.count, bytes, size);
    to->bytes.count += size;
}

static void append_u32(kq_gguf_writer *writer, section *to, uint32_t word) { append(writer, to, &word, sizeof word); }
static void append_u64(kq_gguf_writer *writer, section *to, uint64_t word) { append(writer, to, &word, sizeof word); }

static void append_string(kq_gguf_writer *writer, section *to, kq_string string) {
    append_u64(writer, to, string.size);
    append(writer, to, string.data, string.size);
}

static void open_entry(kq_gguf_writer *writer, section *in, const char *name, uint32_t first_word) {
    in->entries++;
    append_string(writer, in, (kq_string){name, strlen(name)});
    append_u32(writer, in, first_word);
}

static void append_elements(kq_gguf_writer *writer, kq_gguf_type type, const void *elements, size_t count) {
    if (type != KQ_GGUF_STRING) append(writer, &writer->values, elements, count * kq_gguf_element_size(type));
    else
        for (size_t i = 0; i < count; i++) append_string(writer, &writer->values, ((const kq_string *)elements)[i]);
}

void kq_gguf_put(kq_gguf_writer *writer, const char *key, kq_gguf_type type, const void *element) {
    open_entry(writer, &writer->values, key, type);
    append_elements(writer, type, element, 1);
}

void kq_gguf_put_array(kq_gguf_writer *writer, const char *key, kq_gguf_type type, const void *elements, size_t count) {
    open_entry(writer, &writer->values, key, KQ_GGUF_ARRAY);
    append_u32(writer, &writer->values, type);
    append_u64(writer, &writer->values, count);
    append_elements(writer, type, elements, count);
}

void kq_gguf_put_u32(kq_gguf_writer *writer, const char *key, uint32_t integer) {
    kq_gguf_put(writer, key, KQ_GGUF_U32, &integer);
}

void kq_gguf_put_f32(kq_gguf_writer *writer, const char *key, float real) {
    kq_gguf_put(writer, key, KQ_GGUF_F32, &real);
}

void kq_gguf_put_bool(kq_gguf_writer *writer, const char *key, bool flag) {
    kq_gguf_put(writer, key, KQ_GGUF_BOOL, &flag);
}

void kq_gguf_put_text(kq_gguf_writer *writer, const char *key, const char *text) {
    kq_gguf_put(writer, key, KQ_GGUF_STRING, &(kq_string){text, strlen(text)});
}

uint64_t kq_gguf_add_tensor(kq_gguf_writer *writer, const char *name, uint32_t type,
                            const int64_t shape[KQ_GGUF_MAX_DIMENSIONS]) {
    kq_gguf_tensor tensor = {.name = name, .type = type};
    memcpy(tensor.shape, shape, sizeof tensor.shape);
    if (writer->declared == KQ_OK) writer->declared = kq_gguf_measure(&tensor);
    uint32_t dimensions = KQ_GGUF_MAX_DIMENSIONS;
    while (dimensions > 1 && shape[dimensions - 1] == 1) dimensions--;

    const uint64_t offset = writer->data_size;
    open_entry(writer, &writer->tensors, name, dimensions);
    append(writer, &writer->tensors, shape, dimensions * sizeof *shape);
    append_u32(writer, &writer->tensors, type);
    append_u64(writer, &writer->tensors, offset);
    writer->tensor_bytes += tensor.size;
    writer->data_size += KQ_ROUND_UP(tensor.size, KQ_GGUF_DEFAULT_ALIGNMENT);
    return offset;
}

static kq_status cannot_write(const kq_gguf_writer *writer) {
    return kq_fail(KQ_ERROR_IO, "cannot write %s: %m", writer->path);
}

static kq_status write_at(const kq_gguf_writer *writer, uint64_t position, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t step =
            pwrite(writer->descriptor, (const char *)bytes + done, size - done, (off_t)(position + done));
        if (step < 0 && errno != EINTR) return cannot_write(writer);
        if (step > 0) done += (size_t)step;
    }
    return KQ_OK;
}

/* The partial file has one name, so the remains of a killed run are reused. Its lock keeps two runs apart. */
static kq_status claim_partial(kq_gguf_writer *writer) {
    struct stat opened, named;
    if (!stat(writer->path, &named) && !S_ISREG(named.st_mode))
        return kq_fail(KQ_ERROR_IO, "cannot write %s: it is not a regular file", writer->path);
    writer->descriptor = open(writer->partial_path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (writer->descriptor < 0 || fstat(writer->descriptor, &opened)) return cannot_write(writer);
    if (flock(writer->descriptor, LOCK_EX | LOCK_NB) || stat(writer->partial_path, &named) ||
        named.st_ino != opened.st_ino)
        return kq_fail(KQ_ERROR_IO, "cannot write %s: another program is writing it", writer->path);
    writer->owns_partial = true;
    return opened.st_size && ftruncate(writer->descriptor, 0) ? cannot_write(writer) : KQ_OK;
}

kq_status kq_gguf_begin(kq_gguf_writer *writer, const char *path) {
    KQ_TRY(writer->declared);
    char *partial_path;
    if (!(writer->path = strdup(path)) || asprintf(&partial_path, "%s.partial", path) < 0) return kq_out_of_memory();
    writer->partial_path = partial_path;
    KQ_TRY(claim_partial(writer));

    const section *values = &writer->values, *tensors = &writer->tensors;
    const size_t tensors_start = sizeof(kq_gguf_head) + values->bytes.count;
    writer->data_start = KQ_ROUND_UP(tensors_start + tensors->bytes.count, KQ_GGUF_DEFAULT_ALIGNMENT);
    if (ftruncate(writer->descriptor, (off_t)(writer->data_start + writer->data_size))) return cannot_write(writer);
    KQ_TRY(write_at(writer, sizeof(kq_gguf_head), values->bytes.items, values->bytes.count));
    return write_at(writer, tensors_start, tensors->bytes.items, tensors->bytes.count);
}

kq_status kq_gguf_write(kq_gguf_writer *writer, uint64_t offset, const void *bytes, size_t size) {
    if (bytes) KQ_TRY(write_at(writer, writer->data_start + offset, bytes, size));
    writer->written += size;
    return KQ_OK;
}

kq_status kq_gguf_finish(kq_gguf_writer *writer, bool durable) {
    if (!writer->owns_partial || writer->written != writer->tensor_bytes)
        return kq_fail(KQ_ERROR_ARGUMENT, "the tensors of the GGUF file were not all written");
    /* The magic comes last, so that the remains of a killed run cannot be opened as a model. */
    const kq_gguf_head head = {KQ_GGUF_MAGIC, 3, writer->tensors.entries, writer->values.entries};
    KQ_TRY(write_at(writer, 0, &head, sizeof head));
    if ((durable && fsync(writer->descriptor)) || rename(writer->partial_path, writer->path))
        return cannot_write(writer);
    writer->owns_partial = false;
    return KQ_OK;
}
