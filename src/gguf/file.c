/* A model's shards as one file: finding them from any one, and looking names up. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "gguf/shard.h"

/* Values and tensors both start with their name, so one kind of index serves both. It is sorted: no choice of names
 * can make it slow, as one could a hash table. */
typedef const char *const *named;
_Static_assert(offsetof(kq_gguf_value, key) == 0 && offsetof(kq_gguf_tensor, name) == 0, "names come first");

struct kq_file {
    char *path;
    kq_shard *shards;
    size_t shard_count, tensor_count;
    named *tensors, *tensors_by_name, *values_by_name;
};

/* A shard's place in its set. A file that is not split has a count of 0 or 1. */
typedef struct {
    int64_t number, count, tensors;
} split;

enum { MAX_LINKS = 40, SUFFIX_SIZE = sizeof "-00001-of-00002.gguf" - 1 };

static kq_status open_shard(const char *path, kq_shard *shard, split *place) {
    *place = (split){.tensors = -1};
    KQ_TRY(kq_shard_open(path, shard));
    if (kq_shard_integer(shard, "split.count", KQ_GGUF_MAX_SHARDS, &place->count) != KQ_OK ||
        (place->count > 1 && kq_shard_integer(shard, "split.no", place->count - 1, &place->number) != KQ_OK) ||
        kq_shard_integer(shard, "split.tensors.count", KQ_GGUF_MAX_TENSORS, &place->tensors) != KQ_OK)
        return kq_fail(KQ_ERROR_FORMAT, "%s %s", path, kq_last_error());
    return KQ_OK;
}

/* Rewrites the end of a path to name shard `number`, counted from 0. */
static void name_shard(char *path, int64_t number, int64_t count) {
    snprintf(path + strlen(path) - SUFFIX_SIZE, SUFFIX_SIZE + 1, KQ_GGUF_SHARD_SUFFIX, (uint16_t)(number + 1),
             (uint16_t)count);
}

static bool follow_link(char path[PATH_MAX]) {
    char target[PATH_MAX];
    const ssize_t size = readlink(path, target, sizeof target - 1);
    if (size <= 0) return false;
    target[size] = 0;
    const char *slash = strrchr(path, '/');
    const size_t kept = slash && target[0] != '/' ? (size_t)(slash + 1 - path) : 0;
    return (size_t)snprintf(path + kept, PATH_MAX - kept, "%s", target) < PATH_MAX - kept;
}

static bool is_named_as_shard(const char *path, split place) {
    char suffix[SUFFIX_SIZE + 1] = "-00000-of-00000.gguf";
    name_shard(suffix, place.number, place.count);
    return strlen(path) >= SUFFIX_SIZE && !strcmp(path + strlen(path) - SUFFIX_SIZE, suffix);
}

static bool has_sibling(const char path[PATH_MAX], split place) {
    char sibling[PATH_MAX];
    memcpy(sibling, path, sizeof sibling);
    name_shard(sibling, place.number ? 0 : 1, place.count);
    return !access(sibling, F_OK);
}

/* The other shards lie beside some link on the way to the file: in Hugging Face's cache, not beside the file itself.
 * With none beside any, it takes the first that has a shard's name, so that the caller can name what is missing. */
static kq_status find_set(const char *path, split place, char found[PATH_MAX]) {
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s", path);
    found[0] = 0;
    for (int depth = 0; depth < MAX_LINKS; depth++) {
        const bool fits = is_named_as_shard(link, place), accompanied = fits && has_sibling(link, place);
        if (accompanied || (fits && !found[0])) memcpy(found, link, sizeof link);
        if (accompanied || !follow_link(link)) break;
    }
    if (found[0]) return KQ_OK;
    return kq_fail(KQ_ERROR_IO,
                   "%s is one shard of a split model; give it back its name, which ends in " KQ_GGUF_SHARD_SUFFIX
                   ", and put the other shards beside it",
                   path, (int)place.number + 1, (int)place.count);
}

static kq_status open_set(kq_file *file, split place) {
    char path[PATH_MAX];
    KQ_TRY(find_set(file->path, place, path));
    size_t tensors = 0;
    for (int64_t i = 0; i < place.count; i++) {
        name_shard(path, i, place.count);
        if (access(path, F_OK))
            return kq_fail(KQ_ERROR_IO, "shard %s is missing; download all %" PRId64 " shards into one folder", path,
                           place.count);
        split found = place;
        if (i != place.number) KQ_TRY(open_shard(path, &file->shards[i], &found));
        tensors += file->shards[i].tensor_count;
        if (found.number != i || found.count != place.count || found.tensors != place.tensors ||
            tensors > KQ_GGUF_MAX_TENSORS)
            return kq_fail(KQ_ERROR_FORMAT, "%s is not shard %" PRId64 " of the same model as %s; download them again",
                           path, i + 1, file->path);
    }
    if (place.tensors >= 0 && tensors != (size_t)place.tensors)
        return kq_fail(KQ_ERROR_FORMAT, "the shards of %s hold %zu tensors of %" PRId64 "; download them again",
                       file->path, tensors, place.tensors);
    return KQ_OK;
}

static int by_name(const void *a, const void *b) { return strcmp(**(const named *)a, **(const named *)b); }

static kq_status sort_names(const kq_file *file, named *index, size_t count, const char *what) {
    qsort(index, count, sizeof *index, by_name);
    for (size_t i = 1; i < count; i++)
        if (!by_name(&index[i - 1], &index[i]))
            return kq_fail(KQ_ERROR_FORMAT, "%s is damaged: %s %s appears twice; get another file of the model",
                           file->path, what, *index[i]);
    return KQ_OK;
}

static kq_status index_names(kq_file *file) {
    const kq_shard *first = file->shards;
    size_t count = 0;
    for (size_t s = 0; s < file->shard_count; s++) count += file->shards[s].tensor_count;
    file->tensors = calloc(2 * count + first->value_count + 1, sizeof(named));
    if (!file->tensors) return kq_out_of_memory();
    file->tensors_by_name = file->tensors + count;
    file->values_by_name = file->tensors_by_name + count;

    for (size_t s = 0; s < file->shard_count; s++)
        for (size_t i = 0; i < file->shards[s].tensor_count; i++)
            file->tensors[file->tensor_count++] = &file->shards[s].tensors[i].name;
    memcpy(file->tensors_by_name, file->tensors, count * sizeof(named));
    for (size_t i = 0; i < first->value_count; i++) file->values_by_name[i] = &first->values[i].key;
    KQ_TRY(sort_names(file, file->values_by_name, first->value_count, "metadata"));
    return sort_names(file, file->tensors_by_name, count, "tensor");
}

static kq_status open_file(const char *path, kq_file *file) {
    kq_shard shard;
    split place;
    kq_status status = open_shard(path, &shard, &place);
    const size_t count = status == KQ_OK && place.count > 1 ? (size_t)place.count : 1;
    if (status == KQ_OK && (!(file->path = strdup(path)) || !(file->shards = calloc(count, sizeof shard))))
        status = kq_out_of_memory();
    if (status != KQ_OK) {
        kq_shard_close(&shard);
        return status;
    }
    file->shard_count = count;
    file->shards[place.number] = shard;
    if (count > 1) KQ_TRY(open_set(file, place));
    return index_names(file);
}

kq_status kq_file_open(const char *path, kq_file **file) {
    if (file) *file = NULL;
    if (!path || !file) return kq_fail(KQ_ERROR_ARGUMENT, "kq_file_open needs a path and a place for the file");
    kq_file *opened = calloc(1, sizeof *opened);
    const kq_status status = opened ? open_file(path, opened) : kq_out_of_memory();
    if (status == KQ_OK) *file = opened;
    else kq_file_close(opened);
    return status;
}

void kq_file_close(kq_file *file) {
    if (!file) return;
    for (size_t i = 0; i < file->shard_count; i++) kq_shard_close(&file->shards[i]);
    free(file->shards);
    free(file->tensors);
    free(file->path);
    free(file);
}

const char *kq_gguf_path(const kq_file *file) { return file->path; }

static const void *look_up(const named *index, size_t count, const char *name) {
    const named wanted = &name, *found = bsearch(&wanted, index, count, sizeof *index, by_name);
    return found ? *found : NULL;
}

const kq_gguf_value *kq_gguf_find(const kq_file *file, const char *key) {
    return look_up(file->values_by_name, file->shards->value_count, key);
}

const kq_gguf_tensor *kq_gguf_find_tensor(const kq_file *file, const char *name) {
    return look_up(file->tensors_by_name, file->tensor_count, name);
}

const kq_gguf_value *kq_gguf_value_at(const kq_file *file, size_t index) {
    return index < file->shards->value_count ? &file->shards->values[index] : NULL;
}

const kq_gguf_tensor *kq_gguf_tensor_at(const kq_file *file, size_t index) {
    return index < file->tensor_count ? (const kq_gguf_tensor *)file->tensors[index] : NULL;
}

const kq_mapping *kq_gguf_mapping_of(const kq_file *file, const void *data) {
    const kq_shard *shard = file->shards;
    while ((uintptr_t)data - (uintptr_t)shard->file.bytes >= shard->file.size) shard++;
    return &shard->file;
}

void kq_gguf_release(const void *data, size_t size) {
    const size_t lead = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    if (size) madvise((char *)data - lead, lead + size, MADV_DONTNEED);
}
