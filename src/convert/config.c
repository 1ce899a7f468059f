/* config.json, as transformers 4 and 5 write it. A setting that GGUF cannot express is refused, never dropped. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"
#include "convert/convert.h"

static const struct {
    const char *model_type, *architecture;
    bool head_norms, hybrid, routed;
} families[] = {
    {"llama", "llama"},
    {"qwen2", "qwen2"},
    {"qwen3", "qwen3", true},
    {"qwen3_moe", "qwen3moe", true, .routed = true},
    {"qwen3_5", "qwen35", true, true},
    {"qwen3_5_text", "qwen35", true, true},
    {"qwen3_5_moe", "qwen35moe", true, true, true},
    {"qwen3_5_moe_text", "qwen35moe", true, true, true},
};

static const json_t *member(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* A model that also sees images keeps the language model's settings in text_config. */
static const json_t *setting(const kq_folder *folder, const char *key) {
    const json_t *value = member(member(folder->config, "text_config"), key);
    return value ? value : member(folder->config, key);
}

static const json_t *rope_setting(const kq_folder *folder, const char *key) {
    const json_t *value = member(setting(folder, "rope_scaling"), key);
    if (!value) value = member(setting(folder, "rope_parameters"), key);
    return value ? value : setting(folder, key);
}

static double real_or(const json_t *value, double otherwise) { return value ? json_number_value(value) : otherwise; }
static double rope_real(const kq_folder *folder, const char *key) { return real_or(rope_setting(folder, key), 0); }

static const char *rope_type(const kq_folder *folder) {
    const json_t *type = rope_setting(folder, "rope_type");
    if (!type) type = rope_setting(folder, "type");
    return json_is_string(type) ? json_string_value(type) : "default";
}

static bool rope_is(const kq_folder *folder, const char *type) { return !strcmp(rope_type(folder), type); }

static kq_status unsupported(const kq_folder *folder, const char *key) {
    return kq_fail(KQ_ERROR_UNSUPPORTED, "cannot convert %s: the value of %s in its config.json is not supported",
                   folder->path, key);
}

static kq_status read_sizes(const kq_folder *folder, bool hybrid, bool routed, kq_blueprint *model) {
    const struct {
        const char *key;
        int *size;
        bool applies, optional;
    } sizes[] = {
        {"num_hidden_layers", &model->layers, true},
        {"hidden_size", &model->width, true},
        {"intermediate_size", &model->ffn, true, routed},
        {"vocab_size", &model->vocabulary, true},
        {"max_position_embeddings", &model->context, true},
        {"num_attention_heads", &model->heads, true},
        {"num_key_value_heads", &model->kv_heads, true, true},
        {"head_dim", &model->head_size, true, true},
        {"linear_num_key_heads", &model->key_heads, hybrid},
        {"linear_num_value_heads", &model->value_heads, hybrid},
        {"linear_key_head_dim", &model->state_size, hybrid},
        {"linear_conv_kernel_dim", &model->conv_kernel, hybrid},
        {"full_attention_interval", &model->attention_interval, hybrid, true},
        {setting(folder, "num_local_experts") ? "num_local_experts" : "num_experts", &model->experts, routed},
        {"num_experts_per_tok", &model->experts_used, routed},
        {"moe_intermediate_size", &model->expert_ffn, routed},
        {"shared_expert_intermediate_size", &model->shared_ffn, routed && hybrid},
    };
    for (size_t i = 0; i < KQ_COUNT(sizes); i++) {
        const json_t *value = setting(folder, sizes[i].key);
        if (!sizes[i].applies || (!value && sizes[i].optional)) continue;
        *sizes[i].size = (int)kq_json_whole(value, INT_MAX);
        if (*sizes[i].size < 1)
            return kq_fail(KQ_ERROR_FORMAT, "%s/config.json needs a positive whole number for %s", folder->path,
                           sizes[i].key);
    }
    if (!model->kv_heads) model->kv_heads = model->heads;
    if (!model->head_size) model->head_size = model->width / model->heads;
    return KQ_OK;
}

/* The list of layer types must come down to attention in every Nth layer. */
static kq_status read_layer_types(const kq_folder *folder, kq_blueprint *model) {
    const json_t *types = setting(folder, "layer_types");
    const size_t count = json_array_size(types);
    size_t interval = 1;
    while (model->key_heads && kq_json_is(json_array_get(types, interval - 1), "linear_attention")) interval++;
    for (size_t i = 0; i < count; i++)
        if (!kq_json_is(json_array_get(types, i), (i + 1) % interval ? "linear_attention" : "full_attention"))
            return unsupported(folder, "layer_types");
    if (count || !model->attention_interval) model->attention_interval = count ? (int)interval : 4;
    return KQ_OK;
}

static kq_status read_rope(const kq_folder *folder, kq_blueprint *model) {
    const double share = real_or(rope_setting(folder, "partial_rotary_factor"), model->key_heads ? 0.25 : 1);
    if (!(share > 0 && share <= 1) || (share < 1 && !model->key_heads))
        return unsupported(folder, "partial_rotary_factor");
    model->rope_size = (int)(model->head_size * share);
    model->rope_base = (float)real_or(rope_setting(folder, "rope_theta"), 10000);
    if (!(model->rope_base > 1 && isfinite(model->rope_base))) return unsupported(folder, "rope_theta");
    if (rope_is(folder, "default")) return KQ_OK;

    model->rope_factors = rope_is(folder, "llama3") && !strcmp(model->architecture, "llama");
    if (!model->rope_factors && !rope_is(folder, "linear") && !rope_is(folder, "yarn"))
        return unsupported(folder, "rope_type");
    if (!(rope_real(folder, "factor") >= 1)) return unsupported(folder, "RoPE's factor");
    if (model->rope_factors && !(rope_real(folder, "high_freq_factor") > rope_real(folder, "low_freq_factor")))
        return unsupported(folder, "high_freq_factor");
    static const struct {
        const char *key;
        double usual;
    } tunings[] = {{"beta_fast", 32}, {"beta_slow", 1}, {"attention_factor", 0}, {"mscale", 0}, {"mscale_all_dim", 0}};
    for (size_t i = 0; i < KQ_COUNT(tunings); i++)
        if (real_or(rope_setting(folder, tunings[i].key), tunings[i].usual) != tunings[i].usual)
            return unsupported(folder, tunings[i].key);
    return json_is_false(rope_setting(folder, "truncate")) ? unsupported(folder, "truncate") : KQ_OK;
}

static kq_status check_features(const kq_folder *folder, const kq_blueprint *model) {
    const json_t *activation = setting(folder, "hidden_act");
    if (setting(folder, "quantization_config"))
        return kq_fail(KQ_ERROR_UNSUPPORTED, "%s is already quantized; convert the original model", folder->path);
    if (activation && !kq_json_is(activation, "silu") && !kq_json_is(activation, "swish"))
        return unsupported(folder, "hidden_act");
    if (json_is_true(setting(folder, "use_sliding_window"))) return unsupported(folder, "use_sliding_window");
    if (model->experts && !model->key_heads && !json_is_true(setting(folder, "norm_topk_prob")))
        return unsupported(folder, "norm_topk_prob");
    if (model->key_heads && kq_json_whole(setting(folder, "linear_value_head_dim"), INT_MAX) != model->state_size)
        return unsupported(folder, "linear_value_head_dim");
    return model->epsilon > 0 && model->epsilon < 1 ? KQ_OK : unsupported(folder, "rms_norm_eps");
}

kq_status kq_config_read(const kq_folder *folder, kq_blueprint *model) {
    const json_t *type = member(folder->config, "model_type");
    size_t i = 0;
    while (i < KQ_COUNT(families) && !kq_json_is(type, families[i].model_type)) i++;
    if (i == KQ_COUNT(families))
        return kq_fail(KQ_ERROR_UNSUPPORTED,
                       "cannot convert %s: its model_type is %.64s, and not llama, qwen2, qwen3, qwen3_moe, qwen3_5 or "
                       "qwen3_5_moe",
                       folder->path, json_is_string(type) ? json_string_value(type) : "missing");
    *model = (kq_blueprint){families[i].architecture, .head_norms = families[i].head_norms,
                            .epsilon = (float)real_or(setting(folder, "rms_norm_eps"), 1e-6),
                            .tied = !json_is_false(member(folder->config, "tie_word_embeddings"))};
    KQ_TRY(read_sizes(folder, families[i].hybrid, families[i].routed, model));
    KQ_TRY(check_features(folder, model));
    KQ_TRY(read_layer_types(folder, model));
    KQ_TRY(read_rope(folder, model));
    if (kq_blueprint_check(model) == KQ_OK) return KQ_OK;
    return kq_fail(KQ_ERROR_FORMAT, "in %s/config.json, %s", folder->path, kq_last_error());
}

static uint32_t original_context(const kq_folder *folder, const kq_blueprint *model) {
    const int64_t context = kq_json_whole(rope_setting(folder, "original_max_position_embeddings"), INT_MAX);
    return (uint32_t)(context > 0 ? context : model->context);
}

void kq_config_rope_factors(const kq_folder *folder, const kq_blueprint *model, float *factors) {
    const double low = rope_real(folder, "low_freq_factor"), high = rope_real(folder, "high_freq_factor");
    for (int pair = 0; pair < model->rope_size / 2; pair++) {
        const double wavelength = 2 * M_PI * pow(model->rope_base, 2.0 * pair / model->rope_size);
        const double kept = fmin(1, fmax(0, (original_context(folder, model) / wavelength - low) / (high - low)));
        factors[pair] = (float)(1 / (kept + (1 - kept) / rope_real(folder, "factor")));
    }
}

void kq_config_describe(const kq_folder *folder, const kq_blueprint *model, kq_gguf_writer *writer) {
    char key[KQ_KEY_SIZE];
    if (rope_is(folder, "linear") || rope_is(folder, "yarn")) {
        kq_gguf_put_text(writer, kq_blueprint_key(model, "rope.scaling.type", key), rope_type(folder));
        kq_gguf_put_f32(writer, kq_blueprint_key(model, "rope.scaling.factor", key),
                        (float)rope_real(folder, "factor"));
        kq_gguf_put_u32(writer, kq_blueprint_key(model, "rope.scaling.original_context_length", key),
                        original_context(folder, model));
    }

    static const char *const sampling[][2] = {{"temperature", "general.sampling.temp"},
                                              {"top_p", "general.sampling.top_p"},
                                              {"min_p", "general.sampling.min_p"},
                                              {"repetition_penalty", "general.sampling.penalty_repeat"}};
    for (size_t i = 0; i < KQ_COUNT(sampling); i++) {
        const json_t *value = member(folder->generation, sampling[i][0]);
        if (json_is_number(value)) kq_gguf_put_f32(writer, sampling[i][1], (float)json_number_value(value));
    }
    const int32_t top_k = (int32_t)kq_json_whole(member(folder->generation, "top_k"), INT_MAX);
    if (top_k >= 0) kq_gguf_put(writer, "general.sampling.top_k", KQ_GGUF_I32, &top_k);
}
