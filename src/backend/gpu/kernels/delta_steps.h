/* The steps of the delta op that the kernels for short and for long runs share. */
#pragma once

#include "backend/gpu/kernels/primitives.h"
#include "backend/gpu/mixer_args.h"

enum { KQ_DELTA_QUADS = KQ_DELTA_MAX_SIZE / (KQ_DELTA_CHAINS * KQ_DELTA_RUN) };

/* Where a value head's query (0), key (1) or value (2) starts in a token's inputs. */
KQ_INLINE int kq_delta_channel(const kq_delta_args *args, int head, int kind) {
    return (kind * args->key_heads + (kind < 2 ? head % args->key_heads : head)) * args->head_size;
}

KQ_INLINE float *kq_delta_state(const kq_delta_args *args, int slot, int head) {
    return (float *)(args->memory + slot * args->slot_bytes) + (size_t)head * args->head_size * args->head_size;
}

KQ_INLINE float *kq_delta_history(const kq_delta_args *args, int slot, int position, int head, int kind) {
    const int vector = ((position & (KQ_CONV_TAPS - 1)) * args->value_heads + head) * 3 + kind;
    return kq_delta_state(args, slot, args->value_heads) + (size_t)(vector * args->head_size);
}

KQ_INLINE float *kq_delta_gains(const kq_delta_args *args, int slot, int head) {
    return kq_delta_history(args, slot, KQ_CONV_TAPS - 1, args->value_heads, 0) + (size_t)(head * KQ_DELTA_GAINS);
}

/* The convolved inputs: [query or key head][token][channel], and then [value head][part][token][channel of the part].
 */
KQ_INLINE float *kq_mixed_key(const kq_delta_args *args, int head, int token) {
    return args->mixed + ((size_t)head * args->tokens + token) * args->head_size;
}

KQ_INLINE float *kq_mixed_value(const kq_delta_args *args, int head, int part, int token) {
    return kq_mixed_key(args, 2 * args->key_heads + head, 0) +
           ((size_t)part * args->tokens + token) * KQ_DELTA_PART_ROWS;
}

/* Lane 4c + p has chain c of pair p of a warp's rows of S. Neighbouring lanes read the same part of a key, which halves
 * the cost in shared memory. */
typedef struct {
    kq_float_quad quad[2][KQ_DELTA_QUADS];
} kq_state_rows;

/* That lane's channels of a query or key. */
typedef struct {
    kq_float_quad quad[KQ_DELTA_QUADS];
} kq_chain;

KQ_INLINE int kq_first_state_row(int warp) { return warp * KQ_DELTA_WARP_ROWS + kq_lane_id() % 4 * 2; }

KQ_INLINE void kq_load_chain(const float *vector, int size, kq_float_quad quad[KQ_DELTA_QUADS]) {
    KQ_UNROLL
    for (int i = 0; i < KQ_DELTA_QUADS; i++)
        if (32 * i < size) quad[i] = ((const kq_float_quad *)vector)[KQ_DELTA_CHAINS * i + kq_lane_id() / 4];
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
            ((kq_float_quad *)state)[(row + i % 2) * size / 4 + i / 2 * KQ_DELTA_CHAINS + kq_lane_id() / 4] =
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

/* The lane's chains of the two rows' dots with a vector. */
KQ_INLINE kq_float_pair kq_chain_dots(const kq_state_rows *rows, int size, const kq_chain *vector) {
    kq_float_pair dots = {{0, 0}};
    KQ_EACH_ELEMENT(i, size)
    dots.value[i % 2] = kq_fma(KQ_STATE_ELEMENT(rows, i), KQ_CHAIN_ELEMENT(vector, i), dots.value[i % 2]);
    return dots;
}

KQ_INLINE kq_float_pair kq_whole_dots(const kq_state_rows *rows, int size, const kq_chain *vector) {
    kq_float_pair dots = kq_chain_dots(rows, size, vector);
    KQ_UNROLL
    for (int i = 0; i < 6; i++) dots.value[i % 2] += kq_swap_float(dots.value[i % 2], 4 << i / 2);
    return dots;
}

/* `recalled` is the rows' whole dots with the key. */
KQ_INLINE void kq_delta_update(kq_state_rows *rows, int size, const kq_chain *key, kq_float_pair value,
                               kq_float_pair recalled, float gain, float rate) {
    const float steps[2] = {kq_delta_step(value.value[0], recalled.value[0], gain, rate),
                            kq_delta_step(value.value[1], recalled.value[1], gain, rate)};
    KQ_EACH_ELEMENT(i, size)
    KQ_STATE_ELEMENT(rows, i) = kq_fma(steps[i % 2], KQ_CHAIN_ELEMENT(key, i), KQ_STATE_ELEMENT(rows, i));
}

/* What a token needs besides its vectors. `fold` is the gain to fold into the state first, or 1 for none. */
typedef struct __attribute__((aligned(16))) {
    float fold, gain, rate, output_gain;
} kq_delta_scalars;

KQ_INLINE kq_delta_scalars kq_scalars_of(float decayed_gain, float beta, int size) {
    const bool folds = decayed_gain < KQ_LEAST_GAIN;
    const float gain = folds ? 1 : decayed_gain;
    const kq_delta_scalars scalars = {folds ? decayed_gain : 1, gain, kq_sigmoid(beta) / gain,
                                      gain * kq_inverse_root((float)size)};
    return scalars;
}

/* Lane i has token i's decay, and gets its decayed gain; those past `tokens` get 1. *gain goes on to the last one's. */
KQ_INLINE float kq_decay_along(float *gain, float decay, int tokens, int most) {
    float decayed = 1;
    KQ_UNROLL
    for (int i = 0; i < most; i++) {
        const float next = *gain * (most > 1 ? kq_shuffle_float(decay, i) : decay);
        if (i < tokens && kq_lane_id() == i) decayed = next;
        if (i < tokens) *gain = next < KQ_LEAST_GAIN ? 1 : next;
    }
    return decayed;
}

/* The lane's four consecutive channels of a head, or zeros past its end. */
KQ_INLINE kq_float_quad kq_load_four(const float *vector, int size) {
    kq_float_quad four = {{0, 0, 0, 0}};
    if (4 * kq_lane_id() < size) four = ((const kq_float_quad *)vector)[kq_lane_id()];
    return four;
}

KQ_INLINE void kq_store_four(float *vector, int size, kq_float_quad four) {
    if (4 * kq_lane_id() < size) ((kq_float_quad *)vector)[kq_lane_id()] = four;
}

KQ_INLINE kq_float_quad kq_l2_normalized(const kq_delta_args *args, kq_float_quad x) {
    const float factor = kq_l2_factor(kq_sum_of_squares(x.value, 4), args->epsilon);
    KQ_UNROLL
    for (int i = 0; i < 4; i++) x.value[i] *= factor;
    return x;
}

KQ_INLINE kq_float_quad kq_gated_norm(const kq_delta_args *args, kq_float_quad x, kq_float_quad norm,
                                      kq_float_quad gate) {
    const float factor = kq_rms_factor(kq_sum_of_squares(x.value, 4), args->head_size, args->epsilon);
    KQ_UNROLL
    for (int i = 0; i < 4; i++) x.value[i] = x.value[i] * factor * norm.value[i] * kq_silu(gate.value[i]);
    return x;
}
