/* One token's terms for a unit, in any quantized format: integer dots on the matrix unit, and the rest of the numerics
 * contract on the vector unit, where each lane is a row. */
#include "backend/tt/tensix/routines.h"

enum { PRODUCTS_AT = KQ_TT_WORK, DOTS_AT = KQ_TT_WORK + 16 }; /* planes */
enum { SHARED, DOT, FACTOR, SPARE, LOW, HIGH = LOW + 2 };     /* registers; the last two for each parity */

#define ACTIVATION(field, index) (offsetof(kq_tt_activations, field) + (index) * sizeof(float))

/* A is a slice of all 64 rows. B has that slice's activations in the row of their group, and zeros in the others, so
 * each group's dots gather in a row of their own. The groups' first slices make one pass, and their second another. */
static void write_dots(kq_tt_assembler *as, const kq_format *format) {
    const int sets = KQ_GROUP / kq_tt_span(format);
    kq_tt_clear_work(as);
    kq_tt_aim_sources(as, (kq_tt_place){KQ_TT_FIRST}, true, (kq_tt_place){KQ_TT_VALUES}, 1);
    for (int pass = 0; pass < 2; pass++) {
        kq_tt_seek_sources(as, pass);
        kq_tt_feed_a(as, 2);
        for (int group = 0; group < KQ_TT_GROUPS; group++) kq_tt_feed_b(as, 2, group == KQ_TT_GROUPS - 1);
        for (int group = 0; group < KQ_TT_GROUPS; group++) {
            const bool last = group == KQ_TT_GROUPS - 1;
            if (!last) kq_tt_feed_a(as, 2);
            kq_tt_multiply(as, PRODUCTS_AT + pass % sets * 8, format->max_code, last ? KQ_TT_LAST_B : KQ_TT_NEXT_B);
        }
    }
    /* Each span's dots become a plane of floats. */
    for (int set = 0; set < sets; set++)
        for (int half = 0; half < 2; half++) {
            kq_tt_load_rows(as, PRODUCTS_AT + 8 * set + half);
            for (int i = 0; i < 8; i++) kq_tt_to_float(as, i);
            for (int i = 0; i < 8; i++) kq_tt_store(as, i, DOTS_AT + (4 * half + i % 4) * sets + set, i / 4);
        }
}

static void broadcast_code_sum(kq_tt_assembler *as, const kq_format *format, int span) {
    kq_tt_broadcast(as, SHARED,
                    kq_tt_span(format) == KQ_GROUP ? ACTIVATION(group_sums, span) : ACTIVATION(slice_sums, span));
}

static void begin_span(kq_tt_assembler *as, const kq_format *format, int span) {
    if (!format->offset) return;
    broadcast_code_sum(as, format, span);
    kq_tt_scale(as, SHARED, (float)-format->offset);
}

static void load_dot(kq_tt_assembler *as, const kq_format *format, int span, int parity) {
    kq_tt_load(as, DOT, DOTS_AT + span, parity);
    if (format->offset) kq_tt_add(as, DOT, DOT, SHARED);
}

static void load_factor(kq_tt_assembler *as, int factor, int parity) {
    kq_tt_load(as, FACTOR, KQ_TT_FACTORS_AT + factor, parity);
}

/* kq_term, with the activations' d in SPARE. */
static void write_term(kq_tt_assembler *as, int dot, int factor, int parity) {
    load_factor(as, factor, parity);
    kq_tt_times(as, FACTOR, FACTOR, SPARE);
    kq_tt_times(as, dot, FACTOR, dot);
}

/* Integers are exact in a float up to 2^24, and a block's sum can be larger. So before LOW could get there, all of it
 * but a remainder of at most 64 moves to a high part, whose bias makes it round to multiples of 128. The sum of the two
 * then rounds once. */
static void write_scaled_sum(kq_tt_assembler *as, const kq_format *format) {
    const int spans = KQ_TT_UNIT / format->scale_span;
    const int most = KQ_MAX(format->max_scale, -format->min_scale) * format->scale_span * 127 *
                     KQ_MAX(format->offset, format->max_code - format->offset);
    const int exact_spans = ((1 << 24) - 64) / most;
    const bool carries = exact_spans < spans;
    const uint32_t bias = kq_bits_of(0x1.8p30f);
    as->failed |= !exact_spans;
    int high[2] = {HIGH, HIGH + 1}, spare = SPARE;
    for (int parity = 0; carries && parity < 2; parity++) kq_tt_constant(as, high[parity], bias);
    for (int span = 0; exact_spans && span < spans; span++) {
        begin_span(as, format, span);
        for (int parity = 0; parity < 2; parity++) {
            const int low = LOW + parity, old = high[parity];
            if (span && span % exact_spans == 0) {
                kq_tt_add(as, high[parity] = spare, old, low);
                kq_tt_subtract(as, spare = old, old, high[parity]);
                kq_tt_add(as, low, low, spare);
            }
            load_dot(as, format, span, parity);
            load_factor(as, KQ_TT_SCALES + span, parity);
            kq_tt_multiply_add(as, low, FACTOR, DOT, span ? low : KQ_TT_ZERO);
        }
    }
    if (carries) kq_tt_constant(as, spare, bias);
    for (int parity = 0; carries && parity < 2; parity++) {
        kq_tt_subtract(as, high[parity], high[parity], spare);
        kq_tt_add(as, LOW + parity, LOW + parity, high[parity]);
    }
}

static void write_wide_term(kq_tt_assembler *as, const kq_format *format) {
    write_scaled_sum(as, format);
    for (int span = 0; format->has_min && span < KQ_TT_UNIT / format->scale_span; span++) {
        broadcast_code_sum(as, format, span);
        for (int parity = 0; parity < 2; parity++) {
            load_factor(as, KQ_TT_MINS + span, parity);
            kq_tt_multiply_add(as, HIGH + parity, FACTOR, SHARED, span ? HIGH + parity : KQ_TT_ZERO);
        }
    }
    kq_tt_broadcast(as, SPARE, ACTIVATION(d, 0));
    for (int parity = 0; parity < 2; parity++) {
        write_term(as, LOW + parity, KQ_TT_D, parity);
        if (format->has_min) {
            write_term(as, HIGH + parity, KQ_TT_DMIN, parity);
            kq_tt_subtract(as, LOW + parity, LOW + parity, HIGH + parity);
        }
        kq_tt_load_indexed(as, DOT, KQ_TT_SUMS_AT, parity);
        kq_tt_add(as, LOW + parity, DOT, LOW + parity);
    }
}

static void write_narrow_terms(kq_tt_assembler *as, const kq_format *format) {
    for (int parity = 0; parity < 2; parity++) kq_tt_load_indexed(as, LOW + parity, KQ_TT_SUMS_AT, parity);
    for (int span = 0; span < KQ_TT_UNIT / format->term_span; span++) {
        const int group = span * format->term_span / KQ_GROUP;
        begin_span(as, format, span);
        kq_tt_broadcast(as, SPARE, ACTIVATION(d, group));
        if (format->has_min) kq_tt_broadcast(as, HIGH, ACTIVATION(sum, group));
        for (int parity = 0; parity < 2; parity++) {
            load_dot(as, format, span, parity);
            write_term(as, DOT, KQ_TT_SCALES + span, parity);
            if (format->has_min) {
                load_factor(as, KQ_TT_MINS + span, parity);
                kq_tt_times(as, FACTOR, FACTOR, HIGH);
                kq_tt_subtract(as, DOT, DOT, FACTOR);
            }
            kq_tt_add(as, LOW + parity, LOW + parity, DOT);
        }
    }
}

void kq_tt_write_multiply(kq_tt_assembler *as, const kq_format *format) {
    write_dots(as, format);
    if (format->family == KQ_FAMILY_WIDE) write_wide_term(as, format);
    else write_narrow_terms(as, format);
    for (int parity = 0; parity < 2; parity++) kq_tt_store_indexed(as, LOW + parity, KQ_TT_SUMS_AT, parity);
}
