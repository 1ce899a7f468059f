#include "convert/blueprint.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/compiler.h"
#include "base/error.h"

enum { MAX_LAYERS = 1024, MAX_SIZE = 1 << 22, MAX_HEADS = 1 << 12 };

/* With no array it only counts. */
typedef struct {
    const kq_blueprint *model;
    kq_part *parts;
    size_t count;
    int layer;
} listing;

static void stack(listing *list, const char *stem, kq_mix_role role, int64_t columns, int64_t rows, int64_t experts) {
    if (list->parts) {
        kq_part *part = &list->parts[list->count];
        *part = (kq_part){.stem = stem, .layer = list->layer, .shape = {columns, rows, experts, 1}, .role = role};
        if (list->layer < 0) snprintf(part->name, sizeof part->name, "%s", stem);
        else snprintf(part->name, sizeof part->name, "blk.%d.%s", list->layer, stem);
    }
    list->count++;
}

static void matrix(listing *list, const char *stem, kq_mix_role role, int64_t columns, int64_t rows) {
    stack(list, stem, role, columns, rows, 1);
}

static void vector(listing *list, const char *stem, int64_t size) { stack(list, stem, KQ_MIX_EXACT, size, 1, 1); }

#define PROJECTION(list, stem, role, columns, rows, biased) \
    (matrix(list, stem ".weight", role, columns, rows), (biased) ? vector(list, stem ".bias", rows) : (void)0)

static void list_attention(listing *list) {
    const kq_blueprint *model = list->model;
    const int64_t inner = (int64_t)model->heads * model->head_size, keys = (int64_t)model->kv_heads * model->head_size;
    const int64_t queries = model->key_heads ? 2 * inner : inner;
    if (model->fused_qkv) {
        PROJECTION(list, "attn_qkv", KQ_MIX_VALUE, model->width, queries + 2 * keys, model->qkv_bias);
    } else {
        PROJECTION(list, "attn_q", KQ_MIX_PLAIN, model->width, queries, model->qkv_bias);
        PROJECTION(list, "attn_k", KQ_MIX_PLAIN, model->width, keys, model->qkv_bias);
        PROJECTION(list, "attn_v", KQ_MIX_VALUE, model->width, keys, model->qkv_bias);
    }
    if (model->head_norms) {
        vector(list, "attn_q_norm.weight", model->head_size);
        vector(list, "attn_k_norm.weight", model->head_size);
    }
    PROJECTION(list, "attn_output", KQ_MIX_PLAIN, inner, model->width, model->output_bias);
}

static void list_delta_net(listing *list) {
    const kq_blueprint *model = list->model;
    const int64_t values = (int64_t)model->value_heads * model->state_size;
    const int64_t channels = values + 2 * (int64_t)model->key_heads * model->state_size;
    matrix(list, "attn_qkv.weight", KQ_MIX_VALUE, model->width, channels);
    matrix(list, "attn_gate.weight", KQ_MIX_PLAIN, model->width, values);
    matrix(list, "ssm_alpha.weight", KQ_MIX_PLAIN, model->width, model->value_heads);
    matrix(list, "ssm_beta.weight", KQ_MIX_PLAIN, model->width, model->value_heads);
    matrix(list, "ssm_conv1d.weight", KQ_MIX_EXACT, model->conv_kernel, channels);
    vector(list, "ssm_a", model->value_heads);
    vector(list, "ssm_dt.bias", model->value_heads);
    vector(list, "ssm_norm.weight", model->state_size);
    matrix(list, "ssm_out.weight", KQ_MIX_PLAIN, values, model->width);
}

static void list_experts(listing *list) {
    const kq_blueprint *model = list->model;
    matrix(list, "ffn_gate_inp.weight", KQ_MIX_EXACT, model->width, model->experts);
    if (model->fused_gate_up) {
        stack(list, "ffn_gate_up_exps.weight", KQ_MIX_PLAIN, model->width, 2 * (int64_t)model->expert_ffn,
              model->experts);
    } else {
        stack(list, "ffn_gate_exps.weight", KQ_MIX_PLAIN, model->width, model->expert_ffn, model->experts);
        stack(list, "ffn_up_exps.weight", KQ_MIX_PLAIN, model->width, model->expert_ffn, model->experts);
    }
    stack(list, "ffn_down_exps.weight", KQ_MIX_DOWN, model->expert_ffn, model->width, model->experts);
    if (!model->shared_ffn) return;
    vector(list, "ffn_gate_inp_shexp.weight", model->width);
    matrix(list, "ffn_gate_shexp.weight", KQ_MIX_PLAIN, model->width, model->shared_ffn);
    matrix(list, "ffn_up_shexp.weight", KQ_MIX_PLAIN, model->width, model->shared_ffn);
    matrix(list, "ffn_down_shexp.weight", KQ_MIX_DOWN, model->shared_ffn, model->width);
}

static void list_layer(listing *list) {
    const kq_blueprint *model = list->model;
    const bool is_mtp = list->layer == model->layers;
    vector(list, "attn_norm.weight", model->width);
    if (model->key_heads && !is_mtp && (list->layer + 1) % model->attention_interval) list_delta_net(list);
    else list_attention(list);
    vector(list, model->key_heads ? "post_attention_norm.weight" : "ffn_norm.weight", model->width);
    if (model->experts) {
        list_experts(list);
    } else {
        PROJECTION(list, "ffn_gate", KQ_MIX_PLAIN, model->width, model->ffn, model->ffn_bias);
        PROJECTION(list, "ffn_up", KQ_MIX_PLAIN, model->width, model->ffn, model->ffn_bias);
        PROJECTION(list, "ffn_down", KQ_MIX_DOWN, model->ffn, model->width, model->ffn_bias);
    }
    if (!is_mtp) return;
    matrix(list, "nextn.eh_proj.weight", KQ_MIX_PLAIN, 2 * (int64_t)model->width, model->width);
    vector(list, "nextn.enorm.weight", model->width);
    vector(list, "nextn.hnorm.weight", model->width);
    vector(list, "nextn.shared_head_norm.weight", model->width);
}

static size_t list_model(const kq_blueprint *model, kq_part *parts) {
    listing list = {model, parts, 0, -1};
    matrix(&list, "token_embd.weight", model->tied ? KQ_MIX_HEAD : KQ_MIX_PLAIN, model->width, model->vocabulary);
    vector(&list, "output_norm.weight", model->width);
    if (!model->tied) matrix(&list, "output.weight", KQ_MIX_HEAD, model->width, model->vocabulary);
    if (model->rope_factors) vector(&list, "rope_freqs.weight", model->rope_size / 2);
    for (list.layer = 0; list.layer < model->layers + (model->mtp == KQ_MTP_PRESENT); list.layer++) list_layer(&list);
    return list.count;
}

kq_status kq_blueprint_check(const kq_blueprint *model) {
    const bool hybrid = model->key_heads, routed = model->experts;
    const struct {
        const char *what;
        bool applies;
        int size, most, multiple_of;
    } sizes[] = {
        {"layer count", true, model->layers, MAX_LAYERS, 1},
        {"width", true, model->width, MAX_SIZE, 1},
        {"vocabulary size", true, model->vocabulary, MAX_SIZE, 1},
        {"context length", true, model->context, INT32_MAX, 1},
        {"count of key and value heads", true, model->kv_heads, MAX_HEADS, 1},
        {"count of attention heads", true, model->heads, MAX_HEADS, model->kv_heads},
        {"head size", true, model->head_size, MAX_HEADS, 2},
        {"rotated part of a head", true, model->rope_size, model->head_size, 2},
        {"feed-forward width", true, routed ? model->expert_ffn : model->ffn, MAX_SIZE, 1},
        {"shared expert's width", hybrid && routed, model->shared_ffn, MAX_SIZE, 1},
        {"count of experts", routed, model->experts, MAX_HEADS, 1},
        {"count of experts for a token", routed, model->experts_used, model->experts, 1},
        {"count of DeltaNet key heads", hybrid, model->key_heads, MAX_HEADS, 1},
        {"count of DeltaNet value heads", hybrid, model->value_heads, MAX_HEADS, model->key_heads},
        {"DeltaNet head size", hybrid, model->state_size, MAX_HEADS, 1},
        {"convolution length", hybrid, model->conv_kernel, MAX_HEADS, 1},
        {"attention interval", hybrid, model->attention_interval, MAX_LAYERS + 1, 1},
    };
    for (size_t i = 0; i < KQ_COUNT(sizes); i++) {
        if (!sizes[i].applies) continue;
        if (sizes[i].size < 1 || sizes[i].size > sizes[i].most)
            return kq_fail(KQ_ERROR_ARGUMENT, "the %s is %d, but must be from 1 to %d", sizes[i].what, sizes[i].size,
                           sizes[i].most);
        if (sizes[i].size % sizes[i].multiple_of)
            return kq_fail(KQ_ERROR_ARGUMENT, "the %s is %d, but must be a multiple of %d", sizes[i].what,
                           sizes[i].size, sizes[i].multiple_of);
    }
    return KQ_OK;
}

kq_status kq_blueprint_parts(const kq_blueprint *model, const kq_mix *mix, kq_part **parts, size_t *count) {
    *parts = calloc(list_model(model, NULL), sizeof **parts);
    if (!*parts) return kq_out_of_memory();
    *count = list_model(model, *parts);
    for (kq_part *part = *parts; part < *parts + *count; part++)
        part->format = kq_mix_format(mix, part->role, part->layer, model->layers, part->shape[0]);
    return KQ_OK;
}

const char *kq_blueprint_key(const kq_blueprint *model, const char *suffix, char key[KQ_KEY_SIZE]) {
    snprintf(key, KQ_KEY_SIZE, "%s.%s", model->architecture, suffix);
    return key;
}

void kq_blueprint_describe(const kq_blueprint *model, const kq_mix *mix, kq_gguf_writer *writer) {
    const bool hybrid = model->key_heads, routed = model->experts, has_mtp = model->mtp != KQ_MTP_NONE;
    const struct {
        const char *suffix;
        bool applies;
        int size;
    } sizes[] = {
        {"block_count", true, model->layers + has_mtp},
        {"context_length", true, model->context},
        {"embedding_length", true, model->width},
        {"feed_forward_length", model->ffn > 0, model->ffn},
        {"vocab_size", true, model->vocabulary},
        {"attention.head_count", true, model->heads},
        {"attention.head_count_kv", true, model->kv_heads},
        {"attention.key_length", true, model->head_size},
        {"attention.value_length", true, model->head_size},
        {"rope.dimension_count", true, model->rope_size},
        {"expert_count", routed, model->experts},
        {"expert_used_count", routed, model->experts_used},
        {"expert_feed_forward_length", routed, model->expert_ffn},
        {"expert_shared_feed_forward_length", routed && model->shared_ffn, model->shared_ffn},
        {"ssm.conv_kernel", hybrid, model->conv_kernel},
        {"ssm.state_size", hybrid, model->state_size},
        {"ssm.group_count", hybrid, model->key_heads},
        {"ssm.time_step_rank", hybrid, model->value_heads},
        {"ssm.inner_size", hybrid, hybrid ? model->value_heads * model->state_size : 0},
        {"full_attention_interval", hybrid, model->attention_interval},
        {"nextn_predict_layers", has_mtp, 1},
    };
    char key[KQ_KEY_SIZE];
    kq_gguf_put_text(writer, "general.architecture", model->architecture);
    kq_gguf_put_u32(writer, "general.quantization_version", 2);
    if (mix->file_type >= 0) kq_gguf_put_u32(writer, "general.file_type", (uint32_t)mix->file_type);
    for (size_t i = 0; i < KQ_COUNT(sizes); i++)
        if (sizes[i].applies)
            kq_gguf_put_u32(writer, kq_blueprint_key(model, sizes[i].suffix, key), (uint32_t)sizes[i].size);
    kq_gguf_put_f32(writer, kq_blueprint_key(model, "attention.layer_norm_rms_epsilon", key), model->epsilon);
    kq_gguf_put_f32(writer, kq_blueprint_key(model, "rope.freq_base", key), model->rope_base);
    if (!hybrid) return;

    /* The rotated pairs, dealt out to the three position axes, which are equal for text. */
    const int32_t pairs = model->rope_size / 2, sections[] = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
    kq_gguf_put_array(writer, kq_blueprint_key(model, "rope.dimension_sections", key), KQ_GGUF_I32, sections,
                      KQ_COUNT(sections));
}
