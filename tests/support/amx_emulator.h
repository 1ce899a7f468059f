/* AMX's tile instructions on AVX-512, in place of src/backend/cpu/lanes/amx.h. What would fault on AMX traps here. */
#pragma once

#include "backend/cpu/kernels/simd.h"

static _Thread_local struct {
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config;
    kq_lane tiles[8][16];
} amx;

static void require(bool condition) {
    if (!condition) __builtin_trap();
}

static void amx_configure(const void *config) {
    memset(&amx, 0, sizeof amx);
    memcpy(&amx.config, config, sizeof amx.config);
    require(amx.config.palette == 1 && amx.config.start_row == 0);
    for (size_t i = 0; i < sizeof amx.config.reserved; i++) require(amx.config.reserved[i] == 0);
    for (size_t tile = 0; tile < 16; tile++) {
        const int rows = amx.config.rows[tile], bytes = amx.config.row_bytes[tile];
        require(rows <= (tile < 8 ? 16 : 0) && bytes <= 64 && bytes % 4 == 0 && !rows == !bytes);
    }
}

static size_t rows_of(int tile) {
    require(amx.config.palette && amx.config.rows[tile]);
    return amx.config.rows[tile];
}

static __mmask16 words_of(int tile) { return (__mmask16)((1u << amx.config.row_bytes[tile] / 4) - 1); }

static void amx_load(int tile, const void *from, size_t stride) {
    for (size_t row = 0; row < rows_of(tile); row++)
        amx.tiles[tile][row] = (kq_lane)_mm512_maskz_loadu_epi32(words_of(tile), (const char *)from + row * stride);
}

static void amx_store(int tile, void *to, size_t stride) {
    for (size_t row = 0; row < rows_of(tile); row++)
        _mm512_mask_storeu_epi32((char *)to + row * stride, words_of(tile), (__m512i)amx.tiles[tile][row]);
}

static void amx_dot(int sums, int rows, int columns, bool columns_are_signed) {
    require(sums != rows && sums != columns && rows != columns && rows_of(sums) == rows_of(rows));
    require(amx.config.row_bytes[rows] == 4 * rows_of(columns) && words_of(sums) == words_of(columns));
    const kq_lane bias = kq_lane_of(columns_are_signed ? 0x80808080u : 0);
    for (size_t m = 0; m < rows_of(sums); m++)
        for (size_t k = 0; k < rows_of(columns); k++) {
            const kq_lane word = kq_lane_of(amx.tiles[rows][m][k]);
            amx.tiles[sums][m] += add_byte_products(kq_lane_of(0), amx.tiles[columns][k] ^ bias, word) -
                                  add_byte_products(kq_lane_of(0), bias, word);
        }
}

#define AMX_CONFIGURE amx_configure
#define AMX_RELEASE() (amx.config.palette = 0)
#define AMX_ZERO(tile) memset(amx.tiles[tile], 0, rows_of(tile) * sizeof(kq_lane))
#define AMX_LOAD amx_load
#define AMX_STORE amx_store
#define AMX_DOT_SIGNED(sums, rows, columns) amx_dot(sums, rows, columns, true)
#define AMX_DOT_UNSIGNED(sums, rows, columns) amx_dot(sums, rows, columns, false)
#define AMX_LEAST_TOKENS(family) 2 /* so that every shape of the selftest gets here */
