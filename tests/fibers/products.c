#include "fibers/products.h"

#include "base/half.h"
#include "fibers/scheduler.h"

enum { WARP = 32, DEPTH = 32 };

uint32_t fiber_shuffle(uint32_t x, int lane) { return fiber_exchange((fiber_offer){{x}})[lane & (WARP - 1)].word[0]; }

uint32_t fiber_ballot(bool x) {
    const fiber_offer *all = fiber_exchange((fiber_offer){{x}});
    uint32_t votes = 0;
    for (int lane = 0; lane < WARP; lane++) votes |= all[lane].word[0] << lane;
    return votes;
}

uint32_t fiber_warp_max(uint32_t x) {
    const fiber_offer *all = fiber_exchange((fiber_offer){{x}});
    for (int lane = 0; lane < WARP; lane++) x = KQ_MAX(x, all[lane].word[0]);
    return x;
}

uint32_t fiber_permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; i++)
        bytes |= (uint32_t)(((uint64_t)high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
    return bytes;
}

int fiber_dot(uint32_t a, bool a_signed, uint32_t b) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8)
        sum += (a_signed ? (int8_t)(a >> shift) : (uint8_t)(a >> shift)) * (int8_t)(b >> shift);
    return sum;
}

/* A row of A or a column of B. A word of two f16 takes the first two of its four places. */
typedef struct {
    int16_t element[DEPTH];
} line;

static line widen(const uint32_t low[4], const uint32_t high[4], fiber_element kind) {
    union {
        uint32_t word[8];
        uint8_t byte[DEPTH];
    } both = {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
    line widened;
    const int sign = kind == FIBER_S8 ? 128 : 0;
    for (int i = 0; i < DEPTH; i++) widened.element[i] = (int16_t)((both.byte[i] ^ sign) - sign);
    for (int i = 0; kind == FIBER_F16 && i < DEPTH; i++) {
        const float value = i % 4 < 2 ? kq_from_f16(both.word[i / 4] >> i % 4 * 16) : 0;
        widened.element[i] =
            (int16_t)(kq_magnitude_bits(value) < kq_bits_of(32768) ? value : 0); /* unused rows hold anything */
    }
    return widened;
}

/* Words `low` and `high` of the four lanes of quad `index`. */
static line gather(const fiber_offer *all, int index, int low, int high, fiber_element kind) {
    uint32_t words[2][4];
    for (int t = 0; t < 4; t++) words[0][t] = all[4 * index + t].word[low], words[1][t] = all[4 * index + t].word[high];
    return widen(words[0], words[1], kind);
}

static void add_column(int *c, const line rows[2], const line *column) {
    for (size_t row = 0; row < 2; row++) {
        int sum = 0;
        for (int i = 0; i < DEPTH; i++) sum += rows[row].element[i] * column->element[i];
        c[2 * row] = (int)((uint32_t)c[2 * row] + (uint32_t)sum);
    }
}

void fiber_mma(int c[4], const uint32_t a[4], fiber_element a_kind, const uint32_t b[2], fiber_element b_kind) {
    const fiber_offer *all = fiber_exchange((fiber_offer){{a[0], a[1], a[2], a[3], b[0], b[1]}});
    const int g = fiber_now.thread % WARP / 4, t = fiber_now.thread % 4;
    const line rows[2] = {gather(all, g, 0, 2, a_kind), gather(all, g, 1, 3, a_kind)};
    for (int i = 0; i < 2; i++) {
        const line column = gather(all, 2 * t + i, 4, 5, b_kind);
        add_column(c + i, rows, &column);
    }
}

const uint32_t *fiber_operand_words(uint64_t operand, int row, int half) {
    const size_t start = operand & 0x3fff, along = operand >> 16 & 0x3fff, across = operand >> 32 & 0x3fff;
    const bool swizzled = operand >> 62 == 3;
    const size_t at = start + row / 8 * across + (swizzled ? (size_t)(row % 8 * 2 + half) : half * along + row % 8);
    return (const uint32_t *)(fiber_now.shared + 16 * (swizzled ? at ^ (at >> 3 & 1) : at));
}

void fiber_wgmma(int *c, int n, const uint32_t a[4], fiber_element a_kind, uint64_t b, fiber_element b_kind, bool add) {
    const fiber_offer *all = fiber_exchange((fiber_offer){{a[0], a[1], a[2], a[3]}});
    const int g = fiber_now.thread % WARP / 4, t = fiber_now.thread % 4;
    const line rows[2] = {gather(all, g, 0, 2, a_kind), gather(all, g, 1, 3, a_kind)};
    for (int i = 0; !add && i < n / 2; i++) c[i] = 0;
    for (int i = 0; i < n / 4; i++) {
        const int index = i / 2 * 8 + 2 * t + i % 2;
        const line column = widen(fiber_operand_words(b, index, 0), fiber_operand_words(b, index, 1), b_kind);
        add_column(c + (i / 2 * 4 + i % 2), rows, &column);
    }
}
