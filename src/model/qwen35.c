/* Qwen3.5, 3.6 and 3.8: three Gated DeltaNet layers to each one of gated attention. For text, its M-RoPE is plain
 * RoPE over the start of each head. */
#include "model/architectures.h"

void kq_build_qwen35(kq_net *net) {
    const kq_value *x = kq_embedding(net);
    while (kq_next_layer(net)) {
        if (kq_layer_is_recurrent(net)) kq_gated_delta_net(net, x);
        else kq_attention(net, x, (kq_attention_style){.head_norm = true, .gated = true});
        kq_feed_forward(net, x, "post_attention_norm.weight");
    }
    kq_head(net, x);
}
