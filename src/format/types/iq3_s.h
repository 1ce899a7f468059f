/* IQ3_S: weight = d * (2 * scale + 1) * sign * magnitude, with each four magnitudes, all odd, from 512 entries.
 *
 *   | d: f16 | 64 low bytes of indices | 8 bytes: their ninth bits | 32 bytes of signs | 8 nibbles of scales | */
#pragma once

#include "format/octets.h"

KQ_INLINE void kq_iq3_s_split(const uint8_t *block, size_t group, kq_split *out) {
    kq_copy_words(out->word, block + 2 + 8 * group, 2);
    out->word[2] = kq_split_signs(kq_load32(block + 74 + 4 * group), 8);
    out->aux = block[66 + group] | kq_nibble(block + 106, group) << 8;
}

KQ_INLINE void kq_iq3_s_decode(const kq_packed *in, kq_codebook codebook, kq_decoded *out) {
    KQ_UNROLL
    for (int i = 0; i < 8; i++)
        out->code[i] = kq_iq3_codes(kq_entry(codebook, in->word[i / 4], in->aux, 1, i), in->word[2], i, 30, 0);
    out->scale[0] = kq_odd_scale(in->aux, 8, 4);
}

KQ_CONSTANT kq_codec kq_iq3_s = {
    .format = {.type = {21, "IQ3_S", 256, 110},
               .family = KQ_FAMILY_WIDE,
               .head_bytes = 2,
               .words = 3,
               .aux_bits = 12,
               .term_span = 256,
               .scale_span = 32,
               .offset = 16,
               .max_code = 31,
               .min_scale = 1,
               .max_scale = 31,
               KQ_CODEBOOK(iq3_s)},
    .head_kind = KQ_HEAD_F16,
    .split = kq_iq3_s_split,
    .decode = kq_iq3_s_decode,
};
