/* Overrides the shared decoders for the formats that the vector unit decodes: those whose head is in f16, whose aux is
 * its scales and then its mins, and whose codes are kq_pack_codes', perhaps standing for sixteen levels. IQ3_S has its
 * codes from codebook.c. */
#include "backend/tt/tensix/routines.h"
#include "format/host_codec.h"

kq_tt_storage kq_tt_storage_of(const kq_format *format) {
    static const char *const names[] = {"Q4_0", "Q4_1", "Q5_0", "Q5_1",   "Q8_0",  "Q3_K",
                                        "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"};
    for (size_t i = 0; i < KQ_COUNT(names); i++)
        if (format == kq_format_named(names[i])) return KQ_TT_PACKED;
    return format == kq_format_named("IQ3_S") ? KQ_TT_SLICED : KQ_TT_SPLIT;
}

/* ---- Factors ---- */

/* Reads the rows' strings front to back, a word at a time. */
typedef struct {
    kq_tt_assembler *as;
    int parity, loaded;
    bool halved; /* whether the last word is */
    int last;
} reader;

enum { WORD, RESULT, SPARE, SIGN, TWO, F16_LEAST, REBIAS }; /* registers */

static void load_word(reader *in, int word) {
    if (word == in->loaded) return;
    kq_tt_load(in->as, WORD, KQ_TT_WORK + word, in->parity);
    in->loaded = word;
    if (!in->halved || word != in->last) return;
    /* The halved plane was fetched twice, and the upper 16 lanes want the upper halves. */
    kq_tt_shift(in->as, SPARE, KQ_TT_TWICE_LANE, -5, false);
    kq_tt_shift(in->as, SPARE, SPARE, 4, false);
    kq_tt_subtract_from(in->as, SPARE, KQ_TT_ZERO);
    kq_tt_shift_by(in->as, WORD, SPARE);
}

static void read_integer(reader *in, int at, int bits, bool is_signed) {
    kq_tt_assembler *as = in->as;
    const int shift = at % 32;
    load_word(in, at / 32);
    if (shift + bits > 32) {
        kq_tt_shift(as, RESULT, WORD, -shift, false);
        load_word(in, at / 32 + 1);
        kq_tt_shift(as, SPARE, WORD, 32 - shift, false);
        kq_tt_or(as, RESULT, SPARE);
        kq_tt_shift(as, RESULT, RESULT, 32 - bits, false);
    } else if (shift + bits < 32) {
        kq_tt_shift(as, RESULT, WORD, 32 - bits - shift, false);
    }
    kq_tt_shift(as, RESULT, shift + bits == 32 ? WORD : RESULT, bits - 32, is_signed);
}

/* With `odd`, the integer is stored without its lowest bit. */
static void read_factor(reader *in, int at, int bits, bool is_signed, bool odd, int factor) {
    read_integer(in, at, bits, is_signed);
    if (is_signed) kq_tt_swap_encoding(in->as, RESULT);
    kq_tt_to_float(in->as, RESULT);
    if (odd) kq_tt_multiply_add(in->as, RESULT, RESULT, TWO, KQ_TT_ONE);
    kq_tt_store(in->as, RESULT, KQ_TT_FACTORS_AT + factor, in->parity);
}

/* The hardware's own conversion loses subnormals, infinities and NaNs. */
static void read_f16(reader *in, int at, bool negated, int factor) {
    kq_tt_assembler *as = in->as;
    load_word(in, at / 32);
    kq_tt_shift(as, SIGN, WORD, 16 - at % 32, false);
    kq_tt_shift(as, RESULT, SIGN, 1, false);
    kq_tt_shift(as, RESULT, RESULT, -17, false);
    kq_tt_shift(as, RESULT, RESULT, 13, false);
    kq_tt_add_integer(as, RESULT, REBIAS);
    /* The highest exponent overflows here, and stays the highest. */
    kq_tt_shift(as, SPARE, RESULT, 0, false);
    kq_tt_scale(as, SPARE, 0x1p112f);
    kq_tt_scale(as, SPARE, 0x1p-112f);
    kq_tt_or(as, RESULT, SPARE);
    /* A subnormal was read as x with a leading one. Its value, 2x - 2^-14, is less than x, and only then. */
    kq_tt_multiply_add(as, SPARE, RESULT, TWO, F16_LEAST);
    kq_tt_sort(as, RESULT, SPARE);
    kq_tt_copy_sign(as, SIGN, RESULT);
    if (negated) kq_tt_scale(as, SIGN, -1);
    kq_tt_store(as, SIGN, KQ_TT_FACTORS_AT + factor, in->parity);
}

static void read_string(reader *in, const kq_format *format) {
    const bool wide = format->family == KQ_FAMILY_WIDE, bias = kq_codec_of(format)->head_kind == KQ_HEAD_F16_BIAS;
    for (int group = 0; group < (wide ? 1 : KQ_TT_GROUPS); group++) {
        const int at = kq_tt_head_at(format, group);
        read_f16(in, at, false, wide ? KQ_TT_D : KQ_TT_SCALES + group);
        if (format->has_min) read_f16(in, at + 16, bias, wide ? KQ_TT_DMIN : KQ_TT_MINS + group);
    }
    if (!wide) return;
    const int spans = KQ_GROUP / format->scale_span, fields = spans * (1 + format->has_min);
    const bool sliced = kq_tt_storage_of(format) == KQ_TT_SLICED;
    const int skipped = sliced ? 8 : 0, bits = (format->aux_bits - skipped) / fields;
    for (int group = 0; group < KQ_TT_GROUPS; group++)
        for (int field = 0; field < fields; field++) {
            const bool is_scale = field < spans;
            read_factor(in, kq_tt_aux_at(format, group) + skipped + field * bits, bits,
                        is_scale && format->min_scale < 0, sliced,
                        (is_scale ? KQ_TT_SCALES : KQ_TT_MINS) + group * spans + field % spans);
        }
}

static reader reader_of(kq_tt_assembler *as, const kq_format *format, int parity) {
    const int halves = kq_tt_string_halves(format, KQ_TT_GROUPS);
    return (reader){as, parity, -1, halves % 2, (halves - 1) / 2};
}

void kq_tt_write_top_bits(kq_tt_assembler *as, const kq_format *format, int first_group, int plane, int parity) {
    enum { ALL = SIGN };
    reader in = reader_of(as, format, parity);
    for (int i = 0; i < KQ_TT_SLICED_GROUPS; i++) {
        read_integer(&in, kq_tt_aux_at(format, first_group + i), 8, false);
        kq_tt_shift(as, i ? RESULT : ALL, RESULT, 8 * i, false);
        if (i) kq_tt_or(as, ALL, RESULT);
    }
    kq_tt_store(as, ALL, plane, parity);
}

static void write_factors(kq_tt_assembler *as, const kq_format *format) {
    kq_tt_constant(as, TWO, kq_bits_of(2));
    kq_tt_constant(as, F16_LEAST, kq_bits_of(-0x1p-14f));
    kq_tt_constant(as, REBIAS, 112u << 23);
    for (int parity = 0; parity < 2; parity++) {
        reader in = reader_of(as, format, parity);
        read_string(&in, format);
    }
}

/* ---- Codes. Each of these decodes half of a group's planes, those words of one parity ---- */

typedef struct {
    kq_tt_assembler *as;
    int from, to, parity;
} half_group;

enum { PACKED, CODE, PART, EXTRA, MASKS }; /* registers; there are up to four masks */

static void take_bits(kq_tt_assembler *as, int to, int from, int shift, int mask) {
    if (shift) kq_tt_shift(as, to, from, shift, false);
    kq_tt_and(as, to, shift ? to : from, mask);
}

static void decode_planes(const half_group *at, int bits) {
    const int low = bits & ~1;
    if (low < bits) kq_tt_load(at->as, EXTRA, at->from + low, at->parity);
    for (int word = 0; word < low; word++) {
        kq_tt_load(at->as, PACKED, at->from + word, at->parity);
        for (int i = word; i < 8; i += low) {
            take_bits(at->as, CODE, PACKED, word - i, MASKS);
            if (low < bits) {
                take_bits(at->as, PART, EXTRA, low - i, MASKS + 1);
                kq_tt_or(at->as, CODE, PART);
            }
            kq_tt_store(at->as, CODE, at->to + i, at->parity);
        }
    }
}

static void decode_six_bits(const half_group *at) {
    for (int word = 0; word < 6; word++) {
        const int third = word % 3, i = word + word / 3;
        kq_tt_load(at->as, PACKED, at->from + word, at->parity);
        take_bits(at->as, CODE, PACKED, 0, MASKS);
        kq_tt_store(at->as, CODE, at->to + i, at->parity);
        take_bits(at->as, third ? PART : EXTRA, PACKED, 2 * third - 6, MASKS + 1 + third);
        if (third) kq_tt_or(at->as, EXTRA, PART);
        if (third == 2) kq_tt_store(at->as, EXTRA, at->to + i + 1, at->parity);
    }
}

/* There is no byte lookup, so a level is computed: it is a polynomial over GF(2) in the nibble's four bits. These are
 * its coefficients, indexed by the set of bits that each multiplies. */
static void store_level_polynomial(kq_tt_assembler *as, const kq_format *format) {
    uint32_t coefficients[16];
    for (uint32_t nibble = 0; nibble < 16; nibble++) {
        kq_decoded decoded;
        kq_codec_of(format)->decode(&(kq_packed){{nibble}}, (kq_codebook){0}, &decoded);
        coefficients[nibble] = decoded.code[0] & 255;
    }
    for (int bit = 1; bit < 16; bit *= 2)
        for (int set = 0; set < 16; set++)
            if (set & bit) coefficients[set] ^= coefficients[set ^ bit];
    for (int set = 0; set < 16; set++) {
        kq_tt_constant(as, 0, KQ_EACH_BYTE(coefficients[set]));
        kq_tt_store(as, 0, KQ_TT_LEVELS_AT + set / 2, set % 2);
    }
}

/* Horner's rule, with registers 0 to 3 as a stack. Each byte of register MASKS + b is all ones where bit b is set. */
static void evaluate_level(kq_tt_assembler *as, int result, int bits, int set) {
    if (!bits) {
        kq_tt_load(as, result, KQ_TT_LEVELS_AT + set / 2, set % 2);
        return;
    }
    evaluate_level(as, result, bits - 1, set | 1 << (bits - 1));
    kq_tt_and(as, result, result, MASKS + bits - 1);
    const int other = bits == 4 ? MASKS + 3 : result == MASKS + 3 ? 1 : result + 1; /* the top mask is free by now */
    evaluate_level(as, other, bits - 1, set);
    kq_tt_xor(as, result, other);
}

static void decode_levels(const half_group *at) {
    enum { ONES = 1 };
    for (int i = 0; i < 8; i++) {
        kq_tt_load(at->as, PACKED, at->from + i % 4, at->parity);
        kq_tt_constant(at->as, ONES, KQ_EACH_BYTE(1));
        for (int bit = 0; bit < 4; bit++) {
            take_bits(at->as, MASKS + bit, PACKED, -(i / 4 * 4 + bit), ONES);
            kq_tt_shift(at->as, PART, MASKS + bit, 8, false);
            kq_tt_subtract_from(at->as, MASKS + bit, PART);
        }
        evaluate_level(at->as, 0, 4, 0);
        kq_tt_store(at->as, 0, at->to + i, at->parity);
    }
}

static void write_codes(kq_tt_assembler *as, const kq_format *format) {
    enum { AT_ONCE = 4, BYTES_AT = KQ_TT_WORK + 8 * AT_ONCE };
    const int bits = format->words, low = bits & ~1;
    const bool levels = format->max_code >> bits;
    const uint8_t masks[] = {(1 << low) - 1, bits == 6 ? 3 : 1 << low, 12, 48};
    if (levels) store_level_polynomial(as, format);
    for (int i = 0; !levels && i < (bits == 6 ? 4 : 1 + bits % 2); i++)
        kq_tt_constant(as, MASKS + i, KQ_EACH_BYTE(masks[i]));

    for (int first = 0; first < KQ_TT_GROUPS; first += AT_ONCE) {
        kq_tt_unpack(as, KQ_TT_WORK, (kq_tt_place){KQ_TT_FIRST, (int)kq_tt_code_bytes(format, first)}, AT_ONCE * bits);
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const half_group at = {as, KQ_TT_WORK + i / 2 * bits, BYTES_AT + i / 2 * 8, i % 2};
            if (levels) decode_levels(&at);
            else if (bits == 6) decode_six_bits(&at);
            else decode_planes(&at, bits);
        }
        kq_tt_pack(as, (kq_tt_place){KQ_TT_SECOND, first * 8 * KQ_TT_PLANE}, BYTES_AT, 8 * AT_ONCE);
    }
}

void kq_tt_write_expand(kq_tt_assembler *as, const kq_format *format) {
    const kq_tt_storage storage = kq_tt_storage_of(format);
    if (storage == KQ_TT_SPLIT) {
        kq_tt_unpack(as, KQ_TT_FACTORS_AT, (kq_tt_place){KQ_TT_FIRST}, KQ_TT_FACTORS);
        return;
    }
    kq_tt_unpack(as, KQ_TT_WORK, (kq_tt_place){KQ_TT_FIRST, offsetof(kq_tt_packed_unit, strings)},
                 KQ_DIVIDE_UP(kq_tt_string_halves(format, KQ_TT_GROUPS), 2));
    if (storage == KQ_TT_SLICED) kq_tt_write_sliced_codes(as, format); /* first, since it takes the factors' planes */
    write_factors(as, format);
    if (storage == KQ_TT_PACKED && format->words < 8) write_codes(as, format);
}
