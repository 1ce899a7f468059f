/* Grouped-query attention, from separate or fused projections. */
#include <stdlib.h>

#include "base/exact.h"
#include "model/balance.h"
#include "model/layers.h"
#include "model/rope.h"

enum { QUERY, KEY, VALUE, PROJECTIONS };

typedef struct {
    kq_matmul_op projections;
    kq_attention_op attention;
    int trained_context;
} balance_recipe;

static kq_projection host_projection(const kq_product *product, int heads, const void *bias, const void *head_norm) {
    const kq_weight *weight = product->weight;
    const kq_format *format = kq_constant_of(weight)->origin.format;
    return (kq_projection){format, kq_weight_blocks(weight), heads, weight->rows / heads, bias, head_norm};
}

static kq_status derive_balance(const void *recipe, int length, void *balance) {
    (void)length;
    const kq_matmul_op *projections = &((const balance_recipe *)recipe)->projections;
    const kq_attention_op *op = &((const balance_recipe *)recipe)->attention;
    const kq_product *query = &projections->products[QUERY], *key = &projections->products[KEY];

    enum { INPUT_NORM, QUERY_BIAS, QUERY_NORM, KEY_BIAS, KEY_NORM, ROPE_STEPS, VECTORS };
    const kq_vector *vectors[VECTORS] = {projections->norm, query->bias,  op->query_norm,
                                         key->bias,         op->key_norm, op->byte_cache ? op->rope_steps : NULL};
    void *host[VECTORS] = {0};
    kq_status status = KQ_OK;
    for (int i = 0; i < VECTORS && !status; i++) status = kq_vector_elements(vectors[i], &host[i]);
    const kq_balance_source source = {
        .query = host_projection(query, op->heads, host[QUERY_BIAS], host[QUERY_NORM]),
        .key = host_projection(key, op->kv_heads, host[KEY_BIAS], host[KEY_NORM]),
        .input_norm = host[INPUT_NORM],
        .columns = query->weight->columns,
        .head_size = op->head_size,
        .rope_pairs = op->rope_steps->length,
        .rope_adjacent = op->rope_adjacent,
        .rope_steps = host[ROPE_STEPS],
        .context = ((const balance_recipe *)recipe)->trained_context,
    };
    if (!status) status = kq_attention_balance(&source, balance);
    for (int i = 0; i < VECTORS; i++) free(host[i]);
    for (int i = QUERY; i <= KEY; i++) {
        const kq_origin *origin = &kq_constant_of(projections->products[i].weight)->origin;
        kq_gguf_release(origin->data, origin->size);
    }
    return status;
}

static kq_attention_op read_shape(kq_net *net, kq_attention_style style) {
    kq_attention_op op = {.gated = style.gated, .rope_adjacent = style.rope_adjacent, .epsilon = net->epsilon};
    op.byte_cache = net->program->byte_cache;
    op.heads = kq_net_size(net, "attention.head_count", KQ_REQUIRED);
    op.kv_heads = kq_net_size(net, "attention.head_count_kv", op.heads);
    op.head_size = kq_net_size(net, "attention.key_length", net->width / op.heads);
    op.scale = 1.0f / kq_scalar_sqrt((float)op.head_size);
    const int value_size = kq_net_size(net, "attention.value_length", op.head_size);
    if (op.heads % op.kv_heads)
        kq_net_fail(net, KQ_ERROR_FORMAT, "attention's %d query heads are not a multiple of its %d key heads", op.heads,
                    op.kv_heads);
    if (value_size != op.head_size)
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED,
                    "attention's keys have size %d and its values %d, but they must be equal", op.head_size,
                    value_size);
    return op;
}

static kq_matmul_op project(kq_net *net, const kq_value *x, const kq_attention_op *op) {
    static const char *const weights[PROJECTIONS] = {"attn_q.weight", "attn_k.weight", "attn_v.weight"};
    static const char *const biases[PROJECTIONS] = {"attn_q.bias", "attn_k.bias", "attn_v.bias"};
    const int queries = kq_net_times(net, op->gated ? 2 * op->heads : op->heads, op->head_size);
    const int keys = kq_net_times(net, op->kv_heads, op->head_size), total = queries + 2 * keys;
    const kq_slice slices[PROJECTIONS] = {{0, queries, total}, {queries, keys, total}, {queries + keys, keys, total}};

    kq_matmul_op matmul = {x, kq_net_vector(net, "attn_norm.weight", net->width)};
    for (int i = 0; i < PROJECTIONS; i++) {
        kq_product *product = &matmul.products[i];
        *product = kq_project(net, kq_net_part(net, weights[i], "attn_qkv.weight", net->width, slices[i], 1));
        product->bias = kq_net_optional(net, "attn_qkv.bias", slices[i]);
        if (!product->bias) product->bias = kq_net_optional(net, biases[i], kq_whole(slices[i].count));
    }
    kq_multiply(net, matmul);
    return matmul;
}

void kq_attention(kq_net *net, const kq_value *x, kq_attention_style style) {
    kq_attention_op op = read_shape(net, style);
    const kq_matmul_op projections = project(net, x, &op);
    op.query = projections.products[QUERY].output;
    op.key = projections.products[KEY].output;
    op.value = projections.products[VALUE].output;
    if (style.head_norm) {
        op.query_norm = kq_net_vector(net, "attn_q_norm.weight", op.head_size);
        op.key_norm = kq_net_vector(net, "attn_k_norm.weight", op.head_size);
    }
    op.rope_steps = kq_rope(net, op.head_size, &op.rope_gain);
    const balance_recipe recipe = {projections, op, net->trained_context};
    op.balance = kq_program_derived(net->program, "balance", op.key->width, derive_balance, &recipe, sizeof recipe);
    op.output = kq_program_value(net->program, kq_net_times(net, op.heads, op.head_size), 1);
    kq_program_add(net->program, (kq_op){KQ_OP_ATTENTION, .attention = op});

    kq_add_residual(net, x, op.output, "attn_output.weight", "attn_output.bias");
}
