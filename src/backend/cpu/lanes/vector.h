/* What every vector tier gets from GCC's vector types. LANES is already defined. */
#pragma once

typedef uint32_t kq_lane __attribute__((vector_size(4 * LANES)));
typedef int32_t kq_signed_lane __attribute__((vector_size(4 * LANES)));
typedef float kq_float_lane __attribute__((vector_size(4 * LANES)));

#define MASK_OF(comparison) ((kq_lane)(comparison))

/* GCC would put off an assembly statement that is not volatile. Clang loads everything again after one that is. */
#ifdef __clang__
#define PIN_IN(registers, lane) __asm__("" : registers(lane))
#else
#define PIN_IN(registers, lane) __asm__ volatile("" : registers(lane))
#endif

KQ_INLINE kq_lane kq_lane_of(uint32_t x) { return (kq_lane){0} + x; }
KQ_INLINE kq_lane kq_lane_bits(kq_float_lane x) { return (kq_lane)x; }
KQ_INLINE kq_float_lane kq_lane_float(kq_lane bits) { return (kq_float_lane)bits; }
KQ_INLINE kq_float_lane kq_float_lane_of(float x) { return x - (kq_float_lane){0}; } /* keeps -0 */
KQ_INLINE kq_float_lane kq_lane_convert(kq_signed_lane x) { return __builtin_convertvector(x, kq_float_lane); }
KQ_INLINE kq_lane truncated(kq_float_lane x) { return (kq_lane) __builtin_convertvector(x, kq_signed_lane); }
