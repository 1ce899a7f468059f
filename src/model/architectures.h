/* The one list of architectures, by their names in GGUF. For each, a file here defines kq_build_NAME. */
#pragma once

#include "model/layers.h"

#define KQ_ARCHITECTURES(X) X(llama) X(qwen2) X(qwen3) X(qwen3moe) X(qwen35) X(qwen35moe)

#define KQ_DECLARE_ARCHITECTURE(name) void kq_build_##name(kq_net *net);
KQ_ARCHITECTURES(KQ_DECLARE_ARCHITECTURE)
