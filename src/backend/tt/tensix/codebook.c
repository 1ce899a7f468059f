/* Decodes the sliced layout (layout.h) on the vector unit, which cannot look anything up. Each bit of a register
 * belongs to another index, so one logical instruction works on 1,024 of them, and the codebook becomes a circuit. */
#include "backend/tt/tensix/routines.h"
#include "format/codebooks.h"

enum { LOW_BITS = 5, HIGH_BITS = KQ_TT_INDEX_BITS - LOW_BITS, QUARTETS = 1 << (LOW_BITS - 2), SUBSETS = 15 };
enum { WEIGHTS = 4, LEVEL_BITS = 3, ENTRY_BITS = WEIGHTS * LEVEL_BITS };

/* Dst is addressed here in vectors, two to a plane. The codes take the place of the subsets. */
enum {
    INPUT = 2 * (KQ_TT_WORK + KQ_TT_STRING_PLANES),
    ENTRIES = INPUT + 2 * KQ_TT_SLICED_PLANES,
    HIGH_TERMS = ENTRIES + 2 * ENTRY_BITS,
    LOW_SUBSETS = HIGH_TERMS + (1 << HIGH_BITS),
    END = LOW_SUBSETS + QUARTETS * SUBSETS,
    CODES = LOW_SUBSETS,
};
_Static_assert(END <= 2 * KQ_TT_SUMS_AT, "the sums outlive a unit");

static void load(kq_tt_assembler *as, int to, int vector) { kq_tt_load(as, to, vector / 2, vector % 2); }
static void store(kq_tt_assembler *as, int from, int vector) { kq_tt_store(as, from, vector / 2, vector % 2); }

/* ---- The circuit. A term says, for each index, whether some of its bits have one value ---- */

/* Four terms of the low bits make a quartet, and every subset of a quartet is kept. */
static int subset_at(int quartet, uint32_t members) { return LOW_SUBSETS + quartet * SUBSETS + (int)members - 1; }
static int low_term_at(int value) { return subset_at(value / 4, 1 << value % 4); }
static int high_term_at(int value) { return HIGH_TERMS + value; }

static void write_terms(kq_tt_assembler *as, int (*term_at)(int), int first_bit, int bits, int parity) {
    enum { BIT, CLEAR, SET };
    kq_tt_constant(as, CLEAR, ~0u);
    store(as, CLEAR, term_at(0));
    for (int bit = 0; bit < bits; bit++) {
        const int own = first_bit + bit;
        if (own < KQ_TT_INDEX_BITS - 1) load(as, BIT, INPUT + 2 * own + parity);
        else load(as, BIT, ENTRIES + parity);
        for (int value = 0; value < 1 << bit; value++) {
            load(as, CLEAR, term_at(value));
            kq_tt_and(as, SET, CLEAR, BIT);
            kq_tt_xor(as, CLEAR, SET);
            store(as, CLEAR, term_at(value));
            store(as, SET, term_at(value | 1 << bit));
        }
    }
}

/* In Gray's order, each subset is the last with one member changed. */
static void write_subsets(kq_tt_assembler *as, int quartet) {
    enum { SUBSET = 4 };
    for (int member = 0; member < 4; member++) load(as, member, low_term_at(4 * quartet + member));
    load(as, SUBSET, low_term_at(4 * quartet));
    for (uint32_t step = 2; step <= SUBSETS; step++) {
        const uint32_t members = step ^ step >> 1;
        kq_tt_xor(as, SUBSET, __builtin_ctz(step));
        if (members & (members - 1)) store(as, SUBSET, subset_at(quartet, members));
    }
}

static int quartets_in(uint32_t set) { return __builtin_popcount((set | set >> 1 | set >> 2 | set >> 3) & 0x11111111); }

/* One bit of the entries. A sorted codebook has long runs of ones, which are cheaper as their complement. */
static void write_entry_bit(kq_tt_assembler *as, const uint32_t *codebook, int bit, int to) {
    enum { RESULT, LOW, TERM };
    kq_tt_constant(as, RESULT, 0);
    for (int high = 0; high < 1 << HIGH_BITS; high++) {
        uint32_t set = 0;
        for (int low = 0; low < 1 << LOW_BITS; low++) set |= (codebook[high << LOW_BITS | low] >> bit & 1) << low;
        if (!set) continue;
        const bool complement = quartets_in(~set) < quartets_in(set);
        if (complement) set = ~set;
        for (int quartet = 0, taken = 0; quartet < QUARTETS; quartet++) {
            const uint32_t members = set >> 4 * quartet & 15;
            if (!members) continue;
            load(as, taken ? TERM : LOW, subset_at(quartet, members));
            if (taken++) kq_tt_xor(as, LOW, TERM);
        }
        load(as, TERM, high_term_at(high));
        if (complement) kq_tt_xor(as, RESULT, TERM);
        if (!set) continue;
        kq_tt_and(as, LOW, LOW, TERM);
        kq_tt_xor(as, RESULT, LOW);
    }
    store(as, RESULT, to);
}

static int entry_bit_at(int which, int level_bit, int parity) {
    return ENTRIES + 2 * (level_bit * WEIGHTS + which) + parity;
}

/* A byte of an entry is 16 plus an odd magnitude, and so has its level in bits 1 to 3. */
static void look_up(kq_tt_assembler *as, const kq_format *format, int first_group, int parity) {
    const uint32_t *codebook = (const uint32_t *)&kq_host_codebooks + format->codebook_first;
    kq_tt_write_top_bits(as, format, first_group, ENTRIES / 2, parity);
    write_terms(as, low_term_at, 0, LOW_BITS, parity);
    write_terms(as, high_term_at, LOW_BITS, HIGH_BITS, parity);
    for (int quartet = 0; quartet < QUARTETS; quartet++) write_subsets(as, quartet);
    for (int weight = 0; weight < WEIGHTS; weight++)
        for (int bit = 0; bit < LEVEL_BITS; bit++)
            write_entry_bit(as, codebook, 8 * weight + 1 + bit, entry_bit_at(weight, bit, parity));
}

/* ---- From slices to bytes ---- */

enum { MASK = 4, SPARE, ONES };

/* Transposes registers 0 to 3, each taken as runs of four fields of `width` bits. */
static void transpose_fields(kq_tt_assembler *as, int width) {
    for (int apart = 1; apart <= 2; apart++) {
        const int shift = apart * width;
        kq_tt_constant(as, MASK, ~0u / ((1u << shift) + 1));
        for (int low = 0; low < 4; low++) {
            if (low & apart) continue;
            kq_tt_shift(as, SPARE, low, -shift, false);
            kq_tt_xor(as, SPARE, low + apart);
            kq_tt_and(as, SPARE, SPARE, MASK);
            kq_tt_xor(as, low + apart, SPARE);
            kq_tt_shift(as, SPARE, SPARE, shift, false);
            kq_tt_xor(as, low, SPARE);
        }
    }
}

/* A code is odd. Above that bit stand the level, inverted if the weight is negative, and whether it is positive. */
static void write_bytes(kq_tt_assembler *as, int parity) {
    for (int bit = 0; bit < LEVEL_BITS; bit++) {
        for (int weight = 0; weight < WEIGHTS; weight++) load(as, weight, entry_bit_at(weight, bit, parity));
        transpose_fields(as, 8);
        for (int group = 0; group < KQ_TT_SLICED_GROUPS; group++) store(as, group, entry_bit_at(group, bit, parity));
    }
    for (int group = 0; group < KQ_TT_SLICED_GROUPS; group++) {
        load(as, SPARE, INPUT + 2 * (KQ_TT_SIGN_PLANES_AT + group) + parity);
        kq_tt_constant(as, LEVEL_BITS, ~0u);
        for (int bit = 0; bit <= LEVEL_BITS; bit++) {
            if (bit < LEVEL_BITS) load(as, bit, entry_bit_at(group, bit, parity));
            kq_tt_xor(as, bit, SPARE);
        }
        transpose_fields(as, 1);
        kq_tt_constant(as, MASK, KQ_EACH_BYTE(30));
        kq_tt_constant(as, ONES, KQ_EACH_BYTE(1));
        for (int plane = 0; plane < 8; plane++) {
            kq_tt_shift(as, SPARE, plane % 4, plane < 4 ? 1 : -3, false);
            kq_tt_and(as, SPARE, SPARE, MASK);
            kq_tt_or(as, SPARE, ONES);
            store(as, SPARE, CODES + 2 * (8 * group + plane) + parity);
        }
    }
}

void kq_tt_write_sliced_codes(kq_tt_assembler *as, const kq_format *format) {
    for (int vector = ENTRIES; vector < KQ_TT_DST_PLANES; vector++) store(as, KQ_TT_ZERO, vector); /* see kq_tt_load */
    for (int group = 0; group < KQ_TT_GROUPS; group += KQ_TT_SLICED_GROUPS) {
        kq_tt_unpack(as, INPUT / 2, (kq_tt_place){KQ_TT_FIRST, (int)kq_tt_code_bytes(format, group)},
                     KQ_TT_SLICED_PLANES);
        for (int parity = 0; parity < 2; parity++) look_up(as, format, group, parity);
        for (int parity = 0; parity < 2; parity++) write_bytes(as, parity);
        kq_tt_pack(as, (kq_tt_place){KQ_TT_SECOND, group * 8 * KQ_TT_PLANE}, CODES / 2, 8 * KQ_TT_SLICED_GROUPS);
    }
}
