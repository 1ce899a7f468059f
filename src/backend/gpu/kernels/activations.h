/* Normalizing and quantizing activations. A warp takes one step of a row, and each lane eight consecutive values. */
#pragma once

#include "backend/gpu/kernels/tile.h"
#include "backend/gpu/matmul_args.h"
#include "base/exact.h"
#include "format/activation.h"

typedef struct {
    float value[8];
} kq_eight;

/* Columns past the end are zero. A plain row is aligned f32, in whole eights. */
KQ_INLINE kq_eight kq_load_eight(const void *row, bool plain, int element, int columns, int step) {
    const int first = step * KQ_STEP + 8 * kq_lane_id(), bytes = plain ? 4 : kq_element_bytes((kq_element)element);
    const uint8_t *address = (const uint8_t *)row + (unsigned)(first * bytes);
    kq_eight x = {{0}};
    if (plain && first >= columns) return x;
    if (plain) {
        const kq_float_quad low = ((const kq_float_quad *)address)[0], high = ((const kq_float_quad *)address)[1];
        KQ_UNROLL
        for (int i = 0; i < 4; i++) x.value[i] = low.value[i], x.value[4 + i] = high.value[i];
        return x;
    }
    KQ_UNROLL
    for (int i = 0; i < 8; i++) {
        const kq_quad bits = {{first + i < columns ? kq_load_small(address + (size_t)i * bytes, bytes) : 0}};
        x.value[i] = kq_piece_element(&bits, (kq_element)element, 0);
    }
    return x;
}

/* The RMS factor of a row, from the sum of squares of each step. */
KQ_INLINE float kq_row_factor(const kq_gpu_input *input, const float *squares) {
    const int lane = kq_lane_id();
    float sum = kq_tree_sum(lane < input->steps ? squares[lane] : 0, KQ_WARP);
    if (input->steps > KQ_WARP) {
        float mine = lane ? 0 : sum;
        KQ_NO_UNROLL
        for (int first = KQ_WARP; first < input->steps; first += KQ_WARP) {
            sum = kq_tree_sum(first + lane < input->steps ? squares[first + lane] : 0, KQ_WARP);
            if (lane == first / KQ_WARP) mine = sum;
        }
        sum = kq_tree_sum(mine, KQ_WARP);
    }
    return kq_rms_factor(sum, input->columns, input->epsilon);
}

/* The lane's two words of codes, and what it shares with its neighbours. */
typedef struct {
    uint32_t codes[2];
    float d;
    float narrow_sum;
    int wide_sum; /* of 16 codes */
} kq_quantized;

/* Takes the low byte of each of eight words. Returns the codes' sum. */
KQ_INLINE int kq_gather_codes(const uint32_t code[8], float multiplier, uint32_t codes[2]) {
    KQ_UNROLL
    for (size_t i = 0; i < 2; i++) {
        const uint32_t *four = code + 4 * i;
        codes[i] = kq_permute(kq_permute(four[0], four[1], 0x40), kq_permute(four[2], four[3], 0x40), 0x5410);
        if (multiplier == 0) codes[i] = 0;
    }
    return kq_dot(codes[0], true, KQ_EACH_BYTE(1), kq_dot(codes[1], true, KQ_EACH_BYTE(1), 0));
}

/* The first value of the largest magnitude in the step. As signed integers, floats' bits have the highest positive one
 * on top, and as unsigned integers the lowest negative one. */
KQ_INLINE float kq_step_peak(const kq_eight *x) {
    int32_t highest = 0;
    uint32_t lowest = 0x80000000u;
    KQ_UNROLL
    for (int i = 0; i < 8; i++)
        highest = KQ_MAX(highest, (int32_t)kq_bits_of(x->value[i])), lowest = KQ_MAX(lowest, kq_bits_of(x->value[i]));
    const uint32_t positive = kq_warp_max((uint32_t)highest), negative = kq_warp_max(lowest);
    if (positive != (negative & 0x7fffffffu))
        return kq_float_of(positive > (negative & 0x7fffffffu) ? positive : negative);
    float first = 0;
    KQ_UNROLL
    for (int i = 7; i >= 0; i--) first = kq_magnitude_bits(x->value[i]) == positive ? x->value[i] : first;
    return kq_shuffle_float(first, kq_lowest_bit(kq_ballot(kq_magnitude_bits(first) == positive)));
}

KQ_INLINE kq_quantized kq_quantize_step(const kq_eight *x, kq_family family) {
    uint32_t largest = 0, code[8];
    kq_quantized out = {{0, 0}, 0, 0, 0};
    if (family == KQ_FAMILY_WIDE) {
        const kq_quantizer quantizer = kq_wide_quantizer(kq_step_peak(x));
        KQ_UNROLL
        for (int i = 0; i < 8; i++) code[i] = kq_bits_of(x->value[i] * quantizer.multiplier + KQ_ROUNDER);
        const int sum = kq_gather_codes(code, quantizer.multiplier, out.codes);
        out.wide_sum = sum + kq_swap_int(sum, 1);
        out.d = quantizer.d;
        return out;
    }
    KQ_UNROLL
    for (int i = 0; i < 8; i++) largest = KQ_MAX(largest, kq_magnitude_bits(x->value[i]));
    KQ_UNROLL
    for (int mask = 1; mask < 4; mask *= 2) {
        const uint32_t other = kq_swap(largest, mask);
        largest = KQ_MAX(largest, other);
    }
    const kq_quantizer quantizer = kq_narrow_quantizer(kq_float_of(largest));
    KQ_UNROLL
    for (int i = 0; i < 8; i++) code[i] = (uint32_t)(int)kq_nudge_outward(x->value[i] * quantizer.multiplier);
    int sum = kq_gather_codes(code, quantizer.multiplier, out.codes);
    sum += kq_swap_int(sum, 1);
    sum += kq_swap_int(sum, 2);
    out.d = kq_narrow_factor(quantizer.d);
    out.narrow_sum = kq_narrow_factor(quantizer.d * (float)sum);
    return out;
}

/* Of the 64 words of a step: which lane t of a quad multiplies this one, and which of its 16 it is. */
KQ_INLINE int kq_word_owner(kq_family family, int word) { return family == KQ_FAMILY_WIDE ? word / 16 : word % 4; }
KQ_INLINE int kq_word_turn(kq_family family, int word) { return family == KQ_FAMILY_WIDE ? word % 16 : word / 4; }

/* Wide sums are f16 for tensor cores, and int16 otherwise. */
KQ_INLINE void kq_store_record(uint8_t *record, const kq_quantized *step, kq_family family, bool f16_sums) {
    const int lane = kq_lane_id();
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const int turn = kq_word_turn(family, 2 * lane + i);
        ((uint32_t *)record)[turn / 4 * 16 + kq_word_owner(family, 2 * lane + i) * 4 + turn % 4] = step->codes[i];
    }
    if (family == KQ_FAMILY_WIDE) {
        const uint16_t sum = f16_sums ? kq_to_f16((float)step->wide_sum) : (uint16_t)step->wide_sum;
        if (lane % 2 == 0) ((uint16_t *)(record + KQ_RECORD_SUMS))[lane / 2] = sum;
        if (lane == 0) *(float *)(record + KQ_RECORD_WIDE_D) = step->d;
    } else if (lane % 4 == 0) {
        ((float *)(record + KQ_RECORD_NARROW_D))[lane / 4] = step->d;
        ((float *)(record + KQ_RECORD_NARROW_SUM))[lane / 4] = step->narrow_sum;
    }
}

/* Where a sheet's row has its float among those of a pair of bundles: a lane reads its four at once. */
KQ_INLINE int kq_pair_slot(int row) { return row % KQ_BUNDLE_ROWS / 2 * 4 + row / KQ_BUNDLE_ROWS % 2 * 2 + row % 2; }

/* Where 16 bytes of a row lie in a sheet: 0 to 15 are its codes, and 16 and 17 its sums. */
KQ_INLINE int kq_sheet_part_at(int row, int part) {
    const int within = row % KQ_BUNDLE_ROWS;
    return row / KQ_BUNDLE_ROWS * KQ_BUNDLE_BYTES + part / 2 * 256 + within * 32 + (part % 2 ^ within / 4) * 16;
}

/* Memory is slow to take half of its 32 bytes, so lanes trade words until one store has them all. */
KQ_INLINE void kq_store_in_sheet(uint8_t *sheet, int row, const kq_quantized *step, kq_family family) {
    const int lane = kq_lane_id(), pair = row / (2 * KQ_BUNDLE_ROWS), slot = kq_pair_slot(row);
    float *margin = (float *)(sheet + KQ_SHEET_MARGIN);
    const int odd = family == KQ_FAMILY_WIDE && lane / 8 % 2, first = 2 * (lane - 8 * odd) + odd;
    kq_pair codes = {{step->codes[0], step->codes[1]}};
    if (family == KQ_FAMILY_WIDE) {
        const uint32_t traded = kq_swap(odd ? codes.word[0] : codes.word[1], 8);
        codes.word[0] = odd ? traded : codes.word[0], codes.word[1] = odd ? codes.word[1] : traded;
    }
    ((kq_pair *)(sheet + kq_sheet_part_at(row, kq_word_turn(family, first))))[kq_word_owner(family, first) / 2] = codes;
    if (family == KQ_FAMILY_WIDE) {
        if (lane % 2 == 0)
            ((uint16_t *)(sheet + kq_sheet_part_at(row, 16 + lane / 4 % 2)))[lane / 8 * 2 + lane / 2 % 2] =
                kq_to_f16((float)step->wide_sum);
        if (lane == 0) margin[pair * 16 + slot] = step->d;
    } else if (lane % 4 == 0) {
        const int group = lane / 4;
        ((float *)(sheet + ((2 * pair + group / 4) * KQ_BUNDLE_BYTES + KQ_BUNDLE_CODES)))[group % 4 * 16 + slot] =
            step->d;
        margin[(pair * 8 + group) * 16 + slot] = step->narrow_sum;
    }
}

/* Where a block puts the rows it quantizes. With a constant set of forms, storing them has no branch. */
typedef struct {
    int wanted;
    uint8_t *records[KQ_FAMILIES], *sheets[KQ_FAMILIES];
    bool f16_sums;
    int place, place_count; /* lane i has the row's place i */
} kq_activation_forms;

KQ_INLINE void kq_store_forms(const kq_activation_forms *forms, int steps, int row, int step, const kq_eight *x) {
    const size_t record = (size_t)row * steps + step;
    const bool placed = forms->wanted & KQ_PLACED_FORM;
    KQ_UNROLL
    for (int index = KQ_FAMILY_WIDE; index <= KQ_FAMILY_NARROW; index++) {
        const kq_family family = (kq_family)index;
        if (!(forms->wanted & (KQ_RECORD_FORM(family) | KQ_SHEET_FORM(family)))) continue;
        const kq_quantized quantized = kq_quantize_step(x, family);
        if (forms->wanted & KQ_RECORD_FORM(family))
            kq_store_record(forms->records[family] + record * kq_record_bytes(family), &quantized, family,
                            forms->f16_sums);
        if (!(forms->wanted & KQ_SHEET_FORM(family))) continue;
        for (int copy = 0; copy < (placed ? forms->place_count : 1); copy++) {
            const unsigned place = placed ? kq_shuffle_int(forms->place, copy) : row;
            kq_store_in_sheet(forms->sheets[family] + ((size_t)(place / KQ_SHEET_ROWS) * steps + step) * KQ_SHEET_BYTES,
                              (int)(place % KQ_SHEET_ROWS), &quantized, family);
        }
    }
    if (!(forms->wanted & KQ_RECORD_FORM(KQ_FAMILY_FLOAT))) return;
    kq_float_quad *floats = (kq_float_quad *)forms->records[KQ_FAMILY_FLOAT] + record * (KQ_STEP / 4);
    KQ_UNROLL
    for (size_t i = 0; i < 2; i++) {
        const kq_float_quad quad = {{x->value[4 * i], x->value[4 * i + 1], x->value[4 * i + 2], x->value[4 * i + 3]}};
        floats[2 * (size_t)kq_lane_id() + i] = quad;
    }
}

typedef struct {
    const void *data;
    bool plain;
    int columns, steps;
} kq_row_work;

KQ_INLINE kq_row_work kq_row_work_of(const kq_gpu_input *input, int row, bool plain) {
    if (input->gather) row = kq_step_entry(input->gather, row)->output_token;
    const size_t start = row * input->stride * (plain ? 4 : kq_element_bytes((kq_element)input->element));
    const kq_row_work work = {(const uint8_t *)input->data + start, plain, input->columns, input->steps};
    return work;
}

/* A warp's first two steps. */
typedef struct {
    kq_eight step[2];
} kq_first_steps;

KQ_INLINE kq_eight kq_load_turn(const kq_gpu_input *input, const kq_row_work *work, int turn) {
    return kq_load_eight(work->data, work->plain, input->element, work->columns, kq_warp_id() + turn * kq_warps());
}

KQ_INLINE kq_eight kq_load_norm(const kq_gpu_input *input, bool plain, int turn) {
    const kq_eight none = {{0}};
    return input->norm ? kq_load_eight(input->norm, plain, KQ_F32, input->columns, kq_warp_id() + turn * kq_warps())
                       : none;
}

/* The norm's weights can be loaded before the input is ready. */
KQ_INLINE kq_first_steps kq_first_norm(const kq_gpu_input *input, bool plain) {
    const kq_first_steps norm = {{kq_load_norm(input, plain, 0), kq_load_norm(input, plain, 1)}};
    return norm;
}

KQ_INLINE void kq_store_squares(const kq_row_work *work, int turn, const kq_eight *x, float *squares) {
    const int step = kq_warp_id() + turn * kq_warps();
    const float sum = kq_sum_of_squares(x->value, 8);
    if (kq_lane_id() == 0 && step < work->steps) squares[step] = sum;
}

/* The whole block quantizes an input row into row `row` of the forms. `squares` is shared memory for a float a step.
 * Each warp keeps two steps' loads in flight. */
KQ_INLINE void kq_quantize_row(const kq_gpu_input *input, const kq_row_work *work, int row,
                               const kq_activation_forms *forms, float *squares, kq_first_steps norm) {
    const int warp = kq_uniform(kq_warp_id()), warps = kq_warps();
    kq_eight x[2] = {kq_load_turn(input, work, 0), kq_load_turn(input, work, 1)};
    float factor = 1;
    if (input->norm) {
        kq_store_squares(work, 0, &x[0], squares);
        kq_store_squares(work, 1, &x[1], squares);
        KQ_NO_UNROLL
        for (int turn = 2; turn * warps < work->steps; turn++) {
            const kq_eight later = kq_load_turn(input, work, turn);
            kq_store_squares(work, turn, &later, squares);
        }
        kq_sync_block();
        if (warp >= work->steps) return;
        factor = kq_row_factor(input, squares);
    }
    KQ_NO_UNROLL
    for (int turn = 0, step = warp; step < work->steps; turn++) {
        KQ_UNROLL
        for (int i = 0; i < 8; i++)
            x[0].value[i] = input->norm ? x[0].value[i] * factor * norm.step[0].value[i] : x[0].value[i];
        kq_store_forms(forms, work->steps, row, step, &x[0]);
        if ((step += warps) >= work->steps) break;
        x[0] = x[1], x[1] = kq_load_turn(input, work, turn + 2);
        if (input->norm) norm.step[0] = norm.step[1], norm.step[1] = kq_load_norm(input, work->plain, turn + 2);
    }
}
