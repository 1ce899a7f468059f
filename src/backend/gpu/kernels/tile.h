/* Reading a lane's share of a chunk of weights, as backend/gpu/layout.h lays it out. */
#pragma once

#include "backend/gpu/format_index.h"
#include "backend/gpu/kernels/primitives.h"
#include "format/codes.h"

/* Runs KQ_FORMAT_CASE(codec) or KQ_FLOAT_CASE(element), which the user defines, for a format's id. */
#define KQ_SWITCH_FORMAT(id)                                            \
    switch (id) {                                                       \
        KQ_FORMATS(KQ_QUANTIZED_CASE)                                   \
    case KQ_GPU_FLOAT_FORMATS + KQ_F32: KQ_FLOAT_CASE(KQ_F32); break;   \
    case KQ_GPU_FLOAT_FORMATS + KQ_F16: KQ_FLOAT_CASE(KQ_F16); break;   \
    case KQ_GPU_FLOAT_FORMATS + KQ_BF16: KQ_FLOAT_CASE(KQ_BF16); break; \
    default: break;                                                     \
    }
#define KQ_QUANTIZED_CASE(name) \
    case KQ_GPU_FORMAT_##name: KQ_FORMAT_CASE(&kq_##name); break;

KQ_INLINE uint32_t kq_load_small(const uint8_t *address, int bytes) {
    return bytes == 4 ? *(const uint32_t *)address : bytes == 2 ? *(const uint16_t *)address : *address;
}

/* Where byte `index` of a lane's string of `size` bytes lies, in planes of at most `widest` bytes a lane. Four lanes'
 * 16 bytes are in an order that depends on their rows, so that a word of each of eight rows lies in its own bank. */
KQ_INLINE int kq_plane_offset(int index, int size, int widest, int lane) {
    int width = widest;
    KQ_UNROLL
    for (int halvings = 0; halvings < 4; halvings++)
        if (index >= size / width * width) width /= 2;
    return index / width * width * KQ_WARP + (width == 16 ? lane ^ lane >> 3 : lane) * width + index % width;
}

/* A lane's `count` words, at most 12. */
KQ_INLINE void kq_load_words(const uint8_t *planes, int lane, int count, uint32_t *word) {
    KQ_UNROLL
    for (int i = 0; i < 12; i++) {
        const uint8_t *address = planes + (i < count ? kq_plane_offset(4 * i, 4 * count, 16, lane) : 0);
        if (i < count / 4 * 4 && i % 4 == 0) {
            const kq_quad quad = *(const kq_quad *)address;
            word[i] = quad.word[0], word[i + 1] = quad.word[1], word[i + 2] = quad.word[2], word[i + 3] = quad.word[3];
        } else if (i == count / 4 * 4 && count % 4 >= 2) {
            const kq_pair pair = *(const kq_pair *)address;
            word[i] = pair.word[0], word[i + 1] = pair.word[1];
        } else if (i == count - 1 && count % 2) {
            word[i] = *(const uint32_t *)address;
        }
    }
}

KQ_INLINE uint32_t kq_signed_codes(const kq_format *format, uint32_t codes) {
    return format->offset ? (codes + KQ_EACH_BYTE(128 - format->offset)) ^ KQ_EACH_BYTE(128) : codes;
}

/* ---- Wide chunks ---- */

KQ_INLINE int kq_wide_aux_at(const kq_format *format) { return 4 * format->words * 4 * KQ_WARP; }
KQ_INLINE int kq_wide_aux_bytes(const kq_format *format) { return 4 * format->aux_bits / 8; }
KQ_INLINE int kq_wide_heads_at(const kq_format *format) {
    return kq_wide_aux_at(format) + kq_wide_aux_bytes(format) * KQ_WARP;
}

/* The aux bits of part 2 * half + row. The compiler shares the loads between parts. */
KQ_INLINE uint32_t kq_load_aux(const kq_format *format, const uint8_t *chunk, int lane, int part) {
    const int size = kq_wide_aux_bytes(format), first = part * format->aux_bits;
    uint32_t aux = 0;
    KQ_UNROLL
    for (int at = 0; at < 12; at += 2) {
        const int width = at < size / 4 * 4 ? (at % 4 ? 0 : 4) : KQ_MIN(size - at, 2), shift = 8 * at - first;
        if (width <= 0 || shift >= format->aux_bits || shift + 8 * width <= 0) continue;
        const uint32_t bits = kq_load_small(chunk + (kq_wide_aux_at(format) + at * KQ_WARP + lane * width), width);
        aux |= shift >= 0 ? bits << shift : bits >> -shift;
    }
    return aux;
}

/* The lane's group `half`, for both of its rows. Scales and mins are filled in for both halves of a group. */
KQ_INLINE void kq_decode_wide(const kq_codec *codec, const uint8_t *chunk, kq_codebook codebooks, int lane, int half,
                              kq_decoded decoded[2]) {
    const kq_format *format = &codec->format;
    const kq_codebook own = {codebooks.entries + (size_t)(format->codebook_first / 4 * codebooks.stride),
                             codebooks.stride, codebooks.start};
    uint32_t words[12];
    kq_load_words(chunk + half * kq_wide_aux_at(format) / 2, lane, 2 * format->words, words);
    KQ_UNROLL
    for (int row = 0; row < 2; row++) {
        kq_packed packed;
        KQ_UNROLL
        for (int i = 0; i < 6; i++) packed.word[i] = i < format->words ? words[row * format->words + i] : 0;
        packed.aux = kq_load_aux(format, chunk, lane, 2 * half + row);
        decoded[row].min[0] = decoded[row].min[1] = 0;
        codec->decode(&packed, own, &decoded[row]);
        if (format->scale_span == KQ_GROUP) {
            decoded[row].scale[1] = decoded[row].scale[0];
            decoded[row].min[1] = decoded[row].min[0];
        }
    }
}

/* Some shortcuts rest on NVIDIA's lookups and its products of f16, which cost AMD's GPUs more than they would save. */
#ifdef __HIP__
enum { KQ_TAKES_SHORTCUTS = false };
#else
enum { KQ_TAKES_SHORTCUTS = true };
#endif

KQ_INLINE bool kq_interleaves(const kq_codec *codec) { return KQ_TAKES_SHORTCUTS && kq_has_few_levels(codec); }

/* Half of an octet's lookups in eight bytes. It saves instructions to leave its weights in the order 0 4 1 5, 2 6 3 7.
 */
KQ_INLINE uint32_t kq_select_interleaved(const uint32_t table[2], uint32_t nibbles, int half) {
#ifdef __CUDACC__
    return kq_select_bytes(table, kq_half_word(nibbles, half));
#else
    return kq_permute(table[0], table[1], nibbles >> 16 * half & 0xffff);
#endif
}

/* Half of an octet of activations, in the order that the format's weights come in. */
KQ_INLINE uint32_t kq_matching_codes(const kq_codec *codec, const uint32_t octet[2], int half) {
    return kq_interleaves(codec) ? kq_permute(octet[0], octet[1], half ? 0x7362 : 0x5140) : octet[half];
}

KQ_INLINE kq_factors kq_wide_factors(const kq_codec *codec, const uint8_t *chunk, int row) {
    const int bytes = codec->format.head_bytes;
    return kq_decode_head(codec, kq_load_small(chunk + (kq_wide_heads_at(&codec->format) + row * bytes), bytes), 0);
}

/* ---- Narrow chunks. `slab` and `group` count from the start of a step. ---- */

KQ_INLINE int kq_narrow_words_at(const kq_format *format, int slab) {
    const int slabs = kq_chunk_columns(format) / KQ_SLAB;
    return slab / slabs * kq_tile_bytes(format, 1) + slab % slabs * format->words * 4 * KQ_WARP;
}

KQ_INLINE int kq_narrow_head_at(const kq_format *format, int group, int row) {
    const unsigned columns = kq_chunk_columns(format), block = format->type.block_weights, column = group * KQ_GROUP;
    return (int)(column / columns * kq_tile_bytes(format, 1) + columns / KQ_SLAB * format->words * 4 * KQ_WARP +
                 (row * (columns / block) + column % columns / block) * format->head_bytes);
}

/* code[4 * group + 2 * half + row] is word 4 * half + t of that group of the slab. */
KQ_INLINE kq_decoded kq_narrow_codes(const kq_codec *codec, const uint8_t *step, int lane, int slab) {
    const kq_format *format = &codec->format;
    kq_packed packed;
    kq_decoded decoded;
    kq_load_words(step + kq_narrow_words_at(format, slab), lane, format->words, packed.word);
    const kq_codebook none = {NULL, 0};
    codec->decode(&packed, none, &decoded);
    return decoded;
}

/* The same without their offset, and so signed. */
KQ_INLINE void kq_decode_narrow(const kq_codec *codec, const uint8_t *step, int lane, int slab, uint32_t code[8]) {
    const kq_decoded decoded = kq_narrow_codes(codec, step, lane, slab);
    KQ_UNROLL
    for (int i = 0; i < 8; i++) code[i] = kq_signed_codes(&codec->format, decoded.code[i]);
}

/* The terms of one group: 1, or 2 if each half has its own factor. */
KQ_INLINE int kq_group_terms(const kq_format *format) { return KQ_GROUP / format->term_span; }

/* The A operand of one term of a narrow group: the other half is zero if each half has its own factor. */
KQ_INLINE void kq_narrow_operand(const kq_format *format, const uint32_t code[4], int part, uint32_t a[4]) {
    KQ_UNROLL
    for (int i = 0; i < 4; i++) a[i] = kq_group_terms(format) == 1 || i / 2 == part ? code[i] : 0;
}

KQ_INLINE int kq_block_term(const kq_format *format, int group, int half) {
    return (group & (format->type.block_weights / KQ_GROUP - 1)) * 2 + half;
}

KQ_INLINE kq_factors kq_narrow_factors(const kq_codec *codec, const uint8_t *step, int group, int half, int row) {
    const kq_format *format = &codec->format;
    const uint32_t head = kq_load_small(step + kq_narrow_head_at(format, group, row), format->head_bytes);
    return kq_decode_head(codec, head, kq_block_term(format, group, half));
}

/* The heads of a slab's rows 2g and 2g + 1 lie together. */
typedef kq_quad kq_slab_heads;

KQ_INLINE kq_slab_heads kq_load_slab_heads(const kq_format *format, const uint8_t *step, int slab, int g) {
    const int bytes = kq_narrow_head_at(format, 0, 2) - kq_narrow_head_at(format, 0, 0);
    const uint8_t *first = step + kq_narrow_head_at(format, 2 * slab, 2 * g);
    if (bytes == 16) return *(const kq_quad *)first;
    kq_pair pair = {{*(const uint32_t *)first, 0}};
    if (bytes == 8) pair = *(const kq_pair *)first;
    const kq_slab_heads heads = {{pair.word[0], pair.word[1]}};
    return heads;
}

/* kq_narrow_factors for constant arguments. `row` is 0 or 1. */
KQ_INLINE kq_factors kq_slab_factors(const kq_codec *codec, const kq_slab_heads *heads, int group, int half, int row) {
    const kq_format *format = &codec->format;
    const int at = kq_narrow_head_at(format, group % 2, row) - kq_narrow_head_at(format, 0, 0);
    return kq_decode_head(codec, heads->word[at / 4] >> at % 4 * 8, kq_block_term(format, group, half));
}

/* ---- Float chunks ---- */

KQ_INLINE int kq_element_bytes(kq_element element) { return element == KQ_F32 ? 4 : 2; }
/* A piece is 16 bytes of a row. */
KQ_INLINE int kq_piece_columns(kq_element element) { return 16 / kq_element_bytes(element); }
KQ_INLINE int kq_piece_at(int piece, int row) { return (piece * KQ_TILE_ROWS + row % 2 * 8 + row / 2) * 16; }

KQ_INLINE float kq_piece_element(const kq_quad *piece, kq_element element, int index) {
    if (element == KQ_F32) return kq_float_of(piece->word[index % 4]);
    const uint32_t word = piece->word[index / 2];
    if (element == KQ_F16) return kq_from_f16(word >> index % 2 * 16);
    return kq_float_of(index % 2 ? word & 0xffff0000u : word << 16);
}
