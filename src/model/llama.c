/* Llama and its kin: Mistral, SmolLM and, with experts, Mixtral. The converter has put RoPE's pairs side by side. */
#include "model/architectures.h"

void kq_build_llama(kq_net *net) {
    const kq_value *x = kq_embedding(net);
    while (kq_next_layer(net)) {
        kq_attention(net, x, (kq_attention_style){.rope_adjacent = true});
        if (kq_net_integer(net, "expert_count", 0)) {
            const int width = kq_net_size(net, "feed_forward_length", KQ_REQUIRED);
            kq_mixture_of_experts(net, x, "ffn_norm.weight", (kq_experts_style){width});
        } else {
            kq_feed_forward(net, x, "ffn_norm.weight");
        }
    }
    kq_head(net, x);
}
