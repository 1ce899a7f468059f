/* Normalizing and quantizing activations. A warp takes one step of a row, and each lane eight consecutive values. */
#pragma once

#include "backend/gpu/kernels/tile.h"
#include "backend/gpu/matmul_args.h"
#include "base/exact.h"
#include "format/activation.h"

typedef struct {
    float value[8];
} kq_eight;

/* Columns past the end are zero. */
KQ_INLINE kq_eight kq_load_eight(const void *data, size_t row_start, int element, int columns, int step) {
    const int first = step * KQ_STEP + 8 * kq_lane_id(), bytes = kq_element_bytes((kq_element)element);
    const uint8_t *address = (const uint8_t *)data + (row_start + first) * bytes;
    kq_eight x;
    if (element == KQ_F32 && first + 8 <= columns && (uintptr_t)address % 16 == 0) {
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

KQ_INLINE kq_eight kq_load_input(const kq_gpu_input *input, int row, int step) {
    if (input->gather) row = kq_step_entry(input->gather, row)->output_token;
    return kq_load_eight(input->data, row * input->stride, input->element, input->columns, step);
}

KQ_INLINE kq_eight kq_load_norm(const kq_gpu_input *input, int step) {
    return kq_load_eight(input->norm, 0, KQ_F32, input->columns, step);
}

/* The RMS factor of a row, from the sum of squares of each step. */
KQ_INLINE float kq_row_factor(const kq_gpu_input *input, const float *squares) {
    const int lane = kq_lane_id();
    float sum = 0, mine = 0;
    for (int first = 0; first < input->steps; first += KQ_WARP) {
        sum = kq_tree_sum(first + lane < input->steps ? squares[first + lane] : 0, KQ_WARP);
        if (lane == first / KQ_WARP) mine = sum;
    }
    if (input->steps > KQ_WARP) sum = kq_tree_sum(mine, KQ_WARP);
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

KQ_INLINE kq_quantized kq_quantize_step(const kq_eight *x, kq_family family) {
    uint32_t largest = 0, code[8];
    KQ_UNROLL
    for (int i = 0; i < 8; i++) largest = KQ_MAX(largest, kq_magnitude_bits(x->value[i]));
    kq_quantized out = {{0, 0}, 0, 0, 0};
    if (family == KQ_FAMILY_WIDE) {
        float first = x->value[7];
        KQ_UNROLL
        for (int i = 6; i >= 0; i--) first = kq_magnitude_bits(x->value[i]) == largest ? x->value[i] : first;
        const int holder = kq_lowest_bit(kq_ballot(largest == kq_warp_max(largest)));
        const kq_quantizer quantizer = kq_wide_quantizer(kq_shuffle_float(first, holder));
        KQ_UNROLL
        for (int i = 0; i < 8; i++) code[i] = kq_bits_of(x->value[i] * quantizer.multiplier + KQ_ROUNDER);
        const int sum = kq_gather_codes(code, quantizer.multiplier, out.codes);
        out.wide_sum = sum + kq_swap_int(sum, 1);
        out.d = quantizer.d;
        return out;
    }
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

KQ_INLINE void kq_store_in_sheet(uint8_t *sheet, int row, const kq_quantized *step, kq_family family) {
    const int lane = kq_lane_id(), pair = row / (2 * KQ_BUNDLE_ROWS), slot = kq_pair_slot(row);
    uint8_t *line = sheet + (row / KQ_BUNDLE_ROWS * KQ_BUNDLE_BYTES + row % KQ_BUNDLE_ROWS * 16);
    float *margin = (float *)(sheet + KQ_SHEET_MARGIN);
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        ((uint32_t *)line)[kq_word_turn(family, 2 * lane + i) * 32 + kq_word_owner(family, 2 * lane + i)] =
            step->codes[i];
    if (family == KQ_FAMILY_WIDE) {
        if (lane % 2 == 0)
            ((uint16_t *)(line + KQ_BUNDLE_CODES))[lane / 4 % 2 * 64 + lane / 8 * 2 + lane / 2 % 2] =
                kq_to_f16((float)step->wide_sum);
        if (lane == 0) margin[pair * 16 + slot] = step->d;
    } else if (lane % 4 == 0) {
        const int group = lane / 4;
        ((float *)(sheet + ((2 * pair + group / 4) * KQ_BUNDLE_BYTES + KQ_BUNDLE_CODES)))[group % 4 * 16 + slot] =
            step->d;
        margin[(pair * 8 + group) * 16 + slot] = step->narrow_sum;
    }
}

/* Where a block puts the rows it quantizes; NULL for the forms that nobody wants. */
typedef struct {
    uint8_t *records[KQ_FAMILIES], *sheets[KQ_FAMILIES];
    bool f16_sums;
} kq_activation_forms;

KQ_INLINE void kq_store_forms(const kq_activation_forms *forms, int steps, int row, int step, const kq_eight *x) {
    const size_t record = (size_t)row * steps + step, sheet = (size_t)(row / KQ_SHEET_ROWS) * steps + step;
    KQ_UNROLL
    for (int index = KQ_FAMILY_WIDE; index <= KQ_FAMILY_NARROW; index++) {
        const kq_family family = (kq_family)index;
        if (!forms->records[family] && !forms->sheets[family]) continue;
        const kq_quantized quantized = kq_quantize_step(x, family);
        if (forms->records[family])
            kq_store_record(forms->records[family] + record * kq_record_bytes(family), &quantized, family,
                            forms->f16_sums);
        if (forms->sheets[family])
            kq_store_in_sheet(forms->sheets[family] + sheet * KQ_SHEET_BYTES, row % KQ_SHEET_ROWS, &quantized, family);
    }
    if (!forms->records[KQ_FAMILY_FLOAT]) return;
    kq_float_quad *floats = (kq_float_quad *)forms->records[KQ_FAMILY_FLOAT] + record * (KQ_STEP / 4);
    KQ_UNROLL
    for (size_t i = 0; i < 2; i++) {
        const kq_float_quad quad = {{x->value[4 * i], x->value[4 * i + 1], x->value[4 * i + 2], x->value[4 * i + 3]}};
        floats[2 * (size_t)kq_lane_id() + i] = quad;
    }
}

/* The whole block quantizes `rows` rows: only one if there is a norm. `squares` is shared memory for a float a step.
 * `norm` is the warp's first step of the norm, which can be loaded before the input is ready. */
KQ_INLINE void kq_quantize_rows(const kq_gpu_input *input, int first_row, int rows, const kq_activation_forms *forms,
                                float *squares, kq_eight norm) {
    const int warp = kq_warp_id(), warps = kq_warps(), steps = input->steps, items = rows * steps;
    int row = rows > 1 ? warp / steps : 0, step = warp - row * steps;
    kq_eight x = {{0}};
    if (warp < items) x = kq_load_input(input, first_row + row, step);
    float factor = 1;
    if (input->norm) {
        kq_eight next = x;
        for (int at = warp; at < steps; at += warps) {
            const kq_eight current = next;
            if (at + warps < steps) next = kq_load_input(input, first_row, at + warps);
            const float sum = kq_sum_of_squares(current.value, 8);
            if (kq_lane_id() == 0) squares[at] = sum;
        }
        kq_sync_block();
        factor = kq_row_factor(input, squares);
    }
    for (int item = warp; item < items; item += warps) {
        kq_eight current = x;
        const int current_row = first_row + row, current_step = step;
        if (input->norm) {
            KQ_UNROLL
            for (int i = 0; i < 8; i++) current.value[i] = current.value[i] * factor * norm.value[i];
        }
        if (item + warps < items) {
            for (step += warps; step >= steps; step -= steps) row++;
            x = kq_load_input(input, first_row + row, step);
            if (input->norm) norm = kq_load_norm(input, step);
        }
        kq_store_forms(forms, steps, current_row, current_step, &current);
    }
}

KQ_INLINE kq_eight kq_first_norm(const kq_gpu_input *input) {
    const kq_eight none = {{0}};
    const int warp = kq_warp_id();
    return input->norm && warp < input->steps ? kq_load_norm(input, warp) : none;
}
