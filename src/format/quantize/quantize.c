/* Weight quantizers. The K formats share one search: fit each span of weights alone, round the spans' steps and minima
 * to multiples of the block's two factors, then improve integers and factors in turn against the true error. */
#include "format/quantize/quantize.h"

#include <math.h>
#include <string.h>

#include "base/half.h"

/* Weight = d * scale * code - dmin * min. */
typedef struct {
    int span; /* weights that share a scale */
    int low_code, high_code, low_scale, high_scale, high_min;
} grid;

typedef struct {
    float step, minimum;
} line;

enum { MAX_SPANS = 16, LANES = 4, ROUNDS = 2 };

typedef struct {
    float d, dmin;
    int scale[MAX_SPANS], min[MAX_SPANS];
    int8_t code[KQ_WIDE_BLOCK];
} fitted_block;

typedef float floats4 __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints4 __attribute__((vector_size(4 * LANES)));

/* Weighted sums over a span, with q the codes and x the weights: all that least squares needs. */
typedef struct {
    float q, qq, qx, error;
} sums;

typedef struct {
    const float *x;
    float importance[KQ_GROUP], total, x_total; /* the sums of importance, and of importance * x */
    int size;
} span;

static float total_of(floats4 v) { return (v[0] + v[1]) + (v[2] + v[3]); }
static floats4 choose(ints4 mask, floats4 yes, floats4 no) {
    return (floats4)((mask & (ints4)yes) | (~mask & (ints4)no));
}

static floats4 nearest_codes(const grid *g, line fit, floats4 x) {
    const floats4 zero = {0}, low = zero + (float)g->low_code, high = zero + (float)g->high_code;
    floats4 q = (x + fit.minimum) * (fit.step != 0 ? 1 / fit.step : 0);
    q = choose(q > low, q, low);
    q = choose(q < high, q, high);
    return (q + 0x1.8p23f) - 0x1.8p23f;
}

static sums evaluate(const grid *g, const span *s, line fit) {
    floats4 q_sum = {0}, qq_sum = {0}, qx_sum = {0}, error = {0};
    for (int i = 0; i < s->size; i += LANES) {
        const floats4 x = *(const floats4 *)(s->x + i), importance = *(const floats4 *)(s->importance + i);
        const floats4 q = nearest_codes(g, fit, x), miss = q * fit.step - fit.minimum - x, weighted = importance * q;
        q_sum += weighted;
        qq_sum += weighted * q;
        qx_sum += weighted * x;
        error += importance * miss * miss;
    }
    return (sums){total_of(q_sum), total_of(qq_sum), total_of(qx_sum), total_of(error)};
}

/* A trained model suffers more from an error in a large weight than from one in a small weight. */
static void weigh_span(const float *x, int size, float block_rms, span *s) {
    *s = (span){.x = x, .size = size};
    for (int i = 0; i < size; i++) {
        s->importance[i] = block_rms > 0 ? 1 + fabsf(x[i]) / block_rms : 1;
        s->total += s->importance[i];
        s->x_total += s->importance[i] * x[i];
    }
}

/* The best line through the codes that `of` was summed over. */
static line regress(const grid *g, const span *s, sums of) {
    const float determinant = s->total * of.qq - of.q * of.q;
    if (g->high_min && determinant > 1e-4f * s->total * of.qq) {
        const line fit = {(s->total * of.qx - of.q * s->x_total) / determinant,
                          (of.q * of.qx - of.qq * s->x_total) / determinant};
        if (fit.minimum >= 0) return fit;
    }
    return (line){of.qq > 0 ? of.qx / of.qq : 0, 0};
}

/* Tries ranges a little narrower and wider than the weights' own. */
static line fit_span(const grid *g, const span *s) {
    float lowest = 0, highest = s->x[0];
    for (int i = 0; i < s->size; i++) {
        lowest = KQ_MIN(lowest, s->x[i]);
        highest = KQ_MAX(highest, s->x[i]);
    }
    const float reach = g->high_min ? highest - lowest : -lowest > highest ? -lowest : -highest;
    const float codes = (float)(g->high_min ? g->high_code : -g->low_code), minimum = g->high_min ? -lowest : 0;

    line best = {reach / codes, minimum};
    float least = evaluate(g, s, best).error;
    for (int stretch = -5; stretch <= 5; stretch++) {
        const float extra = 0.2f * (float)stretch, step = reach / (codes + extra);
        const line guess = {step, g->high_min ? minimum - step * extra / 2 : 0};
        const line fit = regress(g, s, evaluate(g, s, guess));
        const float error = evaluate(g, s, fit).error;
        if (error < least) {
            best = fit;
            least = error;
        }
    }
    return best;
}

static float as_f16(float x) { return kq_from_f16(kq_to_f16(x)); }

static int multiple_of(float x, float unit, int low, int high) {
    const float ratio = unit != 0 ? x / unit : 0;
    return ratio > (float)high ? high : ratio > (float)low ? (int)lrintf(ratio) : low;
}

static line line_of(const fitted_block *block, int scale, int min) {
    return (line){block->d * (float)scale, block->dmin * (float)min};
}

/* Moves one span's scale and min to the best of their neighbours. */
static sums settle_span(const grid *g, const span *s, fitted_block *block, int index) {
    const int scale = block->scale[index], min = block->min[index], reach = g->high_min ? 1 : 3;
    sums best = {.error = INFINITY};
    for (int a = KQ_MAX(scale - reach, g->low_scale); a <= KQ_MIN(scale + reach, g->high_scale); a++)
        for (int b = KQ_MAX(min - reach, 0); b <= KQ_MIN(min + reach, g->high_min); b++) {
            const sums trial = evaluate(g, s, line_of(block, a, b));
            if (trial.error < best.error) {
                best = trial;
                block->scale[index] = a;
                block->min[index] = b;
            }
        }
    return best;
}

/* Settles every span and returns the error. `next` gets the factors that suit those integers best. */
static float settle_block(const grid *g, const span *spans, fitted_block *block, line *next) {
    double uu = 0, uv = 0, vv = 0, ux = 0, vx = 0; /* u = scale * code, v = min */
    float error = 0;
    for (int i = 0; i < KQ_WIDE_BLOCK / g->span; i++) {
        const sums of = settle_span(g, &spans[i], block, i);
        const double scale = block->scale[i], min = block->min[i];
        uu += scale * scale * of.qq;
        uv += scale * min * of.q;
        vv += min * min * spans[i].total;
        ux += scale * of.qx;
        vx += min * spans[i].x_total;
        error += of.error;
    }
    const double determinant = uu * vv - uv * uv;
    *next = (line){uu > 0 ? (float)((ux + block->dmin * uv) / uu) : block->d, block->dmin};
    if (determinant > 1e-6 * uu * vv)
        *next = (line){(float)((ux * vv - uv * vx) / determinant), (float)((ux * uv - uu * vx) / determinant)};
    return error;
}

/* Rounds away from zero where f16 is coarse, so that the largest span of a tiny block still fits. */
static float factor_for(float largest, int units) {
    const float exact = largest / (float)units;
    const uint16_t half = kq_to_f16(exact);
    return kq_from_f16(half + (fabsf(kq_from_f16(half)) < 0.999f * fabsf(exact)));
}

static bool fit_block(const grid *g, const float *x, fitted_block *best) {
    const int count = KQ_WIDE_BLOCK / g->span;
    span spans[MAX_SPANS];
    line lines[MAX_SPANS], largest = {0};
    float energy = 0;
    for (int i = 0; i < KQ_WIDE_BLOCK; i++) energy += x[i] * x[i];
    if (!kq_is_finite(energy)) return false;
    for (int i = 0; i < count; i++) {
        weigh_span(x + (ptrdiff_t)i * g->span, g->span, sqrtf(energy / KQ_WIDE_BLOCK), &spans[i]);
        lines[i] = fit_span(g, &spans[i]);
        if (fabsf(lines[i].step) > fabsf(largest.step)) largest.step = lines[i].step;
        largest.minimum = KQ_MAX(largest.minimum, lines[i].minimum);
    }

    fitted_block block = {factor_for(largest.step, g->low_scale ? g->low_scale : g->high_scale),
                          g->high_min ? factor_for(largest.minimum, g->high_min) : 0};
    if (!kq_is_finite(block.d) || !kq_is_finite(block.dmin)) return false;
    for (int i = 0; i < count; i++) {
        block.scale[i] = multiple_of(lines[i].step, block.d, g->low_scale, g->high_scale);
        block.min[i] = multiple_of(lines[i].minimum, block.dmin, 0, g->high_min);
    }
    *best = block;
    float least = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        line next;
        const float error = settle_block(g, spans, &block, &next);
        if (error < least) {
            *best = block;
            least = error;
        }
        block.d = as_f16(next.step);
        block.dmin = as_f16(next.minimum);
    }

    for (int i = 0; i < KQ_WIDE_BLOCK; i += LANES) {
        const line fit = line_of(best, best->scale[i / g->span], best->min[i / g->span]);
        const floats4 codes = nearest_codes(g, fit, *(const floats4 *)(x + i));
        for (int lane = 0; lane < LANES; lane++) best->code[i + lane] = (int8_t)codes[lane];
    }
    return true;
}

static void store_f16(uint8_t *to, float x) { memcpy(to, &(uint16_t){kq_to_f16(x)}, sizeof(uint16_t)); }

/* Q4_K and Q5_K: d, dmin, 12 bytes of 6-bit scales and mins, the fifth bits if any, then nibbles. */
static bool quantize_with_minima(const float *x, uint8_t *out, int bits) {
    fitted_block block;
    if (!fit_block(&(grid){32, 0, (1 << bits) - 1, 0, 63, 63}, x, &block)) return false;
    uint8_t *scales = out + 4, *fifth_bits = out + 16, *nibbles = bits == 5 ? fifth_bits + 32 : fifth_bits;
    store_f16(out, block.d);
    store_f16(out + 2, block.dmin);
    for (int i = 0; i < 4; i++) {
        scales[i] = (uint8_t)(block.scale[i] | block.scale[i + 4] >> 4 << 6);
        scales[i + 4] = (uint8_t)(block.min[i] | block.min[i + 4] >> 4 << 6);
        scales[i + 8] = (uint8_t)((block.scale[i + 4] & 15) | (block.min[i + 4] & 15) << 4);
    }
    for (int i = 0; i < KQ_WIDE_BLOCK; i++) {
        const int group = i / 32, place = i % 32;
        nibbles[group / 2 * 32 + place] |= (uint8_t)((block.code[i] & 15) << group % 2 * 4);
        if (bits == 5) fifth_bits[place] |= (uint8_t)(block.code[i] >> 4 << group);
    }
    return true;
}

static bool quantize_q4_k(const float *x, uint8_t *out) { return quantize_with_minima(x, out, 4); }
static bool quantize_q5_k(const float *x, uint8_t *out) { return quantize_with_minima(x, out, 5); }

/* 128 bytes of nibbles, 64 of top bit pairs, 16 signed scales, d. */
static bool quantize_q6_k(const float *x, uint8_t *out) {
    fitted_block block;
    if (!fit_block(&(grid){16, -32, 31, -128, 127, 0}, x, &block)) return false;
    for (int i = 0; i < KQ_WIDE_BLOCK; i++) {
        const int code = block.code[i] + 32, half = i / 128, quarter = i / 32 % 4;
        out[half * 64 + i % 64] |= (uint8_t)((code & 15) << quarter / 2 * 4);
        out[128 + half * 32 + i % 32] |= (uint8_t)(code >> 4 << 2 * quarter);
    }
    for (int i = 0; i < MAX_SPANS; i++) out[192 + i] = (uint8_t)block.scale[i];
    store_f16(out + 208, block.d);
    return true;
}

/* d, then 32 signed bytes. */
static bool quantize_q8_0(const float *x, uint8_t *out) {
    uint32_t largest = 0;
    for (int i = 0; i < KQ_GROUP; i++) largest = KQ_MAX(largest, kq_magnitude_bits(x[i]));
    const float d = factor_for(kq_float_of(largest), 127);
    if (!kq_is_finite(d)) return false;
    store_f16(out, d);
    for (int i = 0; i < KQ_GROUP; i++) out[2 + i] = (uint8_t)multiple_of(x[i], d, -127, 127);
    return true;
}

typedef bool block_quantizer(const float *x, uint8_t *zeroed_block);

static block_quantizer *quantizer_of(const kq_format *format) {
    static const struct {
        const char *name;
        block_quantizer *quantize;
    } quantizers[] = {
        {"Q4_K", quantize_q4_k}, {"Q5_K", quantize_q5_k}, {"Q6_K", quantize_q6_k}, {"Q8_0", quantize_q8_0}};
    for (size_t i = 0; i < KQ_COUNT(quantizers); i++)
        if (!strcmp(quantizers[i].name, format->type.name)) return quantizers[i].quantize;
    return NULL;
}

bool kq_has_quantizer(const kq_format *format) { return format->family == KQ_FAMILY_FLOAT || quantizer_of(format); }

static bool round_floats(kq_element element, const float *floats, int64_t count, uint8_t *out) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++) {
        const float x = floats[i];
        const uint16_t half = element == KQ_F16 ? kq_to_f16(x) : kq_to_bf16(x);
        finite &= kq_is_finite(element == KQ_F32 ? x : element == KQ_F16 ? kq_from_f16(half) : kq_from_bf16(half));
        if (element == KQ_F32) memcpy(out + i * sizeof x, &x, sizeof x);
        else memcpy(out + i * sizeof half, &half, sizeof half);
    }
    return finite;
}

bool kq_quantize_row(const kq_format *format, const float *floats, int64_t weights, void *blocks) {
    if (format->family == KQ_FAMILY_FLOAT) return round_floats(format->element, floats, weights, blocks);
    block_quantizer *quantize = quantizer_of(format);
    uint8_t *out = memset(blocks, 0, kq_row_bytes(format, weights));
    for (int64_t i = 0; i < weights; i += format->type.block_weights, out += format->type.block_bytes)
        if (!quantize || !quantize(floats + i, out)) return false;
    return true;
}
