/* The multi-token prediction block: one more layer, which from a position's hidden state and the token after it
 * guesses the token after that. */
#include "model/layers.h"

/* A vocabulary is in the order of its merges, so its first part has most of the tokens in English and in code. */
enum { SHORT_HEAD_SHARE = 6, SHORT_HEAD_STEP = 4 * KQ_UPLOAD_ROWS };

/* eh_proj . concat(rms(embedding), rms(hidden)), as a product with each half of its columns. */
static const kq_value *join_inputs(kq_net *net) {
    const char *projection = "nextn.eh_proj.weight";
    const int width = net->width;
    const kq_value *hidden = net->program->draft_input = kq_program_value(net->program, width, 1);
    const kq_value *embedded = kq_embed(net, kq_matrix_or(net, "nextn.embed_tokens.weight", net->embedding));
    const kq_product first = kq_project(net, kq_net_half(net, projection, width, width, 0));
    kq_multiply(net, (kq_matmul_op){embedded, kq_net_vector(net, "nextn.enorm.weight", width), .products = {first}});
    const kq_product second = {kq_net_half(net, projection, width, width, 1), .output = first.output, .add = true};
    kq_multiply(net, (kq_matmul_op){hidden, kq_net_vector(net, "nextn.hnorm.weight", width), .products = {second}});
    return first.output;
}

static void add_stages(kq_net *net, kq_attention_style style, void (*feed_forward)(kq_net *, const kq_value *)) {
    kq_program *program = net->program;
    kq_stage block = {.hidden = join_inputs(net)};
    kq_attention(net, block.hidden, style);
    block.head = program->op_count; /* a batch without outputs only fills the cache */
    feed_forward(net, block.hidden);
    block.norm = kq_net_optional(net, "nextn.shared_head_norm.weight", kq_whole(net->width));
    if (!block.norm) block.norm = program->stages[KQ_STAGE_MODEL].norm;
    kq_program_end_stage(program, block);

    const kq_weight *whole = kq_matrix_or(net, "nextn.shared_head_head.weight", net->output);
    const int rows = KQ_MIN(KQ_ROUND_UP(whole->rows / SHORT_HEAD_SHARE + 1, SHORT_HEAD_STEP), whole->rows);
    kq_head_stage(net, block.hidden, block.norm, (kq_product){kq_program_first_rows(program, whole, rows)});
    kq_head_stage(net, block.hidden, block.norm, (kq_product){whole});
}

void kq_mtp_block(kq_net *net, kq_attention_style style, void (*feed_forward)(kq_net *net, const kq_value *x)) {
    net->layer = net->layers;
    if (net->program->wants_mtp && kq_net_find(net, "nextn.eh_proj.weight")) add_stages(net, style, feed_forward);
    net->layer = KQ_NO_LAYER;
}
