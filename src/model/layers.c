/* The two ends of a network, and the products between. */
#include "model/layers.h"

kq_product kq_project(kq_net *net, const kq_weight *weight) {
    return (kq_product){.weight = weight, .output = kq_program_value(net->program, weight->rows, 1)};
}

void kq_multiply(kq_net *net, kq_matmul_op op) {
    while (op.product_count < KQ_MAX_PRODUCTS && op.products[op.product_count].weight) op.product_count++;
    op.epsilon = net->epsilon;
    kq_program_add(net->program, (kq_op){KQ_OP_MATMUL, .matmul = op});
}

void kq_add_residual(kq_net *net, const kq_value *x, const kq_value *input, const char *weight, const char *bias) {
    kq_product product = {.weight = kq_net_matrix(net, weight, input->width, net->width), .output = x, .add = true};
    if (bias) product.bias = kq_net_optional(net, bias, kq_whole(net->width));
    kq_multiply(net, (kq_matmul_op){input, .products = {product}});
}

const kq_weight *kq_matrix_or(kq_net *net, const char *name, const kq_weight *shared) {
    return kq_net_find(net, name) ? kq_net_matrix(net, name, shared->columns, shared->rows) : shared;
}

const kq_value *kq_embed(kq_net *net, const kq_weight *table) {
    const kq_value *x = kq_program_value(net->program, net->width, 1);
    kq_program_add(net->program, (kq_op){KQ_OP_EMBED, .embed = {table, x}});
    return x;
}

const kq_value *kq_embedding(kq_net *net) {
    const kq_gguf_tensor *table = kq_net_find(net, "token_embd.weight");
    const int vocabulary = table ? (int)KQ_MAX(1, KQ_MIN(table->shape[1], KQ_MAX_SIZE)) : 1;
    net->embedding = kq_net_matrix(net, "token_embd.weight", net->width, vocabulary);
    return kq_embed(net, net->embedding);
}

void kq_head_stage(kq_net *net, const kq_value *x, const kq_vector *norm, kq_product head) {
    kq_program *program = net->program;
    kq_stage stage = {.head = program->op_count, .hidden = x, .norm = norm};
    head.output = stage.logits = kq_program_value(program, head.weight->rows, 0);
    kq_multiply(net, (kq_matmul_op){x, norm, .outputs_only = true, .products = {head}});
    stage.picks = kq_program_value(program, 1, 0);
    kq_program_add(program, (kq_op){KQ_OP_PICK, .pick = {stage.logits, stage.picks}});
    kq_program_end_stage(program, stage);
}

void kq_head(kq_net *net, const kq_value *x) {
    const int vocabulary = net->embedding->rows;
    const kq_vector *norm = kq_net_vector(net, "output_norm.weight", net->width);
    net->output = kq_matrix_or(net, "output.weight", net->embedding);
    kq_head_stage(net, x, norm,
                  (kq_product){net->output, .bias = kq_net_optional(net, "output.bias", kq_whole(vocabulary))});
}
