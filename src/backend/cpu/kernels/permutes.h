/* Look-ups in pages of 16-bit entries by AVX-512's permutes: of bytes with VBMI, and of 16-bit words without. */
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "format/codes.h"

enum { PAGE_ENTRIES = 256, MOST_HIGH_BITS = 3 };

/* Found values are chosen among in a binary tree. Whether `leaf` completes a run of 2 << level leaves, and so is chosen
 * against the run's first half. */
KQ_INLINE bool completes_run(size_t leaf, size_t level) { return (leaf + 1) % (2 << level) == 0; }

#ifdef __AVX512VBMI__

typedef struct {
    _Alignas(LINE) uint8_t planes[2][PAGE_ENTRIES]; /* low bytes, high bytes */
} entry_page;

static void set_entry(entry_page *page, int index, uint32_t entry) {
    page->planes[0][index] = (uint8_t)entry;
    page->planes[1][index] = (uint8_t)(entry >> 8);
}

/* Byte j is the eight bits of its lane from bit `offsets[j]` on, with any bits for those past the lane's end. */
KQ_INLINE kq_lane bytes_from(kq_lane x, uint32_t offsets) {
    const uint64_t both = offsets | (uint64_t)(offsets + 0x20202020) << 32;
    return (kq_lane)_mm512_multishift_epi64_epi8(_mm512_set1_epi64((long long)both), (__m512i)x);
}

/* Each byte of a lane's `half`, followed by that byte less its lowest `step` bits, with any bits above. */
KQ_INLINE kq_lane spread_half(kq_lane x, size_t half, uint32_t step) {
    return bytes_from(x, 0x08080000 + step * 0x01000100 + KQ_EACH_BYTE(half * 16));
}

/* Entry k is at byte k of `low`, in the page that field k of `high` names. They come as two lanes of two. */
KQ_INLINE void look_up_pages(const entry_page *pages, kq_lane low, kq_lane high, size_t bits, kq_lane entries[2]) {
    const __m512i fields = (__m512i)bytes_from(high, (uint32_t)bits * 0x03020100);
    const __mmask64 upper = _mm512_movepi8_mask((__m512i)low);
    const size_t count = (size_t)1 << bits;
    __m512i found[2][1 << MOST_HIGH_BITS];
    UNROLLED (plane, 2)
        UNROLLED (page, count) {
            const __m512i *table = (const __m512i *)pages[page].planes[plane];
            __m512i *latest = &found[plane][page];
            *latest = _mm512_mask_blend_epi8(upper, _mm512_permutex2var_epi8(table[0], (__m512i)low, table[1]),
                                             _mm512_permutex2var_epi8(table[2], (__m512i)low, table[3]));
            UNROLLED (bit, MOST_HIGH_BITS)
                if (completes_run(page, bit))
                    *latest = _mm512_mask_blend_epi8(_mm512_test_epi8_mask(fields, _mm512_set1_epi8((char)(1 << bit))),
                                                     found[plane][page - (1 << bit)], *latest);
        }
    UNROLLED (i, 2) {
        const kq_lane order = lane_numbers() * KQ_EACH_BYTE(4) + (0x41014000 + KQ_EACH_BYTE(2 * i));
        entries[i] = (kq_lane)_mm512_permutex2var_epi8(found[0][count - 1], (__m512i)order, found[1][count - 1]);
    }
}

#else

typedef struct {
    _Alignas(LINE) uint16_t entries[PAGE_ENTRIES];
} entry_page;

static void set_entry(entry_page *page, int index, uint32_t entry) { page->entries[index] = (uint16_t)entry; }

/* Byte j is byte `order[j]` of its lane. */
KQ_INLINE __m512i reorder_bytes(kq_lane x, uint32_t order) {
    return _mm512_shuffle_epi8((__m512i)x, (__m512i)((lane_numbers() & 3) * KQ_EACH_BYTE(4) + order));
}

KQ_INLINE kq_lane spread_half(kq_lane x, size_t half, uint32_t step) {
    const __m512i doubled = reorder_bytes(x, 0x01010000 + KQ_EACH_BYTE(2 * half));
    return (kq_lane)_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, doubled, (__m512i)((kq_lane)doubled >> step));
}

KQ_INLINE void look_up_pages(const entry_page *pages, kq_lane low, kq_lane high, size_t bits, kq_lane entries[2]) {
    enum { LEAF_BITS = 6, LOW_LEVELS = 8 - LEAF_BITS, LEVELS = LOW_LEVELS + MOST_HIGH_BITS };
    const __m512i fields = reorder_bytes(high, 0x01000100), *table = (const __m512i *)pages;
    const size_t leaves = (size_t)1 << (LOW_LEVELS + bits);
    UNROLLED (i, 2) {
        const __m512i index = reorder_bytes(low, 0x01010000 + KQ_EACH_BYTE(2 * i));
        const uint32_t lowest_field_bits = 1u << 2 * i * bits | 0x10000u << (2 * i + 1) * bits;
        __mmask32 is_set[LEVELS];
        UNROLLED (level, LOW_LEVELS)
            is_set[level] = _mm512_test_epi16_mask(index, _mm512_set1_epi16((short)(1 << (LEAF_BITS + level))));
        UNROLLED (bit, bits)
            is_set[LOW_LEVELS + bit] = _mm512_test_epi16_mask(fields, (__m512i)kq_lane_of(lowest_field_bits << bit));
        __m512i found[1 << LEVELS];
        UNROLLED (leaf, leaves) {
            found[leaf] = _mm512_permutex2var_epi16(table[2 * leaf], index, table[2 * leaf + 1]);
            UNROLLED (level, LEVELS)
                if (completes_run(leaf, level))
                    found[leaf] = _mm512_mask_blend_epi16(is_set[level], found[leaf - (1 << level)], found[leaf]);
        }
        entries[i] = (kq_lane)found[leaves - 1];
    }
}

#endif

_Static_assert(PAGE_ENTRIES << MOST_HIGH_BITS == KQ_MAX_CODEBOOK_ENTRIES, "a codebook has more pages");
