/* How weights, quantized activations, the cache and the delta rule's state lie in memory.
 *
 * A quantized matrix is cut into bands of 64 rows, and a band into units of 256 columns. The vector unit then has a
 * row in each lane, and adds a row's terms in the file's order without crossing lanes. A plane is one word for each row
 * of a band. A unit holds the bits of its blocks and nothing more:
 *
 *   | `words` planes for each group | for each row a string of bits, its heads and then its groups' aux, in planes |
 *
 * If the string ends in half a word, the last plane is halved too: row r + 32 lies above row r. */
#pragma once

#include "format/codes.h"

enum {
    KQ_TT_BAND = 64,
    KQ_TT_UNIT = 256,
    KQ_TT_GROUPS = KQ_TT_UNIT / KQ_GROUP,
    KQ_TT_SLICE = 16, /* columns that the matrix unit takes at once */
    KQ_TT_SLICES = KQ_TT_UNIT / KQ_TT_SLICE,
    KQ_TT_PLANE = 4 * KQ_TT_BAND, /* bytes */
    KQ_TT_STRING_PLANES = 9,      /* the most that a format needs, with a halved one fetched twice */
    KQ_TT_TOKENS = 16,            /* that share one decoding of a unit */
};

static inline int kq_tt_units(int columns) { return KQ_DIVIDE_UP(columns, KQ_TT_UNIT); }
static inline int kq_tt_groups_in(int columns, int unit) {
    return KQ_MIN(KQ_TT_GROUPS, columns / KQ_GROUP - unit * KQ_TT_GROUPS);
}

/* Columns whose products share one integer sum. */
static inline int kq_tt_span(const kq_format *format) {
    return format->family == KQ_FAMILY_WIDE ? format->scale_span : format->term_span;
}

/* Places in a row's string, in bits. */
static inline int kq_tt_head_at(const kq_format *format, int group) {
    return group * KQ_GROUP / (int)format->type.block_weights * format->head_bytes * 8;
}

static inline int kq_tt_aux_at(const kq_format *format, int group) {
    return kq_tt_head_at(format, KQ_TT_GROUPS) + group * format->aux_bits;
}

/* A row's string in half words. Only formats without aux have short units. */
static inline int kq_tt_string_halves(const kq_format *format, int groups) {
    if (groups < KQ_TT_GROUPS) return 2 * KQ_DIVIDE_UP(kq_tt_head_at(format, groups), 32);
    return KQ_DIVIDE_UP(kq_tt_aux_at(format, groups), 16);
}

/* The vector unit sees a plane as two vectors, its even and its odd words. This is the word of their lane `index`. */
static inline int kq_tt_lane_at(int index) { return index % 32 * 2 + index / 32; }

/* Where a half word of a row's string lies, in half words. */
static inline int kq_tt_half_at(int halves, int row, int half) {
    const int within = half == halves - 1 && halves % 2 ? kq_tt_lane_at(row) : row * 2 + half % 2;
    return half / 2 * 2 * KQ_TT_BAND + within;
}

static inline uint32_t kq_tt_code_bytes(const kq_format *format, int groups) {
    return groups * format->words * KQ_TT_PLANE;
}

static inline uint32_t kq_tt_unit_bytes(const kq_format *format, int groups) {
    return kq_tt_code_bytes(format, groups) + kq_tt_string_halves(format, groups) * (KQ_TT_PLANE / 2);
}

static inline uint64_t kq_tt_band_bytes(const kq_format *format, int columns) {
    return (uint64_t)(columns / KQ_TT_UNIT) * kq_tt_unit_bytes(format, KQ_TT_GROUPS) +
           kq_tt_unit_bytes(format, columns % KQ_TT_UNIT / KQ_GROUP);
}

/* The matrix unit reads a group as bytes, [slice][row][column], which makes eight planes. This is the place there of
 * word `index` of a row's codes. */
static inline int kq_tt_code_at(int row, int index) { return (index / 4 * KQ_TT_BAND + row) * 4 + index % 4; }

/* How a format's codes are stored, which decides who decodes them. */
typedef enum {
    KQ_TT_SPLIT,  /* its split words as they are, for the scalar core */
    KQ_TT_PACKED, /* those eight planes through kq_pack_codes, so that the vector unit needs no shuffle */
    KQ_TT_SLICED, /* IQ3_S, whose every word of those planes is an index and four signs */
} kq_tt_storage;

/* Four groups share their twelve sliced planes: one for each low bit of the indices, and one for each group's signs. A
 * word stays in its lane. An index's top bit stays in aux, but in the row of that lane. */
enum { KQ_TT_INDEX_BITS = 9, KQ_TT_SLICED_GROUPS = 4, KQ_TT_SIGN_PLANES_AT = 8, KQ_TT_SLICED_PLANES = 12 };

typedef struct {
    int lane, plane;        /* of the decoded word; `plane` is also its bit in aux, and in each byte of the signs */
    int indices, index_bit; /* the word of the index's lowest bit, and its place there */
    int signs, split_signs; /* the word of the signs, and their bit in each byte of the split word */
} kq_tt_sliced_word;

static inline kq_tt_sliced_word kq_tt_slice(int group, int row, int index) {
    const int lane = kq_tt_code_at(row, index) % KQ_TT_BAND, plane = kq_tt_code_at(row, index) / KQ_TT_BAND;
    const int first = group / KQ_TT_SLICED_GROUPS * KQ_TT_SLICED_PLANES * KQ_TT_BAND + lane;
    const int own = group % KQ_TT_SLICED_GROUPS, signs = first + (KQ_TT_SIGN_PLANES_AT + own) * KQ_TT_BAND;
    return (kq_tt_sliced_word){lane, plane, first, 8 * own + plane, signs, index % 2 * 4 + index / 2};
}

/* A unit in a tile's memory, as it was fetched. */
typedef struct {
    _Alignas(64) uint32_t codes[KQ_TT_GROUPS * 8 * KQ_TT_BAND];
    uint16_t strings[KQ_TT_STRING_PLANES * 2 * KQ_TT_BAND];
} kq_tt_packed_unit;

/* A unit's float factors, a plane each. A wide format has a scale and a min for each span. A narrow one keeps each
 * span's d and dmin in their places. */
enum { KQ_TT_SCALES = 0, KQ_TT_MINS = KQ_TT_SLICES, KQ_TT_D = 2 * KQ_TT_SLICES, KQ_TT_DMIN, KQ_TT_FACTORS };

/* A unit of one token's input. */
typedef struct {
    _Alignas(64) uint8_t code[KQ_TT_UNIT];                    /* sign and magnitude */
    float slice_sums[KQ_TT_SLICES], group_sums[KQ_TT_GROUPS]; /* of the codes */
    float d[KQ_TT_GROUPS], sum[KQ_TT_GROUPS];                 /* of each kq_activation_block */
    int32_t tiny;                                             /* whether its terms could be subnormal */
} kq_tt_activations;

/* ---- Attention ----
 *
 * A KV head's cache is cut into pages of 64 positions. A page is its units, its key squares and its value squares. A
 * square is 64 positions by 64 channels of 16-bit codes plus 2^15, as 16x16 matrices of bytes: [4 slices of the
 * dimension that is summed over][8 octets of the other]. The units and the values are in the order of kq_tt_lane_at. */
enum { KQ_TT_SIDE = 64, KQ_TT_SQUARE = 2 * KQ_TT_SIDE * KQ_TT_SIDE, KQ_TT_PAGE_UNITS = 2 * 4 * KQ_TT_SIDE };

static inline int kq_tt_squares(int head_size) { return KQ_DIVIDE_UP(head_size, KQ_TT_SIDE); }
static inline uint32_t kq_tt_cache_page_bytes(int head_size) {
    return KQ_TT_PAGE_UNITS + 2 * kq_tt_squares(head_size) * KQ_TT_SQUARE;
}

/* 64 coefficients of a square, as three digits of seven bits with signs: [slice][digit][element]. */
typedef struct {
    _Alignas(64) uint8_t digit[KQ_TT_SIDE / KQ_TT_SLICE][8][KQ_TT_SLICE];
} kq_tt_digits;

/* The vector unit holds powers, weights and weighted sums times this, so that it never meets a subnormal. */
#define KQ_TT_RAISE 0x1p32f
#define KQ_TT_MINUS_INFINITY (0x80000000u | KQ_INFINITY_BITS)

typedef enum { KQ_TT_TOP_SCORE, KQ_TT_TOP_WEIGHT, KQ_TT_POWER_SUM, KQ_TT_WEIGHT_SUM, KQ_TT_TALLIES } kq_tt_tally;

/* What the core and the vector unit tell each other about a span. */
typedef struct {
    _Alignas(64) float tallies[KQ_TT_TALLIES / 2][KQ_TT_SIDE / 2][2]; /* [tally / 2][position mod 8][tally % 2] */
    uint32_t unbias;                                                  /* is added to each dot */
    int32_t visible;                                                  /* positions, from the page's first on */
    float score_limit;                                                /* keeps logits finite, and changes no power */
    float logit_unit, minus_max, inverse_unit, old_factor, dot_factor;
} kq_tt_softmax;

/* ---- The delta rule ----
 *
 * A slot is each channel's history, and then for each value head its gain and its state. The state is, for each band of
 * values, a plane for each key channel, padded with zeros to whole chunks. */
enum { KQ_TT_CHUNK = 32, KQ_TT_GAIN_BYTES = 64 };

static inline uint32_t kq_tt_history_bytes(int heads, int head_size) {
    return KQ_ROUND_UP(heads * head_size * 4 * 4, 64);
}

static inline uint32_t kq_tt_head_state_bytes(int head_size) {
    return KQ_TT_GAIN_BYTES + KQ_DIVIDE_UP(head_size, KQ_TT_BAND) * KQ_ROUND_UP(head_size, KQ_TT_CHUNK) * KQ_TT_PLANE;
}
