/* The command line of keepquant-synth, and the cutting of a model into shards. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/compiler.h"
#include "base/error.h"
#include "synth.h"

typedef struct {
    kq_blueprint model;
    const char *preset, *path, *mix, *head;
    int seed, threads, shards, hollow;
} request;

/* clang-format off */
#define MODEL(field) offsetof(request, model.field)
static const struct {
    const char *name;
    size_t offset;
    const char *help;
} numbers[] = {
    {"seed", offsetof(request, seed), "of the weights (1)"},
    {"threads", offsetof(request, threads), "all cores by default; the file is the same for any"},
    {"shards", offsetof(request, shards), "write OUT-00001-of-0000N.gguf and on, in parallel"},
    {"hollow", offsetof(request, hollow), "1: all weights are zero and take no disk, which is enough for inspect"},
    {"layers", MODEL(layers), "without the MTP block"},
    {"width", MODEL(width), "of the residual stream"},
    {"ffn", MODEL(ffn), "width of the dense feed-forward layers"},
    {"vocabulary", MODEL(vocabulary), "tokens"},
    {"context", MODEL(context), "the declared context length"},
    {"heads", MODEL(heads), "attention: query heads"},
    {"kv-heads", MODEL(kv_heads), "attention: key and value heads"},
    {"head-size", MODEL(head_size), "attention: size of a head"},
    {"rope-size", MODEL(rope_size), "attention: the rotated part of a head (all; a quarter in Qwen3.5)"},
    {"key-heads", MODEL(key_heads), "DeltaNet: key heads"},
    {"value-heads", MODEL(value_heads), "DeltaNet: value heads, a multiple of the key heads"},
    {"state-size", MODEL(state_size), "DeltaNet: size of a head"},
    {"conv-kernel", MODEL(conv_kernel), "DeltaNet: taps of the convolution"},
    {"attention-interval", MODEL(attention_interval), "DeltaNet: every Nth layer is attention"},
    {"experts", MODEL(experts), "MoE: experts in a layer"},
    {"experts-used", MODEL(experts_used), "MoE: experts for a token"},
    {"expert-ffn", MODEL(expert_ffn), "MoE: width of an expert"},
    {"shared-ffn", MODEL(shared_ffn), "MoE: width of the shared expert"},
    {"tied", MODEL(tied), "1: the embedding table is the head"},
    {"fused-qkv", MODEL(fused_qkv), "1: attention has one attn_qkv"},
    {"fused-gate-up", MODEL(fused_gate_up), "1: experts have one ffn_gate_up_exps"},
    {"qkv-bias", MODEL(qkv_bias), "1: biases on queries, keys and values"},
    {"output-bias", MODEL(output_bias), "1: a bias on attention's output"},
    {"ffn-bias", MODEL(ffn_bias), "1: biases in the dense feed-forward layers"},
    {"rope-factors", MODEL(rope_factors), "1: rope_freqs, as in Llama 3.1"},
    {"mtp", MODEL(mtp), "1: an MTP block; 2: one that is declared but absent"},
};
/* clang-format on */

static void print_usage(FILE *to) {
    fputs("usage: keepquant-synth PRESET OUT.gguf [--mix MIX] [--head FORMAT] [--OPTION N]...\n"
          "Writes a model with random weights, and prints the path to open.\n\npresets:",
          to);
    for (size_t i = 0; synth_preset_at(i); i++) fprintf(to, " %s", synth_preset_at(i)->name);
    fputs("\nmixes:   Q4_K_M (default) Q5_K_M IQ4_XS UD-Q4_K_M UD-Q2_K_XL cycle cycle-stock, or any format\n\n", to);
    for (size_t i = 0; i < KQ_COUNT(numbers); i++) fprintf(to, "  --%-20s %s\n", numbers[i].name, numbers[i].help);
}

static kq_status set_option(request *asked, const char *name, const char *value) {
    if (!value) return kq_fail(KQ_ERROR_ARGUMENT, "%s needs a value", name);
    const char **text = !strcmp(name, "--mix") ? &asked->mix : !strcmp(name, "--head") ? &asked->head : NULL;
    if (text) {
        *text = value;
        return KQ_OK;
    }
    for (size_t i = 0; i < KQ_COUNT(numbers); i++) {
        if (strncmp(name, "--", 2) != 0 || strcmp(name + 2, numbers[i].name) != 0) continue;
        char *end;
        const long number = strtol(value, &end, 10);
        if (end == value || *end || number < 0 || number > INT_MAX)
            return kq_fail(KQ_ERROR_ARGUMENT, "%s takes a whole number, not %s", name, value);
        *(int *)((char *)asked + numbers[i].offset) = (int)number;
        return KQ_OK;
    }
    return kq_fail(KQ_ERROR_ARGUMENT, "there is no option %s", name);
}

static kq_status parse(int argc, char **argv, request *asked) {
    if (argc < 3 || argv[2][0] == '-') return kq_fail(KQ_ERROR_ARGUMENT, "name a preset, then the file to write");
    const synth_preset *preset;
    for (size_t i = 0; (preset = synth_preset_at(i)) && strcasecmp(preset->name, argv[1]) != 0;) i++;
    if (!preset) return kq_fail(KQ_ERROR_ARGUMENT, "there is no preset %s", argv[1]);
    *asked = (request){preset->model, preset->name, argv[2], "Q4_K_M", .seed = 1, .shards = 1};
    for (int i = 3; i < argc; i += 2) KQ_TRY(set_option(asked, argv[i], argv[i + 1]));

    kq_blueprint *model = &asked->model;
    if (!model->rope_size) model->rope_size = model->key_heads ? model->head_size / 4 : model->head_size;
    if (!model->key_heads != !preset->model.key_heads || !model->experts != !preset->model.experts ||
        (model->mtp && !model->key_heads))
        return kq_fail(KQ_ERROR_ARGUMENT, "those options do not fit the architecture %s", model->architecture);
    if (asked->shards < 1 || asked->shards > KQ_GGUF_MAX_SHARDS || model->mtp > KQ_MTP_DECLARED)
        return kq_fail(KQ_ERROR_ARGUMENT, "--shards takes 1 to %d, and --mtp 0 to 2", KQ_GGUF_MAX_SHARDS);
    return kq_blueprint_check(model);
}

static kq_status create_shard(const request *asked, int index, kq_part *parts, size_t count, kq_output *output) {
    const size_t shards = (size_t)asked->shards, first = count * (size_t)index / shards;
    output->parts = parts + first;
    output->count = count * ((size_t)index + 1) / shards - first;
    KQ_TRY(kq_gguf_writer_create(&output->writer));
    if (shards == 1) return (output->path = strdup(asked->path)) ? KQ_OK : kq_out_of_memory();

    const char *extension = strrchr(asked->path, '.');
    const int stem = extension && !strcmp(extension, ".gguf") ? (int)(extension - asked->path) : INT_MAX;
    char *path;
    if (asprintf(&path, "%.*s" KQ_GGUF_SHARD_SUFFIX, stem, asked->path, index + 1, asked->shards) < 0)
        return kq_out_of_memory();
    output->path = path;
    kq_gguf_put(output->writer, "split.no", KQ_GGUF_U16, &(uint16_t){(uint16_t)index});
    kq_gguf_put(output->writer, "split.count", KQ_GGUF_U16, &(uint16_t){(uint16_t)shards});
    kq_gguf_put(output->writer, "split.tensors.count", KQ_GGUF_I32, &(int32_t){(int32_t)count});
    return KQ_OK;
}

static kq_status write_model(const request *asked, kq_part **parts, kq_output *outputs) {
    kq_mix mix;
    size_t count;
    KQ_TRY(synth_parts(&asked->model, asked->mix, asked->head, &mix, parts, &count));
    for (int i = 0; i < asked->shards; i++) KQ_TRY(create_shard(asked, i, *parts, count, &outputs[i]));

    char name[128];
    snprintf(name, sizeof name, "Synthetic %s %s", asked->preset, asked->mix);
    kq_blueprint_describe(&asked->model, &mix, outputs->writer);
    kq_gguf_put_text(outputs->writer, "general.name", name);
    KQ_TRY(synth_put_vocabulary(&asked->model, outputs->writer));

    const synth_source source = {asked->model, (uint64_t)asked->seed};
    const kq_emit_options options = {asked->hollow ? NULL : synth_rows, &source, asked->threads};
    KQ_TRY(kq_emit(outputs, (size_t)asked->shards, &options));
    for (int i = asked->shards; i--;) KQ_TRY(kq_gguf_finish(outputs[i].writer, false));
    puts(outputs->path);
    return KQ_OK;
}

int main(int argc, char **argv) {
    if (argc == 1 || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h")) {
        print_usage(argc == 1 ? stderr : stdout);
        return argc == 1 ? 2 : 0;
    }
    request asked;
    kq_status status = parse(argc, argv, &asked);
    if (status == KQ_OK) {
        kq_part *parts = NULL;
        kq_output *outputs = calloc((size_t)asked.shards, sizeof *outputs);
        status = outputs ? write_model(&asked, &parts, outputs) : kq_out_of_memory();
        for (int i = 0; outputs && i < asked.shards; i++) {
            kq_gguf_writer_free(outputs[i].writer);
            free((void *)outputs[i].path);
        }
        free(outputs);
        free(parts);
    }
    if (status != KQ_OK) fprintf(stderr, "keepquant-synth: %s\n", kq_last_error());
    return status == KQ_OK ? 0 : status == KQ_ERROR_ARGUMENT ? 2 : 1;
}
