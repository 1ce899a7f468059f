/* Products of float weights and many tokens. No tensor core is exact for these, so it is a classic tiled product: a
 * block takes a square of rows and tokens through shared memory, a slab at a time, and a warp 32 rows by 16 tokens. */
#include "backend/gpu/kernels/jobs.h"

enum { PITCH = KQ_SLAB / 4 + 1, SLAB_QUADS = KQ_SLAB / 4, MOST_LOADS = 8 };

typedef struct {
    const kq_matmul_args *args;
    kq_gpu_job job;
    int side, first_tile, tiles; /* `side` is the square's */
} block_work;

/* [tile][group of tokens], as for a tensor core. */
typedef struct {
    kq_float_quad quad[2][2];
} results;

KQ_INLINE int warp_tile(int side) { return kq_warp_id() % (side / 32) * 2; }
KQ_INLINE int warp_group(int side) { return kq_warp_id() / (side / 32) * 2; }

KQ_INLINE void add_slab(kq_element element, int side, const uint8_t *weights, const kq_float_quad *inputs,
                        results *sums) {
    const int columns = kq_piece_columns(element), tile_bytes = KQ_TILE_ROWS * KQ_SLAB * kq_element_bytes(element);
    weights += warp_tile(side) * tile_bytes + kq_piece_at(0, kq_lane_id() / 4 * 2);
    inputs += (size_t)((warp_group(side) * KQ_TOKEN_GROUP + kq_lane_id() % 4 * 2) * PITCH);
    results terms = {{{{{0}}}}};
    KQ_UNROLL_BY(4)
    for (int piece = 0; piece < KQ_SLAB / columns; piece++) {
        kq_quad rows[4];
        KQ_UNROLL
        for (int i = 0; i < 4; i++)
            rows[i] = *(const kq_quad *)(weights + (i / 2 * tile_bytes + kq_piece_at(piece, i % 2)));
        KQ_UNROLL
        for (int at = 0; at < 8; at++) {
            const int quad = at / 4, token = at % 4;
            if (4 * quad >= columns) continue;
            const kq_float_quad x =
                inputs[(token / 2 * KQ_TOKEN_GROUP + token % 2) * PITCH + piece * (columns / 4) + quad];
            KQ_UNROLL
            for (int i = 0; i < 16; i++) {
                float *term = &terms.quad[i % 4 / 2][token / 2].value[i % 2 * 2 + token % 2];
                *term = kq_fma(kq_piece_element(&rows[i % 4], element, 4 * quad + i / 4), x.value[i / 4], *term);
            }
        }
    }
    KQ_UNROLL
    for (int i = 0; i < 16; i++) sums->quad[i / 8][i / 4 % 2].value[i % 4] += terms.quad[i / 8][i / 4 % 2].value[i % 4];
}

/* Passing by value keeps a quad in registers: clang leaves one that is only ever copied in scratch memory. */
KQ_INLINE void store_quad(kq_quad *to, kq_quad quad) { *to = quad; }

/* Each slab waits in registers while the one before is multiplied. Tiles and tokens past the end repeat the last. */
KQ_INLINE void multiply(kq_element element, const block_work *work, const kq_gpu_matrix *matrix, results *sums) {
    const kq_matmul_args *args = work->args;
    const int side = work->side, threads = KQ_FLOAT_THREADS(side),
              tile_quads = KQ_TILE_ROWS * KQ_SLAB * kq_element_bytes(element) / 16;
    const int input_loads = side * SLAB_QUADS / threads, weight_loads = side / KQ_TILE_ROWS * tile_quads / threads;
    kq_quad *inputs = (kq_quad *)kq_shared(), *weights = inputs + (size_t)side * PITCH;
    const kq_quad *first_weights = (const kq_quad *)kq_tile_of(matrix, work->job, work->first_tile);
    uint32_t input_rows[MOST_LOADS];
    KQ_UNROLL
    for (int i = 0; i < MOST_LOADS; i++)
        if (i < input_loads)
            input_rows[i] = (uint32_t)kq_input_row(&args->routing, work->job, (kq_thread() + i * threads) / SLAB_QUADS);

    kq_quad next_inputs[MOST_LOADS], next_weights[MOST_LOADS];
    KQ_NO_UNROLL
    for (int slab = 0; slab <= args->input.slabs; slab++) {
        const kq_quad *records =
            (const kq_quad *)args->records[KQ_FAMILY_FLOAT] + (slab * SLAB_QUADS + kq_thread() % SLAB_QUADS);
        KQ_UNROLL
        for (int i = 0; i < MOST_LOADS; i++) {
            const int at = kq_thread() + i * threads, tile = KQ_MIN(at / tile_quads, work->tiles - 1);
            if (slab < args->input.slabs && i < input_loads)
                next_inputs[i] = records[(size_t)input_rows[i] * (unsigned)(args->input.steps * (KQ_STEP / 4))];
            if (slab < args->input.slabs && i < weight_loads)
                next_weights[i] = first_weights[(tile * args->input.slabs + slab) * tile_quads + at % tile_quads];
        }
        if (slab) add_slab(element, side, (const uint8_t *)weights, (const kq_float_quad *)inputs, sums);
        kq_sync_block();
        KQ_UNROLL
        for (int i = 0; i < MOST_LOADS; i++) {
            const int at = kq_thread() + i * threads;
            if (i < input_loads) store_quad(&inputs[at / SLAB_QUADS * PITCH + at % SLAB_QUADS], next_inputs[i]);
            if (i < weight_loads) store_quad(&weights[at], next_weights[i]);
        }
        kq_sync_block();
    }
}

/* A unit here is a square's rows. */
KQ_INLINE void take_square(const kq_matmul_args *args, int side) {
    kq_begin();
    const int index = kq_block() / args->units, unit = kq_block() - index * args->units;
    if (index >= kq_job_count(&args->routing, args->most_jobs)) return;
    const kq_gpu_product *product = &args->products[kq_product_of(args, unit)];
    const int first_tile = (unit - product->first_unit) * side / KQ_TILE_ROWS;
    const block_work work = {args, kq_job_at(&args->routing, index), side, first_tile,
                             KQ_DIVIDE_UP(product->rows, KQ_TILE_ROWS) - first_tile};
    const results zero = {{{{{0}}}}};
    results sums = zero, gates = zero;
    KQ_NO_UNROLL
    for (int which = product->side[1].data != NULL; which >= 0; which--) {
        const kq_gpu_matrix *matrix = &product->side[which];
        gates = sums, sums = zero;
        if (matrix->format == KQ_GPU_FLOAT_FORMATS + KQ_F32) multiply(KQ_F32, &work, matrix, &sums);
        else if (matrix->format == KQ_GPU_FLOAT_FORMATS + KQ_F16) multiply(KQ_F16, &work, matrix, &sums);
        else multiply(KQ_BF16, &work, matrix, &sums);
    }
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const kq_group_ending ends =
            kq_plan_group(args, product, work.job, warp_group(side) + i % 2, first_tile + warp_tile(side) + i / 2);
        kq_finish_group(args, product, work.job, &ends, sums.quad[i / 2][i % 2], gates.quad[i / 2][i % 2]);
    }
}

KQ_KERNEL(kq_floats_32, kq_matmul_args, KQ_FLOAT_THREADS(32), 1) { take_square(args, 32); }
KQ_KERNEL(kq_floats_64, kq_matmul_args, KQ_FLOAT_THREADS(64), 2) { take_square(args, 64); }
