/* SwiGLU, alone and as a mixture of experts. */
#include "model/layers.h"

/* silu(gate . u) * (up . u) */
static kq_product swiglu(kq_net *net, const char *gate, const char *up, int width) {
    kq_product product = kq_project(net, kq_net_matrix(net, up, net->width, width));
    product.gate = kq_net_matrix(net, gate, net->width, width);
    return product;
}

void kq_feed_forward(kq_net *net, const kq_value *x, const char *norm) {
    const int width = kq_net_size(net, "feed_forward_length", KQ_REQUIRED);
    if (kq_net_find(net, "ffn_gate.bias") || kq_net_find(net, "ffn_up.bias"))
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED, "layer %d has ffn_gate.bias or ffn_up.bias, which no kernel adds",
                    net->layer);
    const kq_vector *input_norm = kq_net_vector(net, norm, net->width);
    const kq_product hidden = swiglu(net, "ffn_gate.weight", "ffn_up.weight", width);
    kq_multiply(net, (kq_matmul_op){x, input_norm, .products = {hidden}});
    kq_add_residual(net, x, hidden.output, "ffn_down.weight", "ffn_down.bias");
}

/* Each token through each of its experts: one row of the result for each. */
static const kq_value *run_experts(kq_net *net, const kq_value *x, const kq_vector *norm, const kq_route_op *route,
                                   int width) {
    const int experts = route->logits->width;
    const char *fused = "ffn_gate_up_exps.weight";
    kq_product hidden = {.output = kq_program_value(net->program, width, route->slots)};
    hidden.gate = kq_net_part(net, "ffn_gate_exps.weight", fused, net->width, (kq_slice){0, width, 2 * width}, experts);
    hidden.weight =
        kq_net_part(net, "ffn_up_exps.weight", fused, net->width, (kq_slice){width, width, 2 * width}, experts);
    kq_multiply(net,
                (kq_matmul_op){x, norm, .products = {hidden}, .expert_ids = route->expert_ids, .slots = route->slots});

    const kq_product down = {
        .weight = kq_net_experts(net, "ffn_down_exps.weight", width, net->width, experts),
        .output = kq_program_value(net->program, net->width, route->slots),
    };
    kq_multiply(net, (kq_matmul_op){hidden.output, .products = {down}, .expert_ids = route->expert_ids,
                                    .slots = route->slots, .input_per_slot = true});
    return down.output;
}

void kq_mixture_of_experts(kq_net *net, const kq_value *x, const char *norm, kq_experts_style style) {
    const int experts = kq_net_size(net, "expert_count", KQ_REQUIRED);
    const int slots = kq_net_size(net, "expert_used_count", KQ_REQUIRED);
    if (slots > experts || slots > KQ_MAX_SLOTS)
        kq_net_fail(net, slots > experts ? KQ_ERROR_FORMAT : KQ_ERROR_UNSUPPORTED,
                    "%s.expert_used_count is %d, but there are %d experts, and a token can use at most %d",
                    net->architecture, slots, experts, KQ_MAX_SLOTS);

    kq_matmul_op first = {x, kq_net_vector(net, norm, net->width)};
    kq_product *router = &first.products[0], *shared_gate = &first.products[1], *shared = &first.products[2];
    *router = kq_project(net, kq_net_matrix(net, "ffn_gate_inp.weight", net->width, experts));
    if (style.shared_width) {
        *shared_gate = kq_project(net, kq_net_matrix(net, "ffn_gate_inp_shexp.weight", net->width, 1));
        *shared = swiglu(net, "ffn_gate_shexp.weight", "ffn_up_shexp.weight", style.shared_width);
    }
    kq_multiply(net, first);

    kq_route_op route = {router->output, .slots = slots};
    route.expert_ids = kq_program_value(net->program, slots, 1);
    route.weights = kq_program_value(net->program, slots, 1);
    const int route_at = net->program->op_count;
    kq_program_add(net->program, (kq_op){KQ_OP_ROUTE, .route = route});

    kq_combine_op combine = {.weights = route.weights, .shared_gate = shared_gate->output, .output = x, .slots = slots};
    if (style.shared_width) {
        const kq_product down =
            kq_project(net, kq_net_matrix(net, "ffn_down_shexp.weight", style.shared_width, net->width));
        kq_multiply(net, (kq_matmul_op){shared->output, .products = {down}});
        combine.shared = down.output;
    }
    combine.experts = run_experts(net, x, first.norm, &route, style.expert_width);
    kq_program_add(net->program, (kq_op){KQ_OP_COMBINE, .combine = combine});
    kq_program_end_mixture(net->program, route_at);
}
