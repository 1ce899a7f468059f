#include "backend/tt/commands.h"

#include <string.h>

#include "backend/carve.h"

typedef struct {
    const kq_limits *limits;
    const kq_tt_routines *routines;
    kq_carving workspace;
} translation;

static kq_tt_address take(translation *with, size_t count, size_t size) {
    return kq_tt_address_of(kq_carve(&with->workspace, count * size));
}

static kq_tt_value value(const kq_value *from) {
    return (kq_tt_value){kq_tt_address_of(from->data),
                         kq_row_bytes(kq_format_of_element(from->element), (int64_t)from->stride)};
}

static kq_tt_address vector(const kq_vector *from) { return from ? kq_tt_address_of(from->data) : 0; }

static kq_tt_value memory(const kq_op *op) { return (kq_tt_value){kq_tt_address_of(op->memory), op->memory_stride}; }

static void translate_weight(const translation *with, const kq_weight *from, kq_tt_weight *to) {
    size_t index = 0;
    while (kq_format_at(index) != from->format) index++;
    const kq_tt_format_routines *routines = &with->routines->formats[index];
    to->data = kq_tt_address_of(from->data);
    to->rows = from->rows;
    to->columns = from->columns;
    to->type = from->format->type.id;
    to->element = from->format->element;
    to->storage = kq_tt_storage_of(from->format);
    to->expand = routines->expand;
    to->multiply = routines->multiply;
}

static void translate_matmul(translation *with, const kq_matmul_op *op, kq_tt_matmul *to) {
    to->input = value(op->input);
    to->element = op->input->element;
    to->outputs_only = op->outputs_only;
    to->product_count = op->product_count;
    to->epsilon = op->epsilon;
    to->norm = vector(op->norm);
    for (int i = 0; i < op->product_count; i++) {
        const kq_product *product = &op->products[i];
        translate_weight(with, product->weight, &to->products[i].weight);
        to->families |= 1 << product->weight->format->family;
        if (product->gate) {
            translate_weight(with, product->gate, &to->products[i].gate);
            to->families |= 1 << product->gate->format->family;
        }
        to->products[i].bias = vector(product->bias);
        to->products[i].output = value(product->output);
        to->products[i].add = product->add;
    }
    const size_t rows = op->outputs_only ? with->limits->outputs : with->limits->tokens;
    const size_t units = rows * kq_tt_units(op->products[0].weight->columns);
    to->squares = take(with, units, sizeof(float));
    for (int family = 0; family <= KQ_FAMILY_FLOAT; family++) {
        const size_t size = family == KQ_FAMILY_FLOAT ? KQ_TT_UNIT * sizeof(float) : sizeof(kq_tt_activations);
        if (to->families >> family & 1) to->prepared[family] = take(with, units, size);
    }
}

static void translate_attention(translation *with, const kq_op *whole, kq_tt_attention *to) {
    const kq_attention_op *op = &whole->attention;
    const size_t tokens = with->limits->tokens, groups = KQ_DIVIDE_UP((size_t)with->limits->context, KQ_SPAN_GROUP);
    to->query = value(op->query);
    to->key = value(op->key);
    to->value = value(op->value);
    to->output = value(op->output);
    to->memory = memory(whole);
    to->query_norm = vector(op->query_norm);
    to->key_norm = vector(op->key_norm);
    to->rope_steps = vector(op->rope_steps);
    to->balance = vector(op->balance);
    to->vectors = take(with, tokens * (op->heads + 2 * op->kv_heads), sizeof(kq_tt_fixed_vector));
    to->parts = take(with, KQ_MIN(tokens, KQ_TT_SPLIT_TOKENS) * op->heads * groups, sizeof(kq_tt_attention_sums));
    to->heads = op->heads;
    to->kv_heads = op->kv_heads;
    to->head_size = op->head_size;
    to->gated = op->gated;
    to->rope_pairs = op->rope_steps ? op->rope_steps->length : 0;
    to->rope_adjacent = op->rope_adjacent;
    to->epsilon = op->epsilon;
    to->rope_gain = op->rope_gain;
    to->scale = op->scale;
}

static void translate_delta(translation *with, const kq_op *whole, kq_tt_delta *to) {
    const kq_delta_op *op = &whole->delta;
    to->qkv = value(op->qkv);
    to->gate = value(op->gate);
    to->alpha = value(op->alpha);
    to->beta = value(op->beta);
    to->output = value(op->output);
    to->memory = memory(whole);
    to->mixed.stride = sizeof(float) * op->head_size * (2 * op->key_heads + op->value_heads);
    to->mixed.data = take(with, with->limits->tokens, to->mixed.stride);
    to->filter = vector(op->filter);
    to->decay_rate = vector(op->decay_rate);
    to->alpha_bias = vector(op->alpha_bias);
    to->norm = vector(op->norm);
    to->key_heads = op->key_heads;
    to->value_heads = op->value_heads;
    to->head_size = op->head_size;
    to->epsilon = op->epsilon;
}

static void translate_pick(translation *with, const kq_pick_op *op, kq_tt_pick *to) {
    to->logits = value(op->logits);
    to->output = value(op->output);
    to->width = op->logits->width;
    to->ranks = take(with, (size_t)with->limits->outputs * KQ_DIVIDE_UP(to->width, KQ_TT_PICK_CHUNK), sizeof(uint64_t));
}

/* Field by field, so that the padding stays zero and commands can be compared as bytes. */
size_t kq_tt_translate(const kq_op *op, const kq_limits *limits, const kq_tt_routines *routines, void *workspace,
                       kq_tt_command *command) {
    translation with = {limits, routines, {workspace}};
    memset(command, 0, sizeof *command);
    command->kind = op->kind;
    switch (op->kind) {
    case KQ_OP_EMBED:
        translate_weight(&with, op->embed.table, &command->embed.table);
        command->embed.output = value(op->embed.output);
        break;
    case KQ_OP_MATMUL: translate_matmul(&with, &op->matmul, &command->matmul); break;
    case KQ_OP_ATTENTION: translate_attention(&with, op, &command->attention); break;
    case KQ_OP_DELTA: translate_delta(&with, op, &command->delta); break;
    case KQ_OP_PICK: translate_pick(&with, &op->pick, &command->pick); break;
    default: break; /* a refused model is planned too */
    }
    return with.workspace.used;
}

size_t kq_tt_memory_bytes(const kq_device *device, const kq_op *op, int context) {
    (void)device;
    if (op->kind == KQ_OP_ATTENTION)
        return KQ_DIVIDE_UP((size_t)context, KQ_TT_SIDE) * op->attention.kv_heads *
               kq_tt_cache_page_bytes(op->attention.head_size);
    if (op->kind != KQ_OP_DELTA) return 0;
    const kq_delta_op *delta = &op->delta;
    return kq_tt_history_bytes(2 * delta->key_heads + delta->value_heads, delta->head_size) +
           (size_t)delta->value_heads * kq_tt_head_state_bytes(delta->head_size);
}
