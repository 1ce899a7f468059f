/* The steps of the delta op that its one-token kernel and its many-token kernels share. */
#pragma once

#include "backend/gpu/kernels/primitives.h"
#include "backend/gpu/mixer_args.h"

enum { KQ_DELTA_QUADS = KQ_DELTA_MAX_SIZE / (KQ_DELTA_CHAINS * KQ_DELTA_RUN) };

KQ_INLINE int kq_delta_channels(const kq_delta_args *args) {
    return (2 * args->key_heads + args->value_heads) * args->head_size;
}

KQ_INLINE float *kq_delta_state(const kq_delta_args *args, int slot, int head) {
    return (float *)(args->memory + slot * args->slot_bytes) + (size_t)head * args->head_size * args->head_size;
}

KQ_INLINE float *kq_delta_history(const kq_delta_args *args, int slot, int position) {
    return kq_delta_state(args, slot, args->value_heads) +
           (size_t)(position & (KQ_CONV_TAPS - 1)) * kq_delta_channels(args);
}

KQ_INLINE float *kq_delta_gains(const kq_delta_args *args, int slot, int head) {
    return kq_delta_history(args, slot, KQ_CONV_TAPS - 1) + (kq_delta_channels(args) + head * KQ_DELTA_GAINS);
}

/* A lane has one chain of two neighbouring rows of S, so eight lanes share the pair. */
typedef struct {
    kq_float_quad quad[2][KQ_DELTA_QUADS];
} kq_state_rows;

/* That lane's channels of a query or key. */
typedef struct {
    kq_float_quad quad[KQ_DELTA_QUADS];
} kq_chain;

KQ_INLINE int kq_first_state_row(int warp) { return warp * KQ_DELTA_WARP_ROWS + kq_lane_id() / KQ_DELTA_CHAINS * 2; }

KQ_INLINE void kq_load_chain(const float *vector, int size, kq_float_quad quad[KQ_DELTA_QUADS]) {
    KQ_UNROLL
    for (int i = 0; i < KQ_DELTA_QUADS; i++)
        if (32 * i < size)
            quad[i] = ((const kq_float_quad *)vector)[KQ_DELTA_CHAINS * i + kq_lane_id() % KQ_DELTA_CHAINS];
}

KQ_INLINE kq_state_rows kq_load_state(const float *state, int size, int row, bool fresh) {
    kq_state_rows rows = {{{{{0}}}}};
    KQ_UNROLL
    for (int r = 0; r < 2; r++)
        if (!fresh) kq_load_chain(state + (size_t)(row + r) * size, size, rows.quad[r]);
    return rows;
}

KQ_INLINE void kq_store_state(float *state, int size, int row, const kq_state_rows *rows) {
    KQ_UNROLL
    for (int i = 0; i < 2 * KQ_DELTA_QUADS; i++)
        if (i / 2 * 32 < size)
            ((kq_float_quad *)
                 state)[(row + i % 2) * size / 4 + i / 2 * KQ_DELTA_CHAINS + kq_lane_id() % KQ_DELTA_CHAINS] =
                rows->quad[i % 2][i / 2];
}

/* Each element of the lane's two rows, in the order of their chains. */
#define KQ_EACH_ELEMENT(i, size)                      \
    KQ_UNROLL                                         \
    for (int(i) = 0; (i) < 8 * KQ_DELTA_QUADS; (i)++) \
        if ((i) / 8 * 32 < (size))
#define KQ_STATE_ELEMENT(rows, i) (rows)->quad[(i) % 2][(i) / 8].value[(i) / 2 % 4]
#define KQ_CHAIN_ELEMENT(chain, i) (chain)->quad[(i) / 8].value[(i) / 2 % 4]

KQ_INLINE void kq_fold_state(kq_state_rows *rows, int size, float gain) {
    KQ_EACH_ELEMENT(i, size) KQ_STATE_ELEMENT(rows, i) = kq_fold_gain(KQ_STATE_ELEMENT(rows, i), gain);
}

/* One token. Returns, in even lanes, the first row's dot with the query, and in odd lanes the second's. */
KQ_INLINE float kq_delta_update(kq_state_rows *rows, int size, const kq_chain *query, const kq_chain *key,
                                kq_float_pair value, float gain, float rate) {
    float recalled[2] = {0, 0}, output[2] = {0, 0}, step[2];
    KQ_EACH_ELEMENT(i, size)
    recalled[i % 2] = kq_fma(KQ_STATE_ELEMENT(rows, i), KQ_CHAIN_ELEMENT(key, i), recalled[i % 2]);
    KQ_UNROLL
    for (int r = 0; r < 2; r++)
        step[r] = kq_delta_step(value.value[r], kq_tree_sum(recalled[r], KQ_DELTA_CHAINS), gain, rate);
    KQ_EACH_ELEMENT(i, size) {
        KQ_STATE_ELEMENT(rows, i) = kq_fma(step[i % 2], KQ_CHAIN_ELEMENT(key, i), KQ_STATE_ELEMENT(rows, i));
        output[i % 2] = kq_fma(KQ_STATE_ELEMENT(rows, i), KQ_CHAIN_ELEMENT(query, i), output[i % 2]);
    }
    const bool odd = kq_lane_id() % 2;
    float sum = (odd ? output[1] : output[0]) + kq_swap_float(odd ? output[0] : output[1], 1);
    sum += kq_swap_float(sum, 2);
    return sum + kq_swap_float(sum, 4);
}

KQ_INLINE float kq_output_gain(float gain, int size) { return gain * (1.0f / kq_scalar_sqrt((float)size)); }

/* The lane's four consecutive channels of a head, or zeros past its end. */
KQ_INLINE kq_float_quad kq_load_four(const float *vector, int size) {
    const kq_float_quad zero = {{0, 0, 0, 0}};
    return 4 * kq_lane_id() < size ? ((const kq_float_quad *)vector)[kq_lane_id()] : zero;
}

KQ_INLINE void kq_store_four(float *vector, int size, kq_float_quad four) {
    if (4 * kq_lane_id() < size) ((kq_float_quad *)vector)[kq_lane_id()] = four;
}

KQ_INLINE kq_float_quad kq_gated_norm(const kq_delta_args *args, kq_float_quad x, kq_float_quad norm,
                                      kq_float_quad gate) {
    const float factor = kq_rms_factor(kq_sum_of_squares(x.value, 4), args->head_size, args->epsilon);
    KQ_UNROLL
    for (int i = 0; i < 4; i++) x.value[i] = x.value[i] * factor * norm.value[i] * kq_silu(gate.value[i]);
    return x;
}
