/* Normalizes, rotates and quantizes a token's vectors, and appends its key and value to the cache. A block takes one KV
 * head of one token, a warp one vector, and a lane eight channels. With a byte cache, a second kernel mixes the
 * results back. */
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/cache.h"

typedef enum { QUERY, KEY, VALUE } role;

KQ_INLINE kq_eight load(const kq_attention_args *args, const float *vector, int head) {
    return kq_load_eight(vector + (size_t)head * args->head_size, true, KQ_F32, args->head_size, 0);
}

KQ_INLINE void rotate(const kq_attention_args *args, const kq_float_pair *angles, float *spare, kq_eight *x) {
    const int first = 8 * kq_lane_id(), pairs = args->rope_pairs;
    KQ_UNROLL
    for (int i = 0; i < 8; i++) spare[first + i] = x->value[i];
    kq_sync_warp();
    KQ_UNROLL
    for (int i = 0; i < 8; i++) {
        const int channel = KQ_MIN(first + i, 2 * pairs - 1);
        const bool second = args->rope_adjacent ? i % 2 : channel >= pairs;
        const int pair = args->rope_adjacent ? channel / 2 : channel - second * pairs;
        const float own = x->value[i] * angles[pair].value[0];
        const float other = spare[args->rope_adjacent ? channel ^ 1 : pair + !second * pairs] * angles[pair].value[1];
        if (first + i < 2 * pairs) x->value[i] = second ? other + own : own - other;
    }
    kq_sync_warp();
}

/* See kq_mix_size. */
KQ_INLINE void mix(const kq_attention_args *args, kq_eight *x) {
    KQ_UNROLL
    for (int apart = 1; apart < 8; apart *= 2) {
        const kq_eight old = *x;
        KQ_UNROLL
        for (int i = 0; i < 8; i++) x->value[i] = old.value[i ^ apart] + (i & apart ? -old.value[i] : old.value[i]);
    }
    for (int lanes = 1; 8 * lanes < kq_mix_size(args->head_size); lanes *= 2) {
        KQ_UNROLL
        for (int i = 0; i < 8; i++)
            x->value[i] = kq_swap_float(x->value[i], lanes) + (kq_lane_id() & lanes ? -x->value[i] : x->value[i]);
    }
}

KQ_INLINE float invert_power_of_two(float x) { return kq_float_of((254u << 23) - kq_bits_of(x)); }

/* Returns the unit, or NaN for a vector that is not finite and so is stored as zeros. Codes of one byte go in `high`.
 */
KQ_INLINE float quantize(role which, bool bytes, const kq_eight *x, kq_pair *high, kq_pair *low) {
    const float squares = kq_sum_of_squares(x->value, 8);
    uint32_t largest = 0, code[8];
    KQ_UNROLL
    for (int i = 0; i < 8; i++) largest = KQ_MAX(largest, kq_magnitude_bits(x->value[i]));
    const float peak = kq_float_of(kq_warp_max(largest));
    const float unit = bytes            ? kq_byte_unit(peak)
                       : which == VALUE ? kq_value_unit(peak)
                                        : kq_query_key_unit(peak, squares);
    KQ_UNROLL
    for (int i = 0; i < 8; i++)
        code[i] = kq_bits_of(kq_quotient(x->value[i], unit) + KQ_ROUNDER) & -(uint32_t)kq_is_finite(squares);
    KQ_UNROLL
    for (size_t i = 0; i < 2; i++) kq_split_bytes(code + 4 * i, &high->word[i], &low->word[i]);
    if (bytes) *high = *low;
    return kq_is_finite(squares) ? unit : kq_float_of(KQ_NAN_BITS);
}

KQ_INLINE void append(const kq_attention_args *args, role which, uint8_t *span, int position, float unit, kq_pair high,
                      kq_pair low) {
    const int first = 8 * kq_lane_id(), plane = kq_plane_bytes(args->head_size);
    float *units = (float *)(span + kq_units_at(args->head_size, args->planes));
    if (first == 0) units[(which == VALUE) * KQ_SPAN + position] = kq_max(unit, KQ_LEAST_UNIT);
    if (first >= args->head_size) return;
    if (which == KEY) {
        uint8_t *at = span + kq_byte_at(position, first, args->head_size);
        *(kq_pair *)at = high;
        if (args->planes == 2) *(kq_pair *)(at + plane) = low;
        return;
    }
    KQ_UNROLL
    for (int i = 0; i < 8; i++) {
        uint8_t *at = span + (args->planes * plane + kq_byte_at(first + i, kq_value_column(position), KQ_SPAN));
        at[0] = (uint8_t)(high.word[i / 4] >> i % 4 * 8);
        if (args->planes == 2) at[plane] = (uint8_t)(low.word[i / 4] >> i % 4 * 8);
    }
}

KQ_INLINE role role_of(const kq_attention_args *args, int vector) {
    return vector < args->sharing ? QUERY : vector == args->sharing ? KEY : VALUE;
}

typedef struct {
    kq_eight norm, balance;
} vector_weights;

KQ_INLINE vector_weights load_weights(const kq_attention_args *args, int kv_head, int vector) {
    vector_weights weights = {{{0}}, {{0}}};
    if (args->query_norm)
        weights.norm = load(args, role_of(args, vector) == QUERY ? args->query_norm : args->key_norm, 0);
    if (args->balance) weights.balance = load(args, args->balance, kv_head);
    return weights;
}

KQ_KERNEL(kq_attention_prepare, kq_attention_args, KQ_ATTENTION_THREADS, 4) {
    KQ_SHARED kq_float_pair angles[KQ_MAX_HEAD_SIZE / 2];
    KQ_SHARED float spare[KQ_ATTENTION_THREADS / KQ_WARP][KQ_MAX_HEAD_SIZE];
    KQ_SHARED int32_t not_finite;
    kq_release_next();
    const int token = kq_block() / args->kv_heads, kv_head = kq_block() % args->kv_heads, size = args->head_size;
    const kq_gpu_entry entry = *kq_step_entry(args->step, token);
    /* The warp's first vector's weights can be loaded early. */
    vector_weights weights = load_weights(args, kv_head, kq_warp_id());
    for (int pair = kq_thread(); pair < args->rope_pairs; pair += kq_threads()) {
        const uint32_t phase = (uint32_t)entry.position * args->rope_steps[pair];
        const kq_float_pair angle = {{kq_cosine(phase) * args->rope_gain, kq_sine(phase) * args->rope_gain}};
        angles[pair] = angle;
    }
    if (kq_thread() == 0) not_finite = 0;
    kq_sync_block();
    kq_await_previous();

    const size_t first_row = kq_row_index(args, kv_head, token, 0);
    for (int vector = kq_warp_id(); vector < args->sharing + 2; vector += kq_warps()) {
        const role which = role_of(args, vector);
        if (vector >= kq_warps()) weights = load_weights(args, kv_head, vector);
        const kq_gpu_rows rows = which == QUERY ? args->query : which == KEY ? args->key : args->value;
        kq_eight x = load(args, kq_row(rows, (size_t)token),
                          which == QUERY ? (kv_head * args->sharing + vector) << args->gated : kv_head);
        if (which != VALUE && args->query_norm) {
            const float factor = kq_rms_factor(kq_sum_of_squares(x.value, 8), size, args->epsilon);
            KQ_UNROLL
            for (int i = 0; i < 8; i++) x.value[i] = x.value[i] * factor * weights.norm.value[i];
        }
        if (which != VALUE && args->rope_pairs) rotate(args, angles, spare[kq_warp_id()], &x);
        KQ_UNROLL
        for (int i = 0; i < 8; i++) {
            const float inverse = invert_power_of_two(weights.balance.value[i]);
            if (which != VALUE && args->balance) x.value[i] *= which == QUERY ? weights.balance.value[i] : inverse;
        }
        const bool bytes = args->planes == 1 && which != QUERY;
        if (args->planes == 1) mix(args, &x);
        KQ_UNROLL
        for (int i = 0; i < 8; i++)
            if (bytes) x.value[i] *= invert_power_of_two((float)kq_mix_size(size));

        kq_pair high, low;
        const float unit = quantize(which, bytes, &x, &high, &low);
        if (!kq_is_finite(unit) && kq_lane_id() == 0) kq_atomic_add(&not_finite, 1);
        if (which != QUERY) {
            append(args, which, kq_span_at(args, args->planes, entry.slot, kv_head, entry.position / KQ_SPAN),
                   entry.position % KQ_SPAN, unit, high, low);
        } else if (8 * kq_lane_id() < size) {
            kq_pair *query = (kq_pair *)(args->queries + (first_row + vector) * 2 * size) + kq_lane_id();
            query[0] = high, query[size / 8] = low;
            if (kq_lane_id() == 0) args->logit_units[first_row + vector] = kq_logit_unit(unit, args->scale);
        }
    }
    for (int i = kq_block() * kq_threads() + kq_thread(); i < args->flag_count; i += kq_blocks() * kq_threads())
        args->flags[i] = 0;
    kq_sync_block();
    for (int row = kq_thread(); not_finite && row < args->sharing; row += kq_threads())
        args->logit_units[first_row + row] = kq_float_of(KQ_NAN_BITS);
}

/* Mixes each head of the output in place, and then gates it. A warp takes one head of one token. */
KQ_KERNEL(kq_attention_mix, kq_attention_args, KQ_ATTENTION_THREADS, 4) {
    kq_begin();
    const int heads = args->kv_heads * args->sharing, index = kq_block() * kq_warps() + kq_warp_id();
    if (index >= args->tokens * heads) return;
    const kq_row_ends ends = kq_ends_of(args, index % heads / args->sharing, index / heads, index % args->sharing);
    kq_eight x = load(args, ends.output, 0), gates = {{0}};
    if (ends.gate) gates = load(args, ends.gate, 0);
    mix(args, &x);
    if (8 * kq_lane_id() >= args->head_size) return;
    KQ_UNROLL
    for (int half = 0; half < 2; half++) {
        kq_float_quad four;
        KQ_UNROLL
        for (int i = 0; i < 4; i++) four.value[i] = kq_gated(args, gates.value[4 * half + i], x.value[4 * half + i]);
        ((kq_float_quad *)ends.output)[2 * kq_lane_id() + half] = four;
    }
}
