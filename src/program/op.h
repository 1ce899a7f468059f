/* The ops that a model is made of. src/backend/ref defines each one's result, bit for bit. Fusion is declared here and
 * never discovered. Back ends see ops only after binding, when every `data` and `memory` pointer is the device's. */
#pragma once

#include "format/format.h"

typedef struct kq_deferred kq_deferred;

/* A stack of matrices in one format. A vector (a norm, a bias, a filter) is a kq_vector instead. */
typedef struct {
    const char *name;
    const kq_format *format; /* as resident */
    int columns, rows;
    int experts;           /* 1 for a plain matrix */
    void *data;            /* in the back end's own layout */
    kq_deferred *deferred; /* NULL unless a lazy load left the weight in its file */
} kq_weight;

/* 32-bit elements, as they are on the host. */
typedef struct {
    const char *name;
    int length;
    void *data;
} kq_vector;

/* Activations: one row for each token. Expert ids and picks are int32_t; all else is float. */
typedef struct {
    int width;
    size_t stride;      /* elements between rows. A grouped product has a row for each token and slot */
    kq_element element; /* KQ_F32, except that a matmul's input without a norm may be any */
    void *data;
} kq_value;

/* Row t of `output` is row ids[t] of `table`, decoded. */
typedef struct {
    const kq_weight *table;
    const kq_value *output;
} kq_embed_op;

/* r = weight . x, then in this order, where present: r = r + bias; r = silu(gate . x) * r; r = output + r. */
typedef struct {
    const kq_weight *weight;
    const kq_weight *gate; /* the same shape as `weight`, in any format */
    const kq_vector *bias; /* never with a gate or experts */
    const kq_value *output;
    bool add;
} kq_product;

enum { KQ_MAX_PRODUCTS = 4, KQ_MAX_SLOTS = 32 };

/* Several products of one input, which is first RMS-normalized if there is a `norm`.
 *
 * With `expert_ids`, [token][slots], there is one product, and output row token * slots + slot uses that expert. Its
 * input row is the token's, or with `input_per_slot` the same row as the output's. An id out of range gives a row of
 * KQ_NAN_BITS and sets *bad_id, if that is not NULL, to 1. */
typedef struct {
    const kq_value *input;
    const kq_vector *norm;
    float epsilon;
    bool outputs_only; /* output row i comes from input row batch.output_tokens[i] */
    int product_count;
    kq_product products[KQ_MAX_PRODUCTS];
    const kq_value *expert_ids;
    int slots;
    bool input_per_slot;
    int32_t *bad_id;
} kq_matmul_op;

/* Causal grouped-query attention over a fixed-point cache, with all that comes before it. */
typedef struct {
    const kq_value *query;       /* [heads][head_size]; if `gated`, each head's gate follows its query */
    const kq_value *key, *value; /* [kv_heads][head_size] */
    const kq_value *output;      /* [heads][head_size] */
    int heads, kv_heads, head_size;
    bool gated;
    const kq_vector *query_norm, *key_norm; /* [head_size]; both or neither */
    float epsilon;
    const kq_vector *rope_steps; /* uint32_t: for each rotated pair, 2^-32 turns a position */
    bool rope_adjacent;          /* pairs are (2i, 2i + 1), not (i, i + pairs) */
    float rope_gain;             /* multiplies sine and cosine */
    const kq_vector *balance;    /* [kv_heads][head_size] powers of two: they multiply queries and divide keys */
    float scale;                 /* of the logits, usually 1 / sqrt(head_size) */
    bool byte_cache;             /* keys and values have 8 bits, not 16 */
} kq_attention_op;

static inline size_t kq_cached_code_bytes(const kq_attention_op *op) { return op->byte_cache ? 1 : 2; }

enum { KQ_CONV_TAPS = 4, KQ_JOURNAL_TOKENS = 8 };

/* Gated DeltaNet from its projections on: convolution, delta rule, gated norm. Value head n uses key head n mod
 * key_heads. A run that starts at position 0 starts from zero history and state, whatever its slot holds. */
typedef struct {
    const kq_value *qkv;          /* all query heads, all key heads, all value heads */
    const kq_value *gate;         /* [value_heads][head_size] */
    const kq_value *alpha, *beta; /* [value_heads] */
    const kq_value *output;       /* [value_heads][head_size] */
    int key_heads, value_heads, head_size;
    const kq_vector *filter;                  /* [channel][KQ_CONV_TAPS], the current token's tap last */
    const kq_vector *decay_rate, *alpha_bias; /* [value_heads] */
    const kq_vector *norm;                    /* [head_size] */
    float epsilon;
    /* Keeps the inputs of a run's first KQ_JOURNAL_TOKENS tentative tokens, so the next run may start after any. */
    bool journals;
} kq_delta_op;

/* The `slots` highest of logits->width experts, highest first and lowest id on a tie, and their softmax. */
typedef struct {
    const kq_value *logits;
    const kq_value *expert_ids, *weights; /* [slots] */
    int slots;
    /* If not 0, this many ops from here are a whole mixture, which a back end may run as one: this op, the shared
     * expert's down product if there is one, the experts' two products, and the combine. Nothing else reads what they
     * pass on, their inputs last until the end, and the op before this one has the same input as the experts. */
    int mixture_ops;
} kq_route_op;

/* output += the weighted sum of a token's `slots` rows of `experts`, plus sigmoid(shared_gate) * shared if present. */
typedef struct {
    const kq_value *experts, *weights;
    const kq_value *shared, *shared_gate;
    const kq_value *output;
    int slots;
} kq_combine_op;

/* For each of batch.outputs rows: the index of the highest logit, lowest on a tie, or -1 if any is not finite. */
typedef struct {
    const kq_value *logits;
    const kq_value *output; /* [1] */
} kq_pick_op;

typedef enum {
    KQ_OP_EMBED,
    KQ_OP_MATMUL,
    KQ_OP_ATTENTION,
    KQ_OP_DELTA,
    KQ_OP_ROUTE,
    KQ_OP_COMBINE,
    KQ_OP_PICK,
    KQ_OP_KINDS,
} kq_op_kind;

typedef struct {
    kq_op_kind kind;
    union {
        kq_embed_op embed;
        kq_matmul_op matmul;
        kq_attention_op attention;
        kq_delta_op delta;
        kq_route_op route;
        kq_combine_op combine;
        kq_pick_op pick;
    };
    /* What attention and the delta rule remember: `memory_stride` bytes for each slot. It starts with any contents. */
    void *memory;
    size_t memory_stride;
} kq_op;

/* What memory is planned for. */
typedef struct {
    int tokens, outputs; /* in one step */
    int context, sequences;
} kq_limits;

/* Consecutive tokens of one sequence in a batch. */
typedef struct {
    int32_t slot, position; /* of the sequence's memory; of the run's first token */
    int32_t first, count;   /* rows of the batch */
    /* The last `tentative` tokens, fewer than `count`, get their results but are not remembered: the sequence's next
     * run starts at the first of them, unless the op `journals`. A recurrent state could not be rewound otherwise. */
    int32_t tentative;
} kq_run;

/* One step's work, on the host. The runs cover the tokens in order, and no slot has two. */
typedef struct {
    int tokens, run_count, outputs;
    const int32_t *ids;
    const kq_run *runs;
    const int32_t *output_tokens; /* ascending */
} kq_batch;
