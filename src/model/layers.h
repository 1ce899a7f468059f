/* The layers that architectures are made of. `x` is the residual stream: each layer normalizes it, and adds to it. */
#pragma once

#include "model/net.h"

const kq_value *kq_embedding(kq_net *net);
/* The final norm, the logits and their greedy pick. Without a matrix of its own, the head is the embedding table. */
void kq_head(kq_net *net, const kq_value *x);

typedef struct {
    bool head_norm;     /* RMS norm of each query and key head, before RoPE */
    bool gated;         /* a sigmoid gate on each head's output */
    bool rope_adjacent; /* as in kq_attention_op */
} kq_attention_style;

void kq_attention(kq_net *net, const kq_value *x, kq_attention_style style);
void kq_gated_delta_net(kq_net *net, const kq_value *x);
/* In a model that mixes the two, whether this layer is a Gated DeltaNet rather than attention. */
bool kq_layer_is_recurrent(kq_net *net);

/* SwiGLU. `norm` names the tensor of its input norm. */
void kq_feed_forward(kq_net *net, const kq_value *x, const char *norm);

typedef struct {
    int expert_width;
    int shared_width; /* of a gated expert that every token uses; 0 for none */
} kq_experts_style;

/* The top few of many SwiGLU experts, weighted by the softmax of their router logits. */
void kq_mixture_of_experts(kq_net *net, const kq_value *x, const char *norm, kq_experts_style style);

/* After the head: the file's multi-token prediction block, if it has one and the program wants it. */
void kq_mtp_block(kq_net *net, kq_attention_style style, void (*feed_forward)(kq_net *net, const kq_value *x));

/* ---- What layers are made of ---- */

/* The tensor `name` if the file has it, in the shape of `shared`, which stands in for it otherwise. */
const kq_weight *kq_matrix_or(kq_net *net, const char *name, const kq_weight *shared);
/* Each token's row of the table. */
const kq_value *kq_embed(kq_net *net, const kq_weight *table);
/* Ends a stage with the logits of `x` and their pick. */
void kq_head_stage(kq_net *net, const kq_value *x, const kq_vector *norm, kq_product head);
/* A product into a new value. */
kq_product kq_project(kq_net *net, const kq_weight *weight);
/* Adds a matmul op, and counts its products. */
void kq_multiply(kq_net *net, kq_matmul_op op);
/* x += weight . input + bias */
void kq_add_residual(kq_net *net, const kq_value *x, const kq_value *input, const char *weight, const char *bias);
