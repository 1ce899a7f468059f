/* The per-channel powers of two that keep fixed-point attention accurate where keys are large and queries small. */
#pragma once

#include "format/format.h"

/* A query or key projection, on the host. */
typedef struct {
    const kq_format *format;
    const void *blocks; /* [heads][row_step][columns]; the first head_size rows of each head count */
    int heads, row_step;
    const float *bias;      /* [heads][row_step], or NULL */
    const float *head_norm; /* [head_size], or NULL */
} kq_projection;

typedef struct {
    kq_projection query, key;
    const float *input_norm; /* [columns] */
    int columns, head_size;
    int rope_pairs;
    bool rope_adjacent;
    /* For a byte cache: the op's steps, which are otherwise NULL, and the positions that the balance must suit. */
    const uint32_t *rope_steps;
    int context;
} kq_balance_source;

/* Fills kq_attention_op's `balance`, [key.heads][head_size]. It depends on the weights alone, and is the same on every
 * machine. */
kq_status kq_attention_balance(const kq_balance_source *source, float *balance);
