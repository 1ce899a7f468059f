/* Qwen3 with a mixture of experts in every layer. */
#include "model/architectures.h"

void kq_build_qwen3moe(kq_net *net) {
    const kq_value *x = kq_embedding(net);
    while (kq_next_layer(net)) {
        kq_attention(net, x, (kq_attention_style){.head_norm = true});
        const int width = kq_net_size(net, "expert_feed_forward_length", KQ_REQUIRED);
        kq_mixture_of_experts(net, x, "ffn_norm.weight", (kq_experts_style){width});
    }
    kq_head(net, x);
}
