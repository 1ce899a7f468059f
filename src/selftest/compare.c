#include "selftest/compare.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/half.h"

void kq_explain(kq_trial *trial, const char *format, ...) {
    const size_t used = strlen(trial->failure);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(trial->failure + used, sizeof trial->failure - used, format, arguments);
    va_end(arguments);
}

static void explain_element(kq_trial *trial, const kq_port *port, uint32_t bits) {
    if (bits == KQ_POISON_BITS) kq_explain(trial, "unwritten");
    else if (port->integers) kq_explain(trial, "%d", (int32_t)bits);
    else kq_explain(trial, "%.9g (0x%08x)", kq_float_of(bits), bits);
}

/* NaN payloads differ by machine. */
static bool both_nan(uint32_t a, uint32_t b) {
    return a != KQ_POISON_BITS && b != KQ_POISON_BITS && kq_magnitude_bits(kq_float_of(a)) > KQ_INFINITY_BITS &&
           kq_magnitude_bits(kq_float_of(b)) > KQ_INFINITY_BITS;
}

/* Inexact hardware may also lose subnormals, which a norm then magnifies. Such rows get an absolute bound. */
static float allowed_error(const kq_trial *trial, const uint32_t *expected, size_t width) {
    float largest = 0x1p-80f;
    for (size_t i = 0; trial->tolerance && i < width; i++)
        if (kq_is_finite(kq_float_of(expected[i]))) largest = fmaxf(largest, fabsf(kq_float_of(expected[i])));
    return trial->tolerance * largest;
}

/* The first `tokens` tokens must have the reference's results. Later rows, and the gaps, must still be poison. */
static void compare_port(kq_trial *trial, int index, int tokens, const int *sources) {
    const kq_port *port = &trial->rig.ports[index];
    const size_t stride = port->value.stride, elements = port->bytes / 4;
    size_t wrong = 0, wrong_rows = 0, last_row = 0, least_column = stride, most_column = 0;
    for (size_t row = 0; row * stride < elements; row++) {
        const uint32_t *got = port->image + row * stride, *expected = NULL;
        const size_t token = row / port->rows, length = KQ_MIN(stride, elements - row * stride);
        const size_t width = token < (size_t)tokens ? port->width : 0, wrong_before = wrong;
        if (width)
            expected = trial->expected[index] + ((size_t)sources[token] * port->rows + row % port->rows) * stride;
        const bool equal = width && (trial->unchecked[token] || !memcmp(got, expected, width * sizeof *got));
        const float allowed = equal ? 0 : allowed_error(trial, expected, width);
        for (size_t column = equal ? width : 0; column < length; column++) {
            const uint32_t right = column < width ? expected[column] : KQ_POISON_BITS;
            if (got[column] == right || (!port->integers && both_nan(got[column], right))) continue;
            if (column < width && fabsf(kq_float_of(got[column]) - kq_float_of(right)) < allowed) continue;
            least_column = KQ_MIN(least_column, column);
            most_column = KQ_MAX(most_column, column);
            last_row = row;
            if (wrong++) continue;
            kq_explain(trial, "%s[%zu][%zu] is ", port->name, row, column);
            explain_element(trial, port, got[column]);
            kq_explain(trial, ", should be ");
            explain_element(trial, port, right);
            if (width) kq_explain(trial, " (pool token %d)", sources[token]);
        }
        wrong_rows += wrong > wrong_before;
    }
    if (wrong)
        kq_explain(trial, "; %zu wrong of %dx%d, in %zu rows up to row %zu, columns %zu to %zu", wrong,
                   tokens * port->rows, port->width, wrong_rows, last_row, least_column, most_column);
}

static void compare_bad_id(kq_trial *trial, int tokens, const int *sources) {
    const kq_rig *rig = &trial->rig;
    const kq_matmul_op *op = &rig->op.matmul;
    const kq_port *ids = rig->ports;
    while (&ids->value != op->expert_ids) ids++;
    int32_t any = 0;
    for (int token = 0; token < tokens; token++)
        for (int slot = 0; slot < op->slots; slot++)
            any |= ((uint32_t *)kq_port_token(ids, sources[token]))[slot] >= (uint32_t)op->products[0].weight->experts;
    if (rig->bad_id != any) kq_explain(trial, "bad_id is %d, should be %d", rig->bad_id, any);
}

kq_status kq_trial_step(kq_trial *trial, kq_batch batch, const int *sources) {
    kq_rig *rig = &trial->rig;
    const uint64_t transfers = rig->device->step_transfers;
    KQ_TRY(kq_rig_step(rig, batch, sources));

    int output_sources[KQ_TRIAL_TOKENS], tokens = batch.tokens;
    if (kq_rig_over_outputs(rig)) {
        for (tokens = 0; tokens < batch.outputs; tokens++)
            output_sources[tokens] = sources[batch.output_tokens[tokens]];
        sources = output_sources;
    }
    for (int i = 0; i < rig->port_count && !*trial->failure; i++)
        if (rig->ports[i].output) compare_port(trial, i, tokens, sources);
    if (rig->watch_ids && !*trial->failure) compare_bad_id(trial, tokens, sources);
    if (rig->device->step_transfers != transfers && !*trial->failure)
        kq_explain(trial, "%d transfers fell inside the step", (int)(rig->device->step_transfers - transfers));
    return KQ_OK;
}
