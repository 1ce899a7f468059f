/* Qwen3.5, 3.6 and 3.8: three Gated DeltaNet layers to each one of gated attention. For text, its M-RoPE is plain
 * RoPE over the start of each head. The MoE models have a mixture of experts, and one shared expert, in every layer. */
#include "model/architectures.h"

static void dense(kq_net *net, const kq_value *x) { kq_feed_forward(net, x, "post_attention_norm.weight"); }

static void mixture(kq_net *net, const kq_value *x) {
    const int width = kq_net_size(net, "expert_feed_forward_length", KQ_REQUIRED);
    const int shared_width = kq_net_size(net, "expert_shared_feed_forward_length", KQ_REQUIRED);
    kq_mixture_of_experts(net, x, "post_attention_norm.weight", (kq_experts_style){width, shared_width});
}

static void build(kq_net *net, void (*feed_forward)(kq_net *net, const kq_value *x)) {
    const kq_attention_style style = {.head_norm = true, .gated = true};
    const kq_value *x = kq_embedding(net);
    while (kq_next_layer(net)) {
        if (kq_layer_is_recurrent(net)) kq_gated_delta_net(net, x);
        else kq_attention(net, x, style);
        feed_forward(net, x);
    }
    kq_head(net, x);
    kq_mtp_block(net, style, feed_forward);
}

void kq_build_qwen35(kq_net *net) { build(net, dense); }

void kq_build_qwen35moe(kq_net *net) { build(net, mixture); }
