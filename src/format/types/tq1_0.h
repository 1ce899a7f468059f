/* TQ1_0: weight = d * (trit - 1). A byte is a base-3 fraction: tripling it carries out the next trit.
 *
 *   | 32 bytes: five trits each, of groups 0-4 | 16 bytes: five each, of the next 80 | 4 bytes: four each | d: f16 |
 *
 * Split, a group is four such bytes, and four 5-bit fractions of three trits. */
#pragma once

#include "format/codes.h"

/* The trits of four weights from `first`, one to a byte. */
KQ_INLINE uint32_t kq_tq1_0_trits(const uint8_t *block, size_t first) {
    const size_t at = first < 160 ? first % 32 : first < 240 ? 32 + first % 16 : 48;
    const size_t place = first < 160 ? first / 32 : first < 240 ? (first - 160) / 16 : (first - 240) / 4;
    const uint32_t power = (uint32_t)(0x511b090301 >> 8 * place & 255), bytes = kq_load32(block + at);
    const uint32_t even = ((bytes & 0x00ff00ff) * power & 0x00ff00ff) * 3;
    const uint32_t odd = ((bytes >> 8 & 0x00ff00ff) * power & 0x00ff00ff) * 3;
    return (even >> 8 & 0x00030003) | (odd & 0x03000300);
}

KQ_INLINE void kq_tq1_0_split(const uint8_t *block, size_t group, kq_split *out) {
    uint32_t five[4] = {0}, three[4] = {0};
    KQ_UNROLL
    for (size_t i = 0; i < 8; i++) {
        const uint32_t trits = kq_tq1_0_trits(block, 32 * group + 4 * i);
        uint32_t *sum = i < 5 ? five : three;
        KQ_UNROLL
        for (int j = 0; j < 4; j++) sum[j] = 3 * sum[j] + (trits >> 8 * j & 3);
    }
    out->word[0] = out->aux = 0;
    KQ_UNROLL
    for (int j = 0; j < 4; j++) {
        out->word[0] |= KQ_DIVIDE_UP(five[j] * 256, 243) << 8 * j;
        out->aux |= KQ_DIVIDE_UP(three[j] * 32, 27) << 5 * j;
    }
}

KQ_INLINE void kq_tq1_0_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    (void)codebook;
    kq_lane even = in->word[0], odd = in->word[0] >> 8;
    KQ_UNROLL
    for (int i = 0; i < 5; i++) {
        even = (even & 0x00ff00ff) * 3;
        odd = (odd & 0x00ff00ff) * 3;
        out->code[i] = (even >> 8 & 0x00030003) | (odd & 0x03000300);
    }
    const kq_lane pairs = (in->aux & 0x3ff) | (in->aux << 6 & 0x03ff0000);
    kq_lane fractions = (pairs & 0x001f001f) | (pairs << 3 & 0x1f001f00);
    KQ_UNROLL
    for (int i = 5; i < 8; i++) {
        fractions = (fractions & KQ_EACH_BYTE(31)) * 3;
        out->code[i] = fractions >> 5 & KQ_EACH_BYTE(3);
    }
    out->scale[0] = (kq_signed_lane)kq_lane_of(1);
}

KQ_CONSTANT kq_codec kq_tq1_0 = {
    .format = {.type = {34, "TQ1_0", 256, 54},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 1,
               .aux_bits = 20,
               .term_span = 256,
               .scale_span = 32,
               .offset = 1,
               .max_code = 2,
               .min_scale = 1,
               .max_scale = 1},
    .head_kind = KQ_HEAD_F16,
    .head_at = 52,
    .split = kq_tq1_0_split,
    .decode = kq_tq1_0_decode,
};
