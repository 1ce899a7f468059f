/* Gated DeltaNet, in the file's own order of value heads. */
#include "model/layers.h"

bool kq_layer_is_recurrent(kq_net *net) {
    /* Ollama's files mark a recurrent layer by giving it no key heads. */
    const bool by_heads = !kq_net_integer(net, "attention.head_count_kv", 1) && kq_net_find(net, "ssm_conv1d.weight");
    const bool by_interval = (net->layer + 1) % kq_net_size(net, "full_attention_interval", 4);
    return kq_net_integer(net, "attention.recurrent_layers", by_heads || by_interval);
}

static kq_delta_op read_shape(kq_net *net) {
    kq_delta_op op = {.epsilon = net->epsilon, .journals = net->program->journals};
    op.key_heads = kq_net_size(net, "ssm.group_count", KQ_REQUIRED);
    op.value_heads = kq_net_size(net, "ssm.time_step_rank", KQ_REQUIRED);
    op.head_size = kq_net_size(net, "ssm.state_size", KQ_REQUIRED);
    const int values = kq_net_times(net, op.value_heads, op.head_size);
    const int taps = kq_net_size(net, "ssm.conv_kernel", KQ_CONV_TAPS);
    if (op.value_heads % op.key_heads)
        kq_net_fail(net, KQ_ERROR_FORMAT, "DeltaNet's %d value heads are not a multiple of its %d key heads",
                    op.value_heads, op.key_heads);
    if (kq_net_size(net, "ssm.inner_size", values) != values)
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED, "%s.ssm.inner_size must be %d: %d value heads of the keys' size, %d",
                    net->architecture, values, op.value_heads, op.head_size);
    if (taps != KQ_CONV_TAPS)
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED, "%s.ssm.conv_kernel is %d, but only %d is supported", net->architecture,
                    taps, KQ_CONV_TAPS);
    if (op.value_heads != op.key_heads && !kq_net_integer(net, "ssm.v_head_reordered", true))
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED,
                    "it is in Ollama's dialect with value heads left in Hugging Face's order, not llama.cpp's");
    return op;
}

static kq_product project(kq_net *net, const char *name, const char *fused, kq_slice rows) {
    return kq_project(net, kq_net_part(net, name, fused, net->width, rows, 1));
}

void kq_gated_delta_net(kq_net *net, const kq_value *x) {
    kq_delta_op op = read_shape(net);
    const int heads = op.value_heads, values = kq_net_times(net, heads, op.head_size);
    const int channels = kq_net_times(net, 2 * op.key_heads + heads, op.head_size);

    const kq_vector *norm = kq_net_vector(net, "attn_norm.weight", net->width);
    const char *wide = "attn_qkv_gate.weight", *narrow = "ssm_beta_alpha.weight";
    const kq_product qkv = project(net, "attn_qkv.weight", wide, (kq_slice){0, channels, channels + values});
    const kq_product gate = project(net, "attn_gate.weight", wide, (kq_slice){channels, values, channels + values});
    const kq_product beta = project(net, "ssm_beta.weight", narrow, (kq_slice){0, heads, 2 * heads});
    const kq_product alpha = project(net, "ssm_alpha.weight", narrow, (kq_slice){heads, heads, 2 * heads});
    kq_multiply(net, (kq_matmul_op){x, norm, .products = {qkv, gate, alpha, beta}});

    op.qkv = qkv.output;
    op.gate = gate.output;
    op.alpha = alpha.output;
    op.beta = beta.output;
    op.filter = kq_net_table(net, "ssm_conv1d.weight", KQ_CONV_TAPS, channels);
    op.decay_rate = kq_net_vector(net, "ssm_a", heads);
    op.alpha_bias = kq_net_vector(net, kq_net_find(net, "ssm_dt") ? "ssm_dt" : "ssm_dt.bias", heads);
    op.norm = kq_net_vector(net, "ssm_norm.weight", op.head_size);
    op.output = kq_program_value(net->program, values, 1);
    kq_program_add(net->program, (kq_op){KQ_OP_DELTA, .delta = op});

    kq_add_residual(net, x, op.output, "ssm_out.weight", NULL);
}
