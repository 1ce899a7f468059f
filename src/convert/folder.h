/* A model folder in Hugging Face's layout: its JSON files, and the tensors of its safetensors files. */
#pragma once

#include <jansson.h>

#include "gguf/mapping.h"

typedef struct {
    const char *path;
    /* Each file's object, or NULL for an optional one that is absent. Jansson's getters pass NULL through. All numbers
     * are reals, since these files hold integers of 31 digits. */
    json_t *config, *generation, *tokenizer, *tokenizer_config, *template_file;
    kq_mapping chat_template;

    json_t *tensors; /* by name */
    kq_mapping *shards;
    size_t shard_count;
} kq_folder;

/* Reads config.json alone, so that an unsupported model is refused at once. Close the folder either way. */
kq_status kq_folder_open(const char *path, kq_folder *folder);
kq_status kq_folder_read_rest(kq_folder *folder);
void kq_folder_close(kq_folder *folder);

typedef struct {
    const uint8_t *data; /* perhaps unaligned */
    kq_element element;
} kq_floats;

static inline size_t kq_floats_size(kq_floats floats, int64_t count) {
    return (size_t)count * (floats.element == KQ_F32 ? 4 : 2);
}

bool kq_folder_has(const kq_folder *folder, const char *name);

/* Takes a tensor, which must have this shape: the contiguous dimension first, and dimensions of 1 aside. */
kq_status kq_folder_take(kq_folder *folder, const char *name, const int64_t shape[3], kq_floats *floats);

/* The name of a tensor that was never taken and is not needless, or NULL. */
const char *kq_folder_leftover(const kq_folder *folder, bool (*is_needless)(const char *name));

/* A whole number from 0 to `most`, or -1 for anything else. */
int64_t kq_json_whole(const json_t *value, int64_t most);
bool kq_json_is(const json_t *value, const char *text);
