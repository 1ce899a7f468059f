/* A model's sizes, and the GGUF metadata and tensors that follow from them. The converter and the synthesizer both
 * write their files from one. */
#pragma once

#include "format/quantize/mix.h"
#include "gguf/writer.h"

enum { KQ_MTP_NONE, KQ_MTP_PRESENT, KQ_MTP_DECLARED /* in the metadata, without its tensors */ };

typedef struct {
    const char *architecture;
    int layers, width, ffn, vocabulary, context;
    int heads, kv_heads, head_size, rope_size;
    float rope_base, epsilon;

    /* With key heads, all layers but every attention_interval-th are Gated DeltaNet, and attention is gated. */
    int key_heads, value_heads, state_size, conv_kernel, attention_interval;
    int experts, experts_used, expert_ffn, shared_ffn;

    /* Flags. They are ints so that one table of options can set every field. */
    int tied, head_norms, qkv_bias, output_bias, ffn_bias, rope_factors, fused_qkv, fused_gate_up;
    int mtp;
} kq_blueprint;

typedef struct {
    char name[64];
    const char *stem; /* the name without "blk.N." */
    int layer;        /* -1 outside the layers */
    int64_t shape[KQ_GGUF_MAX_DIMENSIONS];
    kq_mix_role role;
    const kq_format *format;
    uint64_t offset; /* in the file, once declared */
} kq_part;

static inline int64_t kq_part_rows(const kq_part *part) { return part->shape[1] * part->shape[2]; }

/* The other functions take only a blueprint that passes. */
kq_status kq_blueprint_check(const kq_blueprint *model);

/* Lists the tensors. The caller frees *parts. */
kq_status kq_blueprint_parts(const kq_blueprint *model, const kq_mix *mix, kq_part **parts, size_t *count);

void kq_blueprint_describe(const kq_blueprint *model, const kq_mix *mix, kq_gguf_writer *writer);

enum { KQ_KEY_SIZE = 96 };

/* Writes "ARCHITECTURE.SUFFIX" into `key`, and returns it. */
const char *kq_blueprint_key(const kq_blueprint *model, const char *suffix, char key[KQ_KEY_SIZE]);
