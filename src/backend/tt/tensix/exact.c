/* IEEE 754's results from the vector unit's own arithmetic. Its multiply-add rounds correctly if the product has 24
 * bits, or if the addend is the larger and at most one bit cancels. */
#include "backend/tt/tensix/routines.h"

/* x + y = sum + the new y, exactly. */
static void add_exactly(kq_tt_assembler *as, int sum, int x, int y, int spare) {
    kq_tt_add(as, sum, x, y);
    kq_tt_subtract(as, spare, sum, x);
    kq_tt_subtract(as, y, y, spare);
    kq_tt_subtract(as, spare, sum, spare);
    kq_tt_subtract(as, x, x, spare);
    kq_tt_add(as, y, x, y);
}

static void drop_sign(kq_tt_assembler *as, int to, int from) {
    kq_tt_shift(as, to, from, 1, false);
    kq_tt_shift(as, to, to, -1, false);
}

/* By Boldo and Melquiond's method: the errors of the product and of the sum are added with rounding to odd, so that the
 * last addition is the only one that rounds. */
void kq_tt_fuse(kq_tt_assembler *as) {
    enum { X, Y, Z, PRODUCT, X_HIGH, Y_HIGH, ERROR, SUM, REST = X, INEXACT = Y };
    kq_tt_times(as, PRODUCT, X, Y);
    kq_tt_constant(as, Y_HIGH, 0xfffff000u);
    kq_tt_and(as, X_HIGH, X, Y_HIGH);
    kq_tt_and(as, Y_HIGH, Y, Y_HIGH);
    kq_tt_subtract(as, X, X, X_HIGH);
    kq_tt_subtract(as, Y, Y, Y_HIGH);
    kq_tt_multiply_subtract(as, ERROR, X_HIGH, Y_HIGH, PRODUCT);
    kq_tt_multiply_add(as, ERROR, X_HIGH, Y, ERROR);
    kq_tt_multiply_add(as, ERROR, X, Y_HIGH, ERROR);
    kq_tt_multiply_add(as, ERROR, X, Y, ERROR);

    add_exactly(as, SUM, Z, PRODUCT, Y);
    add_exactly(as, REST, PRODUCT, ERROR, Y);
    drop_sign(as, INEXACT, ERROR);
    kq_tt_subtract_from(as, INEXACT, KQ_TT_ZERO);
    kq_tt_xor(as, ERROR, REST);
    kq_tt_and(as, ERROR, ERROR, INEXACT);
    kq_tt_shift(as, ERROR, ERROR, -31, true); /* -1 if REST was rounded away from zero */
    kq_tt_add_integer(as, REST, ERROR);
    kq_tt_shift(as, INEXACT, INEXACT, -31, false);
    kq_tt_or(as, REST, INEXACT);
    kq_tt_add(as, X, SUM, REST);
}

/* Below the least normal number, adding that number rounds a product as a subnormal would be rounded. */
void kq_tt_multiply_raised(kq_tt_assembler *as, int to, int a, int b) {
    enum { BIAS = 5, SMALL, LEAST };
    const uint32_t least = kq_bits_of(0x1p-126f * KQ_TT_RAISE);
    kq_tt_times(as, BIAS, a, b);
    kq_tt_constant(as, LEAST, -least);
    drop_sign(as, SMALL, BIAS);
    kq_tt_add_integer(as, SMALL, LEAST);
    kq_tt_shift(as, SMALL, SMALL, -31, true);
    kq_tt_constant(as, LEAST, least);
    kq_tt_copy_sign(as, BIAS, LEAST);
    kq_tt_and(as, BIAS, BIAS, SMALL);
    kq_tt_multiply_add(as, to, a, b, BIAS);
    kq_tt_subtract(as, to, to, BIAS);
}
