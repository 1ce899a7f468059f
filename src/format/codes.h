/* Plain codes of 1 to 8 bits: reading them from file blocks, and the packed form that formats share. */
#pragma once

#include "format/codec.h"

#define KQ_EACH_BYTE(x) ((uint32_t)(x)*0x01010101u)

/* The low four bits, one to a byte. */
KQ_INLINE uint32_t kq_spread_bits(uint32_t bits) { return (bits & 15) * 0x00204081 & KQ_EACH_BYTE(1); }

/* 32 bits in the weights' order, as the one-bit plane of kq_pack_codes. */
KQ_INLINE uint32_t kq_bit_plane(uint32_t bits) {
    uint32_t plane = 0;
    KQ_UNROLL
    for (int i = 0; i < 8; i++) plane |= kq_spread_bits(bits >> 4 * i) << i;
    return plane;
}

/* Takes `bits` bits at `shift` from each of 32 bytes, and puts them into the codes at bit `to`. */
KQ_INLINE void kq_read_plane(uint32_t code[8], const uint8_t *bytes, size_t shift, int bits, int to) {
    KQ_UNROLL
    for (size_t i = 0; i < 8; i++) code[i] |= (kq_load32(bytes + 4 * i) >> shift & KQ_EACH_BYTE((1 << bits) - 1)) << to;
}

KQ_INLINE void kq_copy_words(uint32_t *word, const uint8_t *bytes, size_t count) {
    KQ_UNROLL
    for (size_t i = 0; i < 8; i++)
        if (i < count) word[i] = kq_load32(bytes + 4 * i);
}

/* A plane of n = 1, 2, 4 or 8 bits is n words; code[i] is in word i mod n, at bit i - i mod n of each byte. Three and
 * five bits are a plane and one more bit. Six bits keep three codes whole and a fourth in their top bits, which
 * decodes in fewer steps than two planes. */
KQ_INLINE void kq_pack_codes(const uint32_t code[8], int bits, uint32_t word[8]) {
    const int low = bits == 3 || bits == 5 ? bits - 1 : bits;
    KQ_UNROLL
    for (int i = 0; i < 8; i++) word[i] = 0;
    KQ_UNROLL
    for (int i = 0; i < 8; i++) {
        if (bits != 6) {
            word[i % low] |= (code[i] & KQ_EACH_BYTE((1 << low) - 1)) << (i - i % low);
            if (low < bits) word[low] |= (code[i] >> low & KQ_EACH_BYTE(1)) << i;
        } else if (i % 4 < 3) {
            word[i - i / 4] = code[i] | (code[i | 3] >> i % 4 * 2 & KQ_EACH_BYTE(3)) << 6;
        }
    }
}

KQ_INLINE void kq_unpack_codes(const kq_lane word[8], int bits, kq_lane code[8]) {
    const int low = bits == 3 || bits == 5 ? bits - 1 : bits;
    KQ_UNROLL
    for (int i = 0; i < 8; i++) {
        if (bits != 6) {
            code[i] = word[i % low] >> (i - i % low) & KQ_EACH_BYTE((1 << low) - 1);
            if (low < bits)
                code[i] |= (i < low ? word[low] << (low - i) : word[low] >> (i - low)) & KQ_EACH_BYTE(1 << low);
        } else if (i % 4 < 3) {
            code[i] = word[i - i / 4] & KQ_EACH_BYTE(63);
        } else {
            const kq_lane *three = word + i - i / 4 - 3;
            code[i] = (three[0] >> 6 & KQ_EACH_BYTE(3)) | (three[1] >> 4 & KQ_EACH_BYTE(12)) |
                      (three[2] >> 2 & KQ_EACH_BYTE(48));
        }
    }
}

/* Four-bit codes that stand for sixteen levels. */
KQ_INLINE void kq_lookup_codes(const kq_lane word[8], kq_levels levels, kq_lane code[8]) {
    KQ_UNROLL
    for (int i = 0; i < 4; i++) kq_lane_lookup(levels, 16, word[i], &code[i], &code[i + 4]);
}

KQ_INLINE kq_signed_lane kq_field(kq_lane x, int shift, int bits) {
    return (kq_signed_lane)(x >> shift & ((1u << bits) - 1));
}

KQ_INLINE kq_signed_lane kq_signed_field(kq_lane x, int shift, int bits) {
    return (kq_signed_lane)(x << (32 - shift - bits)) >> (32 - bits);
}

/* Nibble `index` of an array, the low one of each byte first. */
KQ_INLINE uint32_t kq_nibble(const uint8_t *bytes, size_t index) { return bytes[index / 2] >> index % 2 * 4 & 15; }
