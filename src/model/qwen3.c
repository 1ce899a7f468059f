/* Qwen3: Qwen2 with each query and key head normalized. */
#include "model/architectures.h"

void kq_build_qwen3(kq_net *net) {
    const kq_value *x = kq_embedding(net);
    while (kq_next_layer(net)) {
        kq_attention(net, x, (kq_attention_style){.head_norm = true});
        kq_feed_forward(net, x, "ffn_norm.weight");
    }
    kq_head(net, x);
}
