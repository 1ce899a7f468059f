/* The routines that the firmware calls, written when a device opens. A format's two follow from its traits. */
#pragma once

#include "backend/tt/tensix/assembler.h"

/* The map of Dst, in planes. The work area keeps nothing from one routine to the next, except attention's dots.
 * Attention has the factors' planes too. */
enum { KQ_TT_WORK = 0, KQ_TT_FACTORS_AT = 64, KQ_TT_LEVELS_AT = 104, KQ_TT_SUMS_AT = KQ_TT_DST_PLANES - KQ_TT_TOKENS };

/* The arguments are `values`, `first` and `second`, in that order.
 *
 * expand(-, kq_tt_packed_unit, codes)  puts the unit's factors into Dst, and writes its codes as bytes, unless they are
 *                                      bytes already. If the scalar core has decoded the unit, `first` is its factors.
 * multiply(kq_tt_activations, codes, token)  adds the unit's terms to the token's sums. */
typedef struct {
    kq_tt_routine expand, multiply;
    int expand_instructions, multiply_instructions; /* Tensix instructions for a unit */
} kq_tt_format_routines;

enum { KQ_TT_MAX_FORMATS = 40 };

/* start()                          comes first.
 * clear(-, -, token)               zeroes a token's sums, which are a plane, and
 * collect(-, to, -)                writes those of all tokens.
 * clear_dots()                     zeroes 64 integer dots, and
 * add_key_dots(-, square, digits)  adds to them, as does add_value_dots.
 * start_span()                     resets the tallies. The next four take a kq_tt_softmax, and a plane in `lanes`.
 * score(.., units, lanes)          writes a page's scores, from its dots, and tallies them.
 * weigh(.., units, lanes)          turns the scores into weights, and tallies those and the powers.
 * encode(.., -, lanes)             turns the weights into kq_weight_code's.
 * merge(.., -, lanes)              adds the dots to 64 channels' weighted sums.
 * recall(keys, chunk, -)           adds a chunk of the state times its keys to token 0's sums.
 * update(keys, chunk, steps)       adds steps times keys to the chunk, and the result times the queries to the sums.
 *                                  The queries lie KQ_MAX_DELTA_HEAD_SIZE after the keys.
 * fold(gain, chunk, -)             applies kq_fold_gain to a chunk. */
typedef struct {
    uint32_t words[KQ_TT_ROUTINE_ROOM / 4];
    size_t bytes;
    kq_tt_common_routines common;
    kq_tt_format_routines formats[KQ_TT_MAX_FORMATS]; /* in the order of kq_format_at */
} kq_tt_routines;

kq_status kq_tt_write_routines(kq_tt_routines *routines);

/* The parts of that. */
kq_tt_storage kq_tt_storage_of(const kq_format *format);
kq_tt_attention_routines kq_tt_write_attention(kq_tt_assembler *as);
void kq_tt_write_expand(kq_tt_assembler *as, const kq_format *format);
void kq_tt_write_multiply(kq_tt_assembler *as, const kq_format *format);

/* Register 0 = fmaf(register 0, register 1, register 2), unless a step overflows or needs bits below 2^-126. It takes
 * all registers. */
void kq_tt_fuse(kq_tt_assembler *as);
/* a * b, where one of them and the result are raised by KQ_TT_RAISE. It takes registers 5 to 7. */
void kq_tt_multiply_raised(kq_tt_assembler *as, int to, int a, int b);

/* Parts of `expand`, which find the unit's strings in the work area. The second gathers the top bits of four groups'
 * indices into one more slice. */
void kq_tt_write_sliced_codes(kq_tt_assembler *as, const kq_format *format);
void kq_tt_write_top_bits(kq_tt_assembler *as, const kq_format *format, int first_group, int plane, int parity);
