/* A tiny model of each architecture, for tests, and the shapes of published models, for benchmarks. */
#include "base/compiler.h"
#include "synth.h"

#define SIZES(layers_, width_, ffn_, heads_, kv_heads_) \
    .layers = (layers_), .width = (width_), .ffn = (ffn_), .heads = (heads_), .kv_heads = (kv_heads_)
#define EXPERTS(count, used, ffn_) .experts = (count), .experts_used = (used), .expert_ffn = (ffn_)
#define DELTA_NET(key_heads_, value_heads_, size)                                                     \
    .key_heads = (key_heads_), .value_heads = (value_heads_), .state_size = (size), .conv_kernel = 4, \
    .attention_interval = 4, .head_norms = 1, .rope_base = 1e7f, .epsilon = 1e-6f

#define TINY .vocabulary = 512, .context = 4096, .head_size = 64
#define LLAMA .architecture = "llama", .rope_base = 5e5f, .epsilon = 1e-5f
#define OLDER_QWEN .rope_base = 1e6f, .epsilon = 1e-6f
#define QWEN35(value_heads_) DELTA_NET(16, value_heads_, 128), .vocabulary = 248320, .context = 262144, .head_size = 256

static const synth_preset presets[] = {
    {"llama", {LLAMA, TINY, SIZES(2, 256, 512, 4, 2)}},
    {"qwen2", {"qwen2", OLDER_QWEN, TINY, SIZES(2, 256, 512, 4, 2), .qkv_bias = 1}},
    {"qwen3", {"qwen3", OLDER_QWEN, TINY, SIZES(2, 256, 512, 8, 2), .head_norms = 1, .tied = 1}},
    {"qwen3moe", {"qwen3moe", OLDER_QWEN, TINY, SIZES(2, 256, 512, 4, 2), .head_norms = 1, EXPERTS(8, 2, 256)}},
    {"qwen35", {"qwen35", TINY, SIZES(4, 256, 512, 4, 2), DELTA_NET(2, 4, 128), .tied = 1}},
    {"qwen35moe",
     {"qwen35moe", TINY, SIZES(4, 256, 0, 4, 2), DELTA_NET(2, 4, 64), EXPERTS(8, 2, 256), .shared_ffn = 256}},

    {"0.8B", {"qwen35", SIZES(24, 1024, 3584, 8, 2), QWEN35(16), .tied = 1}},
    {"4B", {"qwen35", SIZES(32, 2560, 9216, 16, 4), QWEN35(32), .tied = 1}},
    {"9B", {"qwen35", SIZES(32, 4096, 12288, 16, 4), QWEN35(32)}},
    {"27B", {"qwen35", SIZES(64, 5120, 17408, 24, 4), QWEN35(48)}},
    {"35B-A3B", {"qwen35moe", SIZES(40, 2048, 0, 16, 2), QWEN35(32), EXPERTS(256, 8, 512), .shared_ffn = 512}},
    {"llama-8B",
     {LLAMA, SIZES(32, 4096, 14336, 32, 8), .vocabulary = 128256, .context = 131072, .head_size = 128,
      .rope_factors = 1}},
};

const synth_preset *synth_preset_at(size_t index) { return index < KQ_COUNT(presets) ? &presets[index] : NULL; }
