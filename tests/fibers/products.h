/* What a warp does together, and the byte instructions, as NVIDIA's PTX manual defines them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { FIBER_U8, FIBER_S8, FIBER_F16 } fiber_element;

uint32_t fiber_shuffle(uint32_t x, int lane);
uint32_t fiber_ballot(bool x);
uint32_t fiber_warp_max(uint32_t x);
uint32_t fiber_permute(uint32_t low, uint32_t high, uint32_t selector);
int fiber_dot(uint32_t a, bool a_signed, uint32_t b);

/* f16 elements are whole numbers. */
void fiber_mma(int c[4], const uint32_t a[4], fiber_element a_kind, const uint32_t b[2], fiber_element b_kind);
void fiber_wgmma(int *c, int n, const uint32_t a[4], fiber_element a_kind, uint64_t b, fiber_element b_kind, bool add);

/* The four words of half 0 or 1 of a row of an operand in shared memory. */
const uint32_t *fiber_operand_words(uint64_t operand, int row, int half);
