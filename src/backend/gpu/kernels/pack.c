/* File blocks to tiles, and a tile's row back to floats. A thread of these kernels does one lane's share. */
#include "backend/gpu/kernels/tile.h"
#include "backend/gpu/matmul_args.h"

typedef struct {
    const uint8_t *row[2]; /* NULL past the matrix */
    uint8_t *tile;
    int lane, step, columns;
} pack_place;

/* These choose among values, not addresses, so that their arrays stay in registers. */
KQ_INLINE uint32_t choose_word(const uint32_t *words, int count, int index) {
    uint32_t word = 0;
    KQ_UNROLL
    for (int i = 0; i < 8; i++)
        if (i < count) word |= words[i] & -(uint32_t)(index == i);
    return word;
}

KQ_INLINE const uint8_t *choose_row(const pack_place *place, int row) {
    const uint8_t *first = place->row[0], *second = place->row[1];
    return row ? second : first;
}

KQ_INLINE void store_word(const kq_codec *codec, uint8_t *planes, int index, int count, int lane, uint32_t word) {
    *(uint32_t *)(planes + kq_plane_offset(4 * index, 4 * count, 16, lane)) =
        kq_looks_up(codec) ? kq_order_nibbles(word) : word;
}

KQ_INLINE void store_head(uint8_t *address, uint32_t head, int bytes) {
    for (int i = 0; i < bytes; i++) address[i] = (uint8_t)(head >> 8 * i);
}

/* Splits a group of a row, and returns its block's head. What lies outside the matrix is zero. */
KQ_INLINE uint32_t split_group(const kq_codec *codec, const uint8_t *row, int group, int columns, kq_split *split) {
    const int groups = codec->format.type.block_weights / KQ_GROUP;
    const kq_split zero = {{0}, 0};
    *split = zero;
    if (!row || group * KQ_GROUP >= columns) return 0;
    const uint8_t *block = row + (size_t)(group / groups) * codec->format.type.block_bytes;
    codec->split(block, (size_t)(group % groups), split);
    return kq_split_head(codec, block);
}

KQ_INLINE void pack_wide(const kq_codec *codec, const pack_place *place, uint8_t *chunk) {
    const kq_format *format = &codec->format;
    const int lane = place->lane, aux_bytes = kq_wide_aux_bytes(format);
    uint64_t pending = 0;
    int pending_bits = 0, stored = 0;
    KQ_NO_UNROLL
    for (int part = 0; part < 4; part++) {
        const int row = part % 2, half = part / 2;
        kq_split split;
        const uint32_t head =
            split_group(codec, choose_row(place, row), 8 * place->step + lane % 4 * 2 + half, place->columns, &split);
        KQ_UNROLL
        for (int i = 0; i < 6; i++)
            if (i < format->words)
                store_word(codec, chunk + half * kq_wide_aux_at(format) / 2, row * format->words + i, 2 * format->words,
                           lane, split.word[i]);
        pending |= (uint64_t)split.aux << pending_bits;
        KQ_NO_UNROLL
        for (pending_bits += format->aux_bits; pending_bits >= 8; pending_bits -= 8, pending >>= 8)
            chunk[kq_wide_aux_at(format) + kq_plane_offset(stored++, aux_bytes, 4, lane)] = (uint8_t)pending;
        if (lane % 4 == 0)
            store_head(chunk + (kq_wide_heads_at(format) + (lane / 2 + row) * format->head_bytes), head,
                       format->head_bytes);
    }
}

KQ_INLINE void pack_narrow(const kq_codec *codec, const pack_place *place, uint8_t *step, int slab) {
    const kq_format *format = &codec->format;
    const int lane = place->lane, t = lane % 4;
    uint32_t mine[8] = {0}, words[8];
    KQ_NO_UNROLL
    for (int part = 0; part < 4; part++) {
        const int row = part % 2, group = 2 * slab + part / 2;
        kq_split split;
        uint32_t code[8];
        const uint32_t head =
            split_group(codec, choose_row(place, row), 8 * place->step + group, place->columns, &split);
        kq_unpack_codes(split.word, format->words, code);
        KQ_UNROLL
        for (int i = 0; i < 8; i++)
            mine[i] |= choose_word(i / 2 % 2 ? code + 4 : code, 4, t) & -(uint32_t)(i / 4 * 2 + i % 2 == part);
        if (t == 0) store_head(step + kq_narrow_head_at(format, group, lane / 2 + row), head, format->head_bytes);
    }
    kq_pack_codes(mine, format->words, words);
    KQ_UNROLL
    for (int i = 0; i < 8; i++)
        if (i < format->words)
            store_word(codec, step + kq_narrow_words_at(format, slab), i, format->words, lane, words[i]);
}

KQ_INLINE void pack_quantized(const kq_codec *codec, const pack_place *place) {
    uint8_t *step = place->tile + (size_t)place->step * kq_tile_bytes(&codec->format, KQ_STEP);
    if (codec->format.family == KQ_FAMILY_WIDE) {
        pack_wide(codec, place, step);
        return;
    }
    KQ_NO_UNROLL
    for (int slab = 0; slab < KQ_STEP_SLABS && place->step * KQ_STEP + slab * KQ_SLAB < place->columns; slab++)
        pack_narrow(codec, place, step, slab);
}

KQ_INLINE void pack_floats(kq_element element, const pack_place *place) {
    const int first = place->step * KQ_STEP + place->lane % 4 * KQ_SLAB, size = kq_element_bytes(element) / 2;
    if (first >= place->columns) return;
    for (int row = 0; row < 2; row++) {
        const uint16_t *source = (const uint16_t *)choose_row(place, row);
        for (int at = first * size; at < (first + KQ_SLAB) * size; at++)
            ((uint16_t *)(place->tile + kq_piece_at(at / 8, place->lane / 4 * 2 + row)))[at % 8] =
                source && at < place->columns * size ? source[at] : 0;
    }
}

KQ_KERNEL(kq_pack, kq_pack_args, KQ_PACK_THREADS, 1) {
    kq_begin();
    const int steps = KQ_DIVIDE_UP(args->columns, KQ_STEP), tiles = KQ_DIVIDE_UP(args->rows, KQ_TILE_ROWS);
    const int item = kq_block() * kq_warps() + kq_warp_id(), tile = item / steps, matrix = tile / tiles;
    if (matrix >= args->matrices) return;
    pack_place place = {
        {NULL, NULL}, args->tiles + (size_t)tile * args->tile_bytes, kq_lane_id(), item % steps, args->columns};
    KQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const int row = tile % tiles * KQ_TILE_ROWS + place.lane / 4 * 2 + i;
        if (row < args->rows) place.row[i] = args->blocks + ((size_t)matrix * args->rows + row) * args->row_bytes;
    }
#define KQ_FORMAT_CASE(codec) pack_quantized(codec, &place)
#define KQ_FLOAT_CASE(element) pack_floats(element, &place)
    KQ_SWITCH_FORMAT(args->format)
#undef KQ_FORMAT_CASE
#undef KQ_FLOAT_CASE
}

/* Four weights of a row, before their factors. */
typedef struct {
    uint32_t codes;
    int offset, scale, min;
    kq_factors factors;
} four_weights;

KQ_INLINE four_weights read_four(const kq_codec *codec, const uint8_t *step, const uint32_t *codebooks, int row,
                                 int word) {
    const kq_format *format = &codec->format;
    if (format->family == KQ_FAMILY_NARROW) {
        uint32_t code[8];
        kq_decode_narrow(codec, step, row / 2 * 4 + word % 4, word / 16, code);
        const four_weights four = {choose_word(code, 8, word / 4 % 4 * 2 + row % 2) ^ KQ_EACH_BYTE(128), 128, 1,
                                   format->has_min, kq_narrow_factors(codec, step, word / 8, word / 4 % 2, row)};
        return four;
    }
    const int lane = row / 2 * 4 + word / 16, half = word / 8 % 2, second = word / 4 % 2 && format->scale_span == 16;
    kq_packed packed;
    kq_decoded decoded = {{0}, {0, 0}, {0, 0}};
    KQ_UNROLL
    for (int i = 0; i < 6; i++)
        if (i < format->words)
            packed.word[i] =
                *(const uint32_t *)(step + half * kq_wide_aux_at(format) / 2 +
                                    kq_plane_offset(4 * (row % 2 * format->words + i), 8 * format->words, 16, lane));
    uint32_t aux[4];
    KQ_UNROLL
    for (int part = 0; part < 4; part++) aux[part] = kq_load_aux(format, step, lane, part);
    packed.aux = choose_word(aux, 4, 2 * half + row % 2);
    codec->decode(&packed, kq_codebook_in(codebooks, format), &decoded);
    const four_weights four = {choose_word(decoded.code, 8, word % 8), format->offset,
                               (int)choose_word((const uint32_t *)decoded.scale, 2, second),
                               (int)choose_word(decoded.min, 2, second), kq_wide_factors(codec, step, row)};
    return four;
}

KQ_INLINE void embed_floats(kq_element element, const uint8_t *tile, int row, int column, int columns, float *output) {
    for (int at = column; at < KQ_MIN(column + 4, columns); at++) {
        const int bytes = kq_element_bytes(element), within = at % kq_piece_columns(element) * bytes;
        const kq_quad piece = {
            {kq_load_small(tile + kq_piece_at(at / kq_piece_columns(element), row) + within, bytes)}};
        output[at] = kq_piece_element(&piece, element, 0);
    }
}

/* A thread takes four columns of one token. */
KQ_KERNEL(kq_embed, kq_embed_args, KQ_PACK_THREADS, 1) {
    kq_begin();
    const int parts = KQ_DIVIDE_UP(args->columns, 4 * KQ_PACK_THREADS), token = kq_block() / parts;
    const int column = 4 * (kq_block() % parts * KQ_PACK_THREADS + kq_thread());
    if (column >= args->columns) return;
    const int id = kq_step_entry(args->step, token)->id, row = id % KQ_TILE_ROWS;
    const uint8_t *tile = args->table.data + (size_t)(id / KQ_TILE_ROWS) * args->table.tile_bytes;
    const uint8_t *step = tile + (size_t)(column / KQ_STEP) * args->table.step_bytes;
    float *output = kq_row(args->output, (size_t)token);
    four_weights four = {0};
#define KQ_FORMAT_CASE(codec) four = read_four(codec, step, args->codebooks, row, column % KQ_STEP / 4)
#define KQ_FLOAT_CASE(element) embed_floats(element, tile, row, column, args->columns, output)
    KQ_SWITCH_FORMAT(args->table.format)
    if (args->table.family == KQ_FAMILY_FLOAT) return;
    for (int i = 0; i < 4; i++)
        output[column + i] =
            (four.factors.d * (float)four.scale) * (float)((int)(four.codes >> 8 * i & 255) - four.offset) -
            four.factors.dmin * (float)four.min;
}
