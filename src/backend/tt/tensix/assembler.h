/* Writes routines for a tile's Tensix coprocessor: straight runs of its instructions, which the firmware calls as
 *
 *   void routine(const void *values, const void *first, uintptr_t second);
 *
 * Every wait between the coprocessor's units, and every gap that the hardware fails to leave by itself, is placed by
 * assembler.c and nowhere else. A routine ends with all units idle. */
#pragma once

#include "backend/tt/abi.h"

/* Dst, the coprocessor's working memory, is addressed here in planes: 4 of its rows of 16 words. The vector unit sees a
 * plane as two vectors, its even and its odd words. The matrix unit writes two planes at once. */
enum { KQ_TT_DST_PLANES = 128, KQ_TT_CONFIG_WORDS = 256 };

typedef struct {
    uint32_t *words;
    size_t count;
    bool failed;
    int instructions; /* Tensix instructions in the routine so far */

    uint32_t busy;    /* the units that may still be at work */
    int slow_result;  /* the register that the last instruction writes late, or -1 */
    uint32_t half[2]; /* the instructions, less their immediates, that two RISC-V registers hold */
    bool upper_zero;  /* of the register that configuration goes through */
    bool known[KQ_TT_CONFIG_WORDS];
    uint32_t config[KQ_TT_CONFIG_WORDS];
    int readable_at[KQ_TT_DST_PLANES / 2];
    uint8_t written[KQ_TT_DST_PLANES]; /* a bit for each parity */
} kq_tt_assembler;

/* An offset in bytes from an argument that points into the tile's first MiB. */
typedef enum { KQ_TT_VALUES = 10, KQ_TT_FIRST, KQ_TT_SECOND } kq_tt_argument; /* RISC-V registers */
typedef struct {
    kq_tt_argument base;
    int offset;
} kq_tt_place;

kq_tt_routine kq_tt_begin(kq_tt_assembler *as);
int kq_tt_end(kq_tt_assembler *as); /* returns the count of Tensix instructions */
kq_tt_routine kq_tt_write_routine(kq_tt_assembler *as, void (*write)(kq_tt_assembler *)); /* between those two */
/* Sets all the state that routines rely on, whatever it was. */
void kq_tt_set_up(kq_tt_assembler *as);

/* ---- Moving planes between the tile's memory and Dst ---- */

void kq_tt_unpack(kq_tt_assembler *as, int plane, kq_tt_place from, int planes);
void kq_tt_pack(kq_tt_assembler *as, kq_tt_place to, int plane, int planes);

/* ---- The matrix unit: Dst[8][16] += B[8][16] A[16][16], with A unsigned and B in sign and magnitude ---- */

/* Prepares to feed A, four matrices at a time, and B, `b_rows` rows at a time. */
void kq_tt_aim_sources(kq_tt_assembler *as, kq_tt_place a, bool transposed, kq_tt_place b, int b_rows);
/* The next feeds start from this item of each source. */
void kq_tt_seek_sources(kq_tt_assembler *as, int item);
/* These then move on by `step` items. Successive feeds of B land nine rows apart, until the `last`. */
void kq_tt_feed_a(kq_tt_assembler *as, int step);
void kq_tt_feed_b(kq_tt_assembler *as, int step, bool last);

typedef enum { KQ_TT_SAME_B, KQ_TT_NEXT_B, KQ_TT_LAST_B } kq_tt_then;
/* Adds eight rows of B times each of the four matrices of A to eight planes. A's entries are at most `max_code`. */
void kq_tt_multiply(kq_tt_assembler *as, int plane, int max_code, kq_tt_then then);
/* Zeroes the first half of Dst, for the matrix unit to add to. */
void kq_tt_clear_work(kq_tt_assembler *as);
/* Products rely on B being zero wherever they do not feed it. */
void kq_tt_clear_sources(kq_tt_assembler *as);

/* ---- The vector unit. Registers 0 to 7 can be written ---- */

enum { KQ_TT_ZERO = 9, KQ_TT_ONE = 10, KQ_TT_TWICE_LANE = 15 };

/* kq_tt_clear_work leaves planes undefined until both parities are written. Loading one with only one is refused. */
void kq_tt_load(kq_tt_assembler *as, int to, int plane, int parity);
void kq_tt_store(kq_tt_assembler *as, int from, int plane, int parity);
/* As those, at `plane` plus the second argument. */
void kq_tt_load_indexed(kq_tt_assembler *as, int to, int plane, int parity);
void kq_tt_store_indexed(kq_tt_assembler *as, int from, int plane, int parity);

/* Into every lane: a constant, or the word at this offset in bytes from `values`. */
void kq_tt_constant(kq_tt_assembler *as, int to, uint32_t bits);
void kq_tt_broadcast(kq_tt_assembler *as, int to, size_t offset);

/* Floats. A product or a sum alone is rounded as IEEE 754 says, but subnormals count as zero. */
void kq_tt_multiply_add(kq_tt_assembler *as, int to, int a, int b, int c);
void kq_tt_multiply_subtract(kq_tt_assembler *as, int to, int a, int b, int c);
void kq_tt_scale(kq_tt_assembler *as, int reg, float factor); /* one that bf16 holds */
void kq_tt_sort(kq_tt_assembler *as, int lesser, int greater);
void kq_tt_copy_sign(kq_tt_assembler *as, int sign_and_result, int magnitude);
static inline void kq_tt_add(kq_tt_assembler *as, int to, int a, int b) { kq_tt_multiply_add(as, to, KQ_TT_ONE, a, b); }
static inline void kq_tt_subtract(kq_tt_assembler *as, int to, int a, int b) {
    kq_tt_multiply_subtract(as, to, KQ_TT_ONE, a, b);
}
static inline void kq_tt_times(kq_tt_assembler *as, int to, int a, int b) {
    kq_tt_multiply_add(as, to, a, b, KQ_TT_ZERO);
}

/* Integers. A negative shift is to the right. */
void kq_tt_shift(kq_tt_assembler *as, int to, int from, int bits, bool arithmetic);
void kq_tt_shift_by(kq_tt_assembler *as, int reg, int bits_register);
void kq_tt_and(kq_tt_assembler *as, int to, int a, int b);
void kq_tt_or(kq_tt_assembler *as, int to, int other);
void kq_tt_xor(kq_tt_assembler *as, int to, int other);
void kq_tt_add_integer(kq_tt_assembler *as, int to, int other);
void kq_tt_subtract_from(kq_tt_assembler *as, int to, int minuend);
void kq_tt_swap_encoding(kq_tt_assembler *as, int reg); /* two's complement to sign and magnitude, or back */
void kq_tt_to_float(kq_tt_assembler *as, int reg);      /* from sign and magnitude */

/* A register is four rows of eight lanes. This transposes the rows of registers 0 to 3, and those of 4 to 7. */
void kq_tt_transpose(kq_tt_assembler *as);
/* Loads the first plane of four results of the matrix unit, `plane` and every second one after it, so that register
 * 4 * parity + r has row r of all four. */
void kq_tt_load_rows(kq_tt_assembler *as, int plane);
