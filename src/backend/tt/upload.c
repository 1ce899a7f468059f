#include "backend/tt/upload.h"

#include <stdlib.h>
#include <string.h>

#include "backend/tt/commands.h"
#include "base/error.h"
#include "format/host_codec.h"

static size_t bytes_of_rows(const kq_weight *weight, size_t rows) {
    if (weight->format->family == KQ_FAMILY_FLOAT) return rows * kq_row_bytes(weight->format, weight->columns);
    return KQ_DIVIDE_UP(rows, KQ_TT_BAND) * kq_tt_band_bytes(weight->format, weight->columns);
}

size_t kq_tt_weight_bytes(const kq_device *device, const kq_weight *weight) {
    (void)device;
    return bytes_of_rows(weight, weight->rows) * weight->experts;
}

/* A unit as it is put together. It starts as zeros, which the rows past a matrix's last keep. */
typedef struct {
    const kq_format *format;
    kq_tt_storage storage;
    int groups, halves;
    uint32_t *codes;
    uint16_t *strings;
} unit;

static void put_bits(const unit *to, int row, int at, int count, uint32_t value) {
    uint64_t bits = (value & ((1ull << count) - 1)) << at % 16;
    for (int half = at / 16; bits; half++, bits >>= 16) to->strings[kq_tt_half_at(to->halves, row, half)] |= bits;
}

/* Takes the indices' top bits out of aux too. */
static void put_slices(const unit *to, int row, int group, kq_split *split) {
    for (int i = 0; i < 8; i++) {
        const kq_tt_sliced_word at = kq_tt_slice(group, row, i);
        for (int bit = 0; bit < 8; bit++)
            to->codes[at.indices + bit * KQ_TT_BAND] |= (split->word[i / 4] >> (i % 4 * 8 + bit) & 1) << at.index_bit;
        to->codes[at.signs] |= (split->word[2] >> at.split_signs & KQ_EACH_BYTE(1)) << at.plane;
        put_bits(to, at.lane, kq_tt_aux_at(to->format, group) + at.plane, 1, split->aux >> i);
    }
    split->aux &= ~255u;
}

static void put_group(const unit *to, int group, const uint8_t *first_row, size_t row_bytes, int rows) {
    const kq_format *format = to->format;
    const kq_codec *codec = kq_codec_of(format);
    const size_t in_block = format->type.block_weights / KQ_GROUP;
    uint32_t *planes = to->codes + (size_t)group * format->words * KQ_TT_BAND, bytes[8 * KQ_TT_BAND] = {0};
    for (int row = 0; row < rows; row++) {
        const uint8_t *block = first_row + row * row_bytes + group / in_block * format->type.block_bytes;
        kq_split split = {0};
        codec->split(block, group % in_block, &split);
        if (group % in_block == 0)
            put_bits(to, row, kq_tt_head_at(format, group), 8 * format->head_bytes, kq_split_head(codec, block));
        if (to->storage == KQ_TT_SLICED) {
            put_slices(to, row, group, &split);
        } else if (to->storage == KQ_TT_PACKED) {
            uint32_t code[8];
            kq_unpack_codes(split.word, format->words, code);
            for (int i = 0; i < 8; i++) bytes[kq_tt_code_at(row, i)] = code[i];
        } else {
            for (int word = 0; word < format->words; word++) planes[word * KQ_TT_BAND + row] = split.word[word];
        }
        put_bits(to, row, kq_tt_aux_at(format, group), format->aux_bits, split.aux);
    }
    for (int lane = 0; to->storage == KQ_TT_PACKED && lane < KQ_TT_BAND; lane++) {
        uint32_t code[8], packed[8];
        for (int i = 0; i < 8; i++) code[i] = bytes[i * KQ_TT_BAND + lane];
        kq_pack_codes(code, format->words, packed);
        for (int word = 0; word < format->words; word++) planes[word * KQ_TT_BAND + lane] = packed[word];
    }
}

static void put_band(const kq_weight *weight, const uint8_t *blocks, int rows, uint8_t *band) {
    const kq_format *format = weight->format;
    unit to = {format, kq_tt_storage_of(format)};
    for (int index = 0; index < kq_tt_units(weight->columns); index++) {
        to.groups = kq_tt_groups_in(weight->columns, index);
        to.halves = kq_tt_string_halves(format, to.groups);
        to.codes = (uint32_t *)band;
        to.strings = (uint16_t *)(band + kq_tt_code_bytes(format, to.groups));
        for (int group = 0; group < to.groups; group++)
            put_group(&to, group, blocks, kq_row_bytes(format, weight->columns), rows);
        band += kq_tt_unit_bytes(format, to.groups);
        blocks += kq_row_bytes(format, KQ_TT_UNIT);
    }
}

kq_status kq_tt_upload(kq_tt_chip *chip, const kq_weight *weight, const kq_weight_part *part) {
    if (weight->experts > 1) return kq_fail(KQ_ERROR_UNSUPPORTED, "device tt has no kernel for a stack of experts");
    const kq_tt_address to = kq_tt_address_of(weight->data) + bytes_of_rows(weight, part->first_row);
    const size_t size = bytes_of_rows(weight, part->rows);
    if (weight->format->family == KQ_FAMILY_FLOAT) return kq_tt_write(chip, to, part->blocks, size);

    uint8_t *bands = calloc(1, size);
    if (!bands) return kq_out_of_memory();
    for (int row = 0; row < part->rows; row += KQ_TT_BAND)
        put_band(weight, (const uint8_t *)part->blocks + row * kq_row_bytes(weight->format, weight->columns),
                 KQ_MIN(KQ_TT_BAND, part->rows - row), bands + bytes_of_rows(weight, row));
    const kq_status status = kq_tt_write(chip, to, bands, size);
    free(bands);
    return status;
}
