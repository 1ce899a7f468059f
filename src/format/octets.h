/* What the codebook formats share. A group is four octets of eight weights, each made from codebook entries.
 *
 * A word of signs has the layout of a codebook entry, a nibble for each weight of an octet, and bit k of the nibble is
 * for octet k. Where the file leaves out the eighth sign, which is the parity of the others, the top nibble is spare.
 */
#pragma once

#include "format/codes.h"

/* From a field of `bits` signs for each octet. */
KQ_INLINE uint32_t kq_split_signs(uint32_t fields, int bits) {
    uint32_t signs = 0;
    KQ_UNROLL
    for (int k = 0; k < 4; k++) {
        const uint32_t field = fields >> bits * k & ((1u << bits) - 1);
        signs |= (kq_spread_bits(field) | kq_spread_bits(field >> 4) << 4) << k;
    }
    return signs;
}

/* From 28 bits of signs under a 4-bit scale, which stays in the spare nibble. */
KQ_INLINE uint32_t kq_split_signs_and_scale(uint32_t word) { return kq_split_signs(word, 7) | (word & 0xf0000000u); }

KQ_INLINE kq_lane kq_complete_signs(kq_lane word) {
    const kq_lane stored = word & 0x0fffffff;
    kq_lane parity = stored ^ stored << 16;
    parity ^= parity << 8;
    parity ^= parity << 4;
    return stored | (parity & 0xf0000000u);
}

/* Field k of `high`, which has fields of `bits` bits, moved to bit `to`. */
KQ_INLINE kq_lane kq_move_field(kq_lane high, int bits, int k, int to) {
    const int at = bits * k;
    return (at < to ? high << (to - at) : high >> (at - to)) & (((1u << bits) - 1) << to);
}

/* Byte k of `low`, under field k of `high`. */
KQ_INLINE kq_lane kq_entry_index(kq_lane low, kq_lane high, int bits, int k) {
#ifdef __CUDACC__ /* with four fields spread to bytes at once, an index is one instruction */
    const uint32_t four = high >> k / 4 * 4 * bits, pair = (1u << 2 * bits) - 1;
    const uint32_t pairs = (four & pair) | (four << (16 - 2 * bits) & pair << 16);
    const uint32_t spread = bits == 1 ? kq_spread_bits(four) : pairs | pairs << (8 - bits);
    const uint32_t bytes[2] = {low, spread & KQ_EACH_BYTE((1 << bits) - 1)};
    return kq_select_bytes(bytes, 0xcc40 + 0x11 * (k % 4));
#else
    return (low >> k % 4 * 8 & 255) | kq_move_field(high, bits, k, 8);
#endif
}

/* Entry k of a group. */
KQ_INLINE kq_lane kq_entry(kq_codebook codebook, kq_lane low, kq_lane high, int bits, int k) {
#if defined(KQ_LANE_GATHERS_FIELDS)
    if (!bits) return kq_lane_gather_field(codebook.entries, low, k % 4 * 8, 8);
    const kq_lane tops = kq_move_field(high, bits, k & ~2, 8) | kq_move_field(high, bits, k | 2, 24);
    return kq_lane_gather_field(codebook.entries, (low >> k % 2 * 8 & 0x00ff00ff) | tops, (k & 2) * 8, 16);
#elif defined(KQ_LANE_HEADER)
    return kq_lane_gather(codebook.entries, kq_entry_index(low, high, bits, k));
#else
    uint32_t offset = kq_entry_index(low, high, bits, k) * codebook.stride + codebook.start;
#ifdef __CUDACC__
    if (!bits) offset = __dp4a(low, codebook.stride << k % 4 * 8, codebook.start);
#endif
    return *(const uint32_t *)((const uint8_t *)codebook.entries + offset);
#endif
}

/* These formats' scales are odd numbers, stored without their lowest bit. */
KQ_INLINE kq_signed_lane kq_odd_scale(kq_lane x, int shift, int bits) { return 2 * kq_field(x, shift, bits) + 1; }

#ifdef __CUDACC__
/* The bits of `set` where the mask has ones, and of `clear` elsewhere. The compiler would make several instructions. */
KQ_INLINE uint32_t kq_choose_bits(uint32_t mask, uint32_t set, uint32_t clear) {
    asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(set), "r"(clear));
    return mask;
}
#endif

/* `rest` has no bits of the mask. */
KQ_INLINE kq_lane kq_fill_bits(uint32_t mask, kq_lane bits, kq_lane rest) {
#ifdef __CUDACC__
    return kq_choose_bits(mask, bits, rest);
#else
    return (bits & mask) | rest;
#endif
}

/* IQ2: magnitudes 8, 25 and 43, and then their negatives, as codes around 43. */
#define KQ_IQ2_LEVELS                             \
    {                                             \
        { 51 | 68 << 8 | 86 << 16, 35 | 18 << 8 } \
    }

KQ_INLINE void kq_iq2_codes(kq_codebook codebook, kq_lane low, kq_lane high, int high_bits, kq_lane signs,
                            kq_decoded *out) {
    const kq_levels levels = KQ_IQ2_LEVELS;
    KQ_UNROLL
    for (size_t k = 0; k < 4; k++) {
        const kq_lane negative = (k < 2 ? signs << (2 - k) : signs >> (k - 2)) & 0x44444444;
        out->nibbles[k] = kq_entry(codebook, low, high, high_bits, (int)k) | negative;
        kq_lane_lookup(levels, 8, out->nibbles[k], &out->code[2 * k], &out->code[2 * k + 1]);
    }
}

/* IQ3: code word i from its magnitudes. A negative weight's code has the bits of `flip` inverted, and `plus` added. */
KQ_INLINE kq_lane kq_iq3_codes(kq_lane magnitudes, kq_lane signs, int i, int flip, int plus) {
    const int bit = i % 2 * 4 + i / 2;
#ifdef __CUDACC__
    const uint32_t tops[2] = {signs << (7 - bit), 0}, negative = kq_select_bytes(tops, 0xba98);
    const uint32_t mirrored = plus ? KQ_EACH_BYTE(flip + plus) - magnitudes : magnitudes ^ KQ_EACH_BYTE(flip);
    return kq_choose_bits(negative, mirrored, magnitudes);
#else
    const kq_lane negative = signs >> bit & KQ_EACH_BYTE(1);
    return (magnitudes ^ negative * flip) + negative * plus;
#endif
}

/* IQ1: eight times -1, 0 or 1, plus or minus one, as codes around 9. Bit k * sign_step of `signs` lowers octet k. */
KQ_INLINE void kq_iq1_codes(kq_codebook codebook, kq_lane low, kq_lane high, int high_bits, kq_lane signs,
                            int sign_step, kq_lane code[8]) {
    KQ_UNROLL
    for (size_t k = 0; k < 4; k++) {
        const kq_lane entry = kq_entry(codebook, low, high, high_bits, (int)k);
        const kq_lane raised = ((signs >> k * sign_step & 1) - 1) & KQ_EACH_BYTE(2);
        code[2 * k] = kq_fill_bits(KQ_EACH_BYTE(24), entry << 3, raised);
        code[2 * k + 1] = kq_fill_bits(KQ_EACH_BYTE(24), entry >> 1, raised);
    }
}
