/* The tile instructions of AMX. They are assembly because GCC's intrinsics do not declare the memory that they touch.
 * Tiles are named by constant numbers. */
#pragma once

#define AMX_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#define AMX_RELEASE() __asm__ volatile("tilerelease")
#define AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))
#define AMX_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(tile), "r"(from), "r"((size_t)(stride)) : "memory")
#define AMX_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(tile), "r"(to), "r"((size_t)(stride)) : "memory")

/* sums[m][n] += the products of the bytes of rows[m][k] and columns[k][n]. Those of `rows` are always signed. */
#define AMX_DOT(name, sums, rows, columns) \
    __asm__ volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(rows), "i"(columns))
#define AMX_DOT_SIGNED(sums, rows, columns) AMX_DOT("tdpbssd", sums, rows, columns)
#define AMX_DOT_UNSIGNED(sums, rows, columns) AMX_DOT("tdpbsud", sums, rows, columns)

/* With fewer tokens, preparing the weights costs more than it saves. Narrow formats save little: most of their work is
 * the terms. */
#define AMX_LEAST_TOKENS(family) ((family) == KQ_FAMILY_WIDE ? 24 : 96)
