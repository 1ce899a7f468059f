/* One step of a tile times a few groups of eight tokens, with the weights and the records in shared memory. A quad of
 * terms is as a tensor core's result. */
#pragma once

#include "backend/gpu/hopper_args.h"
#include "backend/gpu/kernels/hopper.h"
#include "backend/gpu/kernels/wide_step.h"

KQ_INLINE const uint8_t *kq_staged_byte(const uint8_t *records, int group, int row, int line, int byte) {
    return records + (group * KQ_GROUP_RECORD_BYTES + kq_record_byte_at(true, row, line, byte));
}

/* A lookup takes eight entries, so sixteen levels take two. Each gives 0 or -1 for the other's nibbles, which the
 * other's entries make up for. A tensor core adds the two for less than it would take to choose between them. */
KQ_INLINE uint32_t kq_level_addend(const kq_codec *codec, uint32_t nibbles, int high, int addend) {
    uint32_t table[2];
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        table[i] = kq_signed_codes(&codec->format, codec->levels.word[2 * addend + i]) +
                   (kq_signed_codes(&codec->format, codec->levels.word[2 - 2 * addend + i]) >> 7 & KQ_EACH_BYTE(1));
    return kq_select_by_nibbles(table, addend ? nibbles ^ 0x88888888 : nibbles, high);
}

/* Levels times scales would take two planes of bytes, at twice the cost of looking them up. But each word of such a
 * format decodes alone, so the four lanes of a row can share one group, whose scale then waits until after the product.
 */
KQ_INLINE void kq_levels_step(const kq_codec *codec, const uint8_t *chunk, const uint8_t *records, int groups,
                              kq_float_quad *terms) {
    const int lane = kq_lane_id(), g = lane / 4, t = lane % 4;
    kq_decoded own[2][2];
    const kq_codebook none = {NULL, 0};
    KQ_UNROLL
    for (int half = 0; half < 2; half++) kq_decode_wide(codec, chunk, none, lane, half, own[half]);
    int dots[KQ_MAX_TOKEN_GROUPS][4] = {{0}};
    KQ_UNROLL
    for (int owner = 0; owner < 4; owner++) {
        /* Weights lie as records do. Their words come as [half][row], and the codes as [half][part]. */
        const int at = kq_record_byte_at(true, lane % 8, lane / 8, 0) ^ 16 * owner;
        const kq_quad words = kq_load_across(chunk + at);
        kq_quad codes[KQ_MAX_TOKEN_GROUPS];
        KQ_UNROLL
        for (int group = 0; group < groups; group++)
            codes[group] = kq_load_across(records + (group * KQ_GROUP_RECORD_BYTES + at));
        KQ_UNROLL
        for (size_t half = 0; half < 2; half++) {
            uint32_t a[2][4];
            KQ_UNROLL
            for (int i = 0; i < 8; i++)
                a[i / 4][i % 4] = kq_level_addend(codec, words.word[2 * half + i % 2], i / 2 % 2, i / 4);
            const int scale[2] = {kq_shuffle_in_quad(own[half][0].scale[0], owner),
                                  kq_shuffle_in_quad(own[half][1].scale[0], owner)};
            KQ_UNROLL
            for (int group = 0; group < groups; group++) {
                int unscaled[4] = {0, 0, 0, 0};
                kq_mma(unscaled, a[0], true, codes[group].word + 2 * half, true);
                kq_mma(unscaled, a[1], true, codes[group].word + 2 * half, true);
                KQ_UNROLL
                for (int i = 0; i < 4; i++) dots[group][i] += unscaled[i] * scale[i / 2];
            }
        }
    }
    const kq_factors factors[2] = {kq_wide_factors(codec, chunk, 2 * g), kq_wide_factors(codec, chunk, 2 * g + 1)};
    KQ_UNROLL
    for (int i = 0; i < 4 * groups; i++) {
        const float d = *(const float *)kq_staged_byte(records, i / 4, 2 * t + i % 2, 4, KQ_RECORD_WIDE_D % 64);
        const int dot = dots[i / 4][i % 4];
        terms[i / 4].value[i % 4] = kq_term(factors[i / 2 % 2].d, d, (float)dot);
    }
}

/* With few tokens a tensor core takes the codes' offset off for less than it would take to make them signed. */
KQ_INLINE int kq_narrow_addends(const kq_codec *codec, int groups) {
    return 1 + (kq_looks_up(codec) || (codec->format.offset && codec->format.max_code < 128 && groups <= 2));
}

/* One or two signed operands for each group of the slab, whose sum is its codes less their offset. */
KQ_INLINE void kq_decode_addends(const kq_codec *codec, const uint8_t *step, int slab, int groups,
                                 uint32_t codes[2][8]) {
    const kq_format *format = &codec->format;
    if (kq_narrow_addends(codec, groups) == 1) {
        kq_decode_narrow(codec, step, kq_lane_id(), slab, codes[0]);
    } else if (kq_looks_up(codec)) {
        uint32_t words[12];
        kq_load_words(step + kq_narrow_words_at(format, slab), kq_lane_id(), 4, words);
        KQ_UNROLL
        for (int i = 0; i < 16; i++) codes[i / 8][i % 8] = kq_level_addend(codec, words[i % 4], i / 4 % 2, i / 8);
    } else {
        const kq_decoded decoded = kq_narrow_codes(codec, step, kq_lane_id(), slab);
        KQ_UNROLL
        for (int i = 0; i < 8; i++) codes[0][i] = decoded.code[i], codes[1][i] = KQ_EACH_BYTE(-format->offset & 255);
    }
}

/* A sum that starts from the rounder's bits needs no conversion, whose unit the decoders keep busy. */
KQ_INLINE kq_float_quad kq_narrow_dots(const kq_codec *codec, const uint32_t codes[2][8], int addends, int within,
                                       int part, const uint32_t b[2]) {
    const int start = (int)kq_bits_of(KQ_ROUNDER);
    int sums[4] = {start, start, start, start};
    KQ_UNROLL
    for (int addend = 0; addend < addends; addend++) {
        uint32_t a[4];
        kq_narrow_operand(&codec->format, within ? codes[addend] + 4 : codes[addend], part, a);
        kq_mma(sums, a, true, b, true);
    }
    kq_float_quad dots;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) dots.value[i] = kq_float_of((uint32_t)sums[i]) - KQ_ROUNDER;
    return dots;
}

KQ_INLINE void kq_narrow_slab_terms(const kq_codec *codec, const uint8_t *step, const uint8_t *records, int slab,
                                    int groups, kq_float_quad *terms) {
    const kq_format *format = &codec->format;
    const int g = kq_lane_id() / 4, t = kq_lane_id() % 4, parts = kq_group_terms(format);
    const bool holds = kq_holds_terms(format, groups);
    uint32_t codes[2][8];
    kq_decode_addends(codec, step, slab, groups, codes);
    const kq_slab_heads heads = kq_load_slab_heads(format, step, slab, g);
    KQ_UNROLL
    for (int group = 0; group < groups; group++) {
        const kq_quad b = *(const kq_quad *)kq_staged_byte(records, group, g, slab, 16 * t);
        kq_float_quad d[2], sums[2]; /* of two slabs */
        KQ_UNROLL
        for (int i = 0; i < 2; i++) {
            d[i] = *(const kq_float_quad *)kq_staged_byte(records, group, 2 * t + i, 4, slab / 2 * 16);
            sums[i] = *(const kq_float_quad *)kq_staged_byte(records, group, 2 * t + i, 4,
                                                             KQ_RECORD_NARROW_SUM % 64 + slab / 2 * 16);
        }
        KQ_UNROLL
        for (int index = 0; index < 2 * parts; index++) {
            const int within = index / parts, part = index % parts, own = 2 * slab + within;
            const kq_float_quad dots = kq_narrow_dots(codec, codes, kq_narrow_addends(codec, groups), within, part,
                                                      within ? b.word + 2 : b.word);
            kq_float_quad *result = &terms[holds ? (own * parts + part) * groups + group : group];
            KQ_UNROLL
            for (int i = 0; i < 4; i++) {
                const kq_factors factors = kq_slab_factors(codec, &heads, own, part, i / 2);
                const float column_d = d[i % 2].value[own % 4];
                const float term = format->has_min ? kq_narrow_term_with_min(factors.d, factors.dmin, column_d,
                                                                             dots.value[i], sums[i % 2].value[own % 4])
                                                   : kq_term(factors.d, column_d, dots.value[i]);
                result->value[i] = holds ? term : result->value[i] + term;
            }
        }
    }
}

/* Where kq_holds_terms, it gives them as [term][group]. Elsewhere `terms` has each group's sums, and it adds to those.
 */
KQ_INLINE void kq_relay_step(const kq_codec *codec, const uint8_t *weights, kq_codebook codebooks,
                             const uint8_t *records, int groups, kq_float_quad *terms) {
    if (codec->format.family == KQ_FAMILY_NARROW) {
        KQ_UNROLL
        for (int slab = 0; slab < KQ_STEP_SLABS; slab++)
            kq_narrow_slab_terms(codec, weights, records, slab, groups, terms);
    } else if (kq_looks_up(codec)) {
        kq_levels_step(codec, weights, records, groups, terms);
    } else {
        const uint8_t *each[KQ_MAX_TOKEN_GROUPS];
        KQ_UNROLL
        for (int group = 0; group < groups; group++) each[group] = kq_staged_byte(records, group, 0, 0, 0);
        kq_wide_step(codec, weights, codebooks, each, true, groups, terms);
    }
}
