/* The simulator checks no wait. This reads the finished Tensix routines back, and holds them to the rules of ordering
 * in Tenstorrent's tt-isa-documentation. It shares nothing with the assembler that placed the waits. */
#include "backend/tt/tensix/routines.h"
#include "support/test.h"

/* clang-format off */
enum {
    NOP = 0x02, ZEROACC = 0x10, ZEROSRC = 0x11, MVMUL = 0x26, SETRWC = 0x37, PACR = 0x41, UNPACR = 0x42, SFPLOAD = 0x70,
    SFPSTORE = 0x72, SFPMULI = 0x74, SFPIADD = 0x79, SFPSHFT = 0x7a, SFPAND = 0x7e, SFPMAD = 0x84, SFPNOP = 0x8f,
    SFPSWAP = 0x92, STALLWAIT = 0xa2, WRCFG = 0xb0, SETC16 = 0xb2,
    RETURN = 0xff, /* the core's */
};
/* clang-format on */

enum { UNPACKERS = 6, PACKER = 8, MATRIX = 0x10, VECTOR = 0x800 }; /* as STALLWAIT names them */
enum { SOURCE_A_ROWS = 5, BLOCKS = 64 };

static uint32_t stream[KQ_TT_ROUTINE_ROOM / 4];
static int length;

/* An instruction that the core computes appears without its immediate. */
static int read_routines(void **state) {
    (void)state;
    static kq_tt_routines routines;
    if (kq_tt_write_routines(&routines)) return -1;
    uint32_t upper[32] = {0};
    for (size_t i = 0; i < routines.bytes / 4; i++) {
        const uint32_t word = routines.words[i];
        if (word % 4 != 3) stream[length++] = word >> 2 | word << 30;
        else if ((word & 127) == 0x37) upper[word >> 7 & 31] = word & ~0xfffu;         /* lui */
        else if ((word & 0x707f) == 0x6033) stream[length++] = upper[word >> 20 & 31]; /* or */
        else if (word == 0x8067) stream[length++] = (uint32_t)RETURN << 24;
    }
    return 0;
}

static uint32_t unit_of(uint32_t opcode) {
    if (opcode == ZEROACC || opcode == ZEROSRC || opcode == MVMUL || opcode == SETRWC) return MATRIX;
    return opcode == UNPACR ? UNPACKERS : opcode == PACR ? PACKER : opcode >= SFPLOAD && opcode <= SFPSWAP ? VECTOR : 0;
}

/* The reads that the hardware does not see when it decides whether to stall. */
static bool reads_unseen(uint32_t word, uint32_t reg) {
    const uint32_t opcode = word >> 24, b = word >> 12 & 15, c = word >> 8 & 15, d = word >> 4 & 15;
    if (opcode == SFPAND) return b == reg;
    if (opcode == SFPSWAP) return c == reg || d == reg;
    return (opcode == SFPIADD || (opcode == SFPSHFT && !(word & 4))) && d == reg;
}

/* The first rule that is broken if every instruction with the opcode `left_out` is, or NULL. */
static const char *broken_rule(uint32_t left_out) {
    uint32_t busy = 0, last = 0;
    bool unpacks_to_dst = false;
    int readable_at[BLOCKS] = {0};
    for (int i = 0, cycle = 0; i < length; i++) {
        const uint32_t word = stream[i], opcode = word >> 24, unit = unit_of(opcode), block = word / 8 % BLOCKS;
        if (opcode == left_out) continue;
        const bool feeding = (busy | unit) == (UNPACKERS | MATRIX) && !unpacks_to_dst && opcode != ZEROSRC;
        if (unit && busy & ~unit && !feeding) return "a unit starts while another is at work";
        if (busy && (opcode == WRCFG || opcode == SETC16)) return "the configuration changes under a unit";
        if (last >> 24 == WRCFG && opcode != NOP) return "the configuration is used at once";
        if ((last >> 24 == SFPMAD || last >> 24 == SFPMULI) && reads_unseen(word, last >> 4 & 15))
            return "a multiply-add's result is read at once";
        if (opcode == SFPLOAD && cycle < readable_at[block] && word % 1024) return "a store to Dst is read at once";
        if (opcode == RETURN && (busy || last >> 24 != NOP)) return "a routine ends too early";

        busy |= unit;
        if (opcode == STALLWAIT && (word >> 15 & 0x1ff) == 0x1ff) busy &= ~word;
        if (opcode == SETC16 && (word >> 16 & 255) == SOURCE_A_ROWS) unpacks_to_dst = !(word & 4);
        if (opcode == SFPSTORE && word % 1024) readable_at[block] = cycle + 5;
        last = word;
        cycle++;
    }
    return NULL;
}

static void every_routine_keeps_the_rules(void **state) {
    (void)state;
    const char *rule = broken_rule(0);
    if (rule) fail_msg("%s", rule);
}

static void each_kind_of_wait_is_missed(void **state) {
    (void)state;
    assert_non_null(broken_rule(STALLWAIT));
    assert_non_null(broken_rule(NOP));
    assert_non_null(broken_rule(SFPNOP));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_routine_keeps_the_rules),
        cmocka_unit_test(each_kind_of_wait_is_missed),
    };
    return cmocka_run_group_tests(tests, read_routines, NULL);
}
