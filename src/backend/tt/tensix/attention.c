/* Attention's work for each position: integer dots on the matrix unit, and the softmax and the merge of a span on the
 * vector unit. All has the reference's bits, although this unit has no subnormals and no fused multiply-add. */
#include "backend/tt/tensix/routines.h"

enum { UNITS_AT = KQ_TT_FACTORS_AT, LANES_AT = UNITS_AT + 2, POWERS_AT, TALLIES_AT }; /* planes */
enum { X, Y, Z, POLYNOMIAL, SPARE };                                                  /* registers */

static const kq_tt_place first = {KQ_TT_FIRST}, second = {KQ_TT_SECOND};

#define BROADCAST(to, field) kq_tt_broadcast(as, to, offsetof(kq_tt_softmax, field))

/* ---- Dots: each octet of a square gives a row for each digit, with a column for each byte of eight codes ---- */

static void write_add_dots(kq_tt_assembler *as, bool transposed) {
    kq_tt_aim_sources(as, first, transposed, second, sizeof(kq_tt_digits) / KQ_TT_SLICE);
    kq_tt_seek_sources(as, 0);
    kq_tt_feed_b(as, 0, true);
    kq_tt_feed_a(as, 1);
    for (int i = 0; i < 8; i++) {
        if (i < 7) kq_tt_feed_a(as, 1);
        kq_tt_multiply(as, KQ_TT_WORK + i % 2 * 8, 255, i == 7 ? KQ_TT_LAST_B : i % 2 ? KQ_TT_NEXT_B : KQ_TT_SAME_B);
    }
}

static void write_add_key_dots(kq_tt_assembler *as) { write_add_dots(as, true); }
static void write_add_value_dots(kq_tt_assembler *as) { write_add_dots(as, false); }

/* X = 32 of the dots, as floats. */
static void load_dots(kq_tt_assembler *as, int half) {
    kq_tt_load_rows(as, KQ_TT_WORK + 8 * half);
    for (int byte = 0; byte < 2; byte++)
        for (int digit = 0; digit < 3; digit++) {
            const int part = 4 * byte + digit;
            kq_tt_swap_encoding(as, part);
            if (!part) continue;
            kq_tt_shift(as, part, part, 8 * byte + 7 * digit, false);
            kq_tt_add_integer(as, X, part);
        }
    BROADCAST(Y, unbias);
    kq_tt_add_integer(as, X, Y);
    kq_tt_swap_encoding(as, X);
    kq_tt_to_float(as, X);
}

/* ---- The softmax: each lane is a position ---- */

/* All ones in the lanes that the query sees. */
static void mask_visible(kq_tt_assembler *as, int to, int half) {
    BROADCAST(to, visible);
    kq_tt_shift(as, to, to, 1, false);
    kq_tt_subtract_from(as, to, KQ_TT_TWICE_LANE);
    kq_tt_constant(as, SPARE, KQ_TT_SIDE * half);
    kq_tt_add_integer(as, to, SPARE);
    kq_tt_shift(as, to, to, -31, true);
}

/* Takes the four octets of a vector, in order, into the first eight lanes of a tally. */
static void tally(kq_tt_assembler *as, kq_tt_tally which, int plane, int half) {
    enum { TOTAL = 4 };
    kq_tt_load(as, 0, plane, half);
    kq_tt_load(as, TOTAL, TALLIES_AT + (int)which / 2, (int)which % 2);
    kq_tt_transpose(as);
    for (int octet = 0; octet < 4; octet++)
        if (which == KQ_TT_TOP_SCORE || which == KQ_TT_TOP_WEIGHT) kq_tt_sort(as, octet, TOTAL);
        else kq_tt_add(as, TOTAL, TOTAL, octet);
    kq_tt_store(as, TOTAL, TALLIES_AT + (int)which / 2, (int)which % 2);
}

static void write_results(kq_tt_assembler *as) {
    kq_tt_pack(as, second, LANES_AT, 1);
    kq_tt_pack(as, (kq_tt_place){KQ_TT_VALUES, offsetof(kq_tt_softmax, tallies)}, TALLIES_AT, KQ_TT_TALLIES / 2);
}

static void write_start_span(kq_tt_assembler *as) {
    kq_tt_constant(as, X, KQ_TT_MINUS_INFINITY);
    for (int which = 0; which < KQ_TT_TALLIES; which++)
        kq_tt_store(as, which == KQ_TT_TOP_SCORE ? X : KQ_TT_ZERO, TALLIES_AT + which / 2, which % 2);
}

static void write_score(kq_tt_assembler *as) {
    kq_tt_unpack(as, UNITS_AT, first, 1);
    for (int half = 0; half < 2; half++) {
        load_dots(as, half);
        kq_tt_load(as, Y, UNITS_AT, half);
        kq_tt_times(as, X, X, Y);
        mask_visible(as, Y, half);
        kq_tt_constant(as, Z, KQ_TT_MINUS_INFINITY);
        kq_tt_xor(as, X, Z);
        kq_tt_and(as, X, X, Y);
        kq_tt_xor(as, X, Z);
        kq_tt_store(as, X, LANES_AT, half);
        tally(as, KQ_TT_TOP_SCORE, LANES_AT, half);
    }
    write_results(as);
    kq_tt_clear_sources(as);
}

/* X = kq_softmax_exp2(X), raised. In each step of the polynomial the addend is the larger. */
static void raise_two(kq_tt_assembler *as) {
    static const float coefficients[] = {0.00966636852f, 0.0559219758f, 0.240223490f, 0.693121034f, 1};
    kq_tt_constant(as, Y, kq_bits_of(-127));
    kq_tt_sort(as, Y, X);
    kq_tt_constant(as, Y, kq_bits_of(1));
    kq_tt_sort(as, X, Y);
    kq_tt_constant(as, Y, kq_bits_of(KQ_ROUNDER + 127));
    kq_tt_add(as, Z, X, Y);
    kq_tt_subtract(as, Y, Z, Y);
    kq_tt_subtract(as, X, X, Y);
    for (size_t i = 0; i < KQ_COUNT(coefficients); i++) {
        kq_tt_constant(as, i ? Y : POLYNOMIAL, kq_bits_of(coefficients[i]));
        if (i) kq_tt_multiply_add(as, POLYNOMIAL, POLYNOMIAL, X, Y);
    }
    kq_tt_shift(as, Z, Z, 23, false);
    kq_tt_scale(as, Z, KQ_TT_RAISE);
    kq_tt_multiply_raised(as, X, POLYNOMIAL, Z);
}

static void write_weigh(kq_tt_assembler *as) {
    kq_tt_unpack(as, UNITS_AT, first, 2);
    kq_tt_unpack(as, LANES_AT, second, 1);
    for (int half = 0; half < 2; half++) {
        kq_tt_load(as, X, LANES_AT, half);
        BROADCAST(Y, score_limit);
        kq_tt_subtract(as, Z, KQ_TT_ZERO, Y);
        kq_tt_sort(as, X, Y);
        kq_tt_sort(as, Z, X);
        BROADCAST(Y, logit_unit);
        BROADCAST(Z, minus_max);
        kq_tt_fuse(as);
        raise_two(as);
        mask_visible(as, Z, half);
        kq_tt_load(as, Y, UNITS_AT + 1, half);
        kq_tt_and(as, X, X, Z);
        kq_tt_and(as, Y, Y, Z);
        kq_tt_store(as, X, POWERS_AT, half);
        kq_tt_multiply_raised(as, X, X, Y);
        kq_tt_store(as, X, LANES_AT, half);
        tally(as, KQ_TT_POWER_SUM, POWERS_AT, half);
        tally(as, KQ_TT_TOP_WEIGHT, LANES_AT, half);
        tally(as, KQ_TT_WEIGHT_SUM, LANES_AT, half);
    }
    write_results(as);
}

static void write_encode(kq_tt_assembler *as) {
    kq_tt_unpack(as, LANES_AT, second, 1);
    BROADCAST(Y, inverse_unit);
    kq_tt_constant(as, Z, kq_bits_of(KQ_ROUNDER));
    for (int half = 0; half < 2; half++) {
        kq_tt_load(as, X, LANES_AT, half);
        kq_tt_multiply_add(as, X, X, Y, Z);
        kq_tt_store(as, X, LANES_AT, half);
    }
    kq_tt_pack(as, second, LANES_AT, 1);
}

/* Each lane is a channel. The dots are whole numbers, so kq_tt_fuse meets nothing below the least raised subnormal. */
static void write_merge(kq_tt_assembler *as) {
    kq_tt_unpack(as, LANES_AT, second, 1);
    for (int half = 0; half < 2; half++) {
        load_dots(as, half);
        kq_tt_load(as, Z, LANES_AT, half);
        BROADCAST(Y, old_factor);
        kq_tt_multiply_raised(as, Z, Z, Y);
        BROADCAST(Y, dot_factor);
        kq_tt_fuse(as);
        kq_tt_store(as, X, LANES_AT, half);
    }
    kq_tt_pack(as, second, LANES_AT, 1);
    kq_tt_clear_sources(as);
}

kq_tt_attention_routines kq_tt_write_attention(kq_tt_assembler *as) {
    kq_tt_attention_routines routines;
    routines.clear_dots = kq_tt_write_routine(as, kq_tt_clear_work);
    routines.add_key_dots = kq_tt_write_routine(as, write_add_key_dots);
    routines.add_value_dots = kq_tt_write_routine(as, write_add_value_dots);
    routines.start_span = kq_tt_write_routine(as, write_start_span);
    routines.score = kq_tt_write_routine(as, write_score);
    routines.weigh = kq_tt_write_routine(as, write_weigh);
    routines.encode = kq_tt_write_routine(as, write_encode);
    routines.merge = kq_tt_write_routine(as, write_merge);
    return routines;
}
