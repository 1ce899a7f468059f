/* What a format file defines, and the kernels are instantiated with.
 *
 * At load, `split` rearranges a file block into a head (its float factors) and groups of 32 weights. A group is
 * `words` words and `aux_bits` further bits; nothing is added, so the parts add up to the block's size. Every group
 * then decodes alike, wherever it stood in the block, and a back end may store the parts in any order it likes. */
#pragma once

#include "base/lane.h"
#include "format/format.h"

typedef struct {
    uint32_t word[8], aux;
} kq_split;

/* A split group in each lane. Bits of `aux` above aux_bits may hold anything. */
typedef struct {
    kq_lane word[8], aux;
} kq_packed;

/* Byte j of code[i] is weight 4i + j, unsigned. Only wide formats set scales, and only those with has_min set mins.
 * Element 1 is for the second 16 weights, and is set only if scale_span is 16. */
typedef struct {
    kq_lane code[8];
    kq_signed_lane scale[2];
    kq_lane min[2];
    kq_lane nibbles[4]; /* if kq_has_few_levels: each is the argument of the kq_lane_lookup that gives two code words */
} kq_decoded;

/* A format's codebook. Its entries are `stride` bytes apart, so that a GPU can keep a copy in each bank. A lane's copy
 * is `start` bytes on. */
typedef struct {
    const uint32_t *entries;
    uint32_t stride, start;
} kq_codebook;

/* Within a block laid out as kq_codebooks is. */
KQ_INLINE kq_codebook kq_codebook_in(const void *all, const kq_format *format) {
    const kq_codebook own = {(const uint32_t *)all + format->codebook_first, sizeof(uint32_t)};
    return own;
}

typedef enum {
    KQ_HEAD_F16,           /* d */
    KQ_HEAD_F16_MIN,       /* d, dmin */
    KQ_HEAD_F16_BIAS,      /* d, -dmin */
    KQ_HEAD_F16_SCATTERED, /* d, in the top nibbles of four 16-bit fields */
    KQ_HEAD_E8M0,          /* a power of two */
    KQ_HEAD_UE4M3,         /* four 8-bit floats, one for each term */
} kq_head_kind;

/* Pass one of these as a constant to an inlined skeleton, and the compiler specializes the skeleton. The format in it
 * is a copy: tables of kernels hold kq_format_find's. */
typedef struct {
    kq_format format;
    kq_head_kind head_kind;
    int head_at;      /* in the file block */
    int unit_shift;   /* d is the stored factor over 2^unit_shift, which lets scales and codes be integers */
    kq_levels levels; /* if the codes are looked up: sixteen for kq_lookup_codes of the words, or eight */
    void (*split)(const uint8_t *block, size_t group, kq_split *out);
    void (*decode)(const kq_packed *in, kq_codebook codebook, kq_decoded *out);
} kq_codec;

KQ_INLINE bool kq_looks_up(const kq_codec *codec) { return codec->levels.word[2]; }
KQ_INLINE bool kq_has_few_levels(const kq_codec *codec) { return codec->levels.word[0] && !kq_looks_up(codec); }

typedef struct {
    kq_float_lane d, dmin;
} kq_factors;

KQ_INLINE uint32_t kq_load16(const uint8_t *bytes) { return bytes[0] | (uint32_t)bytes[1] << 8; }

KQ_INLINE uint32_t kq_load32(const uint8_t *bytes) {
#ifdef __CUDACC__
    return kq_load16(bytes) | kq_load16(bytes + 2) << 16;
#else
    uint32_t word;
    __builtin_memcpy(&word, bytes, sizeof word);
    return word;
#endif
}

/* The head_bytes of a file block's head. */
KQ_INLINE uint32_t kq_split_head(const kq_codec *codec, const uint8_t *block) {
    const uint8_t *head = block + codec->head_at;
    if (codec->head_kind == KQ_HEAD_F16_SCATTERED)
        return head[1] >> 4 | (head[3] & 0xf0) | (head[5] & 0xf0) << 4 | (head[7] & 0xf0) << 8;
    return codec->format.head_bytes == 4 ? kq_load32(head) : codec->format.head_bytes == 2 ? kq_load16(head) : head[0];
}

/* The factors of term `term` of a block. Bits of `head` above head_bytes may hold anything. */
KQ_INLINE kq_factors kq_decode_head(const kq_codec *codec, kq_lane head, int term) {
    kq_factors factors = {kq_float_lane_of(0), kq_float_lane_of(0)};
    if (codec->head_kind == KQ_HEAD_E8M0) {
        /* 2^(e - 128). The second is right for the two that are subnormal, and too small for the others. */
        const kq_lane exponent = head & 255;
        factors.d = kq_max(kq_lane_float((exponent - 1) << 23), kq_lane_float((exponent + 1) << 21));
    } else if (codec->head_kind == KQ_HEAD_UE4M3) {
        /* The seven bits are an f16's, but for the exponent's bias. ggml reads the NaN code, 127, as zero. */
        const kq_lane code = head >> 8 * term & 255, is_number = ((code ^ 127) + 255) >> 8;
        factors.d = kq_lane_from_f16((code & 127) << 7 & -is_number) * 128.0f;
    } else {
        factors.d = kq_lane_from_f16(head);
        if (codec->unit_shift) factors.d *= 1.0f / (float)(1 << codec->unit_shift);
        if (codec->head_kind == KQ_HEAD_F16_MIN) factors.dmin = kq_lane_from_f16(head >> 16);
        if (codec->head_kind == KQ_HEAD_F16_BIAS) factors.dmin = -kq_lane_from_f16(head >> 16);
    }
    return factors;
}
