/* The start of attention: queries, keys and values are normalized, rotated and made fixed-point, and the keys and
 * values go into the cache.
 *
 * A word holds two codes that a dot multiplies together; a byte cache stores it in a half. A span's keys are [band of
 * positions][pair of channels] [position], and its values are [band of channels][pair of positions][channel], so one
 * tile kernel reads both, as one stream. The last band of channels may be narrow. The units follow. */
#pragma once

#include "backend/attention_math.h"
#include "backend/cpu/kernels/simd.h"

enum { BAND = WORD_TILE_VECTORS * LANES };

typedef struct {
    uint8_t *keys, *values;
    float *key_units, *value_units;
} cached_span;

KQ_INLINE cached_span span_at(const kq_attention_job *job, uint8_t *cache, size_t position, size_t kv_head) {
    uint8_t *keys = cache + kv_head * job->head_bytes + position / KQ_SPAN * job->span_bytes;
    const size_t code_bytes = job->size * KQ_SPAN * kq_cached_code_bytes(job->op);
    float *units = (float *)(keys + 2 * code_bytes);
    return (cached_span){keys, keys + code_bytes, units, units + KQ_SPAN};
}

KQ_INLINE size_t sharing_heads(const kq_attention_op *op) { return (size_t)(op->heads / op->kv_heads); }

/* The place of a token's first query for this KV head. */
KQ_INLINE size_t first_query(const kq_attention_job *job, size_t token, size_t kv_head) {
    return (kv_head * job->tokens + token) * sharing_heads(job->op);
}

KQ_INLINE const float *query_source(const kq_attention_op *op, size_t token, size_t head) {
    return kq_row(op->query, token) + head * op->head_size * (op->gated ? 2 : 1);
}

/* For each rotated channel: its new value is x * cosine + partner * sine. */
typedef struct {
    size_t channels, apart; /* a channel's partner is `apart` above it if it leads its pair, and otherwise below */
    uint32_t leads[KQ_MAX_HEAD_SIZE];
    float cosine[KQ_MAX_HEAD_SIZE], sine[KQ_MAX_HEAD_SIZE];
} rotation;

static void find_rotation(const kq_attention_op *op, uint32_t position, rotation *turn) {
    const size_t pairs = op->rope_steps ? (size_t)op->rope_steps->length : 0;
    float cosine[KQ_MAX_HEAD_SIZE / 2], sine[KQ_MAX_HEAD_SIZE / 2];
    for (size_t i = 0; i < pairs; i += LANES) {
        const kq_lane phase = kq_lane_bits(load_some((const float *)op->rope_steps->data + i, pairs - i)) * position;
        store_floats(cosine + i, kq_cosine(phase) * op->rope_gain);
        store_floats(sine + i, kq_sine(phase) * op->rope_gain);
    }
    turn->channels = 2 * pairs;
    turn->apart = op->rope_adjacent ? 1 : pairs;
    for (size_t i = 0; i < pairs; i++) {
        const size_t at = op->rope_adjacent ? 2 * i : i, partner = at + turn->apart;
        turn->leads[at] = ~0u, turn->leads[partner] = 0;
        turn->cosine[at] = turn->cosine[partner] = cosine[i];
        turn->sine[at] = -sine[i];
        turn->sine[partner] = sine[i];
    }
}

/* Channels from `c` on. Up to half a head on either side of `x` is read, and ignored. */
KQ_INLINE kq_float_lane rotated(const rotation *turn, const float *x, size_t c) {
    const kq_float_lane own = load_floats(x + c);
    if (c >= turn->channels) return own;
    const kq_float_lane partner =
        choose(load(turn->leads + c), load_floats(x + c + turn->apart), load_floats(x + c - turn->apart));
    return choose(first_lanes(turn->channels - c),
                  own * load_floats(turn->cosine + c) + partner * load_floats(turn->sine + c), own);
}

_Static_assert(KQ_LEAST_MIX % LANES == 0, "a mixed run is whole vectors");

/* See kq_mix_size. Within a vector, each round pairs neighbours and deals them out, sums first, so that the next
 * round's pairs are neighbours. After the last, all are back in place. */
static void mix(float *x, size_t size) {
    const kq_lane sums = first_lanes(LANES / 2);
    for (size_t c = 0; c < size; c += LANES) {
        kq_lane v = load(x + c);
        UNROLLED (round, __builtin_ctz(LANES)) {
            const kq_float_lane a = kq_lane_float(evens(v, v)), b = kq_lane_float(odds(v, v));
            v = kq_lane_bits(choose(sums, a + b, a - b));
        }
        store(x + c, v);
    }
    for (size_t apart = LANES; apart < (size_t)kq_mix_size((int)size); apart *= 2)
        for (size_t first = 0; first < size; first += 2 * apart)
            for (size_t c = first; c < first + apart; c += LANES) {
                const kq_float_lane a = load_floats(x + c), b = load_floats(x + c + apart);
                store_floats(x + c, a + b);
                store_floats(x + c + apart, a - b);
            }
}

typedef enum { QUERY, KEY, VALUE } vector_role;

typedef struct {
    _Alignas(LINE) float x[KQ_MAX_HEAD_SIZE];
    float margins[2 * KQ_MAX_HEAD_SIZE]; /* a vector before its rotation is in the middle */
    rotation turn;
} token_scratch;

/* Writes job->size codes, as bytes if the cache is to keep them so, and returns their unit. Clears *finite if the
 * vector is not. */
static float make_fixed(const kq_attention_job *job, vector_role role, const float *source, size_t kv_head,
                        token_scratch *work, void *codes, bool *finite) {
    const kq_attention_op *op = job->op;
    const size_t size = (size_t)op->head_size;
    float *x = work->x, *plain = role == VALUE ? x : work->margins + KQ_MAX_HEAD_SIZE / 2;
    for (size_t c = 0; c < size; c += LANES) store_floats(plain + c, load_some(source + c, size - c));
    if (role != VALUE) {
        if (op->query_norm) rms_norm(plain, size, role == QUERY ? op->query_norm : op->key_norm, op->epsilon);
        for (size_t c = 0; c < size; c += LANES) {
            kq_float_lane v = rotated(&work->turn, plain, c);
            if (op->balance) {
                const kq_float_lane balance =
                    load_some((const float *)op->balance->data + kv_head * size + c, size - c);
                v = role == QUERY ? v * balance : v / balance;
            }
            store_floats(x + c, v);
        }
    }
    const bool bytes = op->byte_cache && role != QUERY;
    if (op->byte_cache) mix(x, size);
    const float shrink = 1.0f / (float)kq_mix_size(op->head_size);
    for (size_t c = 0; bytes && c < size; c += LANES) store_floats(x + c, load_floats(x + c) * shrink);
    float squares = sum_of_squares(x, size);
    const size_t kept = kq_is_finite(squares) ? size : 0;
    if (!kept) *finite = false, squares = 0;
    if (kept < job->size) memset(x + kept, 0, (job->size - kept) * sizeof *x);
    kq_lane peaks = kq_lane_of(0);
    for (size_t c = 0; c < job->size; c += LANES) peaks = signed_max(peaks, magnitude_bits(load_floats(x + c)));
    const float largest = kq_float_of(reduce(signed_max, peaks));
    const float unit = bytes           ? kq_byte_unit(largest)
                       : role == VALUE ? kq_value_unit(largest)
                                       : kq_query_key_unit(largest, squares);
    for (size_t c = 0; c < job->size; c += LANES) {
        const kq_lane code = nearest(load_floats(x + c) / unit);
        if (bytes) store_bytes((int8_t *)codes + c, code);
        else store_halves((int16_t *)codes + c, code);
    }
    return unit;
}

KQ_INLINE void store_key(cached_span span, size_t at, size_t size, const uint8_t *codes, size_t pair_bytes) {
    uint8_t *key = span.keys + (at / BAND * (size / 2) * BAND + at % BAND) * pair_bytes;
    for (size_t pair = 0; pair < size / 2; pair++)
        memcpy(key + pair * BAND * pair_bytes, codes + pair * pair_bytes, pair_bytes);
}

KQ_INLINE void store_value(cached_span span, size_t at, size_t size, const uint8_t *codes, bool bytes) {
    for (size_t c = 0; c < size; c += LANES) {
        const size_t band = c - c % BAND, pair = band * (KQ_SPAN / 2) + at / 2 * KQ_MIN(BAND, size - band) + c % BAND;
        uint8_t *pairs = span.values + pair * (bytes ? 2 : 4);
        const kq_lane own = bytes ? load_bytes(codes + c) : load_halves(codes + 2 * c);
        if (bytes) store_halves(pairs, at % 2 ? (load_halves(pairs) & 0xff) | own << 8 : own);
        else store(pairs, at % 2 ? (load(pairs) & 0xffff) | own << 16 : own);
    }
}

static void remember_head(const kq_attention_job *job, uint8_t *cache, size_t token, size_t position, size_t kv_head,
                          token_scratch *work) {
    const kq_attention_op *op = job->op;
    const cached_span span = span_at(job, cache, position, kv_head);
    const size_t at = position % KQ_SPAN, size = job->size, source = kv_head * op->head_size;
    _Alignas(LINE) uint8_t codes[KQ_MAX_HEAD_SIZE * sizeof(int16_t)];
    bool finite = true;

    span.key_units[at] = make_fixed(job, KEY, kq_row(op->key, token) + source, kv_head, work, codes, &finite);
    if (op->byte_cache) store_key(span, at, size, codes, 2);
    else store_key(span, at, size, codes, 4);
    span.value_units[at] = make_fixed(job, VALUE, kq_row(op->value, token) + source, kv_head, work, codes, &finite);
    store_value(span, at, size, codes, op->byte_cache);

    const size_t heads = sharing_heads(op), first = first_query(job, token, kv_head);
    for (size_t i = 0; i < heads; i++) {
        const float *query = query_source(op, token, kv_head * heads + i);
        const float unit = make_fixed(job, QUERY, query, kv_head, work, job->queries + (first + i) * size, &finite);
        job->logit_units[first + i] = kq_logit_unit(unit, op->scale);
    }
    for (size_t i = 0; !finite && i < heads; i++) job->logit_units[first + i] = kq_float_of(KQ_NAN_BITS);
}

static void remember(const void *argument, int item, void *scratch) {
    const kq_attention_job *job = argument;
    const kq_token_block block = job->blocks[item];
    token_scratch *work = scratch;
    for (size_t i = 0; i < (size_t)block.count; i++) {
        find_rotation(job->op, (uint32_t)(block.position + i), &work->turn);
        for (size_t kv_head = 0; kv_head < (size_t)job->op->kv_heads; kv_head++)
            remember_head(job, block.cache, block.first + i, block.position + i, kv_head, work);
    }
}
