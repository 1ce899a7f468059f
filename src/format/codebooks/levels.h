/* Written by tools/codebooks.py from the gguf package. Copyright the ggml authors, MIT licence. */
#pragma once

/* clang-format off */
/* -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113, plus 128 */
#define KQ_IQ4_LEVELS {{0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5}}
/* 0 1 2 3 4 6 8 12 0 -1 -2 -3 -4 -6 -8 -12, plus 12 */
#define KQ_FP4_LEVELS {{0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608}}
/* clang-format on */
