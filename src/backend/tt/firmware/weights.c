/* Fetching units, decoding them on the scalar core with the shared codecs, and the rows of an embedding table. */
#include "backend/tt/firmware/firmware.h"
#include "format/codecs.h"

const kq_codec *codec_of(const kq_tt_weight *weight) {
#define ADDRESS(name) &kq_##name,
    static const kq_codec *const codecs[] = {KQ_FORMATS(ADDRESS) NULL};
    for (size_t i = 0; codecs[i]; i++)
        if (codecs[i]->format.type.id == weight->type) return codecs[i];
    return NULL;
}

/* The strings always arrive at their full length: a short unit's missing factors are zeros. */
void begin_fetch(const kq_tt_weight *weight, const kq_codec *codec, int band, int unit, kq_tt_packed_unit *to) {
    enum { HALF_PLANE = KQ_TT_PLANE / 2 };
    const kq_format *format = &codec->format;
    const int groups = kq_tt_groups_in(weight->columns, unit), halves = kq_tt_string_halves(format, groups);
    const uint32_t code_bytes = kq_tt_code_bytes(format, groups);
    const kq_tt_address from = weight->data + band * kq_tt_band_bytes(format, weight->columns) +
                               (uint64_t)unit * kq_tt_unit_bytes(format, KQ_TT_GROUPS);
    uint8_t *rest = (uint8_t *)to->strings + halves * HALF_PLANE;
    if (groups < KQ_TT_GROUPS) memset(rest, 0, sizeof to->strings - halves * HALF_PLANE);
    begin_load(to->codes, from, code_bytes);
    begin_load(to->strings, from + code_bytes, halves * HALF_PLANE);
    if (halves % 2) begin_load(rest, from + code_bytes + (uint64_t)(halves - 1) * HALF_PLANE, HALF_PLANE);
}

/* Bits above `count` may hold anything. */
static inline uint32_t read_bits(const kq_tt_packed_unit *unit, int halves, int row, unsigned at, int count) {
    uint32_t bits = 0;
    for (int half = at / 16, to = -(int)(at % 16); to < count; half++, to += 16) {
        const uint32_t piece = unit->strings[kq_tt_half_at(halves, row, half)];
        bits |= to < 0 ? piece >> -to : piece << to;
    }
    return bits;
}

/* Undoes the order that kq_tt_code_at describes. */
static void gather_words(const uint32_t *planes, int words, int row, kq_packed *out) {
    uint32_t own[8];
    for (int i = 0; i < 8; i++) {
        const int at = kq_tt_code_at(row, i);
        uint32_t packed[8] = {0}, code[8];
        for (int word = 0; word < words; word++) packed[word] = planes[word * KQ_TT_BAND + at % KQ_TT_BAND];
        kq_unpack_codes(packed, words, code);
        own[i] = code[at / KQ_TT_BAND];
    }
    kq_pack_codes(own, words, out->word);
}

/* Undoes kq_tt_slice. */
static void gather_slices(const kq_format *format, const kq_tt_packed_unit *unit, int row, int group, kq_packed *out) {
    const int halves = kq_tt_string_halves(format, KQ_TT_GROUPS);
    *out = (kq_packed){.aux = out->aux & ~255u};
    for (int i = 0; i < 8; i++) {
        const kq_tt_sliced_word at = kq_tt_slice(group, row, i);
        for (int bit = 0; bit < 8; bit++)
            out->word[i / 4] |= (unit->codes[at.indices + bit * KQ_TT_BAND] >> at.index_bit & 1) << (i % 4 * 8 + bit);
        out->word[2] |= (unit->codes[at.signs] >> at.plane & KQ_EACH_BYTE(1)) << at.split_signs;
        out->aux |= (read_bits(unit, halves, at.lane, kq_tt_aux_at(format, group) + at.plane, 1) & 1) << i;
    }
}

void decode_group(const kq_tt_weight *weight, const kq_codec *codec, const kq_tt_packed_unit *unit, int row, int group,
                  decoded_group *out) {
    const kq_format *format = &codec->format;
    const uint32_t *planes = unit->codes + group * format->words * KQ_TT_BAND;
    const int halves = kq_tt_string_halves(format, KQ_TT_GROUPS);
    kq_packed packed;
    packed.aux = read_bits(unit, halves, row, kq_tt_aux_at(format, group), format->aux_bits);
    if (weight->storage == KQ_TT_SLICED) gather_slices(format, unit, row, group, &packed);
    else if (weight->storage == KQ_TT_PACKED) gather_words(planes, format->words, row, &packed);
    else
        for (int word = 0; word < format->words; word++) packed.word[word] = planes[word * KQ_TT_BAND + row];

    kq_decoded *decoded = &out->decoded;
    decoded->scale[0] = 1;
    decoded->min[0] = format->has_min;
    codec->decode(&packed, kq_codebook_in(&kq_host_codebooks, format), decoded);
    if (format->scale_span != 16) decoded->scale[1] = decoded->scale[0];
    if (format->scale_span != 16 || !format->has_min) decoded->min[1] = decoded->min[0];

    if (format->family == KQ_FAMILY_WIDE && group) return;
    const uint32_t head = read_bits(unit, halves, row, kq_tt_head_at(format, group), 8 * format->head_bytes);
    const int term = group * KQ_GROUP % (int)format->type.block_weights / format->term_span;
    out->factors[0] = kq_decode_head(codec, head, term);
    out->factors[1] = format->term_span == 16 ? kq_decode_head(codec, head, term + 1) : out->factors[0];
}

static void decode_unit(const kq_tt_weight *table, const kq_codec *codec, int id, int unit, float *floats) {
    kq_tt_packed_unit *packed = IN_ARENA(kq_tt_packed_unit);
    begin_fetch(table, codec, id / KQ_TT_BAND, unit, packed);
    finish_transfers();
    decoded_group group;
    for (int index = 0; index < kq_tt_groups_in(table->columns, unit); index++) {
        decode_group(table, codec, packed, id % KQ_TT_BAND, index, &group);
        for (int half = 0; half < 2; half++) {
            const uint8_t *codes = (const uint8_t *)group.decoded.code + 16 * half;
            const float scale = group.factors[half].d * (float)group.decoded.scale[half];
            const float min = group.factors[half].dmin * (float)group.decoded.min[half];
            for (int i = 0; i < 16; i++) *floats++ = scale * (float)(codes[i] - codec->format.offset) - min;
        }
    }
}

kq_tt_address float_row(const kq_tt_weight *weight, int row) {
    return weight->data + (uint64_t)row * weight->columns * (weight->element == KQ_F32 ? 4 : 2);
}

void run_embed(const kq_tt_embed *op) {
    BUFFER float floats[KQ_TT_UNIT];
    const kq_tt_weight *table = &op->table;
    const kq_codec *codec = codec_of(table);
    const int units = kq_tt_units(table->columns);
    FOR_JOBS(job, step.tokens * units) {
        const int token = job / units, id = batch_entry(token).id;
        const int first = job % units * KQ_TT_UNIT, count = KQ_MIN(KQ_TT_UNIT, table->columns - first);
        if (codec) decode_unit(table, codec, id, job % units, floats);
        else load_elements(floats, table->element, float_row(table, id), first, count);
        store(element_at(op->output, token, first), floats, count * sizeof *floats);
    }
}
