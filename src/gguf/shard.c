/* Maps one GGUF file and parses its header:
 *
 *   "GGUF"  u32 version  u64 tensors  u64 values
 *   values   string key, u32 type, then a scalar, or u32 type, u64 count and the elements
 *   tensors  string name, u32 dimensions, u64 for each, u32 type, u64 offset
 *   padding to general.alignment, where the offsets start
 *
 * A string is a u64 size and that many bytes. Every count is checked against the file before it sizes an allocation. */
#include "gguf/shard.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"
#include "format/format.h"

#define damaged(format, ...) kq_fail(KQ_ERROR_FORMAT, "is damaged: " format "; download it again", ##__VA_ARGS__)

/* Far past any disk, and small enough that sums of sizes and offsets cannot wrap. */
static const uint64_t max_extent = (uint64_t)1 << 56;

typedef struct {
    const uint8_t *bytes;
    size_t size, position;
} cursor;

typedef struct {
    uint64_t offset;
    kq_gguf_tensor *tensor;
} placement;

static kq_status past_limit(const char *what, int limit) {
    return kq_fail(KQ_ERROR_FORMAT, "is damaged or too large: it passes the limit of %d %s", limit, what);
}

static kq_status need(const cursor *in, uint64_t count, size_t each) {
    if (count > KQ_GGUF_MAX_HEADER || in->position + count * each > KQ_GGUF_MAX_HEADER)
        return past_limit("bytes of header", KQ_GGUF_MAX_HEADER);
    const uint64_t end = in->position + count * each;
    return end > in->size ? kq_fail(KQ_ERROR_FORMAT, KQ_TRUNCATED, in->size, "at least ", end) : KQ_OK;
}

static kq_status read_bytes(cursor *in, void *out, size_t size) {
    KQ_TRY(need(in, 1, size));
    memcpy(out, in->bytes + in->position, size);
    in->position += size;
    return KQ_OK;
}

#define READ(in, variable) KQ_TRY(read_bytes(in, &(variable), sizeof(variable)))

static kq_status read_string(cursor *in, kq_string *string) {
    uint64_t size;
    READ(in, size);
    KQ_TRY(need(in, size, 1));
    *string = (kq_string){(const char *)in->bytes + in->position, size};
    in->position += size;
    return KQ_OK;
}

/* Names reach messages and terminals, so they may hold no control character. */
static kq_status read_name(cursor *in, const char **name) {
    kq_string string;
    KQ_TRY(read_string(in, &string));
    if (string.size > KQ_GGUF_MAX_NAME) return past_limit("bytes in a name", KQ_GGUF_MAX_NAME);
    bool printable = string.size > 0;
    for (size_t i = 0; i < string.size; i++) printable &= (uint8_t)string.data[i] >= ' ' && string.data[i] != 0x7f;
    if (!printable) return damaged("the name before byte %zu is empty or not text", in->position);
    *name = strndup(string.data, string.size);
    return *name ? KQ_OK : kq_out_of_memory();
}

static kq_status read_strings(cursor *in, kq_gguf_value *value) {
    kq_string *strings = calloc(value->count + 1, sizeof *strings);
    if (!strings) return kq_out_of_memory();
    value->elements = strings;
    for (size_t i = 0; i < value->count; i++) KQ_TRY(read_string(in, &strings[i]));
    return KQ_OK;
}

static kq_status read_value(cursor *in, kq_gguf_value *value) {
    uint32_t type;
    uint64_t count = 1;
    KQ_TRY(read_name(in, &value->key));
    READ(in, type);
    value->is_array = type == KQ_GGUF_ARRAY;
    if (value->is_array) {
        READ(in, type);
        READ(in, count);
    }
    if (type == KQ_GGUF_ARRAY)
        return kq_fail(KQ_ERROR_UNSUPPORTED, "has an array of arrays in %s, which is not supported", value->key);
    if (type > KQ_GGUF_F64) return damaged("metadata %s has the unknown type %u", value->key, type);

    const size_t least_size = type == KQ_GGUF_STRING ? sizeof(uint64_t) : kq_gguf_element_size(type);
    KQ_TRY(need(in, count, least_size));
    value->type = type;
    value->count = count;
    if (type == KQ_GGUF_STRING) return read_strings(in, value);
    value->elements = in->bytes + in->position;
    in->position += count * least_size;
    return KQ_OK;
}

kq_status kq_gguf_measure(kq_gguf_tensor *tensor) {
    uint64_t weights = 1;
    for (int i = 0; i < KQ_GGUF_MAX_DIMENSIONS; i++) {
        if (tensor->shape[i] < 1 || (uint64_t)tensor->shape[i] > max_extent / weights)
            return kq_fail(KQ_ERROR_FORMAT, "tensor %s has the impossible dimension %" PRId64, tensor->name,
                           tensor->shape[i]);
        weights *= (uint64_t)tensor->shape[i];
    }
    const kq_type *type = kq_type_find(tensor->type);
    if (type && tensor->shape[0] % type->block_weights)
        return kq_fail(KQ_ERROR_FORMAT, "tensor %s has rows of %" PRId64 " weights, but a %s block holds %d",
                       tensor->name, tensor->shape[0], type->name, type->block_weights);
    tensor->size = type ? weights / (size_t)type->block_weights * (size_t)type->block_bytes : 0;
    return KQ_OK;
}

static kq_status read_tensor(cursor *in, kq_gguf_tensor *tensor, uint64_t *offset) {
    uint32_t dimensions;
    KQ_TRY(read_name(in, &tensor->name));
    READ(in, dimensions);
    if (dimensions > KQ_GGUF_MAX_DIMENSIONS) return damaged("tensor %s has %u dimensions", tensor->name, dimensions);
    for (int i = 0; i < KQ_GGUF_MAX_DIMENSIONS; i++) tensor->shape[i] = 1;
    KQ_TRY(read_bytes(in, tensor->shape, dimensions * sizeof *tensor->shape));
    READ(in, tensor->type);
    READ(in, *offset);
    return kq_gguf_measure(tensor) == KQ_OK ? KQ_OK : damaged("%s", kq_last_error());
}

kq_status kq_shard_integer(const kq_shard *shard, const char *key, int64_t most, int64_t *integer) {
    for (size_t i = 0; i < shard->value_count; i++) {
        if (strcmp(shard->values[i].key, key) != 0) continue;
        if (kq_gguf_integer(&shard->values[i], 0, integer) != KQ_OK) return damaged("%s", kq_last_error());
        if (*integer < 0 || *integer > most)
            return damaged("metadata %s is %" PRId64 ", outside the limits of 0 to %" PRId64, key, *integer, most);
    }
    return KQ_OK;
}

static int by_offset(const void *a, const void *b) {
    const uint64_t left = ((const placement *)a)->offset, right = ((const placement *)b)->offset;
    return (left > right) - (left < right);
}

static kq_status read_tensors(cursor *in, kq_shard *shard, placement *places) {
    const size_t count = shard->tensor_count;
    for (size_t i = 0; i < count; i++) {
        places[i].tensor = &shard->tensors[i];
        KQ_TRY(read_tensor(in, places[i].tensor, &places[i].offset));
    }

    int64_t stated = KQ_GGUF_DEFAULT_ALIGNMENT;
    KQ_TRY(kq_shard_integer(shard, "general.alignment", UINT32_MAX, &stated));
    if (!stated) return damaged("its alignment is 0");
    const uint64_t alignment = (uint64_t)stated, start = KQ_ROUND_UP(in->position, alignment);

    qsort(places, count, sizeof *places, by_offset);
    uint64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        const char *name = places[i].tensor->name;
        if (places[i].offset > max_extent || places[i].offset % alignment)
            return damaged("tensor %s has the impossible offset %" PRIu64, name, places[i].offset);
        if (places[i].offset < end) return damaged("tensors %s and %s overlap", places[i - 1].tensor->name, name);
        end = places[i].offset + places[i].tensor->size;
    }
    if (count && start + end > in->size) return kq_fail(KQ_ERROR_FORMAT, KQ_TRUNCATED, in->size, "", start + end);
    for (size_t i = 0; i < count; i++) places[i].tensor->data = in->bytes + start + places[i].offset;
    return KQ_OK;
}

/* Names the things that people open in place of a GGUF file. */
static const char *identify(const kq_mapping *file) {
    if (kq_mapping_starts(file, 8, "{\"") && !file->bytes[7])
        return "is a safetensors file, not GGUF; convert its folder with `keepquant quantize`";
    if (kq_failed_download(file)) return kq_failed_download(file);
    if (kq_mapping_starts(file, 0, "PK\3\4") || kq_mapping_starts(file, 0, "\x1f\x8b"))
        return "is an archive or a PyTorch checkpoint; unpack it, or get a GGUF file of the model";
    if (kq_mapping_starts(file, 0, "lmgg") || kq_mapping_starts(file, 0, "fmgg") || kq_mapping_starts(file, 0, "tjgg"))
        return "is in a format older than GGUF; get a GGUF file of the model";
    return "is not a GGUF file: it does not start with \"GGUF\"; check the path, or download the model again";
}

static kq_status parse(kq_shard *shard) {
    cursor in = {shard->file.bytes, shard->file.size, 0};
    kq_gguf_head head;
    if (memcmp(in.bytes, KQ_GGUF_MAGIC, KQ_MIN(in.size, sizeof head.magic)) != 0)
        return kq_fail(KQ_ERROR_FORMAT, "%s", identify(&shard->file));
    READ(&in, head);
    if (head.version && !(head.version & 0xffff))
        return kq_fail(KQ_ERROR_UNSUPPORTED, "is a big-endian GGUF file; get the little-endian one");
    if (head.version != 2 && head.version != 3)
        return kq_fail(KQ_ERROR_UNSUPPORTED, "is GGUF version %u; get a file of version 2 or 3", head.version);
    if (head.values > KQ_GGUF_MAX_VALUES) return past_limit("metadata values", KQ_GGUF_MAX_VALUES);
    if (head.tensors > KQ_GGUF_MAX_TENSORS) return past_limit("tensors", KQ_GGUF_MAX_TENSORS);
    KQ_TRY(need(&in, head.values + head.tensors, sizeof(uint64_t)));

    shard->values = calloc(head.values + 1, sizeof *shard->values);
    shard->tensors = calloc(head.tensors + 1, sizeof *shard->tensors);
    if (!shard->values || !shard->tensors) return kq_out_of_memory();
    shard->value_count = head.values;
    shard->tensor_count = head.tensors;
    for (size_t i = 0; i < head.values; i++) KQ_TRY(read_value(&in, &shard->values[i]));

    placement *places = calloc(head.tensors + 1, sizeof *places);
    const kq_status status = places ? read_tensors(&in, shard, places) : kq_out_of_memory();
    free(places);
    return status;
}

kq_status kq_shard_open(const char *path, kq_shard *shard) {
    *shard = (kq_shard){0};
    KQ_TRY(kq_map(path, &shard->file));
    const kq_status status = parse(shard);
    return status == KQ_OK ? KQ_OK : kq_fail(status, "%s %s", path, kq_last_error());
}

void kq_shard_close(kq_shard *shard) {
    for (size_t i = 0; i < shard->value_count; i++) {
        free((void *)shard->values[i].key);
        if (shard->values[i].type == KQ_GGUF_STRING) free((void *)shard->values[i].elements);
    }
    for (size_t i = 0; i < shard->tensor_count; i++) free((void *)shard->tensors[i].name);
    free(shard->values);
    free(shard->tensors);
    kq_unmap(&shard->file);
}
