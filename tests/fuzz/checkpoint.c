/* A Hugging Face folder is refused and leaves no file, or converts to a GGUF file that opens.
 * After a first byte of 0, the input is the folder's JSON documents, a line each. Few changes of bytes leave that JSON,
 * so any other byte picks a sample folder, and edits of its values follow. */
#include <limits.h>
#include <sys/stat.h>

#include "fuzz/folders.h"
#include "fuzz/fuzz.h"
#include "support/gguf_image.h"
#include "support/safetensors.h"

enum { DATA_BYTES = 1 << 18 };

static const char weights[] = "model.safetensors";
static const char *const documents[] = {"config.json",
                                        weights,
                                        "tokenizer.json",
                                        "tokenizer_config.json",
                                        "generation_config.json",
                                        "model.safetensors.index.json"};

static const char *inside(const char *name, char path[PATH_MAX]) {
    require(snprintf(path, PATH_MAX, "%s/%s", scratch_path(), name) < PATH_MAX);
    return path;
}

static void save_folder(kq_string rest) {
    char path[PATH_MAX];
    require(!mkdir(scratch_path(), 0700));
    for (size_t i = 0; i < KQ_COUNT(documents); i++) {
        const kq_string line = cut(&rest, '\n');
        if (documents[i] == weights) save_safetensors(inside(weights, path), line.data, line.size, DATA_BYTES);
        else if (line.size) save(inside(documents[i], path), line.data, line.size);
    }
}

static void use_tokenizer(const kq_file *file) {
    static const char text[] = "a aa<s>";
    kq_tokenizer *tokenizer = NULL;
    kq_token *tokens = NULL;
    size_t count;
    if (accepted(kq_tokenizer_create(file, &tokenizer)))
        accepted(kq_tokenize(tokenizer, text, strlen(text), KQ_TOKENIZE_PARSE_CONTROL, &tokens, &count));
    free(tokens);
    kq_tokenizer_free(tokenizer);
}

static void convert(kq_string lines) {
    char path[PATH_MAX];
    save_folder(lines);
    if (accepted(kq_convert(scratch_path(), inside("out.gguf", path), "Q8_0", NULL, NULL))) {
        kq_file *file;
        require(kq_file_open(path, &file) == KQ_OK && !unlink(path));
        use_tokenizer(file);
        run_model(file, (kq_model_options){.speculation = true});
        kq_file_close(file);
    }
    for (size_t i = 0; i < KQ_COUNT(documents); i++) unlink(inside(documents[i], path));
    require(!rmdir(scratch_path()));
}

/* The caller frees it. */
static char *lines_of(size_t folder) {
    char header[SAFETENSORS_HEADER_BYTES], *lines;
    require(describe_tensors(folders[folder].tensors, header) <= DATA_BYTES);
    require(asprintf(&lines, "%s\n%s\n%s", folders[folder].config, header, folders[folder].rest) > 0);
    return lines;
}

/* Replaces the value that is `depth` levels down the path, or as far as the nesting goes. */
typedef struct {
    uint8_t document, depth, path[5], value;
} edit;

static void apply(json_t *parent, const edit *change) {
    static json_t *values;
    require(values || (values = json_loads(odd_values, JSON_ALLOW_NUL, NULL)));
    for (size_t level = 0, count; (count = json_array_size(parent) + json_object_size(parent)); level++) {
        const size_t index = change->path[level] % count;
        void *member = json_object_iter(parent);
        for (size_t i = 0; member && i < index; i++) member = json_object_iter_next(parent, member);
        json_t *child = member ? json_object_iter_value(member) : json_array_get(parent, index);
        if (level < change->depth % sizeof change->path && json_array_size(child) + json_object_size(child)) {
            parent = child;
            continue;
        }
        json_t *value = json_deep_copy(json_array_get(values, change->value % json_array_size(values)));
        require(!(member ? json_object_iter_set_new(parent, member, value) : json_array_set_new(parent, index, value)));
        return;
    }
}

static void convert_edited(size_t folder, const edit *edits, size_t count) {
    char *lines = lines_of(folder), *edited;
    size_t size;
    FILE *out = open_memstream(&edited, &size);
    kq_string rest = {lines, strlen(lines)};
    for (size_t i = 0; rest.size; i++) {
        const kq_string line = cut(&rest, '\n');
        json_t *document = json_loadb(line.data, line.size, 0, NULL);
        for (const edit *change = edits; change < edits + count; change++)
            if (change->document % KQ_COUNT(documents) == i) apply(document, change);
        require(out && !json_dumpf(document, out, JSON_COMPACT) && fputc('\n', out) != EOF);
        json_decref(document);
    }
    require(!fclose(out));
    convert((kq_string){edited, size});
    free(edited);
    free(lines);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    if (data[0]) convert_edited(data[0] % KQ_COUNT(folders), (const edit *)(data + 1), (size - 1) / sizeof(edit));
    else convert((kq_string){(const char *)data + 1, size - 1});
    return 0;
}

void give_seeds(seed_taker *take) {
    enum { GENERATION_CONFIG = 4 };
    for (size_t i = 0; i < KQ_COUNT(folders); i++) {
        char *lines = lines_of(i);
        give_text(take, 0, lines);
        free(lines);
        const uint8_t harmless[1 + sizeof(edit)] = {(uint8_t)(1 + i), GENERATION_CONFIG};
        take(harmless, sizeof harmless);
    }
}
