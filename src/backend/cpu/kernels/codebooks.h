/* Overrides for the codebook formats. A gather takes a cycle or more for each lane, and a permute of AVX-512 looks up
 * 32 or 64 indices in 128 bytes. So there each codebook is squeezed to 16 bits an entry, as the ranks of its levels. */
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "format/codecs.h"

#define IS(name) (format->type.id == kq_##name.format.type.id)

#ifndef __AVX512BW__

static void prepare_codebooks(void) {}

/* AVX2 keeps the decoders' entries. IQ3_XXS's signs are cheaper in bytes: a negative code is |entry - 2 * offset|. */
KQ_INLINE void override_codes(const kq_format *format, const kq_packed *in, kq_lane *code) {
    (void)format, (void)in, (void)code;
#ifdef __AVX2__
    if (!IS(iq3_xxs)) return;
    const kq_codebook codebook = kq_codebook_in(&kq_host_codebooks, format);
    const kq_lane signs = kq_complete_signs(in->word[2]);
    UNROLLED (k, 4) {
        kq_levels where_set = {0};
        UNROLLED (nibble, 16) where_set.word[nibble / 4] |= (nibble >> k & 1) * 2 * format->offset << nibble % 4 * 8;
        kq_lane flips[2];
        kq_lane_lookup(where_set, 16, signs, &flips[0], &flips[1]);
        UNROLLED (i, 2) {
            const kq_lane entry = kq_entry(codebook, in->word[k / 2], in->aux, 0, (int)(2 * k + i));
            code[2 * k + i] = (kq_lane)_mm256_abs_epi8(_mm256_sub_epi8((__m256i)entry, (__m256i)flips[i]));
        }
    }
#endif
}

#else

#include <pthread.h>

#include "backend/cpu/kernels/permutes.h"

enum { ALL_PAGES = sizeof(kq_codebooks) / sizeof(uint32_t) / PAGE_ENTRIES };

static struct {
    entry_page pages[ALL_PAGES];
    /* IQ3, at a codebook's first page: the codes of the eight ranks and then of their negatives, four times over. */
    uint8_t levels[ALL_PAGES][LINE];
} squeezed;

/* A nibble for each weight. The magnitudes are evenly spread, so their top three bits are the rank. */
static uint32_t squeeze_iq3(const kq_format *format, uint32_t entry) {
    uint8_t *levels = squeezed.levels[format->codebook_first / PAGE_ENTRIES];
    uint32_t ranks = 0;
    for (int i = 0; i < 4; i++) {
        const int magnitude = (int)(entry >> 8 * i & 255) - format->offset, rank = magnitude * 8 / format->offset;
        ranks |= (uint32_t)rank << 4 * i;
        for (int at = rank; at < LINE; at += 8)
            levels[at] = (uint8_t)(format->offset + (at & 8 ? -magnitude : magnitude));
    }
    return ranks;
}

/* Byte j of an octet's entry uses two bits of each nibble, and goes to bit 0, 2, 8 or 10. */
static uint32_t squeeze_octet(uint32_t entry) {
    const uint32_t pairs = entry | entry >> 6;
    return (pairs & 255) | (pairs >> 8 & 0xff00);
}

static void squeeze_codebooks(void) {
    const kq_format *format;
    for (size_t i = 0; (format = kq_format_at(i)); i++)
        for (int at = format->codebook_first; at < format->codebook_first + format->codebook_entries; at++) {
            const uint32_t entry = ((const uint32_t *)&kq_host_codebooks)[at];
            const uint32_t ranks = IS(iq3_xxs) || IS(iq3_s) ? squeeze_iq3(format, entry) : squeeze_octet(entry);
            set_entry(squeezed.pages + at / PAGE_ENTRIES, at % PAGE_ENTRIES, ranks);
        }
}

static void prepare_codebooks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, squeeze_codebooks);
}

/* The four entries that kq_entry would give, as two lanes of two. */
KQ_INLINE void look_up_entries(const kq_format *format, kq_lane low, kq_lane high, kq_lane entries[2]) {
    const int high_bits = __builtin_ctz((unsigned)format->codebook_entries / PAGE_ENTRIES);
    look_up_pages(squeezed.pages + format->codebook_first / PAGE_ENTRIES, low, high, (size_t)high_bits, entries);
}

KQ_INLINE kq_lane shifted_left(kq_lane x, int bits) { return bits < 0 ? x >> -bits : x << bits; }
KQ_INLINE kq_lane merge_bits(uint32_t mask, kq_lane where_set, kq_lane elsewhere) {
    return (kq_lane)_mm512_ternarylogic_epi32((__m512i)elsewhere, (__m512i)where_set, _mm512_set1_epi32((int)mask),
                                              0xd8);
}

/* `levels` is by a nibble of a rank, a sign and any bit. Bit 2 of each nibble of signs[k] is for octet k. */
KQ_INLINE void octet_codes(const kq_format *format, kq_lane low, kq_lane high, const kq_lane signs[4], kq_levels levels,
                           kq_lane *code) {
    kq_lane entries[2];
    look_up_entries(format, low, high, entries);
    UNROLLED (k, 4) {
        const kq_lane ranks = spread_half(entries[k / 2], k % 2, 2);
        kq_lane_lookup(levels, 16, merge_bits(0x33333333, ranks, signs[k]), &code[2 * k], &code[2 * k + 1]);
    }
}

KQ_INLINE void iq1_codes(const kq_format *format, kq_lane low, kq_lane high, kq_lane signs, int first_sign,
                         int sign_step, kq_lane *code) {
    const uint32_t raised = 2 | 10 << 8 | 18 << 16, lowered = 8 << 8 | 16 << 16;
    kq_lane spread[4];
    UNROLLED (k, 4) spread[k] = (kq_lane)kq_signed_field(signs, first_sign + (int)k * sign_step, 1);
    octet_codes(format, low, high, spread, (kq_levels){{raised, lowered, raised, lowered}}, code);
}

KQ_INLINE void iq2_codes(const kq_format *format, kq_lane low, kq_lane high, kq_lane signs, kq_lane *code) {
    const uint32_t positive = 51 | 68 << 8 | 86 << 16, negative = 35 | 18 << 8;
    kq_lane spread[4];
    UNROLLED (k, 4) spread[k] = shifted_left(signs, 2 - (int)k);
    octet_codes(format, low, high, spread, (kq_levels){{positive, negative, positive, negative}}, code);
}

KQ_INLINE void iq3_codes(const kq_format *format, const kq_packed *in, kq_lane signs, kq_lane *code) {
    const kq_lane levels = load(squeezed.levels[format->codebook_first / PAGE_ENTRIES]);
    kq_lane entries[4];
    UNROLLED (half, 2) look_up_entries(format, in->word[half], in->aux >> 4 * half, entries + 2 * half);
    UNROLLED (i, 8) {
        const kq_lane ranks = spread_half(entries[i / 2], i % 2, 4);
        const kq_lane index = merge_bits(KQ_EACH_BYTE(7), ranks, shifted_left(signs, 3 - (int)(i % 2 * 4 + i / 2)));
        code[i] = look_up_low_nibbles(levels, index);
    }
}

/* Replaces the codes of the format's own decoder, whose gathers the compiler then drops. */
KQ_INLINE void override_codes(const kq_format *format, const kq_packed *in, kq_lane *code) {
    const kq_lane low = in->word[0], aux = in->aux;
    if (IS(iq1_s)) iq1_codes(format, low, aux, aux, 15, 0, code);
    if (IS(iq1_m)) iq1_codes(format, low, aux, aux, 12, 1, code);
#ifdef KQ_WITH_FORK_CODEBOOKS
    if (IS(iq1_xs)) iq1_codes(format, low, aux, aux, 11, 0, code);
    if (IS(iq1_xxs)) iq1_codes(format, low, aux, aux, 7, 0, code);
    if (IS(iq1_xxxs)) iq1_codes(format, low, aux, aux, 3, 0, code);
#endif
    if (IS(iq2_xxs)) iq2_codes(format, low, aux, kq_complete_signs(in->word[1]), code);
    if (IS(iq2_xs)) iq2_codes(format, low, in->word[1] >> 28, kq_complete_signs(in->word[1]), code);
    if (IS(iq2_s)) iq2_codes(format, low, aux >> 8, in->word[1], code);
    if (IS(iq3_xxs)) iq3_codes(format, in, kq_complete_signs(in->word[2]), code);
    if (IS(iq3_s)) iq3_codes(format, in, in->word[2], code);
}

#endif

#undef IS
