#include "model/model.h"

#include <stdlib.h>
#include <string.h>

#include "model/architectures.h"

typedef struct {
    const char *name;
    void (*build)(kq_net *net);
} architecture;

#define ROW(name) {#name, kq_build_##name},
#define LISTED(name) " " #name
static const architecture architectures[] = {KQ_ARCHITECTURES(ROW)};

enum { MAX_LAYERS = 1024 };

static kq_status find_architecture(const kq_file *file, const architecture **found) {
    const kq_gguf_value *value = kq_gguf_find(file, "general.architecture");
    if (!value) return kq_fail(KQ_ERROR_FORMAT, "it has no general.architecture, so it is not a model");
    kq_string name;
    KQ_TRY(kq_gguf_string(value, 0, &name));
    for (*found = architectures; *found < architectures + KQ_COUNT(architectures); ++*found)
        if (kq_string_is(name, (*found)->name)) return KQ_OK;
    return kq_fail(KQ_ERROR_UNSUPPORTED, "unknown architecture '%.*s'; this build runs%s", kq_string_shown(name),
                   name.data, KQ_ARCHITECTURES(LISTED));
}

static bool has_text(const kq_file *file, const char *key, const char *text) {
    const kq_gguf_value *value = kq_gguf_find(file, key);
    kq_string string;
    return value && kq_gguf_string(value, 0, &string) == KQ_OK && kq_string_is(string, text);
}

/* The GGUF files that are published beside a model. */
static kq_status refuse_companion(const kq_file *file) {
    static const struct {
        const char *key, *text, *verdict;
    } companions[] = {
        {"general.architecture", "clip", "a vision projector (mmproj), not a model; open the model's own file"},
        {"general.type", "imatrix", "an importance matrix, not a model; open the model's own file"},
        {"general.type", "adapter", "a LoRA adapter, not a model; merge it into its model first"},
    };
    for (size_t i = 0; i < KQ_COUNT(companions); i++)
        if (has_text(file, companions[i].key, companions[i].text))
            return kq_fail(KQ_ERROR_UNSUPPORTED, "%s is %s", kq_gguf_path(file), companions[i].verdict);
    return KQ_OK;
}

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static bool is_mtp_tensor(const char *name, const kq_model_info *info) {
    if (!starts_with(name, "blk.")) return starts_with(name, "mtp.");
    const long block = strtol(name + strlen("blk."), NULL, 10);
    return block >= info->layers && block < info->layers + info->mtp_blocks;
}

/* A tensor that nothing reads would change the model's results if it were read, unless it belongs to a part that
 * text does without. */
static kq_status check_unread_tensors(const kq_file *file, const kq_program *program, kq_model_info *info) {
    const kq_gguf_tensor *tensor;
    for (size_t i = 0; (tensor = kq_gguf_tensor_at(file, i)); i++) {
        const kq_constant *constant = kq_program_find(program, tensor->name);
        if (is_mtp_tensor(tensor->name, info)) info->mtp_present = true;
        else if (constant) info->parameters += (uint64_t)constant->origin.elements;
        else if (starts_with(tensor->name, "v.") || starts_with(tensor->name, "mm.")) info->vision_present = true;
        else
            return kq_fail(KQ_ERROR_UNSUPPORTED,
                           "tensor %s has no place in a %s model of %d layers as this build runs it", tensor->name,
                           info->architecture, info->layers);
    }
    return KQ_OK;
}

static kq_status build(const kq_file *file, kq_program *program, kq_model_info *info) {
    const architecture *found;
    KQ_TRY(find_architecture(file, &found));
    kq_net net = {.program = program, .file = file, .architecture = found->name, .layer = KQ_NO_LAYER};
    const int blocks = kq_net_size(&net, "block_count", KQ_REQUIRED);
    info->architecture = found->name;
    info->mtp_blocks = kq_net_integer(&net, "nextn_predict_layers", 0);
    info->layers = net.layers = blocks - info->mtp_blocks;
    if (net.layers < 1 || blocks > MAX_LAYERS)
        kq_net_fail(&net, KQ_ERROR_FORMAT, "%s.block_count is %d with %d MTP blocks, but a model has 1 to %d layers",
                    found->name, blocks, info->mtp_blocks, MAX_LAYERS);
    info->trained_context = net.trained_context = kq_net_size(&net, "context_length", KQ_REQUIRED);
    net.width = kq_net_size(&net, "embedding_length", KQ_REQUIRED);
    net.epsilon = (float)kq_net_real(&net, "attention.layer_norm_rms_epsilon", KQ_REQUIRED);

    found->build(&net);
    KQ_TRY(program->status);
    info->vocabulary = net.embedding->rows;
    info->mtp_loaded = program->stage_count > KQ_STAGE_DRAFT;
    return check_unread_tensors(file, program, info);
}

kq_status kq_model_build(const kq_file *file, kq_program *program, kq_model_info *info) {
    KQ_TRY(refuse_companion(file));
    const kq_status status = build(file, program, info);
    if (status == KQ_OK || status == KQ_ERROR_MEMORY) return status;
    const char *remedy =
        status == KQ_ERROR_FORMAT ? "the file is faulty: download or convert it again" : "use another file or model";
    return kq_fail(status, "%s: %s; %s", kq_gguf_path(file), kq_last_error(), remedy);
}
