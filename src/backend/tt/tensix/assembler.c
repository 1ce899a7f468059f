/* Encodings, and the rules of ordering, from Tenstorrent's tt-isa-documentation for Blackhole. The simulator checks the
 * former but not the latter. */
#include "backend/tt/tensix/assembler.h"

#include <string.h>

/* clang-format off */
enum {
    NOP = 0x02, ZEROACC = 0x10, ZEROSRC = 0x11, MVMUL = 0x26, SETRWC = 0x37, PACR = 0x41, UNPACR = 0x42,
    SETDMAREG = 0x45, SETADCXY = 0x51, SETADCZW = 0x54, SETADCXX = 0x5e, SFPLOAD = 0x70, SFPLOADI = 0x71,
    SFPSTORE = 0x72, SFPMULI = 0x74, SFPIADD = 0x79, SFPSHFT = 0x7a, SFPAND = 0x7e, SFPOR = 0x7f, SFPMAD = 0x84,
    SFPSETSGN = 0x89, SFPENCC = 0x8a, SFPTRANSP = 0x8c, SFPXOR = 0x8d, SFPNOP = 0x8f, SFPCAST = 0x90, SFPCONFIG = 0x91,
    SFPSWAP = 0x92, STALLWAIT = 0xa2, WRCFG = 0xb0, SETC16 = 0xb2,
};

/* Words of the shared configuration, and of the thread's own. */
enum {
    FORMATS = 1, PACK_STRIDES = 12, PACK_READ = 18, PACK_EDGE = 24, PACK_COUNTERS = 28, A_OUT_STRIDE = 57,
    B_OUT_STRIDE = 59, A_INPUT = 64, A_DEPTH = 65, PACK_TO = 69, PACK_FORMATS = 70, A_OUTPUT = 72, A_TARGET = 73,
    A_FROM = 76, A_TO = 84, A_WIDTH = 86, B_INPUT = 112, B_DEPTH = 113, B_OUTPUT = 120, B_TARGET = 121, B_FROM = 124,
    PACK_FROM = 180,
};
enum { THREAD_A_ROWS = 5, THREAD_SOURCE_STEPS = 12, THREAD_DST_STEPS = 28, THREAD_PACK_STEPS = 37, THREAD_BIAS = 47 };
/* clang-format on */

enum { INT32 = 8, INT8 = 14, UNCOMPRESSED = 1 << 4, BURST = 1024 /* elements that one UNPACR moves */ };
enum { COUNTERS_A = 1 << 21, COUNTERS_B = 2 << 21, COUNTERS_PACK = 4 << 21 };

/* STALLWAIT's conditions. */
enum { SCALAR = 1, UNPACKERS = 6, PACKER = 8, MATRIX = 0x10, VECTOR = 0x800, BLOCK_ALL = 0x1ff << 15 };

/* How the matrix unit's counters move after an instruction. It multiplies in four phases, each of part of the bits, and
 * rests in phase 1: phases 1 and 3 are enough if A has five bits. */
enum { STAY, NEXT_A, NEXT_PHASE, NEXT_ODD_PHASE, NEXT_B, NEXT_B_ODD, ONLY_PHASE, STEP_KINDS };

enum { BOTH_PARITIES = 3, CLEARED_PLANES = KQ_TT_DST_PLANES / 2 };

enum { T0 = 5, T1 = 6, PORT = 7, HALVES = 28 }; /* RISC-V registers */
#define INSTRUCTION_PORT 0xffe40000u

/* ---- RISC-V ---- */

static void put(kq_tt_assembler *as, uint32_t word) {
    if (as->count < KQ_TT_ROUTINE_ROOM / sizeof word) as->words[as->count++] = word;
    else as->failed = true;
}

static void load_upper(kq_tt_assembler *as, uint32_t to, uint32_t word) { put(as, word | to << 7 | 0x37); }

enum { ADD_IMMEDIATE = 0x13, SHIFT_LEFT = 0x1013, SHIFT_RIGHT = 0x5013, LOAD_HALF = 0x5003, RETURN = 0x8067 };
static void immediate(kq_tt_assembler *as, uint32_t operation, uint32_t to, uint32_t from, int value) {
    as->failed |= value >= 2048;
    put(as, (uint32_t)value << 20 | from << 15 | to << 7 | operation);
}

/* Issues the Tensix instruction T0 | `other`. */
static void push(kq_tt_assembler *as, uint32_t other) {
    put(as, other << 20 | T0 << 15 | T0 << 7 | 0x6033);
    put(as, T0 << 20 | PORT << 15 | 0x2023);
    as->instructions++;
}

/* In the instruction stream, a Tensix instruction is rotated into the space of compressed ones. */
static void issue(kq_tt_assembler *as, uint32_t opcode, uint32_t fields) {
    const uint32_t word = opcode << 24 | fields;
    put(as, word << 2 | word >> 30);
    as->instructions++;
}

/* ---- Ordering ---- */

static void wait_for_all(kq_tt_assembler *as) {
    if (as->busy) issue(as, STALLWAIT, BLOCK_ALL | as->busy);
    as->busy = 0;
}

/* A unit starts only when all others are idle. The exception is feeding the matrix unit, which the hardware orders by
 * handing the banks of A and B back and forth. */
static void use(kq_tt_assembler *as, uint32_t unit, uint32_t alongside) {
    if (as->busy & ~(unit | alongside)) wait_for_all(as);
    as->busy |= unit;
    as->slow_result = -1;
}

/* A multiply-add takes two cycles, and the hardware overlooks some of the instructions that read its result. So it gets
 * a gap before any reader other than a store or another of its kind. */
static void vector(kq_tt_assembler *as, uint32_t opcode, uint32_t fields, uint32_t reads) {
    if (as->slow_result >= 0 && reads >> as->slow_result & 1) issue(as, SFPNOP, 0);
    use(as, VECTOR, 0);
    issue(as, opcode, fields);
}

/* What was written to Dst cannot be read for four cycles. */
static void let_store_land(kq_tt_assembler *as, int plane) {
    while (as->instructions < as->readable_at[plane / 2]) vector(as, SFPNOP, 0, 0);
}

/* No unit may be at work while its configuration changes, or start in the cycle after. */
static void write_config(kq_tt_assembler *as, int word, uint32_t upper) {
    if (upper || !as->upper_zero) issue(as, SETDMAREG, upper << 8 | 1);
    as->upper_zero = !upper;
    as->busy |= SCALAR;
    wait_for_all(as);
    issue(as, WRCFG, word);
    issue(as, NOP, 0);
}

static void configure(kq_tt_assembler *as, int word, uint32_t value) {
    if (as->known[word] && as->config[word] == value) return;
    as->known[word] = true;
    as->config[word] = value;
    issue(as, SETDMAREG, (value & 0xffff) << 8);
    write_config(as, word, value >> 16);
}

/* The units count in 16 bytes, and skip a header of that size. */
static void configure_place(kq_tt_assembler *as, int word, kq_tt_place place) {
    immediate(as, SHIFT_RIGHT, T0, place.base, 4);
    immediate(as, ADD_IMMEDIATE, T0, T0, place.offset / 16 - 1);
    immediate(as, SHIFT_LEFT, T0, T0, 8);
    load_upper(as, T1, SETDMAREG << 24);
    push(as, T1);
    write_config(as, word, 0);
}

static void configure_thread(kq_tt_assembler *as, int word, uint32_t value) {
    wait_for_all(as);
    issue(as, SETC16, word << 16 | value);
}

kq_tt_routine kq_tt_begin(kq_tt_assembler *as) {
    *as = (kq_tt_assembler){as->words, as->count, as->failed, .slow_result = -1};
    const kq_tt_routine routine = KQ_TT_ROUTINES + as->count * sizeof *as->words;
    load_upper(as, PORT, INSTRUCTION_PORT);
    return routine;
}

/* A wait counts as done once it is latched, so the firmware needs an instruction behind it to wait for. */
int kq_tt_end(kq_tt_assembler *as) {
    wait_for_all(as);
    issue(as, NOP, 0);
    put(as, RETURN);
    return as->instructions;
}

kq_tt_routine kq_tt_write_routine(kq_tt_assembler *as, void (*write)(kq_tt_assembler *)) {
    const kq_tt_routine routine = kq_tt_begin(as);
    write(as);
    kq_tt_end(as);
    return routine;
}

void kq_tt_set_up(kq_tt_assembler *as) {
    static const uint8_t thread_zeros[] = {0, 1, 2, 3, 7, 41};
    static const uint8_t zeros[] = {0, 2, 13, 14, 15, 17, 20, 21, 25, 50, 56, 68, 71, 92, 119, 220};
    static const uint32_t settings[][2] = {
        {FORMATS, 7u << 29 | INT32 << 25 | INT8 << 21 | INT8 << 17 | 1 << 15}, /* 32-bit Dst; A is unsigned */
        {A_DEPTH, 1},
        {A_WIDTH, BURST},
        {A_OUT_STRIDE, 4 * BURST},
        {B_DEPTH, 1},
        {B_OUTPUT, INT8},
        {B_TARGET, 1},
        {B_OUT_STRIDE, 9 * KQ_TT_SLICE},
        {PACK_STRIDES, 64 << 16},
        {PACK_READ, 1},
        {PACK_EDGE, 0xffff},
        {PACK_COUNTERS, 16 << 8},
        {PACK_FORMATS, INT32 << 8 | INT32 << 4 | 1},
    };
    static const struct {
        int a_rows, b_rows, phases;
    } steps[STEP_KINDS] = {[NEXT_A] = {16},       [NEXT_PHASE] = {16, 0, 1}, [NEXT_ODD_PHASE] = {16, 0, 2},
                           [NEXT_B] = {16, 8, 1}, [NEXT_B_ODD] = {16, 8, 2}, [ONLY_PHASE] = {0, 0, 1}};

    for (size_t i = 0; i < KQ_COUNT(thread_zeros); i++) configure_thread(as, thread_zeros[i], 0);
    for (size_t i = 0; i < KQ_COUNT(zeros); i++) configure(as, zeros[i], 0);
    for (size_t i = 0; i < KQ_COUNT(settings); i++) configure(as, (int)settings[i][0], settings[i][1]);
    for (int i = 0; i < STEP_KINDS; i++) {
        configure_thread(as, THREAD_SOURCE_STEPS + i, steps[i].b_rows << 8 | steps[i].a_rows);
        configure_thread(as, THREAD_DST_STEPS + i, steps[i].phases << 13);
        configure_thread(as, THREAD_BIAS + i, 0);
    }
    configure_thread(as, THREAD_PACK_STEPS, 4);
    issue(as, SETADCXY, COUNTERS_A | COUNTERS_B | COUNTERS_PACK | 15);
    issue(as, SETADCZW, COUNTERS_A | COUNTERS_B | COUNTERS_PACK | 15);

    use(as, MATRIX, 0);
    issue(as, SETRWC, 15);
    issue(as, ZEROACC, 1 << 19 | ONLY_PHASE << 14); /* only for its step */
    kq_tt_clear_sources(as);
    vector(as, SFPENCC, 3 << 12 | 10, 0); /* all lanes on */
    vector(as, SFPCONFIG, 15 << 4 | 1, 0);
    vector(as, SFPNOP, 0, 0);
    for (int i = 0; i < 2 * KQ_TT_DST_PLANES; i++) kq_tt_store(as, KQ_TT_ZERO, i / 2, i % 2);
}

/* ---- Moves ---- */

enum { UNPACK_ALWAYS = 1 << 7 | 1, HAND_OVER = 1 << 6, FROM_STEP = 1 << 15, TO_STEP = 1 << 19, SOURCE_B = 1 << 23 };

static void aim_first_unpacker(kq_tt_assembler *as, kq_tt_place from, uint32_t format, uint32_t options, int row) {
    const bool to_dst = format == INT32;
    configure_place(as, A_FROM, from);
    configure(as, A_INPUT, UNCOMPRESSED | format);
    configure(as, A_OUTPUT, format | options);
    configure(as, A_TARGET, to_dst << 4 | 1);
    configure(as, A_TO, (4 + row) * 16);
    configure_thread(as, THREAD_A_ROWS, to_dst ? 0 : 4);
}

void kq_tt_unpack(kq_tt_assembler *as, int plane, kq_tt_place from, int planes) {
    memset(as->written + plane, BOTH_PARITIES, planes);
    aim_first_unpacker(as, from, INT32, 0, 4 * plane);
    issue(as, SETADCZW, COUNTERS_A | 15);
    use(as, UNPACKERS, 0);
    for (int left = planes * KQ_TT_BAND, first = left; left > 0; left -= BURST) {
        if (left == first || left < BURST) issue(as, SETADCXX, COUNTERS_A | (KQ_MIN(left, BURST) - 1) << 10);
        issue(as, UNPACR, UNPACK_ALWAYS | FROM_STEP | TO_STEP);
    }
}

void kq_tt_pack(kq_tt_assembler *as, kq_tt_place to, int plane, int planes) {
    configure_place(as, PACK_TO, to);
    configure(as, PACK_FROM, 4 * plane);
    issue(as, SETADCXX, COUNTERS_PACK | 15 << 10);
    issue(as, SETADCXY, COUNTERS_PACK | 10);
    use(as, PACKER, 0);
    for (int i = 0; i < planes; i++) issue(as, PACR, i == planes - 1);
}

/* ---- The matrix unit ---- */

void kq_tt_aim_sources(kq_tt_assembler *as, kq_tt_place a, bool transposed, kq_tt_place b, int b_rows) {
    aim_first_unpacker(as, a, INT8, transposed << 8, 0);
    configure_place(as, B_FROM, b);
    configure(as, B_INPUT, b_rows * KQ_TT_SLICE << 16 | UNCOMPRESSED | INT8);
    issue(as, SETADCXX, COUNTERS_A | (BURST - 1) << 10);
    issue(as, SETADCXX, COUNTERS_B | (b_rows * KQ_TT_SLICE - 1) << 10);
}

void kq_tt_seek_sources(kq_tt_assembler *as, int item) {
    issue(as, SETADCZW, COUNTERS_A | COUNTERS_B | item << 6 | 15);
}

void kq_tt_feed_a(kq_tt_assembler *as, int step) {
    use(as, UNPACKERS, MATRIX);
    issue(as, UNPACR, UNPACK_ALWAYS | HAND_OVER | step * FROM_STEP);
}

void kq_tt_feed_b(kq_tt_assembler *as, int step, bool last) {
    use(as, UNPACKERS, MATRIX);
    issue(as, UNPACR, UNPACK_ALWAYS | SOURCE_B | TO_STEP | step * FROM_STEP | (last ? HAND_OVER : 0));
}

void kq_tt_multiply(kq_tt_assembler *as, int plane, int max_code, kq_tt_then then) {
    const bool odd_only = max_code < 32;
    const int count = odd_only ? 8 : 16;
    use(as, MATRIX, UNPACKERS);
    for (int i = 0; i < count; i++) {
        const bool last = i == count - 1;
        const int step = i % 4 < 3 ? NEXT_A : (last && then != KQ_TT_SAME_B ? NEXT_B : NEXT_PHASE) + odd_only;
        const int release = !last ? 0 : then == KQ_TT_LAST_B ? 3 : 1;
        issue(as, MVMUL, release << 22 | step << 14 | (4 * plane + 8 * (i % 4)));
    }
    if (then == KQ_TT_LAST_B) issue(as, SETRWC, 2);
}

void kq_tt_clear_work(kq_tt_assembler *as) {
    use(as, MATRIX, 0);
    issue(as, ZEROACC, 2 << 19);
    memset(as->written, 0, CLEARED_PLANES);
}

void kq_tt_clear_sources(kq_tt_assembler *as) {
    wait_for_all(as);
    use(as, MATRIX, 0);
    issue(as, ZEROSRC, 1 << 2 | 3);
    wait_for_all(as);
}

/* ---- The vector unit ---- */

/* As 32-bit integers, which moves any bits unchanged. */
static uint32_t access(int reg) { return reg << 20 | 4 << 16 | STAY << 13; }

void kq_tt_load(kq_tt_assembler *as, int to, int plane, int parity) {
    as->failed |= plane < CLEARED_PLANES && as->written[plane] && as->written[plane] != BOTH_PARITIES;
    let_store_land(as, plane);
    vector(as, SFPLOAD, access(to) | (4 * plane + 2 * parity), 0);
}

void kq_tt_store(kq_tt_assembler *as, int from, int plane, int parity) {
    vector(as, SFPSTORE, access(from) | (4 * plane + 2 * parity), 0);
    as->readable_at[plane / 2] = as->instructions + 4;
    as->written[plane] |= 1 << parity;
}

static void access_indexed(kq_tt_assembler *as, uint32_t opcode, int reg, int plane, int parity) {
    use(as, VECTOR, 0);
    immediate(as, SHIFT_LEFT, T0, KQ_TT_SECOND, 2);
    immediate(as, ADD_IMMEDIATE, T0, T0, 4 * plane + 2 * parity);
    load_upper(as, T1, opcode << 24 | access(reg));
    push(as, T1);
}

void kq_tt_load_indexed(kq_tt_assembler *as, int to, int plane, int parity) {
    access_indexed(as, SFPLOAD, to, plane, parity);
}

void kq_tt_store_indexed(kq_tt_assembler *as, int from, int plane, int parity) {
    access_indexed(as, SFPSTORE, from, plane, parity);
}

enum { AS_UPPER_HALF = 0 << 16, INTO_LOWER_HALF = 10 << 16 };

void kq_tt_constant(kq_tt_assembler *as, int to, uint32_t bits) {
    vector(as, SFPLOADI, to << 20 | AS_UPPER_HALF | bits >> 16, 0);
    if (bits & 0xffff) vector(as, SFPLOADI, to << 20 | INTO_LOWER_HALF | (bits & 0xffff), 0);
}

void kq_tt_broadcast(kq_tt_assembler *as, int to, size_t offset) {
    use(as, VECTOR, 0);
    for (size_t upper = 2; upper--;) {
        const uint32_t word = SFPLOADI << 24 | to << 20 | (upper ? AS_UPPER_HALF : INTO_LOWER_HALF);
        if (as->half[upper] != word) load_upper(as, HALVES + upper, as->half[upper] = word);
        immediate(as, LOAD_HALF, T0, KQ_TT_VALUES, (int)(offset + 2 * upper));
        push(as, HALVES + upper);
    }
}

static void slow(kq_tt_assembler *as, uint32_t opcode, uint32_t fields, int to) {
    vector(as, opcode, fields | to << 4, 0);
    as->slow_result = to;
}

void kq_tt_multiply_add(kq_tt_assembler *as, int to, int a, int b, int c) {
    slow(as, SFPMAD, a << 16 | b << 12 | c << 8, to);
}

void kq_tt_multiply_subtract(kq_tt_assembler *as, int to, int a, int b, int c) {
    slow(as, SFPMAD, a << 16 | b << 12 | c << 8 | 2, to);
}

void kq_tt_scale(kq_tt_assembler *as, int reg, float factor) { slow(as, SFPMULI, kq_to_bf16(factor) << 8, reg); }

/* Most instructions have this form, and may read both registers. */
static void simple(kq_tt_assembler *as, uint32_t opcode, int to, int from, uint32_t rest) {
    vector(as, opcode, rest | from << 8 | to << 4, 1u << to | 1u << from);
}

void kq_tt_sort(kq_tt_assembler *as, int lesser, int greater) {
    simple(as, SFPSWAP, lesser, greater, 1);
    vector(as, SFPNOP, 0, 0); /* it takes two cycles */
}

void kq_tt_shift(kq_tt_assembler *as, int to, int from, int bits, bool arithmetic) {
    simple(as, SFPSHFT, to, from, (bits & 0xfff) << 12 | (arithmetic ? 7 : 5));
}

void kq_tt_and(kq_tt_assembler *as, int to, int a, int b) {
    vector(as, SFPAND, b << 12 | a << 8 | to << 4 | 1, 1u << a | 1u << b);
}

void kq_tt_copy_sign(kq_tt_assembler *as, int sign_and_result, int magnitude) {
    simple(as, SFPSETSGN, sign_and_result, magnitude, 0);
}

void kq_tt_shift_by(kq_tt_assembler *as, int reg, int bits_register) { simple(as, SFPSHFT, reg, bits_register, 0); }
void kq_tt_or(kq_tt_assembler *as, int to, int other) { simple(as, SFPOR, to, other, 0); }
void kq_tt_xor(kq_tt_assembler *as, int to, int other) { simple(as, SFPXOR, to, other, 0); }
void kq_tt_add_integer(kq_tt_assembler *as, int to, int other) { simple(as, SFPIADD, to, other, 4); }
void kq_tt_subtract_from(kq_tt_assembler *as, int to, int minuend) { simple(as, SFPIADD, to, minuend, 6); }
void kq_tt_swap_encoding(kq_tt_assembler *as, int reg) { simple(as, SFPCAST, reg, reg, 3); }
void kq_tt_to_float(kq_tt_assembler *as, int reg) { simple(as, SFPCAST, reg, reg, 0); }

void kq_tt_transpose(kq_tt_assembler *as) { vector(as, SFPTRANSP, 0, 0xff); }

void kq_tt_load_rows(kq_tt_assembler *as, int plane) {
    for (int i = 0; i < 8; i++) kq_tt_load(as, i, plane + i % 4 * 2, i / 4);
    kq_tt_transpose(as);
}
