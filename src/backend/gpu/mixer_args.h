/* The arguments of the attention and delta kernels, and the layout of what they remember. */
#pragma once

#include "backend/attention_math.h"
#include "backend/delta_math.h"
#include "backend/gpu/layout.h"
#include "backend/gpu/step.h"

/* A slot's cache is [kv_head][span]. A span has four planes of bytes, and then the keys' units and the values':
 *
 *   | keys' high bytes | keys' low bytes | values' high bytes | values' low bytes | units |
 *
 * A plane is core matrices of 8 rows by 16 bytes. A key plane has a row for each position, a value plane for each
 * channel. A byte cache has the high planes alone. `planes` counts those of the keys. */
KQ_INLINE int kq_plane_bytes(int head_size) { return KQ_SPAN * head_size; }
KQ_INLINE int kq_units_at(int head_size, int planes) { return 2 * planes * kq_plane_bytes(head_size); }
KQ_INLINE int kq_span_bytes(int head_size, int planes) {
    return kq_units_at(head_size, planes) + 2 * KQ_SPAN * (int)sizeof(float);
}

/* What a part of a row's positions contributes. Its weighted values are to be multiplied by `unit`. */
typedef struct __attribute__((aligned(16))) {
    float max, sum, unit;
} kq_attention_part;

enum {
    KQ_ATTENTION_THREADS = 256,
    KQ_ATTENTION_ROWS = 32, /* a row is one query head of one token */
    KQ_MERGE_THREADS = 512,
    KQ_MERGE_CHANNELS = 64,
    KQ_HOPPER_ATTENTION_ROWS = 128,
    KQ_HOPPER_HEAD_SIZE = 256,
};

typedef struct {
    const kq_gpu_step *step;
    kq_gpu_rows query, key, value, output;
    uint8_t *cache;
    size_t slot_bytes;
    const float *query_norm, *key_norm, *balance;
    const uint32_t *rope_steps;
    float epsilon, rope_gain, scale;
    int32_t tokens, run_count, kv_heads, sharing, head_size, context_spans, rope_pairs;
    bool gated, rope_adjacent;

    /* The workspace, by [kv_head][token][query head]. A query is its high bytes and then its low bytes. */
    uint8_t *queries;
    float *logit_units;
    kq_attention_part *parts;
    float *part_values;
    int32_t part_spans; /* the work is split into parts of this many spans: 1, a group's, or 0 for no split */
    int32_t row_parts;  /* room for each row */
    int32_t tile_rows;  /* at most, where each span is a part */
    int32_t row_tiles;  /* of all runs, for one KV head */
    int32_t *flags;     /* for Hopper: the groups merged so far by each warp of a row tile */
    int32_t flag_count;
    int32_t planes; /* of the cache */
} kq_attention_args;

enum {
    KQ_DELTA_WARP_ROWS = 8,
    KQ_DELTA_PART_ROWS = 32, /* the rows of a state that one block carries through a run */
    KQ_DELTA_MAX_SIZE = 128,
    KQ_DELTA_GAINS = KQ_DELTA_MAX_SIZE / KQ_DELTA_PART_ROWS,
    KQ_DELTA_FEW = 12, /* the longest run that one kernel takes */
    KQ_DELTA_THREADS = 256,
    KQ_DELTA_WARP_TOKENS = 4, /* the most that a warp convolves */
    KQ_DELTA_CHUNK = 16,      /* tokens */
    KQ_DELTA_RUN_THREADS = (KQ_DELTA_PART_ROWS / KQ_DELTA_WARP_ROWS + 1) * KQ_WARP,
};

/* A slot is S[head][value][key], then the inputs of the last positions, [position mod 4][head][query, key, value], then
 * each head's gain, once for each part. Value heads that share a key head each keep its inputs, so that one can replace
 * them before another has started. */
typedef struct {
    const kq_gpu_step *step;
    kq_gpu_rows qkv, gate, alpha, beta, output;
    uint8_t *memory;
    size_t slot_bytes;
    const float *filter, *decay_rate, *alpha_bias, *norm;
    float *mixed; /* the workspace */
    float epsilon;
    int32_t tokens, key_heads, value_heads, head_size;
    int32_t warp_tokens; /* that a warp convolves */
} kq_delta_args;
