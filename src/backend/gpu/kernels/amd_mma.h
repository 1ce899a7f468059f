/* The matrix products of cuda.h, in NVIDIA's fragment layout, on AMD GPUs. Lane 4g + t has quarter t of each sum. */
#pragma once

/* Without matrix instructions, a lane collects the quarters of its two rows and its two columns. */
KQ_INLINE uint32_t kq_row_quarter(uint32_t word, int quarter) {
    if (quarter & 1) word = kq_swap(word, 1);
    return quarter & 2 ? kq_swap(word, 2) : word;
}

KQ_INLINE uint32_t kq_column_quarter(uint32_t word, int quarter, int column) {
    const int t = kq_own_lane() % 4;
    return kq_shuffle(word, 4 * (2 * t + column) + (t ^ quarter));
}

/* Runs `add` for each result i, and each word x of its row with the matching word y of its column. */
#define KQ_EACH_WORD_PAIR(a, b, add)                                                                                   \
    KQ_UNROLL                                                                                                          \
    for (int at = 0; at < 8; at++) {                                                                                   \
        const int quarter = at / 2, half = at % 2;                                                                     \
        const uint32_t rows[2] = {kq_row_quarter((a)[2 * half], quarter), kq_row_quarter((a)[2 * half + 1], quarter)}; \
        const uint32_t columns[2] = {kq_column_quarter((b)[half], quarter, 0),                                         \
                                     kq_column_quarter((b)[half], quarter, 1)};                                        \
        KQ_UNROLL                                                                                                      \
        for (int i = 0; i < 4; i++) {                                                                                  \
            const uint32_t x = rows[i / 2], y = columns[i % 2];                                                        \
            add;                                                                                                       \
        }                                                                                                              \
    }

/* AMD does not say how WMMA rounds sums of f16, so this is plain fused arithmetic. It runs once in 256 columns. */
KQ_INLINE void kq_mma_whole_f16(float c[4], const uint32_t a[4], const uint32_t b[2]) {
    KQ_EACH_WORD_PAIR(
        a, b, c[i] = kq_fma(kq_from_f16(x), kq_from_f16(y), kq_fma(kq_from_f16(x >> 16), kq_from_f16(y >> 16), c[i])));
}

/* Sums are taken here. Left free, the compiler puts off a step's additions and keeps all their operands. */
KQ_INLINE void kq_settle(int c[4]) {
    asm volatile("" : "+v"(c[0]), "+v"(c[1]), "+v"(c[2]), "+v"(c[3]));
    __builtin_amdgcn_sched_barrier(0);
}

#ifdef __GFX10__

KQ_INLINE void kq_mma(int c[4], const uint32_t a[4], bool a_signed, const uint32_t b[2], bool b_signed) {
    uint32_t fresh[4] = {a[0], a[1], a[2], a[3]}; /* keeping the collected rows between products would spill */
    asm volatile("" : "+v"(fresh[0]), "+v"(fresh[1]), "+v"(fresh[2]), "+v"(fresh[3]));
    KQ_EACH_WORD_PAIR(fresh, b,
                      c[i] = b_signed   ? kq_dot(x, a_signed, y, c[i])
                             : a_signed ? kq_dot(y, false, x, c[i])
                                        : (int)__builtin_amdgcn_udot4(x, y, c[i], false))
    kq_settle(c);
}

#else

/* WMMA multiplies 16 x 16 by 16 x 16. Its left operand is B: a row for each of the 8 columns and each half of the sum,
 * which is t / 2. Its right operand is 8 rows of A, divided likewise. Lane 4g + t then has, in result n + 2s + 4e, half
 * s of column e + 2 (t mod 2) + 4n times half t / 2 of row g. Only matching halves count. */
typedef int kq_wmma_result __attribute__((ext_vector_type(8)));

#ifdef __GFX12__

/* RDNA4 takes the operands as they lie. */
#define KQ_WMMA __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12
typedef int kq_wmma_operand __attribute__((ext_vector_type(2)));

KQ_INLINE kq_wmma_operand kq_wmma_right(uint32_t first, uint32_t second) { return {(int)first, (int)second}; }
KQ_INLINE kq_wmma_operand kq_wmma_left(uint32_t first, uint32_t second) { return kq_wmma_right(first, second); }

#else

/* RDNA3 wants all 16 bytes in both halves of the wave, and deals the results' rows to the halves in turn. */
#define KQ_WMMA __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32
typedef int kq_wmma_operand __attribute__((ext_vector_type(4)));

KQ_INLINE kq_wmma_operand kq_wmma_gather(uint32_t first, uint32_t second, int hardware_lane) {
    const int low = 4 * hardware_lane, high = low + 4 * 16;
    return {__builtin_amdgcn_ds_bpermute(low, first), __builtin_amdgcn_ds_bpermute(low, second),
            __builtin_amdgcn_ds_bpermute(high, first), __builtin_amdgcn_ds_bpermute(high, second)};
}

KQ_INLINE kq_wmma_operand kq_wmma_right(uint32_t first, uint32_t second) {
    return kq_wmma_gather(first, second, kq_hardware_lane() % 16);
}

KQ_INLINE kq_wmma_operand kq_wmma_left(uint32_t first, uint32_t second) {
    const int row = kq_hardware_lane() % 16;
    return kq_wmma_gather(first, second, row / 2 + row % 2 * 8);
}

#endif

KQ_INLINE kq_wmma_result kq_wmma(kq_wmma_operand left, bool left_signed, kq_wmma_operand right, bool right_signed) {
    const kq_wmma_result zero = 0;
    if (left_signed && right_signed) return KQ_WMMA(true, left, true, right, zero, false);
    if (left_signed) return KQ_WMMA(true, left, false, right, zero, false);
    if (right_signed) return KQ_WMMA(false, left, true, right, zero, false);
    return KQ_WMMA(false, left, false, right, zero, false);
}

KQ_INLINE void kq_mma(int c[4], const uint32_t a[4], bool a_signed, const uint32_t b[2], bool b_signed) {
    int second = -(kq_own_lane() >> 1 & 1);
    asm("" : "+v"(second)); /* as a condition, it would become an index into all eight results */
    const kq_wmma_operand left = kq_wmma_left(b[0], b[1]);
    KQ_UNROLL
    for (int row = 0; row < 2; row++) {
        const kq_wmma_result parts = kq_wmma(left, b_signed, kq_wmma_right(a[row], a[2 + row]), a_signed);
        KQ_UNROLL
        for (int e = 0; e < 2; e++) {
            const int kept = (parts[4 * e + 3] & second) | (parts[4 * e] & ~second);
            const int given = (parts[4 * e + 2] & second) | (parts[4 * e + 1] & ~second);
            c[2 * row + e] += kept + (int)kq_swap(given, 2);
        }
    }
    kq_settle(c);
}

#endif
