/* A safetensors file is a u64 size, that many bytes of JSON that describe the tensors, and their data. */
#include "convert/folder.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/compiler.h"
#include "base/error.h"
#include "base/json.h"

enum { MAX_JSON_BYTES = 100 << 20, MAX_SHARDS = 4096 };

static const int64_t max_exact = (int64_t)1 << 53;

int64_t kq_json_whole(const json_t *value, int64_t most) {
    const double real = json_is_number(value) ? json_number_value(value) : -1;
    return real >= 0 && real <= (double)most && real == (double)(int64_t)real ? (int64_t)real : -1;
}

bool kq_json_is(const json_t *value, const char *text) {
    return json_is_string(value) && !strcmp(json_string_value(value), text);
}

/* Leaves the mapping empty if an optional file is absent. */
static kq_status map_file(const kq_folder *folder, const char *name, bool required, char path[PATH_MAX],
                          kq_mapping *file) {
    *file = (kq_mapping){0};
    if (snprintf(path, PATH_MAX, "%s/%s", folder->path, name) >= PATH_MAX)
        return kq_fail(KQ_ERROR_IO, "the path of %s is too long", name);
    if (!access(path, F_OK)) return kq_map(path, file);
    return required ? kq_fail(KQ_ERROR_IO, "%s has no %s; download that file too", folder->path, name) : KQ_OK;
}

static kq_status unreadable(const char *path, const kq_mapping *file, const char *cause) {
    const char *verdict = kq_failed_download(file);
    return verdict ? kq_fail(KQ_ERROR_FORMAT, "%s %s", path, verdict)
                   : kq_fail(KQ_ERROR_FORMAT, "%s is damaged (%s); download it again", path, cause);
}

static kq_status parse_object(const char *path, const kq_mapping *file, size_t start, size_t size, json_t **object) {
    if (size > MAX_JSON_BYTES) return unreadable(path, file, "its JSON passes the limit of 100 MiB");
    json_error_t error;
    const size_t flags = JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    KQ_TRY(kq_json_parse((const char *)file->bytes + start, size, flags, object, &error));
    if (json_is_object(*object)) return KQ_OK;
    return unreadable(path, file, *object ? "it is no JSON object" : error.text);
}

static kq_status read_json(const kq_folder *folder, const char *name, bool required, json_t **object) {
    char path[PATH_MAX];
    kq_mapping file;
    KQ_TRY(map_file(folder, name, required, path, &file));
    if (!file.bytes) return KQ_OK;
    const size_t size = kq_mapping_text(&file).size;
    const kq_status status = parse_object(path, &file, file.size - size, size, object);
    kq_unmap(&file);
    return status;
}

static int64_t data_offset(const json_t *entry, size_t index) {
    return kq_json_whole(json_array_get(json_object_get(entry, "data_offsets"), index), max_exact);
}

static uint64_t header_size(const kq_mapping *shard) {
    uint64_t size = 0;
    memcpy(&size, shard->bytes, KQ_MIN(sizeof size, shard->size));
    return size;
}

static kq_status list_tensors(kq_folder *folder, const char *path, json_t *header) {
    const size_t index = folder->shard_count - 1;
    const kq_mapping *shard = &folder->shards[index];
    const char *name;
    json_t *entry;
    int64_t end = 0, covered = 0;
    json_object_del(header, "__metadata__");
    json_object_foreach(header, name, entry) {
        const int64_t first = data_offset(entry, 0), size = data_offset(entry, 1) - first;
        end = KQ_MAX(end, first + size);
        covered += size; /* tensors that shared their bytes could make a small file fill the disk */
        if (first < 0 || size < 0 || covered > end || kq_folder_has(folder, name))
            return kq_fail(KQ_ERROR_FORMAT, "%s is damaged: tensor %s is repeated or misplaced", path, name);
        if (json_object_set_new(entry, "shard", json_integer((json_int_t)index)) ||
            json_object_set(folder->tensors, name, entry))
            return kq_out_of_memory();
    }
    const uint64_t needed = sizeof(uint64_t) + header_size(shard) + (uint64_t)end;
    return needed <= shard->size ? KQ_OK : kq_fail(KQ_ERROR_FORMAT, "%s " KQ_TRUNCATED, path, shard->size, "", needed);
}

static kq_status open_shard(kq_folder *folder, const char *name) {
    if (strchr(name, '/') || folder->shard_count == MAX_SHARDS)
        return kq_fail(KQ_ERROR_FORMAT, "the index in %s names more than %d files, or one elsewhere", folder->path,
                       MAX_SHARDS);
    char path[PATH_MAX];
    kq_mapping *shard = &folder->shards[folder->shard_count++];
    KQ_TRY(map_file(folder, name, true, path, shard));
    const uint64_t size = header_size(shard), needed = sizeof size + size;
    if (size <= MAX_JSON_BYTES && needed > shard->size)
        return kq_fail(KQ_ERROR_FORMAT, "%s " KQ_TRUNCATED, path, shard->size, "at least ", needed);
    json_t *header = NULL;
    kq_status status = parse_object(path, shard, sizeof size, size, &header);
    if (status == KQ_OK) status = list_tensors(folder, path, header);
    json_decref(header);
    return status;
}

static kq_status open_indexed_shards(kq_folder *folder, json_t *index, json_t *opened) {
    const char *tensor;
    json_t *file;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        const char *name = json_string_value(file);
        if (!name || json_object_get(opened, name)) continue;
        if (json_object_set(opened, name, file)) return kq_out_of_memory();
        KQ_TRY(open_shard(folder, name));
    }
    return KQ_OK;
}

static kq_status open_shards(kq_folder *folder) {
    json_t *index = NULL, *opened = json_object();
    folder->tensors = json_object();
    folder->shards = calloc(MAX_SHARDS, sizeof *folder->shards);
    kq_status status = opened && folder->tensors && folder->shards ? KQ_OK : kq_out_of_memory();
    if (status == KQ_OK) status = read_json(folder, "model.safetensors.index.json", false, &index);
    if (status == KQ_OK)
        status = index ? open_indexed_shards(folder, index, opened) : open_shard(folder, "model.safetensors");
    json_decref(index);
    json_decref(opened);
    return status;
}

kq_status kq_folder_open(const char *path, kq_folder *folder) {
    *folder = (kq_folder){path};
    struct stat facts;
    if (stat(path, &facts)) return kq_fail(KQ_ERROR_IO, "cannot open %s: %m; check the path", path);
    if (!S_ISDIR(facts.st_mode))
        return kq_fail(KQ_ERROR_IO, "%s is not a folder; name the one that holds config.json and the weights", path);
    return read_json(folder, "config.json", true, &folder->config);
}

kq_status kq_folder_read_rest(kq_folder *folder) {
    char path[PATH_MAX];
    KQ_TRY(open_shards(folder));
    KQ_TRY(read_json(folder, "tokenizer.json", true, &folder->tokenizer));
    KQ_TRY(read_json(folder, "tokenizer_config.json", false, &folder->tokenizer_config));
    KQ_TRY(read_json(folder, "generation_config.json", false, &folder->generation));
    KQ_TRY(read_json(folder, "chat_template.json", false, &folder->template_file));
    return map_file(folder, "chat_template.jinja", false, path, &folder->chat_template);
}

void kq_folder_close(kq_folder *folder) {
    json_decref(folder->config);
    json_decref(folder->generation);
    json_decref(folder->tokenizer);
    json_decref(folder->tokenizer_config);
    json_decref(folder->template_file);
    json_decref(folder->tensors);
    for (size_t i = 0; i < folder->shard_count; i++) kq_unmap(&folder->shards[i]);
    kq_unmap(&folder->chat_template);
    free(folder->shards);
}

bool kq_folder_has(const kq_folder *folder, const char *name) { return json_object_get(folder->tensors, name); }

static bool has_shape(const json_t *stored, const int64_t shape[3]) {
    int next = 0;
    for (size_t i = json_array_size(stored); i--;) {
        const int64_t size = kq_json_whole(json_array_get(stored, i), max_exact);
        if (size == 1) continue;
        while (next < 3 && shape[next] == 1) next++;
        if (next == 3 || shape[next++] != size) return false;
    }
    while (next < 3 && shape[next] == 1) next++;
    return next == 3;
}

kq_status kq_folder_take(kq_folder *folder, const char *name, const int64_t shape[3], kq_floats *floats) {
    json_t *entry = json_object_get(folder->tensors, name), *type = json_object_get(entry, "dtype");
    if (!entry) return kq_fail(KQ_ERROR_FORMAT, "%s lacks the tensor %s", folder->path, name);
    floats->element = kq_json_is(type, "BF16") ? KQ_BF16 : kq_json_is(type, "F16") ? KQ_F16 : KQ_F32;
    if (floats->element == KQ_F32 && !kq_json_is(type, "F32"))
        return kq_fail(KQ_ERROR_UNSUPPORTED,
                       "tensor %s in %s is not stored as F32, F16 or BF16; get the unquantized model", name,
                       folder->path);
    if (!has_shape(json_object_get(entry, "shape"), shape) ||
        (size_t)(data_offset(entry, 1) - data_offset(entry, 0)) !=
            kq_floats_size(*floats, shape[0] * shape[1] * shape[2]))
        return kq_fail(KQ_ERROR_FORMAT,
                       "tensor %s in %s is not %" PRId64 " x %" PRId64 " x %" PRId64 ", as config.json implies", name,
                       folder->path, shape[2], shape[1], shape[0]);
    const kq_mapping *shard = &folder->shards[json_integer_value(json_object_get(entry, "shard"))];
    floats->data = shard->bytes + sizeof(uint64_t) + header_size(shard) + data_offset(entry, 0);
    return json_object_set_new(entry, "taken", json_true()) ? kq_out_of_memory() : KQ_OK;
}

const char *kq_folder_leftover(const kq_folder *folder, bool (*is_needless)(const char *name)) {
    const char *name;
    json_t *entry;
    json_object_foreach(folder->tensors, name, entry) {
        if (!json_object_get(entry, "taken") && !is_needless(name)) return name;
    }
    return NULL;
}
