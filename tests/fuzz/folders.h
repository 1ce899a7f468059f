/* Three tiny Hugging Face folders, which between them have most of what the converter reads, and values to
 * put in their documents. */
#pragma once

#define JSON(...) #__VA_ARGS__

/* clang-format off */
#define SIZES JSON("hidden_size":32, "vocab_size":8, "max_position_embeddings":64, "num_attention_heads":2, \
                   "num_key_value_heads":1, "head_dim":32, "hidden_act":"silu", "rms_norm_eps":1e-5, "eos_token_id":[3],)
#define ROUTING JSON("num_experts":2, "num_experts_per_tok":1, "moe_intermediate_size":32,)

#define ENDS(scope) scope "embed_tokens.weight 8,32 " scope "norm.weight 32 "
#define NORMS(layer) layer "input_layernorm.weight 32 " layer "post_attention_layernorm.weight 32 "
#define ATTENTION(layer, queries) \
    layer "self_attn.q_proj.weight " queries ",32 " layer "self_attn.k_proj.weight 32,32 " \
    layer "self_attn.v_proj.weight 32,32 " layer "self_attn.o_proj.weight 32,64 "
#define HEAD_NORMS(layer) layer "self_attn.q_norm.weight 32 " layer "self_attn.k_norm.weight 32 "
#define DELTA_NET(scope) \
    scope "in_proj_qkv.weight 128,32 " scope "in_proj_z.weight 64,32 " scope "in_proj_a.weight 2,32 " \
    scope "in_proj_b.weight 2,32 " scope "conv1d.weight 128,1,4 " scope "A_log 2 " scope "dt_bias 2 " \
    scope "norm.weight 32 " scope "out_proj.weight 32,64 "
#define FFN(scope) scope "gate_proj.weight 32,32 " scope "up_proj.weight 32,32 " scope "down_proj.weight 32,32 "
#define MIXTURE(layer) \
    layer "mlp.gate.weight 2,32 " layer "mlp.experts.gate_up_proj 2,64,32 " layer "mlp.experts.down_proj 2,32,32 " \
    layer "mlp.shared_expert_gate.weight 1,32 " FFN(layer "mlp.shared_expert.")
#define GATED_LAYER(layer) NORMS(layer) ATTENTION(layer, "128") HEAD_NORMS(layer) MIXTURE(layer)

static const char byte_level[] = JSON(
    {"model":{"vocab":{"a":0,"aa":1,"\u0120":2}, "merges":["a a"]},
     "added_tokens":[{"id":3,"content":"<s>","special":true}],
     "pre_tokenizer":{"pretokenizers":[{"type":"Digits","individual_digits":true}, {"type":"ByteLevel"}]}}) "\n" JSON(
    {"eos_token":{"content":"<s>"}, "added_tokens_decoder":{"4":{"content":"<|x|>"}}, "add_bos_token":false,
     "chat_template":[{"name":"default","template":"x"}]}) "\n" JSON(
    {"temperature":0.7, "top_k":20, "eos_token_id":[3,4]}) "\n" JSON(
    {"weight_map":{"norm.weight":"model.safetensors"}});

static const char sentencepiece[] = JSON(
    {"model":{"byte_fallback":true, "unk_token":"<unk>", "merges":[["a","a"]],
              "vocab":{"<unk>":0,"<s>":1,"<0x41>":2,"a":3,"aa":4,"\u2581":5}},
     "normalizer":{"normalizers":[{"type":"Prepend"}, {"type":"Replace"}]},
     "post_processor":{"type":"TemplateProcessing", "single":[{"SpecialToken":{"id":"<s>"}}, {"Sequence":{}}]}});

/* `rest` has the other documents, a line each. */
static const struct {
    const char *config, *tensors, *rest;
} folders[] = {
    {"{" SIZES JSON("model_type":"llama", "num_hidden_layers":1, "intermediate_size":32, "rope_scaling":{
         "rope_type":"llama3", "factor":8, "low_freq_factor":1, "high_freq_factor":4}) "}",
     ENDS("model.") NORMS("model.layers.0.") ATTENTION("model.layers.0.", "64") FFN("model.layers.0.mlp.")
         "lm_head.weight 8,32",
     sentencepiece},
    {"{" SIZES ROUTING JSON("model_type":"qwen3_moe", "num_hidden_layers":1, "norm_topk_prob":true, "rope_scaling":{
         "type":"yarn", "factor":4, "original_max_position_embeddings":16}) "}",
     ENDS("") NORMS("layers.0.") ATTENTION("layers.0.", "64") HEAD_NORMS("layers.0.") "layers.0.mlp.gate.weight 2,32 "
         FFN("layers.0.mlp.experts.0.") FFN("layers.0.mlp.experts.1."),
     byte_level},
    {"{\"model_type\":\"qwen3_5_moe\", \"text_config\":{" SIZES ROUTING JSON(
         "num_hidden_layers":2, "layer_types":["linear_attention","full_attention"], "linear_num_key_heads":1,
         "linear_num_value_heads":2, "linear_key_head_dim":32, "linear_value_head_dim":32, "linear_conv_kernel_dim":4,
         "shared_expert_intermediate_size":32, "rope_parameters":{"rope_theta":1e7, "partial_rotary_factor":0.5}) "}}",
     ENDS("") NORMS("layers.0.") DELTA_NET("layers.0.linear_attn.") MIXTURE("layers.0.") GATED_LAYER("layers.1.")
         GATED_LAYER("mtp.layers.0.") "mtp.fc.weight 32,64 mtp.norm.weight 32 mtp.pre_fc_norm_embedding.weight 32 "
         "mtp.pre_fc_norm_hidden.weight 32 model.visual.patch 4",
     byte_level},
};

static const char odd_values[] = JSON(
    [null, true, false, -1, 0, 1, 2, 3, 7, 16, 64, 0.5, 1e-60, 4096, 4194304, 2147483647, 9e15, 1e300,
     "", "a", "a a", "<s>", "\u0000", "F32", "llama", "qwen3_5", "yarn", "llama3", "linear_attention", [], [0], [[]], {}]);
/* clang-format on */
