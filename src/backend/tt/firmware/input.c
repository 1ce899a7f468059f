/* The first phases of a matmul: its input is normalized and quantized once, a unit of a token at a time. */
#include "backend/tt/firmware/firmware.h"
#include "format/activation.h"

BUFFER float x[KQ_TT_UNIT];

/* Returns how many elements the unit has. */
static int load_unit(const kq_tt_matmul *op, int token, int unit) {
    const int first = unit * KQ_TT_UNIT, count = KQ_MIN(KQ_TT_UNIT, op->products[0].weight.columns - first);
    const int row = op->outputs_only ? batch_entry(token).output_token : token;
    load_elements(x, op->element, element_at(op->input, row, 0), first, count);
    return count;
}

static void quantize(kq_family family, int count, kq_tt_activations *out) {
    static kq_activation_block block;
    const int size = family == KQ_FAMILY_WIDE ? KQ_WIDE_BLOCK : KQ_GROUP;
    if (count < KQ_TT_UNIT) memset(out, 0, sizeof *out);
    out->tiny = false;
    for (int group = 0; group < count / KQ_GROUP; group++) {
        const int first = group * KQ_GROUP;
        if (first % size == 0) (family == KQ_FAMILY_WIDE ? kq_quantize_wide : kq_quantize_narrow)(x + first, &block);
        int sums[2] = {0};
        KQ_UNROLL
        for (int i = 0; i < KQ_GROUP; i++) {
            const int code = (int)block.code[first % size + i];
            out->code[first + i] = (uint8_t)(code < 0 ? 128 - code : code);
            sums[i / KQ_TT_SLICE] += code;
        }
        out->slice_sums[2 * group] = (float)sums[0];
        out->slice_sums[2 * group + 1] = (float)sums[1];
        out->group_sums[group] = (float)(sums[0] + sums[1]);
        out->d[group] = block.d;
        out->sum[group] = block.sum;
        out->tiny |= is_tiny(block.d, LEAST_INPUT_FACTOR);
    }
}

static void normalize(const kq_tt_matmul *op, int token, int unit, int count) {
    const int columns = op->products[0].weight.columns, units = kq_tt_units(columns);
    float *squares = (float *)arena;
    load(squares, op->squares + (uint64_t)token * units * sizeof *squares, units * sizeof *squares);
    const float factor = kq_rms_factor(tree_sum(squares, units), columns, op->epsilon);
    apply_norm(x, count, factor, op->norm + (uint64_t)unit * sizeof x);
}

void prepare_input(const kq_tt_matmul *op, int tokens) {
    const int units = kq_tt_units(op->products[0].weight.columns);
    if (op->norm) {
        /* A unit is a whole branch of the tree. */
        FOR_JOBS(job, tokens * units) {
            const float squares = sum_of_squares(x, load_unit(op, job / units, job % units));
            store(op->squares + (uint64_t)job * sizeof squares, &squares, sizeof squares);
        }
        barrier();
    }
    FOR_JOBS(job, tokens * units) {
        static kq_tt_activations quantized;
        const int token = job / units, unit = job % units, count = load_unit(op, token, unit);
        if (op->norm) normalize(op, token, unit, count);
        if (op->prepared[KQ_FAMILY_FLOAT]) store(op->prepared[KQ_FAMILY_FLOAT] + (uint64_t)job * sizeof x, x, sizeof x);
        for (kq_family family = KQ_FAMILY_WIDE; family <= KQ_FAMILY_NARROW; family++) {
            if (!op->prepared[family]) continue;
            quantize(family, count, &quantized);
            store(op->prepared[family] + (uint64_t)(unit * tokens + token) * sizeof quantized, &quantized,
                  sizeof quantized);
        }
    }
    barrier();
}
