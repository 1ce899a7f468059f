/* Spellings that differ between host C and the GPU compilers, for headers that both read. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__HIP__)
/* The build inlines everything. Forcing that here would copy each function for every format before simplifying it. */
#define KQ_INLINE static __attribute__((device)) inline
#define KQ_CONSTANT static __attribute__((device)) constexpr
#elif defined(__CUDACC__)
#define KQ_INLINE static __attribute__((device)) inline __attribute__((always_inline))
#define KQ_CONSTANT static __attribute__((device)) constexpr
#elif defined(KQ_ROLLED)
#define KQ_INLINE static inline
#define KQ_CONSTANT static const __attribute__((unused))
#else
#define KQ_INLINE static inline __attribute__((always_inline))
#define KQ_CONSTANT static const __attribute__((unused))
#endif

#define KQ_PRAGMA(text) _Pragma(#text)
#if defined(KQ_ROLLED) /* for an emulator, which should compile quickly */
#define KQ_UNROLL
#define KQ_UNROLL_BY(n)
#elif defined(__CUDACC__) || defined(__HIP__)
#define KQ_UNROLL _Pragma("unroll")
#define KQ_UNROLL_BY(n) KQ_PRAGMA(unroll n)
#elif defined(__clang__)
#define KQ_UNROLL _Pragma("clang loop unroll(full)")
#define KQ_UNROLL_BY(n) KQ_PRAGMA(unroll n)
#else
#define KQ_UNROLL _Pragma("GCC unroll 64")
#define KQ_UNROLL_BY(n) KQ_PRAGMA(GCC unroll n)
#endif
#define KQ_NO_UNROLL KQ_UNROLL_BY(1)

#define KQ_JOIN(a, b) KQ_JOIN_EXPANDED(a, b)
#define KQ_JOIN_EXPANDED(a, b) a##b
#define KQ_COUNT(array) (sizeof(array) / sizeof *(array))
#define KQ_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KQ_MAX(a, b) ((a) > (b) ? (a) : (b))
#define KQ_DIVIDE_UP(n, step) (((n) + (step)-1) / (step))
#define KQ_ROUND_UP(n, step) (KQ_DIVIDE_UP(n, step) * (step))
