/* A product's inputs: converted, normalized and quantized a slab at a time. This is format/activation.h over lanes. */
#pragma once

#include "backend/cpu/kernels/dots.h"

enum { CODE_VECTORS = SLAB_WORDS / LANES };

/* Stores `count` 32-bit elements of some vectors. */
KQ_INLINE void store_words(void *to, const kq_lane *x, size_t count) { memcpy(to, x, count * sizeof(uint32_t)); }

KQ_INLINE void store_seeds(input_slab *slab, int offset, size_t chain) {
    kq_lane seeds[CODE_VECTORS];
    UNROLLED (i, CODE_VECTORS)
        seeds[i] = negate_partial(
            add_byte_products(kq_lane_of(0), kq_lane_of(offset * 0x01010101u), load(slab->code + i * LANES)));
    combine_runs(add_partials, seeds, CODE_VECTORS, chain);
    store_words(slab->seed, seeds, SLAB_WORDS / chain);
}

/* The sums of the codes, for each `span` words. */
KQ_INLINE void sum_codes(const input_slab *slab, size_t span, kq_lane sums[CODE_VECTORS]) {
    UNROLLED (i, CODE_VECTORS)
        sums[i] = whole_sum(add_byte_products(kq_lane_of(0), kq_lane_of(0x01010101), load(slab->code + i * LANES)));
    combine_runs(add_integers, sums, CODE_VECTORS, span);
}

/* The first element of the largest magnitude. As integers, floats order by magnitude within each sign. */
KQ_INLINE float signed_peak(const float *x) {
    kq_lane positive = kq_lane_of(0), negative = kq_lane_of(0x80000000u);
    for (size_t i = 0; i < KQ_WIDE_BLOCK; i += LANES) {
        positive = signed_max(positive, load(x + i));
        negative = unsigned_max(negative, load(x + i));
    }
    const uint32_t highest = reduce(signed_max, positive), lowest = reduce(unsigned_max, negative);
    if (highest != (lowest & 0x7fffffffu)) return kq_float_of(highest > (lowest & 0x7fffffffu) ? highest : lowest);
    while (kq_magnitude_bits(*x) != highest) x++;
    return *x;
}

static void quantize_wide(const float *x, dot_shape shape, input_slab *slab) {
    const kq_quantizer quantizer = kq_wide_quantizer(signed_peak(x));
    slab->wide.d = quantizer.d;
    if (quantizer.multiplier == 0) memset(slab->code, 0, sizeof slab->code);
    else
        for (size_t i = 0; i < KQ_WIDE_BLOCK; i += LANES)
            store_bytes((uint8_t *)slab->code + i, nearest(load_floats(x + i) * quantizer.multiplier));
    if (!shape.has_min) return;
    kq_lane sums[CODE_VECTORS];
    sum_codes(slab, 4, sums);
    if (shape.span == 8) combine_runs(add_integers, sums, 2 * SLAB_GROUPS / LANES, 2);
    UNROLLED (i, 2 * SLAB_GROUPS / LANES) store_halves(slab->wide.sum + i * LANES, sums[i]);
}

KQ_INLINE kq_float_lane narrow_factors(kq_float_lane x) {
    return choose(MASK_OF((kq_signed_lane)magnitude_bits(x) < (int32_t)kq_bits_of(65520.0f)), round_to_f16(x), x);
}

static void quantize_narrow(const float *x, dot_shape shape, input_slab *slab) {
    enum { FACTOR_VECTORS = KQ_DIVIDE_UP(SLAB_GROUPS, LANES) };
    kq_lane peaks[SLAB_GROUPS], factors[FACTOR_VECTORS];
    UNROLLED (group, SLAB_GROUPS) {
        peaks[group] = kq_lane_of(0);
        for (size_t i = 0; i < KQ_GROUP; i += LANES)
            peaks[group] = signed_max(peaks[group], magnitude_bits(load_floats(x + group * KQ_GROUP + i)));
    }
    combine_runs(signed_max, peaks, SLAB_GROUPS, LANES);

    kq_float_lane d[FACTOR_VECTORS];
    float multipliers[FACTOR_VECTORS * LANES];
    UNROLLED (i, FACTOR_VECTORS) {
        const kq_lane finite = MASK_OF((kq_signed_lane)peaks[i] < (int32_t)KQ_INFINITY_BITS);
        const kq_lane usable = finite & MASK_OF((kq_signed_lane)peaks[i] >= (int32_t)kq_bits_of(KQ_TINY));
        d[i] = choose(usable, kq_lane_float(peaks[i]) / 127.0f, kq_lane_float(~finite & KQ_NAN_BITS));
        store_floats(multipliers + i * LANES, masked(1.0f / d[i], usable));
        factors[i] = kq_lane_bits(narrow_factors(d[i]));
    }
    store_words(slab->narrow.d, factors, SLAB_GROUPS);

    for (size_t group = 0; group < SLAB_GROUPS; group++) {
        uint8_t *codes = (uint8_t *)slab->code + group * KQ_GROUP;
        if (multipliers[group] == 0) memset(codes, 0, KQ_GROUP);
        else
            for (size_t i = 0; i < KQ_GROUP; i += LANES)
                store_bytes(codes + i,
                            truncated(kq_nudge_outward(load_floats(x + group * KQ_GROUP + i) * multipliers[group])));
    }
    if (!shape.has_min) return;
    kq_lane sums[CODE_VECTORS];
    sum_codes(slab, GROUP_WORDS, sums);
    UNROLLED (i, FACTOR_VECTORS) factors[i] = kq_lane_bits(narrow_factors(d[i] * to_floats(sums[i])));
    store_words(slab->narrow.sum, factors, SLAB_GROUPS);
}

/* The 256 columns from `first` on, of input row `input`. */
static void store_form(const kq_matmul_job *job, const kq_input_form *form, const float *x, size_t input,
                       size_t first) {
    if (form->format->family == KQ_FAMILY_FLOAT) {
        const size_t end = KQ_MIN(first + KQ_WIDE_BLOCK, (size_t)job->op->products[0].weight->columns);
        for (size_t at = first; at < end; at += KQ_FLOAT_SPAN)
            memcpy(form->slabs + (at / KQ_FLOAT_SPAN * job->inputs + input) * form->slab_bytes, x + (at - first),
                   KQ_FLOAT_SPAN * sizeof *x);
        return;
    }
    input_slab *slab = (input_slab *)form->slabs + first / KQ_WIDE_BLOCK * job->inputs + input;
    const dot_shape shape = shape_of(form->format);
    if (shape.wide) quantize_wide(x, shape, slab);
    else quantize_narrow(x, shape, slab);
    if (!is_seeded(shape)) return;
    const int offset = remaining_offset(form->format);
    if (shape.chain == 8) store_seeds(slab, offset, 8);
    else if (shape.chain == 4) store_seeds(slab, offset, 4);
    else store_seeds(slab, offset, LEAST_SEEDED_CHAIN);
}

KQ_INLINE kq_float_lane load_elements(kq_element element, const void *from) {
    if (element == KQ_F32) return load_floats(from);
    return element == KQ_F16 ? load_f16(from) : kq_lane_float(load_halves(from) << 16);
}

KQ_INLINE size_t element_bytes(kq_element element) { return element == KQ_F32 ? 4 : 2; }

static void quantize_row(const kq_matmul_job *job, size_t input) {
    const kq_matmul_op *op = job->op;
    const kq_element element = op->input->element;
    const size_t columns = (size_t)op->products[0].weight->columns, size = element_bytes(element);
    const size_t source = job->sources ? (size_t)job->sources[input] : input;
    const uint8_t *row = (const uint8_t *)op->input->data + source * op->input->stride * size;
    const float factor =
        op->norm ? kq_rms_factor(sum_of_squares((const float *)row, columns), (int)columns, op->epsilon) : 1;
    for (size_t first = 0; first < columns; first += KQ_WIDE_BLOCK) {
        _Alignas(LINE) float padded[KQ_WIDE_BLOCK], floats[KQ_WIDE_BLOCK];
        const size_t count = KQ_MIN(columns - first, KQ_WIDE_BLOCK);
        const void *x = row + first * size;
        UNROLLED (line, KQ_WIDE_BLOCK * sizeof(float) / LINE) fetch_near(x, 2 * sizeof floats + line * LINE);
        if (count < KQ_WIDE_BLOCK) x = memcpy(memset(padded, 0, sizeof padded), x, count * size);
        if (op->norm || element != KQ_F32) {
            for (size_t i = 0; i < KQ_WIDE_BLOCK; i += LANES) {
                kq_float_lane v = load_elements(element, (const uint8_t *)x + i * size);
                if (op->norm && i < count)
                    v = v * factor * load_some((const float *)op->norm->data + first + i, count - i);
                store_floats(floats + i, v);
            }
            x = floats;
        }
        for (int i = 0; i < job->form_count; i++) store_form(job, job->forms + i, x, input, first);
    }
}

static void quantize(const void *argument, int item, void *scratch) {
    (void)scratch;
    const kq_matmul_job *job = argument;
    const int first = item * job->inputs_per_item;
    for (int input = first; input < KQ_MIN(job->inputs, first + job->inputs_per_item); input++)
        quantize_row(job, (size_t)input);
}
