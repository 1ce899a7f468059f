/* One step of a tile times one activation row, with byte dots. The terms go to shared memory as [term][16 rows]. */
#pragma once

#include "backend/gpu/kernels/tile.h"
#include "format/activation.h"

/* Lanes that differ in `mask` each have two sums. The lower gets the total of the first, the higher of the second. */
KQ_INLINE int kq_fold_pair(int first, int second, int mask) {
    const bool higher = kq_lane_id() & mask;
    return (higher ? second : first) + kq_swap_int(higher ? first : second, mask);
}

KQ_INLINE void kq_wide_vector_step(const kq_codec *codec, const uint8_t *chunk, kq_codebook codebooks,
                                   const uint8_t *record, float *terms) {
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), t = lane % 4;
    const kq_pair sums = ((const kq_pair *)(record + KQ_RECORD_SUMS))[t];
    const uint32_t levels[2] = {codec->levels.word[0] + kq_hidden_zero(), codec->levels.word[1]};
    int dots[2] = {0, 0}, mins[2] = {0, 0};
    KQ_UNROLL
    for (int half = 0; half < 2; half++) {
        kq_decoded decoded[2];
        kq_decode_wide(codec, chunk, codebooks, lane, half, decoded);
        const kq_quad codes[2] = {((const kq_quad *)record)[8 * half + t], ((const kq_quad *)record)[8 * half + 4 + t]};
        const int low_sum = (int16_t)sums.word[half], high_sum = (int32_t)sums.word[half] >> 16;
        KQ_UNROLL
        for (int first = 0; first < 8; first += 4) {
            const int words = format->scale_span / 4;
            if (first % words) continue;
            const int sum = words == 8 ? low_sum + high_sum : first ? high_sum : low_sum;
            KQ_UNROLL
            for (int row = 0; row < 2; row++) {
                int dot = -format->offset * sum;
                KQ_UNROLL
                for (int i = 0; i < 8; i++) {
                    if (i < first || i >= first + words) continue;
                    const uint32_t code = kq_interleaves(codec)
                                              ? kq_select_interleaved(levels, decoded[row].nibbles[i / 2], i % 2)
                                              : decoded[row].code[i];
                    dot = kq_dot(code, false, kq_matching_codes(codec, codes[i / 4].word + (i & 2), i % 2), dot);
                }
                dots[row] += dot * decoded[row].scale[first / 4];
                mins[row] += sum * (int)decoded[row].min[first / 4];
            }
        }
    }
    /* Lanes 0 and 1 of a quad end with the rows' dots, and lanes 2 and 3 with their mins. */
    const int row = lane / 4 * 2 + t % 2, dot = kq_fold_pair(dots[0], dots[1], 1);
    const kq_factors factors = kq_wide_factors(codec, chunk, row);
    const float d = *(const float *)(record + KQ_RECORD_WIDE_D);
    float term;
    if (format->has_min) {
        const int total = kq_fold_pair(dot, kq_fold_pair(mins[0], mins[1], 1), 2);
        term = kq_term(t < 2 ? factors.d : factors.dmin, d, (float)total);
        term -= kq_swap_float(term, 2);
    } else {
        term = kq_term(factors.d, d, (float)(dot + kq_swap_int(dot, 2)));
    }
    if (t < 2) terms[row] = term;
}

KQ_INLINE float kq_narrow_term(const kq_codec *codec, const uint8_t *step, const uint8_t *record, int group, int part,
                               int row, int dot) {
    const kq_factors factors = kq_narrow_factors(codec, step, group, part, row);
    const float d = ((const float *)(record + KQ_RECORD_NARROW_D))[group];
    if (!codec->format.has_min) return kq_term(factors.d, d, (float)dot);
    return kq_narrow_term_with_min(factors.d, factors.dmin, d, (float)dot,
                                   ((const float *)(record + KQ_RECORD_NARROW_SUM))[group]);
}

KQ_INLINE void kq_narrow_vector_step(const kq_codec *codec, const uint8_t *step, int slabs, const uint8_t *record,
                                     float *terms) {
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), t = lane % 4, row = lane / 4 * 2 + t % 2, parts = kq_group_terms(format);
    KQ_UNROLL
    for (int slab = 0; slab < KQ_STEP_SLABS; slab++) {
        if (slab >= slabs) break;
        uint32_t code[8];
        kq_decode_narrow(codec, step, lane, slab, code);
        const kq_quad codes = ((const kq_quad *)record)[4 * slab + t];
        const int group = 2 * slab + t / 2;
        KQ_UNROLL
        for (int part = 0; part < 2; part++) {
            if (part >= parts) break;
            int dots[4] = {0, 0, 0, 0}; /* [group][row] */
            KQ_UNROLL
            for (int i = 0; i < 8; i++)
                if (parts == 1 || i / 2 % 2 == part)
                    dots[i / 4 * 2 + i % 2] = kq_dot(code[i], true, codes.word[i / 2], dots[i / 4 * 2 + i % 2]);
            const int dot = kq_fold_pair(kq_fold_pair(dots[0], dots[1], 1), kq_fold_pair(dots[2], dots[3], 1), 2);
            terms[(group * parts + part) * KQ_TILE_ROWS + row] =
                kq_narrow_term(codec, step, record, group, part, row, dot);
        }
    }
}

/* The same on tensor cores, which spare the shuffles: each of eight terms takes its own column of the product, and is
 * zero in the others. Lane 4g + t ends with terms 2t and 2t + 1. */
KQ_INLINE void kq_narrow_column_step(const kq_codec *codec, const uint8_t *step, int slabs, const uint8_t *record,
                                     float *terms) {
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), g = lane / 4, t = lane % 4, parts = kq_group_terms(format), groups = 8 / parts;
    KQ_UNROLL
    for (int eight = 0; eight < 2; eight++) {
        if (eight >= parts) break;
        const int own = eight * groups + g / parts;
        kq_pair x = ((const kq_pair *)record)[own / 2 * 8 + 2 * t + own % 2];
        if (parts == 2) x.word[0] = g % 2 ? 0 : x.word[0], x.word[1] = g % 2 ? x.word[1] : 0;
        const uint32_t less = KQ_EACH_BYTE(-format->offset & 255), offsets[4] = {less, less, less, less};
        int dots[4] = {0, 0, 0, 0};
        if (format->offset) kq_mma(dots, offsets, true, x.word, true);
        kq_decoded decoded;
        KQ_UNROLL
        for (int i = 0; i < 8; i++) {
            if (i >= groups) break;
            if (i % 2 == 0) decoded = kq_narrow_codes(codec, step, lane, (eight * groups + i) / 2);
            const uint32_t b[2] = {g / parts == i ? x.word[0] : 0, g / parts == i ? x.word[1] : 0};
            kq_mma(dots, i % 2 ? decoded.code + 4 : decoded.code, false, b, true);
        }
        KQ_UNROLL
        for (int i = 0; i < 2; i++) {
            const int term = 8 * eight + 2 * t + i, group = eight * groups + (parts == 2 ? t : 2 * t + i),
                      part = parts == 2 ? i : 0;
            const kq_float_pair pair = {{kq_narrow_term(codec, step, record, group, part, 2 * g, dots[i]),
                                         kq_narrow_term(codec, step, record, group, part, 2 * g + 1, dots[2 + i])}};
            if (group < 2 * slabs) ((kq_float_pair *)terms)[term * KQ_TILE_ROWS / 2 + g] = pair;
        }
    }
}

/* Weights that are `staged` lie in a slot, which is whole even if their step is not. That is on Hopper alone. */
KQ_INLINE void kq_vector_step(const kq_codec *codec, bool staged, const uint8_t *weights, kq_codebook codebooks,
                              int slabs, const uint8_t *record, float *terms) {
    if (codec->format.family == KQ_FAMILY_WIDE) kq_wide_vector_step(codec, weights, codebooks, record, terms);
    else if (staged) kq_narrow_column_step(codec, weights, slabs, record, terms);
    else kq_narrow_vector_step(codec, weights, slabs, record, terms);
}

/* Adds a row's terms from `first` on, which is below `end`. A sum is never -0, so adding zero changes nothing. */
KQ_INLINE float kq_add_terms(const float *terms, int first, int end, float sum) {
    enum { AT_ONCE = 8 };
    KQ_NO_UNROLL
    do {
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) sum += first + i < end ? terms[(size_t)(first + i) * KQ_TILE_ROWS] : 0;
    } while ((first += AT_ONCE) < end);
    return sum;
}

/* Each eight lanes take a slab, so that they read whole cache lines. The weights are in global memory. */
KQ_INLINE void kq_float_vector_step(kq_element element, const uint8_t *tile, int slabs, const uint8_t *record,
                                    float *terms) {
    enum { AT_ONCE = 4 };
    const int slab = kq_lane_id() / 8, row = kq_lane_id() % 8 * 2, columns = kq_piece_columns(element);
    if (slab >= slabs) return;
    const kq_float_quad *x = (const kq_float_quad *)record + slab * KQ_SLAB / 4;
    tile += kq_piece_at(slab * KQ_SLAB / columns, row);
    kq_float_pair sums = {{0, 0}};
    KQ_NO_UNROLL
    for (int first = 0; first < KQ_SLAB / columns; first += AT_ONCE) {
        kq_quad pieces[AT_ONCE][2];
        KQ_UNROLL
        for (int i = 0; i < 2 * AT_ONCE; i++)
            pieces[i / 2][i % 2] = kq_load_once(tile + kq_piece_at(first + i / 2, i % 2));
        KQ_UNROLL
        for (int quad = 0; quad < 2 * AT_ONCE; quad++) {
            if (4 * quad >= AT_ONCE * columns) break;
            const kq_float_quad four = *x++;
            KQ_UNROLL
            for (int i = 0; i < 8; i++) {
                const int column = 4 * quad + i / 2;
                const float weight = kq_piece_element(&pieces[column / columns][i % 2], element, column % columns);
                sums.value[i % 2] = kq_fma(weight, four.value[i / 2], sums.value[i % 2]);
            }
        }
    }
    *(kq_float_pair *)(terms + (slab * KQ_TILE_ROWS + row)) = sums;
}
