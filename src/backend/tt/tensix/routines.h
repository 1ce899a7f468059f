/* The routines that the firmware calls, written when a device opens. A format's two follow from its traits. */
#pragma once

#include "backend/tt/tensix/assembler.h"

/* The map of Dst, in planes. The work area keeps nothing from one routine to the next, except attention's dots. */
enum { KQ_TT_WORK = 0, KQ_TT_FACTORS_AT = 64, KQ_TT_LEVELS_AT = 104, KQ_TT_SUMS_AT = KQ_TT_DST_PLANES - KQ_TT_TOKENS };

/* The arguments are `values`, `first` and `second`, in that order.
 *
 * expand(-, kq_tt_packed_unit, codes)  puts the unit's factors into Dst, and writes its codes as bytes, unless they are
 *                                      bytes already. If the scalar core has decoded the unit, `first` is its factors.
 * multiply(kq_tt_activations, codes, token)  adds the unit's terms to the token's sums. */
typedef struct {
    kq_tt_routine expand, multiply;
    bool vector_decoded;
    int expand_instructions, multiply_instructions; /* Tensix instructions for a unit */
} kq_tt_format_routines;

enum { KQ_TT_MAX_FORMATS = 40 };

/* start()                          comes first.
 * clear(-, -, token)               zeroes a token's sums, which are a plane, and
 * collect(-, to, -)                writes those of all tokens.
 * clear_dots()                     zeroes 64 integer dots,
 * add_key_dots(-, square, digits)  adds to them, as does add_value_dots, and
 * collect_dots(-, to, -)           writes them: dot 8 * octet + i at 16 * (octet % 4) + 2 * i + octet / 4.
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
bool kq_tt_is_vector_decoded(const kq_format *format);
void kq_tt_write_expand(kq_tt_assembler *as, const kq_format *format);
void kq_tt_write_multiply(kq_tt_assembler *as, const kq_format *format);
