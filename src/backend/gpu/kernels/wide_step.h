/* One step of a wide format's tile times a few groups of eight activation rows, on a warp's tensor cores. */
#pragma once

#include "backend/gpu/kernels/planes.h"
#include "backend/gpu/matmul_args.h"
#include "format/activation.h"

/* Where a byte of a record's line of 64 is. In global memory that is from the record's start. The `staged` records of a
 * group lie together a line at a time, with a line's quads in an order that puts those of any two rows in other banks.
 */
KQ_INLINE int kq_record_byte_at(bool staged, int row, int line, int byte) {
    return staged ? line * 64 * KQ_TOKEN_GROUP + (row * 64 + (byte ^ row / 2 * 16)) : line * 64 + byte;
}

/* `records` has, for each group, its staged records or that of row g. */
KQ_INLINE void kq_wide_step(const kq_codec *codec, const uint8_t *chunk, kq_codebook codebooks,
                            const uint8_t *const *records, bool staged, int groups, kq_float_quad *terms) {
    enum { ONES = 0x3c003c00 };
    const kq_format *format = &codec->format;
    const int lane = kq_lane_id(), g = lane / 4, t = lane % 4;
    const bool raised = KQ_TAKES_SHORTCUTS && kq_raised_by(format), sums_codes = raised || format->has_min;
    int high_sums[KQ_MAX_TOKEN_GROUPS][4] = {{0}}, low_sums[KQ_MAX_TOKEN_GROUPS][4] = {{0}};
    uint32_t mins[4] = {ONES, ONES, ONES, ONES}; /* a format with an offset has none */
    kq_pair sums[KQ_MAX_TOKEN_GROUPS];
    float d[KQ_MAX_TOKEN_GROUPS];
    kq_quad codes[2][KQ_MAX_TOKEN_GROUPS]; /* each is loaded while the one before is multiplied */
    KQ_UNROLL
    for (int group = 0; group < groups; group++) {
        codes[0][group] = *(const kq_quad *)(records[group] + kq_record_byte_at(staged, g, 0, 16 * t));
        d[group] = *(const float *)(records[group] + kq_record_byte_at(staged, g, 4, KQ_RECORD_WIDE_D % 64));
        if (sums_codes) sums[group] = *(const kq_pair *)(records[group] + kq_record_byte_at(staged, g, 4, 8 * t));
    }
    kq_decoded decoded[2];
    KQ_UNROLL
    for (int k = 0; k < 8; k++) {
        KQ_UNROLL
        for (int group = 0; group < groups; group++)
            if (k % 2 == 0 && k < 6)
                codes[(k / 2 + 1) % 2][group] =
                    *(const kq_quad *)(records[group] + kq_record_byte_at(staged, g, k / 2 + 1, 16 * t));
        if (k % 4 == 0) {
            kq_decode_wide(codec, chunk, codebooks, lane, k / 4, decoded);
            if (format->has_min) kq_min_operands(decoded, mins + k / 2);
        }
        uint32_t high[4], low[4];
        if (kq_interleaves(codec)) kq_look_up_planes(codec, decoded, k % 4, raised, high, low);
        else kq_split_planes(format, decoded, k % 4, raised, high, low);
        KQ_UNROLL
        for (int group = 0; group < groups; group++) {
            const uint32_t *octet = &codes[k / 2 % 2][group].word[k % 2 ? 2 : 0];
            const uint32_t b[2] = {kq_matching_codes(codec, octet, 0), kq_matching_codes(codec, octet, 1)};
            if (kq_has_high_plane(format))
                kq_mma(high_sums[group], high, !raised && kq_high_plane_signed(format), b, true);
            kq_mma(low_sums[group], low, !raised && kq_low_plane_signed(format), b, true);
        }
    }
    const kq_factors factors[2] = {kq_wide_factors(codec, chunk, 2 * g), kq_wide_factors(codec, chunk, 2 * g + 1)};
    KQ_UNROLL
    for (int group = 0; group < groups; group++) {
        const float column_d[2] = {kq_shuffle_float(d[group], 8 * t), kq_shuffle_float(d[group], 8 * t + 4)};
        float min_sums[4] = {0, 0, 0, 0};
        if (sums_codes) kq_mma_whole_f16(min_sums, mins, sums[group].word);
        KQ_UNROLL
        for (int i = 0; i < 4; i++) {
            const kq_factors own = factors[i / 2];
            const uint32_t excess = raised ? kq_raised_by(format) * (int)min_sums[i % 2] : 0;
            const float dot = (float)(int)(kq_join_planes(format, high_sums[group][i], low_sums[group][i]) - excess);
            terms[group].value[i] = format->has_min
                                        ? kq_wide_term_with_min(own.d, own.dmin, column_d[i % 2], dot, min_sums[i])
                                        : kq_term(own.d, column_d[i % 2], dot);
        }
    }
}
