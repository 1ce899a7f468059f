/* Opens the reference attention and the balance to attention_accuracy.py, which builds this as a shared library. */
#include <stdlib.h>

#include "backend/ref/ref.h"
#include "model/balance.h"

typedef struct {
    int heads, kv_heads, head_size;
} probe_shape;

/* Weights are f32. Biases, head norms and RoPE's steps may be NULL. */
int probe_balance(probe_shape shape, int columns, int rope_pairs, const uint32_t *rope_steps, int context,
                  const float *input_norm, const float *query, const float *query_bias, const float *query_norm,
                  const float *key, const float *key_bias, const float *key_norm, float *balance) {
    const kq_format *f32 = kq_format_of_element(KQ_F32);
    const kq_balance_source source = {
        .query = {f32, query, shape.heads, shape.head_size, query_bias, query_norm},
        .key = {f32, key, shape.kv_heads, shape.head_size, key_bias, key_norm},
        .input_norm = input_norm,
        .columns = columns,
        .head_size = shape.head_size,
        .rope_pairs = rope_pairs,
        .rope_steps = rope_steps,
        .context = context,
    };
    return kq_attention_balance(&source, balance);
}

/* Queries and keys come already rotated. Only rows of `output` that are `wanted` are meaningful. */
int probe_attention(probe_shape shape, int cache_bits, int tokens, float scale, float *query, float *key, float *value,
                    float *balance, const bool *wanted, float *output) {
    const size_t wide = (size_t)shape.heads * shape.head_size, narrow = (size_t)shape.kv_heads * shape.head_size;
    kq_op op = {
        .kind = KQ_OP_ATTENTION,
        .attention = {.query = &(kq_value){.stride = wide, .data = query},
                      .key = &(kq_value){.stride = narrow, .data = key},
                      .value = &(kq_value){.stride = narrow, .data = value},
                      .output = &(kq_value){.stride = wide, .data = output},
                      .heads = shape.heads,
                      .kv_heads = shape.kv_heads,
                      .head_size = shape.head_size,
                      .balance = &(kq_vector){.data = balance},
                      .scale = scale,
                      .byte_cache = cache_bits == 8},
    };
    uint8_t *cache = malloc(kq_ref_attention_memory(&op.attention, tokens + 2));
    if (!cache) return KQ_ERROR_MEMORY;
    void *workspace = cache + kq_ref_attention_memory(&op.attention, tokens);
    for (int token = 0; token < tokens; token++) {
        /* An unwanted token only has to be stored, so it runs as the first of a cache that starts at its place. */
        const kq_run run = {.position = wanted[token] ? token : 0, .first = token, .count = 1};
        op.memory = cache + kq_ref_attention_memory(&op.attention, token - run.position);
        kq_ref_attention(&op, &(kq_batch){.run_count = 1, .runs = &run}, workspace);
    }
    free(cache);
    return KQ_OK;
}
