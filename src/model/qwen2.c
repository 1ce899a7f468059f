/* Qwen2 and Qwen2.5. Their queries, keys and values have biases. */
#include "model/architectures.h"

void kq_build_qwen2(kq_net *net) {
    const kq_value *x = kq_embedding(net);
    while (kq_next_layer(net)) {
        kq_attention(net, x, (kq_attention_style){0});
        kq_feed_forward(net, x, "ffn_norm.weight");
    }
    kq_head(net, x);
}
