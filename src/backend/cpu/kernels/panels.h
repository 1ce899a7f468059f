/* The skeletons that read packed weights, and their instances for each format: a few tokens times a panel, decoded in
 * registers, and a panel's slabs unpacked for a tile kernel. */
#pragma once

#include "backend/cpu/kernels/codebooks.h"
#include "backend/cpu/kernels/quantize.h"
#include "backend/cpu/kernels/tiles.h"
#include "backend/cpu/layout.h"
#include "format/codecs.h"

/* Lanes past `width` get other rows' bytes, which decode harmlessly and are never stored. */
typedef struct {
    const uint8_t *data;
    size_t width;
} panel;

/* A block of a panel, whose groups are read in order. */
typedef struct {
    panel at;
    kq_lane head, nibbles, pairs;
} block_reader;

KQ_INLINE size_t block_groups(const kq_codec *codec) { return (size_t)codec->format.type.block_weights / KQ_GROUP; }

/* Moves `rest` on to the next block. */
KQ_INLINE block_reader open_block(const kq_codec *codec, panel *rest) {
    const kq_format *format = &codec->format;
    const kq_block_layout layout = kq_layout_of(format);
    const uint8_t *head = rest->data + layout.head * rest->width;
    block_reader reader = {*rest};
    reader.head = format->head_bytes == 4 ? load(head) : format->head_bytes == 2 ? load_halves(head) : load_bytes(head);
    if (format->aux_bits & 4) reader.nibbles = load(rest->data + layout.nibbles * rest->width);
    if (format->aux_bits & 2) reader.pairs = load_halves(rest->data + layout.pairs * rest->width);
    rest->data += format->type.block_bytes * rest->width;
    return reader;
}

KQ_INLINE kq_lane read_aux(const kq_format *format, block_reader *reader, size_t group) {
    const kq_block_layout layout = kq_layout_of(format);
    const panel at = reader->at;
    const int bits = format->aux_bits;
    kq_lane aux = kq_lane_of(0);
    if (bits & 16) aux = load_halves(at.data + (layout.halves + 2 * group) * at.width);
    if (bits & 8) aux |= load_bytes(at.data + (layout.bytes + group) * at.width) << (bits & 16);
    if (bits & 4) aux |= (bits & 2 ? reader->nibbles & 15 : reader->nibbles) << (bits & 24);
    if (bits & 2) aux |= reader->pairs << (bits & 28);
    reader->nibbles >>= 4;
    reader->pairs >>= 2;
    return aux;
}

/* A group as the dots take it. */
typedef struct {
    kq_lane code[GROUP_WORDS], magnitude[GROUP_WORDS], scale[2];
    kq_lane min; /* wide: a half for each span; narrow: dmin */
} group_operands;

KQ_INLINE void read_group(const kq_codec *codec, block_reader *reader, size_t group, group_operands *out) {
    const kq_format *format = &codec->format;
    const dot_shape shape = shape_of(format);
    const uint8_t *words = reader->at.data + group * format->words * 4 * reader->at.width;
    kq_packed packed = {.aux = read_aux(format, reader, group)};
    UNROLLED (i, format->words) packed.word[i] = load(words + i * 4 * reader->at.width);
    kq_decoded decoded = {0};
    codec->decode(&packed, kq_codebook_in(&kq_host_codebooks, format), &decoded);
    override_codes(format, &packed, decoded.code);

    UNROLLED (i, GROUP_WORDS)
        out->code[i] = is_centered(format) ? without_offset(decoded.code[i], format->offset) : decoded.code[i];
    UNROLLED (i, GROUP_WORDS) out->magnitude[i] = byte_magnitudes(out->code[i]);
    out->min = decoded.min[0] | decoded.min[1] << 16;
    UNROLLED (i, GROUP_WORDS / shape.span) {
        const kq_factors factors = kq_decode_head(codec, reader->head, (int)(group * (GROUP_WORDS / shape.span) + i));
        out->scale[i] = shape.wide ? scale_operand(decoded.scale[i]) : kq_lane_bits(factors.d);
        if (!shape.wide) out->min = kq_lane_bits(factors.dmin);
    }
}

/* The weights are one stream, which the processor's own prefetching does not follow far enough. */
KQ_INLINE void fetch_stream(const kq_codec *codec, const block_reader *reader, size_t group) {
    const size_t share = (size_t)codec->format.type.block_bytes * LANES / block_groups(codec);
    UNROLLED (line, KQ_DIVIDE_UP(share, LINE))
        fetch_near(reader->at.data, FETCH_DISTANCE + group * share + line * LINE);
}

KQ_INLINE void multiply_panel(const kq_codec *codec, size_t tokens, panel weights, size_t which,
                              const product_step *step) {
    const dot_shape shape = shape_of(&codec->format);
    const size_t spans = GROUP_WORDS / shape.span, groups = block_groups(codec);
    const tile_size size = {tokens, 1};
    register_tile tile;
    kq_lane mins[MOST_TOKENS];
    kq_float_lane sums[MOST_TOKENS];
    const input_slab *input[MOST_TOKENS];
    UNROLLED (t, tokens) sums[t] = KQ_SPLAT(0), input[t] = (const input_slab *)step->input[t];
    for (size_t left = step->words / GROUP_WORDS; left;) {
        const size_t slab_groups = shape.wide ? SLAB_GROUPS : KQ_MIN(left, SLAB_GROUPS);
        UNROLLED (t, tokens) mins[t] = kq_lane_of(0), tile[t][0] = shape.wide ? mins[t] : kq_lane_bits(sums[t]);
        block_reader reader;
        KQ_NO_UNROLL
        for (size_t first = 0; first < slab_groups; first += groups) {
            reader = open_block(codec, &weights);
            KQ_NO_UNROLL
            for (size_t group = 0; group < groups; group++) {
                fetch_stream(codec, &reader, group);
                group_operands operands;
                read_group(codec, &reader, group, &operands);
                UNROLLED (i, spans) {
                    const span_weights span = {operands.code + i * shape.span, operands.scale + i, &operands.min,
                                               operands.magnitude + i * shape.span};
                    add_span(shape, size, tile, span, input, (first + group) * spans + i);
                }
                if (shape.wide && shape.has_min)
                    UNROLLED (t, tokens)
                        mins[t] =
                            add_word_products(mins[t], operands.min, broadcast(input[t]->wide.sum + group * spans));
            }
        }
        UNROLLED (t, tokens) {
            if (shape.wide)
                sums[t] += wide_term(shape, kq_decode_head(codec, reader.head, 0), input[t], tile[t][0], mins[t]);
            else sums[t] = kq_lane_float(tile[t][0]);
            input[t] = (const input_slab *)((const uint8_t *)input[t] + step->input_step);
        }
        left -= slab_groups;
    }
    UNROLLED (t, tokens) step->sums[t][which] = sums[t];
}

/* Weights to fetch while a slab is unpacked: `step` more bytes for each group. */
typedef struct {
    const uint8_t *first;
    size_t step;
} early_fetch;

KQ_INLINE void fetch_early(early_fetch early, size_t group) {
    for (size_t at = KQ_ROUND_UP(group * early.step, LINE); at < (group + 1) * early.step; at += LINE)
        fetch_far(early.first, at);
}

KQ_INLINE void unpack_slab(const kq_codec *codec, panel weights, size_t which, size_t words, weight_slab *slab,
                           early_fetch early) {
    const dot_shape shape = shape_of(&codec->format);
    const size_t spans = GROUP_WORDS / shape.span, groups = block_groups(codec);
    const size_t slab_groups = shape.wide ? SLAB_GROUPS : words / GROUP_WORDS;
    KQ_NO_UNROLL
    for (size_t first = 0; first < slab_groups; first += groups) {
        block_reader reader = open_block(codec, &weights);
        if (shape.wide) slab->factors[which] = kq_decode_head(codec, reader.head, 0);
        kq_lane last_mins = kq_lane_of(0);
        KQ_NO_UNROLL
        for (size_t group = 0; group < groups; group++) {
            const size_t at = first + group;
            fetch_early(early, at);
            group_operands operands;
            read_group(codec, &reader, group, &operands);
            UNROLLED (i, GROUP_WORDS) slab->code[at * GROUP_WORDS + i][which] = operands.code[i];
            if (shape.chain == 1)
                UNROLLED (i, GROUP_WORDS) slab->magnitude[at * GROUP_WORDS + i][which] = operands.magnitude[i];
            UNROLLED (i, spans) slab->scale[at * spans + i][which] = operands.scale[i];
            if (!shape.has_min) continue;
            if (shape.wide && spans == 1) slab->min[at / 2][which] = last_mins = last_mins >> 16 | operands.min << 16;
            else slab->min[at][which] = operands.min;
        }
    }
}

enum { FLOAT_CHAINS = KQ_MIN(4, LINE / LANE_BYTES) };

/* A slab's term is one chain of dependent operations, so `slabs` of them advance together. */
KQ_INLINE void add_float_slabs(kq_element element, size_t tokens, size_t slabs, panel weights, size_t first,
                               const product_step *step, kq_float_lane *sums) {
    const size_t words = KQ_MIN(SLAB_WORDS, step->words - first), column_bytes = element_bytes(element) * weights.width;
    const uint8_t *columns = weights.data + first * column_bytes;
    kq_float_lane terms[FLOAT_CHAINS][MOST_TOKENS];
    UNROLLED (s, slabs)
        UNROLLED (t, tokens) terms[s][t] = KQ_SPLAT(0);
    for (size_t i = 0; i < words; i++) {
        fetch_near(columns, FETCH_DISTANCE + i * slabs * column_bytes);
        UNROLLED (s, slabs) {
            const kq_float_lane column = load_elements(element, columns + (s * SLAB_WORDS + i) * column_bytes);
            const size_t at = (first / SLAB_WORDS + s) * step->input_step + i * sizeof(float);
            UNROLLED (t, tokens) terms[s][t] = kq_fma(column, broadcast_float(step->input[t] + at), terms[s][t]);
        }
    }
    UNROLLED (s, slabs)
        UNROLLED (t, tokens) sums[t] += terms[s][t];
}

KQ_INLINE void multiply_float_panel(kq_element element, size_t tokens, panel weights, size_t which,
                                    const product_step *step) {
    const size_t together = KQ_DIVIDE_UP(FLOAT_CHAINS, tokens);
    kq_float_lane sums[MOST_TOKENS];
    UNROLLED (t, tokens) sums[t] = KQ_SPLAT(0);
    size_t first = 0;
    for (; together > 1 && first + together * SLAB_WORDS <= step->words; first += together * SLAB_WORDS)
        add_float_slabs(element, tokens, together, weights, first, step, sums);
    for (; first < step->words; first += SLAB_WORDS) add_float_slabs(element, tokens, 1, weights, first, step, sums);
    UNROLLED (t, tokens) step->sums[t][which] = sums[t];
}

KQ_INLINE void unpack_float_slab(kq_element element, panel weights, size_t which, size_t words, weight_slab *slab,
                                 early_fetch early) {
    for (size_t i = 0; i < words; i++, weights.data += element_bytes(element) * weights.width) {
        if (i % GROUP_WORDS == 0) fetch_early(early, i / GROUP_WORDS);
        slab->code[i][which] = kq_lane_bits(load_elements(element, weights.data));
    }
}

/* `which` is the panel's place in its tile. */
typedef void panel_kernel(panel weights, size_t which, const product_step *step);

typedef struct {
    panel_kernel *one, *few;
    void (*unpack)(panel weights, size_t which, size_t words, weight_slab *slab, early_fetch early);
    tile_kernels tiles;
} format_kernels;

#define INSTANCE static __attribute__((flatten)) void
#define DEFINE_KERNELS(name, multiply, unpack, format)                                                        \
    INSTANCE name##_one(panel weights, size_t which, const product_step *step) {                              \
        multiply(format, 1, weights, which, step);                                                            \
    }                                                                                                         \
    INSTANCE name##_few(panel weights, size_t which, const product_step *step) {                              \
        multiply(format, FEW_TOKENS, weights, which, step);                                                   \
    }                                                                                                         \
    INSTANCE name##_unpack(panel weights, size_t which, size_t words, weight_slab *slab, early_fetch early) { \
        unpack(format, weights, which, words, slab, early);                                                   \
    }
#define KERNELS_OF(name, ...) \
    (format_kernels) { name##_one, FEW_TOKENS > 1 ? name##_few : name##_one, name##_unpack, __VA_ARGS__ }

#define DEFINE_QUANTIZED(name) DEFINE_KERNELS(name, multiply_panel, unpack_slab, &kq_##name)
KQ_FORMATS(DEFINE_QUANTIZED)
DEFINE_KERNELS(f32, multiply_float_panel, unpack_float_slab, KQ_F32)
DEFINE_KERNELS(f16, multiply_float_panel, unpack_float_slab, KQ_F16)
DEFINE_KERNELS(bf16, multiply_float_panel, unpack_float_slab, KQ_BF16)

static format_kernels kernels_for(const kq_format *format) {
#define RETURN_FOR(name) \
    if (format->type.id == kq_##name.format.type.id) return KERNELS_OF(name, tiles_for(shape_of(&kq_##name.format)));
    KQ_FORMATS(RETURN_FOR)
    const tile_kernels tiles = {float_tile, short_float_tile};
    if (format->element == KQ_F32) return KERNELS_OF(f32, tiles);
    return format->element == KQ_F16 ? KERNELS_OF(f16, tiles) : KERNELS_OF(bf16, tiles);
}
