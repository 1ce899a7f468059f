/* Products, and the rows of an embedding table. */
#include "backend/ref/ref.h"
#include "base/exact.h"
#include "format/activation.h"

/* Tokens that share one unpacking of each weight row. Their results do not depend on each other. */
enum { CHUNK = 64 };

/* One input row in the forms that the three families take. */
typedef struct {
    float *floats;
    kq_activation_block *wide, *narrow;
} input;

/* A weight row as integers or, in a float format, as floats. */
typedef struct {
    const kq_weight *weight;
    int expert; /* -1 until something is unpacked */
    void *unpacked;
} weight_row;

static size_t input_bytes(size_t columns) {
    return columns * sizeof(float) + (columns / KQ_WIDE_BLOCK + columns / KQ_GROUP) * sizeof(kq_activation_block);
}

size_t kq_ref_matmul_workspace(const kq_matmul_op *op) {
    const size_t columns = (size_t)op->products[0].weight->columns;
    return CHUNK * input_bytes(columns) + 2 * columns * sizeof(float);
}

static input prepare_input(const kq_matmul_op *op, size_t row, void *memory) {
    const size_t columns = (size_t)op->products[0].weight->columns;
    const kq_format *element = kq_format_of_element(op->input->element);
    input in = {memory, (kq_activation_block *)((float *)memory + columns)};
    in.narrow = in.wide + columns / KQ_WIDE_BLOCK;
    kq_decode_row(element, (const uint8_t *)op->input->data + kq_row_bytes(element, (int64_t)(row * op->input->stride)),
                  (int64_t)columns, in.floats);
    if (op->norm) kq_ref_rms_norm(in.floats, (int)columns, op->norm, op->epsilon);
    for (size_t i = 0; i < columns / KQ_WIDE_BLOCK; i++) kq_quantize_wide(in.floats + i * KQ_WIDE_BLOCK, in.wide + i);
    for (size_t i = 0; i < columns / KQ_GROUP; i++) kq_quantize_narrow(in.floats + i * KQ_GROUP, in.narrow + i);
    return in;
}

/* A term is a chain of fused multiply-adds over KQ_FLOAT_SPAN weights, from +0. */
static float float_dot(const float *weights, const float *x, int columns) {
    float sum = 0;
    for (int first = 0; first < columns; first += KQ_FLOAT_SPAN) {
        float term = 0;
        for (int i = first; i < KQ_MIN(columns, first + KQ_FLOAT_SPAN); i++) term = kq_fma(weights[i], x[i], term);
        sum += term;
    }
    return sum;
}

static float quantized_dot(const kq_format *format, const kq_plain_group *groups, const input *in, int columns) {
    const bool wide = format->family == KQ_FAMILY_WIDE;
    float sum = 0;
    int32_t dot = 0, mins = 0;
    for (int first = 0; first < columns; first += 16) {
        const kq_plain_group *group = groups + first / KQ_GROUP;
        const kq_activation_block *block = wide ? in->wide + first / KQ_WIDE_BLOCK : in->narrow + first / KQ_GROUP;
        const int8_t *codes = block->code + (wide ? first % KQ_WIDE_BLOCK : first % KQ_GROUP);
        const int half = first / 16 % 2;
        int32_t products = 0, code_sum = 0;
        for (int i = 0; i < 16; i++) {
            products += group->value[16 * half + i] * codes[i];
            code_sum += codes[i];
        }
        dot += group->scale[half] * products;
        mins += group->min[half] * code_sum;
        if ((first + 16) & (format->term_span - 1)) continue;

        const float d = group->d[half], dmin = group->dmin[half];
        if (!format->has_min) sum += kq_term(d, block->d, (float)dot);
        else if (wide) sum += kq_wide_term_with_min(d, dmin, block->d, (float)dot, (float)mins);
        else sum += kq_narrow_term_with_min(d, dmin, block->d, (float)dot, block->sum);
        dot = mins = 0;
    }
    return sum;
}

static float dot(weight_row *cached, int expert, int row, const input *in) {
    const kq_weight *weight = cached->weight;
    const bool is_float = weight->format->family == KQ_FAMILY_FLOAT;
    if (cached->expert != expert) {
        const uint8_t *blocks = kq_ref_weight_row(weight, (size_t)expert, (size_t)row);
        if (is_float) kq_decode_row(weight->format, blocks, weight->columns, cached->unpacked);
        for (int i = 0; !is_float && i < weight->columns / KQ_GROUP; i++)
            kq_unpack_group(weight->format, blocks, i, (kq_plain_group *)cached->unpacked + i);
        cached->expert = expert;
    }
    return is_float ? float_dot(cached->unpacked, in->floats, weight->columns)
                    : quantized_dot(weight->format, cached->unpacked, in, weight->columns);
}

static int expert_of(const kq_matmul_op *op, int row) {
    if (!op->expert_ids) return 0;
    return ((const int32_t *)op->expert_ids->data)[row / op->slots * op->expert_ids->stride + row % op->slots];
}

static void multiply(const kq_matmul_op *op, const kq_product *product, int first, int count, const input *inputs,
                     float *spare) {
    for (int row = 0; row < product->weight->rows; row++) {
        weight_row weight = {product->weight, -1, spare}, gate = {product->gate, -1, spare + product->weight->columns};
        for (int i = 0; i < count; i++) {
            float *output = kq_ref_row(product->output, (size_t)first + i) + row;
            const int expert = expert_of(op, first + i);
            if (expert < 0 || expert >= product->weight->experts) {
                *output = kq_float_of(KQ_NAN_BITS);
                if (op->bad_id) *op->bad_id = 1;
                continue;
            }
            float result = dot(&weight, expert, row, inputs + i);
            if (product->bias) result += ((const float *)product->bias->data)[row];
            if (product->gate) result = kq_silu(dot(&gate, expert, row, inputs + i)) * result;
            *output = product->add ? *output + result : result;
        }
    }
}

void kq_ref_matmul(const kq_op *whole, const kq_batch *batch, void *workspace) {
    const kq_matmul_op *op = &whole->matmul;
    const int slots = op->expert_ids ? op->slots : 1, rows = op->outputs_only ? batch->outputs : batch->tokens * slots;
    const size_t each = input_bytes((size_t)op->products[0].weight->columns);
    for (int first = 0; first < rows; first += CHUNK) {
        const int count = KQ_MIN(CHUNK, rows - first);
        input inputs[CHUNK];
        for (int i = 0; i < count; i++) {
            const int row = first + i;
            const int source = op->outputs_only ? batch->output_tokens[row] : op->input_per_slot ? row : row / slots;
            inputs[i] = prepare_input(op, (size_t)source, (uint8_t *)workspace + i * each);
        }
        for (int i = 0; i < op->product_count; i++)
            multiply(op, op->products + i, first, count, inputs, (float *)((uint8_t *)workspace + CHUNK * each));
    }
}

void kq_ref_embed(const kq_op *op, const kq_batch *batch, void *workspace) {
    (void)workspace;
    const kq_weight *table = op->embed.table;
    for (int token = 0; token < batch->tokens; token++)
        kq_decode_row(table->format, kq_ref_weight_row(table, 0, (size_t)batch->ids[token]), table->columns,
                      kq_ref_row(op->embed.output, (size_t)token));
}
