/* Products. A job is a band of rows and up to KQ_TT_TOKENS tokens; the next unit arrives while one is multiplied. */
#include "backend/tt/firmware/firmware.h"
#include "format/activation.h"

typedef struct {
    const kq_tt_matmul *op;
    int all_tokens, first_token, tokens, first_row, rows;
} job;

typedef float sums[KQ_TT_TOKENS][KQ_TT_BAND];

typedef struct {
    kq_tt_packed_unit weights;
    kq_tt_activations inputs[KQ_TT_TOKENS];
} fetched;

typedef struct {
    fetched units[2];
    uint32_t codes[KQ_TT_GROUPS][8 * KQ_TT_BAND];
    float factors[KQ_TT_FACTORS][KQ_TT_BAND];
    sums results, gates;
    float bias[KQ_TT_BAND], old[KQ_TT_BAND], row[KQ_TT_UNIT], inputs[KQ_TT_UNIT];
} buffers;

#define OWN IN_ARENA(buffers)

static void begin_unit(const job *at, const kq_tt_weight *weight, const kq_codec *codec, int unit) {
    fetched *to = &OWN->units[unit % 2];
    const uint64_t first = unit * at->all_tokens + at->first_token;
    begin_fetch(weight, codec, at->first_row / KQ_TT_BAND, unit, &to->weights);
    begin_load(to->inputs, at->op->prepared[codec->format.family] + first * sizeof *to->inputs,
               at->tokens * sizeof *to->inputs);
}

/* What the `expand` routine does for the formats that the vector unit decodes. Returns whether a factor is tiny. */
static bool decode_unit(const job *at, const kq_tt_weight *weight, const kq_codec *codec, int unit) {
    const kq_format *format = &codec->format;
    const int groups = kq_tt_groups_in(weight->columns, unit), spans = KQ_GROUP / kq_tt_span(format);
    const bool wide = format->family == KQ_FAMILY_WIDE;
    bool tiny = false;
    if (groups < KQ_TT_GROUPS) memset(OWN->factors, 0, sizeof OWN->factors);
    for (int row = 0; row < at->rows; row++) {
        decoded_group out = {0};
        for (int group = 0; group < groups; group++) {
            decode_group(weight, codec, &OWN->units[unit % 2].weights, row, group, &out);
            KQ_UNROLL
            for (int i = 0; i < 8; i++) OWN->codes[group][kq_tt_code_at(row, i)] = out.decoded.code[i];
            for (int half = 0; half < spans; half++) {
                const int span = group * spans + half;
                OWN->factors[KQ_TT_SCALES + span][row] = wide ? (float)out.decoded.scale[half] : out.factors[half].d;
                if (format->has_min)
                    OWN->factors[KQ_TT_MINS + span][row] = wide ? (float)out.decoded.min[half] : out.factors[half].dmin;
                tiny |= is_tiny(out.factors[half].d, LEAST_WEIGHT_FACTOR);
            }
        }
        OWN->factors[KQ_TT_D][row] = out.factors[0].d;
        OWN->factors[KQ_TT_DMIN][row] = out.factors[0].dmin;
    }
    return tiny;
}

/* Returns the set of tokens whose terms may have been subnormal, which the vector unit takes for zero. */
static uint32_t multiply_on_tensix(const job *at, const kq_tt_weight *weight, const kq_codec *codec, sums out) {
    const int units = kq_tt_units(weight->columns);
    const bool on_core = weight->storage == KQ_TT_SPLIT;
    uint32_t doubtful = 0;
    begin_unit(at, weight, codec, 0);
    for (int token = 0; token < at->tokens; token++) call(MAILBOX->routines.clear, NULL, NULL, token);
    for (int unit = 0; unit < units; unit++) {
        const fetched *in = &OWN->units[unit % 2];
        finish_transfers();
        if (unit + 1 < units) begin_unit(at, weight, codec, unit + 1);
        if (on_core && decode_unit(at, weight, codec, unit)) doubtful = (1u << at->tokens) - 1;
        call(weight->expand, NULL, on_core ? (void *)OWN->factors : &in->weights, (uintptr_t)OWN->codes);
        const void *codes = !on_core && codec->format.words == 8 ? (void *)&in->weights : OWN->codes;
        for (int token = 0; token < at->tokens; token++) {
            call(weight->multiply, &in->inputs[token], codes, token);
            doubtful |= (uint32_t)in->inputs[token].tiny << token;
        }
    }
    call(MAILBOX->routines.collect, NULL, out, 0);
    return doubtful;
}

/* Adds a row's terms of a unit that decode_unit has decoded. */
static float add_terms(float sum, const kq_format *format, const kq_tt_activations *in, int row, int groups) {
    const int length = kq_tt_span(format);
    int32_t total = 0, mins = 0;
    for (int span = 0; span < groups * KQ_GROUP / length; span++) {
        const float scale = OWN->factors[KQ_TT_SCALES + span][row], min = OWN->factors[KQ_TT_MINS + span][row];
        const int group = span * length / KQ_GROUP;
        int32_t dot = 0, codes = 0;
        for (int column = span * length; column < (span + 1) * length; column++) {
            const int code = in->code[column] > 127 ? 128 - in->code[column] : in->code[column];
            const uint32_t word = OWN->codes[group][kq_tt_code_at(row, column % KQ_GROUP / 4)];
            dot += ((int)(word >> column % 4 * 8 & 255) - format->offset) * code;
            codes += code;
        }
        if (format->family == KQ_FAMILY_WIDE) {
            total += (int32_t)scale * dot;
            mins += format->has_min ? (int32_t)min * codes : 0;
        } else {
            sum += format->has_min ? kq_narrow_term_with_min(scale, min, in->d[group], (float)dot, in->sum[group])
                                   : kq_term(scale, in->d[group], (float)dot);
        }
    }
    if (format->family != KQ_FAMILY_WIDE) return sum;
    const float d = OWN->factors[KQ_TT_D][row], dmin = OWN->factors[KQ_TT_DMIN][row];
    return sum + (format->has_min ? kq_wide_term_with_min(d, dmin, in->d[0], (float)total, (float)mins)
                                  : kq_term(d, in->d[0], (float)total));
}

static void redo_on_core(const job *at, const kq_tt_weight *weight, const kq_codec *codec, uint32_t tokens, sums out) {
    for (int unit = 0; unit < kq_tt_units(weight->columns); unit++) {
        begin_unit(at, weight, codec, unit);
        finish_transfers();
        decode_unit(at, weight, codec, unit);
        for (int token = 0; token < at->tokens; token++)
            for (int row = 0; tokens >> token & 1 && row < at->rows; row++)
                out[token][row] =
                    add_terms(unit ? out[token][row] : 0, &codec->format, &OWN->units[unit % 2].inputs[token], row,
                              kq_tt_groups_in(weight->columns, unit));
    }
}

/* Chains of fused multiply-adds, which only the core can do exactly. */
static void multiply_floats(const job *at, const kq_tt_weight *weight, sums out) {
    const int units = kq_tt_units(weight->columns);
    for (int row = 0; row < at->rows; row++)
        for (int unit = 0; unit < units; unit++) {
            const int count = KQ_MIN(KQ_TT_UNIT, weight->columns - unit * KQ_TT_UNIT);
            load_elements(OWN->row, weight->element, float_row(weight, at->first_row + row), unit * KQ_TT_UNIT, count);
            for (int token = 0; token < at->tokens; token++) {
                const uint64_t index = (at->first_token + token) * units + unit;
                load(OWN->inputs, at->op->prepared[KQ_FAMILY_FLOAT] + index * sizeof OWN->inputs, sizeof OWN->inputs);
                if (!unit) out[token][row] = 0;
                for (int first = 0; first < count; first += KQ_FLOAT_SPAN) {
                    float term = 0;
                    for (int i = first; i < KQ_MIN(count, first + KQ_FLOAT_SPAN); i++)
                        term = kq_fma(OWN->row[i], OWN->inputs[i], term);
                    out[token][row] += term;
                }
            }
        }
}

static void multiply(const job *at, const kq_tt_weight *weight, sums out) {
    const kq_codec *codec = codec_of(weight);
    if (!codec) return multiply_floats(at, weight, out);
    const uint32_t doubtful = multiply_on_tensix(at, weight, codec, out);
    if (doubtful) redo_on_core(at, weight, codec, doubtful, out);
}

static void run_job(const job *at, const kq_tt_product *product) {
    const size_t size = at->rows * sizeof(float);
    multiply(at, &product->weight, OWN->results);
    if (product->gate.data) multiply(at, &product->gate, OWN->gates);
    if (product->bias) load(OWN->bias, product->bias + (uint64_t)at->first_row * sizeof(float), size);
    for (int token = 0; token < at->tokens; token++) {
        const kq_tt_address output = element_at(product->output, at->first_token + token, at->first_row);
        float *results = OWN->results[token];
        if (product->add) load(OWN->old, output, size);
        for (int row = 0; row < at->rows; row++) {
            if (product->bias) results[row] += OWN->bias[row];
            if (product->gate.data) results[row] = kq_silu(OWN->gates[token][row]) * results[row];
            if (product->add) results[row] = OWN->old[row] + results[row];
        }
        store(output, results, size);
    }
}

/* Float weights have no bands, and are slow, so a few rows are spread over all tiles. */
static int rows_in_job(const kq_tt_product *product) {
    if (codec_of(&product->weight) || (product->gate.data && codec_of(&product->gate))) return KQ_TT_BAND;
    return KQ_MIN(KQ_TT_BAND, KQ_DIVIDE_UP(product->weight.rows, (int)MAILBOX->tiles));
}

void run_matmul(const kq_tt_matmul *op) {
    const int tokens = op->outputs_only ? step.outputs : step.tokens, chunks = KQ_DIVIDE_UP(tokens, KQ_TT_TOKENS);
    prepare_input(op, tokens);
    for (const kq_tt_product *product = op->products; product < op->products + op->product_count; product++) {
        const int height = rows_in_job(product), rows = product->weight.rows;
        FOR_JOBS(index, KQ_DIVIDE_UP(rows, height) * chunks) {
            job at = {op, tokens, .first_token = index % chunks * KQ_TT_TOKENS, .first_row = index / chunks * height};
            at.tokens = KQ_MIN(KQ_TT_TOKENS, tokens - at.first_token);
            at.rows = KQ_MIN(height, rows - at.first_row);
            run_job(&at, product);
        }
    }
}
