/* One step of a tile times up to KQ_GROUPS groups of eight activation rows, on tensor cores. */
#pragma once

#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/wide_step.h"

typedef struct {
    uint32_t first[KQ_GROUPS]; /* for each group, the first record of row g */
    int step, slabs;
    /* Terms are stored, [term][group][lane], if there is a place for them, and otherwise added to the sums. */
    kq_float_quad *terms;
    float sums[KQ_GROUPS][4];
} kq_batch_work;

KQ_INLINE void kq_batch_take_job(kq_batch_work *work, const kq_matmul_args *args, kq_gpu_job job) {
    KQ_UNROLL
    for (int group = 0; group < KQ_GROUPS; group++)
        work->first[group] =
            (uint32_t)kq_input_row(&args->routing, job, group * KQ_TOKEN_GROUP + kq_lane_id() / 4) * args->input.steps;
}

KQ_INLINE const uint8_t *kq_record_of(const uint8_t *records, const kq_batch_work *work, kq_family family,
                                      uint32_t first) {
    return records + (size_t)(first + work->step) * kq_record_bytes(family);
}

KQ_INLINE void kq_emit(kq_batch_work *work, bool store, int term, int group, kq_float_quad terms) {
    if (store) work->terms[(term * KQ_GROUPS + group) * KQ_WARP + kq_lane_id()] = terms;
    KQ_UNROLL
    for (int i = 0; i < 4; i++)
        if (!store) work->sums[group][i] += terms.value[i];
}

KQ_INLINE void kq_narrow_batch_step(const kq_codec *codec, const uint8_t *step, const kq_matmul_args *args,
                                    kq_batch_work *work, bool store) {
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), t = lane % 4, parts = kq_group_terms(format);
    kq_quad next[KQ_GROUPS];
    kq_float_pair d[KQ_GROUPS], sums[KQ_GROUPS]; /* lane t has those of slab t */
    KQ_UNROLL
    for (int group = 0; group < KQ_GROUPS; group++) {
        const uint8_t *record =
            kq_record_of(args->records[KQ_FAMILY_NARROW], work, KQ_FAMILY_NARROW, work->first[group]);
        next[group] = ((const kq_quad *)record)[t];
        d[group] = ((const kq_float_pair *)(record + KQ_RECORD_NARROW_D))[t];
        if (format->has_min) sums[group] = ((const kq_float_pair *)(record + KQ_RECORD_NARROW_SUM))[t];
    }
    KQ_NO_UNROLL
    for (int slab = 0; slab < work->slabs; slab++) {
        kq_quad codes[KQ_GROUPS];
        KQ_UNROLL
        for (int group = 0; group < KQ_GROUPS; group++) {
            codes[group] = next[group];
            next[group] = ((const kq_quad *)kq_record_of(args->records[KQ_FAMILY_NARROW], work, KQ_FAMILY_NARROW,
                                                         work->first[group]))[4 * slab + 4 + t];
        }
        uint32_t code[8];
        kq_decode_narrow(codec, step, lane, slab, code);
        KQ_UNROLL
        for (int term = 0; term < 4; term++) {
            if (term >= 2 * parts) break;
            const int within = term / parts, part = term % parts;
            uint32_t a[4];
            kq_narrow_operand(format, within ? code + 4 : code, part, a);
            const kq_factors factors[2] = {kq_narrow_factors(codec, step, 2 * slab + within, part, lane / 4 * 2),
                                           kq_narrow_factors(codec, step, 2 * slab + within, part, lane / 4 * 2 + 1)};
            KQ_UNROLL
            for (int group = 0; group < KQ_GROUPS; group++) {
                int dots[4] = {0, 0, 0, 0};
                kq_mma(dots, a, true, &codes[group].word[within ? 2 : 0], true);
                kq_float_quad terms;
                KQ_UNROLL
                for (int column = 0; column < 2; column++) {
                    const int holder = 8 * t + 4 * column + slab;
                    const float column_d = kq_shuffle_float(d[group].value[within], holder);
                    const float sum = format->has_min ? kq_shuffle_float(sums[group].value[within], holder) : 0;
                    KQ_UNROLL
                    for (int row = 0; row < 2; row++) {
                        const float dot = (float)dots[2 * row + column];
                        terms.value[2 * row + column] =
                            format->has_min
                                ? kq_narrow_term_with_min(factors[row].d, factors[row].dmin, column_d, dot, sum)
                                : kq_term(factors[row].d, column_d, dot);
                    }
                }
                kq_emit(work, store, 2 * slab * parts + term, group, terms);
            }
        }
    }
}

/* Floats have no exact tensor core. Here lane 8t + g does the work of its lane 4g + t, so that each eight lanes read
 * one cache line. The weights are in global memory. */
KQ_INLINE void kq_float_batch_step(kq_element element, const uint8_t *tile, const kq_matmul_args *args,
                                   kq_batch_work *work, bool store) {
    const int lane = kq_lane_id(), columns = kq_piece_columns(element), pieces = KQ_SLAB / columns;
    const kq_float_quad *x[KQ_GROUPS][2];
    KQ_UNROLL
    for (int i = 0; i < 2 * KQ_GROUPS; i++)
        x[i / 2][i % 2] =
            (const kq_float_quad *)kq_record_of(args->records[KQ_FAMILY_FLOAT], work, KQ_FAMILY_FLOAT,
                                                kq_shuffle(work->first[i / 2], (lane / 8 * 2 + i % 2) * 4));
    tile += kq_piece_at(0, lane % 8 * 2);
    KQ_NO_UNROLL
    for (int slab = 0; slab < work->slabs; slab++) {
        kq_float_quad terms[KQ_GROUPS] = {{{0}}};
#ifdef __GFX12__ /* four would spill */
        KQ_UNROLL_BY(2)
#else
        KQ_UNROLL_BY(4)
#endif
        for (int piece = slab * pieces; piece < (slab + 1) * pieces; piece++) {
            const kq_quad weights[2] = {*(const kq_quad *)(tile + kq_piece_at(piece, 0)),
                                        *(const kq_quad *)(tile + kq_piece_at(piece, 1))};
            KQ_UNROLL
            for (int at = 0; at < 4 * KQ_GROUPS; at++) {
                const int quad = at / (2 * KQ_GROUPS), group = at / 2 % KQ_GROUPS, column = at % 2;
                if (4 * quad >= columns) break;
                const kq_float_quad four = x[group][column][piece * (columns / 4) + quad];
                KQ_UNROLL
                for (int i = 0; i < 8; i++) {
                    float *sum = &terms[group].value[i % 2 * 2 + column];
                    *sum =
                        kq_fma(kq_piece_element(&weights[i % 2], element, 4 * quad + i / 2), four.value[i / 2], *sum);
                }
            }
        }
        KQ_UNROLL
        for (int i = 0; i < 4 * KQ_GROUPS; i++)
            terms[i / 4].value[i % 4] = kq_shuffle_float(terms[i / 4].value[i % 4], lane % 4 * 8 + lane / 4);
        KQ_UNROLL
        for (int group = 0; group < KQ_GROUPS; group++) kq_emit(work, store, slab, group, terms[group]);
    }
}

KQ_INLINE void kq_quantized_batch_step(const kq_codec *codec, const uint8_t *staged, kq_codebook codebooks,
                                       const kq_matmul_args *args, kq_batch_work *work, bool store) {
    if (codec->format.family == KQ_FAMILY_NARROW) {
        kq_narrow_batch_step(codec, staged, args, work, store);
        return;
    }
    const uint8_t *records[KQ_GROUPS];
    kq_float_quad terms[KQ_GROUPS];
    KQ_UNROLL
    for (int group = 0; group < KQ_GROUPS; group++)
        records[group] = kq_record_of(args->records[KQ_FAMILY_WIDE], work, KQ_FAMILY_WIDE, work->first[group]);
    kq_wide_step(codec, staged, codebooks, records, false, KQ_GROUPS, terms);
    KQ_UNROLL
    for (int group = 0; group < KQ_GROUPS; group++) kq_emit(work, store, 0, group, terms[group]);
}
