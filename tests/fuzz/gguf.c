/* A GGUF file is refused, or lies within its bytes. A model is refused, or inspects, loads and runs.
 * The input is a byte of options and then the file. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "gguf/shard.h"
#include "support/models.h"

/* With PADDED, zeros follow the input, so that a header alone is a whole model. */
enum { PADDED = 1, SPECULATION = 2, EXPAND = 4, BYTE_CACHE = 8 };
enum { PADDING = 1 << 20 };

static bool is_inside(const kq_mapping *file, const void *bytes, size_t size) {
    const size_t offset = (uintptr_t)bytes - (uintptr_t)file->bytes;
    return offset <= file->size && size <= file->size - offset;
}

/* No sanitizer watches the end of a mapping. */
static void check_bounds(const kq_shard *shard) {
    for (const kq_gguf_value *value = shard->values; value < shard->values + shard->value_count; value++) {
        kq_string text;
        if (value->type != KQ_GGUF_STRING)
            require(is_inside(&shard->file, value->elements, value->count * kq_gguf_element_size(value->type)));
        for (size_t i = 0; value->type == KQ_GGUF_STRING && i < value->count; i++)
            require(kq_gguf_string(value, i, &text) == KQ_OK && is_inside(&shard->file, text.data, text.size));
    }
    for (size_t i = 0; i < shard->tensor_count; i++)
        require(is_inside(&shard->file, shard->tensors[i].data, shard->tensors[i].size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    const int mode = data[0], descriptor = memfd_create("input", 0);
    require(write(descriptor, data + 1, size - 1) == (ssize_t)size - 1);
    require(!(mode & PADDED) || !ftruncate(descriptor, (off_t)size + PADDING));
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);

    const kq_model_options options = {
        .speculation = mode & SPECULATION, .expand = mode & EXPAND, .cache_bits = mode & BYTE_CACHE ? 8 : 16};
    kq_shard shard;
    kq_file *file = NULL;
    if (accepted(kq_shard_open(path, &shard))) {
        check_bounds(&shard);
        if (accepted(kq_file_open(path, &file))) run_model(file, options);
    }
    kq_file_close(file);
    kq_shard_close(&shard);
    close(descriptor);
    return 0;
}

/* Keys that no synthetic model has, and that mutation would hardly spell. */
static void put_rare_keys(kq_gguf_writer *writer) {
    kq_gguf_put_u32(writer, "general.alignment", 32);
    kq_gguf_put_array(writer, "llama.feed_forward_length", KQ_GGUF_I16, (int16_t[]){64, 64}, 2);
    kq_gguf_put_text(writer, "llama.rope.scaling.type", "yarn");
    kq_gguf_put_f32(writer, "llama.rope.scaling.factor", 4);
    kq_gguf_put_f32(writer, "llama.rope.scaling.attn_factor", 1);
    kq_gguf_put_f32(writer, "llama.rope.scaling.yarn_beta_fast", 32);
    kq_gguf_put_u32(writer, "llama.rope.scaling.original_context_length", 1024);
}

/* Without the vocabulary, which would take most of the mutations. */
static void write_hollow_copy(const kq_file *file, const char *path, bool rare_keys) {
    kq_gguf_writer *writer;
    require(kq_gguf_writer_create(&writer) == KQ_OK);
    if (rare_keys) put_rare_keys(writer);
    const kq_gguf_value *value;
    for (size_t i = 0; (value = kq_gguf_value_at(file, i)); i++) {
        if (strstr(value->key, "tokenizer.") || (rare_keys && strstr(value->key, ".feed_forward_length"))) continue;
        if (value->is_array) kq_gguf_put_array(writer, value->key, value->type, value->elements, value->count);
        else kq_gguf_put(writer, value->key, value->type, value->elements);
    }
    size_t bytes = 0;
    const kq_gguf_tensor *tensor;
    for (size_t i = 0; (tensor = kq_gguf_tensor_at(file, i)); i++, bytes += tensor->size)
        kq_gguf_add_tensor(writer, tensor->name, tensor->type, tensor->shape);
    require(!kq_gguf_begin(writer, path) && !kq_gguf_write(writer, 0, NULL, bytes) && !kq_gguf_finish(writer, false));
    kq_gguf_writer_free(writer);
}

#define SMALL " --width 64 --ffn 64 --heads 2 --kv-heads 1 --head-size 32 --mix Q8_0 --head Q8_0"
#define HYBRID " --layers 2 --attention-interval 2 --key-heads 1 --value-heads 2 --state-size 32 --rope-size 16"

void give_seeds(seed_taker *take) {
    static const struct {
        const char *model;
        uint8_t mode;
        bool rare_keys;
    } seeds[] = {
        {"llama --layers 1 --rope-size 32" SMALL, PADDED},
        {"llama --layers 2 --rope-size 32 --tied 1 --qkv-bias 1 --output-bias 1" SMALL, PADDED, true},
        {"qwen3 --layers 1 --rope-size 32" SMALL, PADDED},
        {"qwen2 --layers 1 --rope-size 32 --fused-qkv 1" SMALL, PADDED | EXPAND},
        {"qwen3moe --layers 1 --rope-size 32 --experts 4 --expert-ffn 32" SMALL, PADDED | BYTE_CACHE},
        {"qwen35 --mtp 1" HYBRID SMALL, PADDED | SPECULATION},
        {"qwen35moe --experts 4 --expert-ffn 32 --shared-ffn 32 --fused-gate-up 1" HYBRID SMALL, PADDED},
    };
    for (size_t i = 0; i < KQ_COUNT(seeds); i++) {
        kq_file *file = synthetic_file(seeds[i].model);
        write_hollow_copy(file, scratch_path(), seeds[i].rare_keys);
        kq_file_close(file);
        kq_shard shard;
        require(kq_shard_open(scratch_path(), &shard) == KQ_OK && !unlink(scratch_path()));
        uint8_t seed[1 << 14] = {seeds[i].mode};
        const size_t size = (size_t)(shard.tensors[0].data - shard.file.bytes);
        require(size < sizeof seed);
        memcpy(seed + 1, shard.file.bytes, size);
        take(seed, size + 1);
        kq_shard_close(&shard);
    }
}
