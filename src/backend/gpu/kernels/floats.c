/* Products of float weights and many tokens. No tensor core is exact for these, so it is a classic tiled product: a
 * block takes a square of rows and tokens through shared memory, a slab at a time, and a warp 32 rows by 16 tokens.
 * Where there are few squares, several teams of warps take a square's slabs by turns. */
#include "backend/gpu/kernels/jobs.h"

enum { PITCH = KQ_SLAB / 4 + 1, SLAB_QUADS = KQ_SLAB / 4, MOST_LOADS = 8 };

typedef struct {
    const kq_matmul_args *args;
    kq_gpu_job job;
    int side, first_tile, tiles; /* `side` is the square's */
    int teams, team, member;     /* `member` is the thread in its team */
} block_work;

/* [tile][group of tokens], as for a tensor core. */
typedef struct {
    kq_float_quad quad[2][2];
} results;

KQ_INLINE int warp_tile(const block_work *work) { return work->member / KQ_WARP % (work->side / 32) * 2; }
KQ_INLINE int warp_group(const block_work *work) { return work->member / KQ_WARP / (work->side / 32) * 2; }

/* A lane does the work of a tensor core's lane 4g + t, with its bits shuffled. Shared memory serves 16-byte loads twice
 * as fast if lanes 1 or 2 apart ask for the same, and this makes it so for both the weights and the inputs. */
KQ_INLINE int own_pair(void) { return (kq_lane_id() & 1) | (kq_lane_id() >> 1 & 6); }
KQ_INLINE int own_column(void) { return (kq_lane_id() >> 1 & 1) | (kq_lane_id() >> 3 & 2); }

KQ_INLINE kq_float_quad in_tensor_order(kq_float_quad quad) {
    const int g = kq_lane_id() / 4, t = kq_lane_id() % 4, owner = (g & 1) | (g & 6) << 1 | (t & 1) << 1 | (t & 2) << 3;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) quad.value[i] = kq_shuffle_float(quad.value[i], owner);
    return quad;
}

/* A team's memory has its inputs, its weights, and the terms that it passes to the first team. */
KQ_INLINE kq_quad *team_memory(const block_work *work, int team) {
    return (kq_quad *)(kq_shared() + (size_t)(team * KQ_FLOAT_TEAM_SHARED(work->side)));
}

KQ_INLINE kq_float_quad *passed_terms(const block_work *work, int team, int quad) {
    const int at = KQ_FLOAT_SHARED(work->side) / 16 + quad * KQ_FLOAT_THREADS(work->side) + work->member;
    return (kq_float_quad *)team_memory(work, team) + at;
}

KQ_INLINE void add_quad(kq_float_quad *sums, kq_float_quad terms) {
    KQ_UNROLL
    for (int i = 0; i < 4; i++) sums->value[i] += terms.value[i];
}

KQ_INLINE void add_slab(kq_element element, const block_work *work, const uint8_t *weights, const kq_float_quad *inputs,
                        results *sums) {
    const int columns = kq_piece_columns(element), tile_bytes = KQ_TILE_ROWS * KQ_SLAB * kq_element_bytes(element);
    weights += warp_tile(work) * tile_bytes + kq_piece_at(0, own_pair() * 2);
    inputs += (size_t)((warp_group(work) * KQ_TOKEN_GROUP + own_column() * 2) * PITCH);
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
    for (int i = 0; i < 4; i++) {
        if (work->team) *passed_terms(work, work->team, i) = terms.quad[i / 2][i % 2];
        else add_quad(&sums->quad[i / 2][i % 2], terms.quad[i / 2][i % 2]);
    }
}

/* Passing by value keeps a quad in registers: clang leaves one that is only ever copied in scratch memory. */
KQ_INLINE void store_quad(kq_quad *to, kq_quad quad) { *to = quad; }

/* Each slab waits in registers while the one before is multiplied. Tiles and tokens past the end repeat the last. */
KQ_INLINE void multiply(kq_element element, const block_work *work, const kq_gpu_matrix *matrix, results *sums) {
    const kq_matmul_args *args = work->args;
    const int side = work->side, threads = KQ_FLOAT_THREADS(side),
              tile_quads = KQ_TILE_ROWS * KQ_SLAB * kq_element_bytes(element) / 16;
    const int input_loads = side * SLAB_QUADS / threads, weight_loads = side / KQ_TILE_ROWS * tile_quads / threads;
    kq_quad *inputs = team_memory(work, work->team), *weights = inputs + (size_t)side * PITCH;
    const kq_quad *first_weights = (const kq_quad *)kq_tile_of(matrix, work->job, work->first_tile);
    uint32_t input_rows[MOST_LOADS];
    KQ_UNROLL
    for (int i = 0; i < MOST_LOADS; i++)
        if (i < input_loads)
            input_rows[i] =
                (uint32_t)kq_input_row(&args->routing, work->job, (work->member + i * threads) / SLAB_QUADS);

    kq_quad next_inputs[MOST_LOADS], next_weights[MOST_LOADS];
    KQ_NO_UNROLL
    for (int first = 0; first < args->input.slabs + work->teams; first += work->teams) {
        const int slab = first + work->team;
        const kq_quad *records =
            (const kq_quad *)args->records[KQ_FAMILY_FLOAT] + (slab * SLAB_QUADS + work->member % SLAB_QUADS);
        KQ_UNROLL
        for (int i = 0; i < MOST_LOADS; i++) {
            const int at = work->member + i * threads, tile = KQ_MIN(at / tile_quads, work->tiles - 1);
            if (slab < args->input.slabs && i < input_loads)
                next_inputs[i] = records[(size_t)input_rows[i] * (unsigned)(args->input.steps * (KQ_STEP / 4))];
            if (slab < args->input.slabs && i < weight_loads)
                next_weights[i] = first_weights[(tile * args->input.slabs + slab) * tile_quads + at % tile_quads];
        }
        if (first && slab - work->teams < args->input.slabs)
            add_slab(element, work, (const uint8_t *)weights, (const kq_float_quad *)inputs, sums);
        kq_sync_block();
        for (int team = 1; first && !work->team && team < KQ_MIN(work->teams, args->input.slabs + work->teams - first);
             team++) {
            KQ_UNROLL
            for (int i = 0; i < 4; i++) add_quad(&sums->quad[i / 2][i % 2], *passed_terms(work, team, i));
        }
        KQ_UNROLL
        for (int i = 0; i < MOST_LOADS; i++) {
            const int at = work->member + i * threads;
            if (i < input_loads) store_quad(&inputs[at / SLAB_QUADS * PITCH + at % SLAB_QUADS], next_inputs[i]);
            if (i < weight_loads) store_quad(&weights[at], next_weights[i]);
        }
        kq_sync_block();
    }
}

/* A row that would have squares to itself, and so another wave of blocks. A block takes every kq_blocks()-th token, and
 * a warp a step. Each eight lanes pass a slab's sum along. */
KQ_INLINE void take_lone_row(const kq_matmul_args *args, const kq_gpu_product *product) {
    const kq_gpu_input *input = &args->input;
    const int lane = kq_lane_id(), tokens = KQ_DIVIDE_UP(input->rows - kq_block(), kq_blocks());
    float *terms = (float *)kq_shared(); /* [slab][token] */
    for (int step = kq_warp_id(); step < input->steps; step += kq_warps()) {
        const int slab = step * KQ_STEP_SLABS + lane / 8,
                  piece = KQ_MIN(slab, input->slabs - 1) * SLAB_QUADS + lane % 8 * 2;
        const kq_float_quad weights[2] = {*(const kq_float_quad *)(product->side->data + kq_piece_at(piece, 0)),
                                          *(const kq_float_quad *)(product->side->data + kq_piece_at(piece + 1, 0))};
#ifndef __HIP__ /* clang cannot unroll an open count of shuffles */
        KQ_UNROLL_BY(4)
#endif
        for (int token = 0; token < tokens; token++) {
            const kq_float_quad *record =
                (const kq_float_quad *)args->records[KQ_FAMILY_FLOAT] +
                ((size_t)(kq_block() + token * kq_blocks()) * input->steps * (KQ_STEP / 4) + piece);
            const kq_float_quad x[2] = {record[0], record[1]};
            float term = 0;
            KQ_UNROLL
            for (int i = 0; i < KQ_SLAB; i++) {
                term = kq_fma(weights[i / 4 % 2].value[i % 4], x[i / 4 % 2].value[i % 4], term);
                if (i % 8 == 7) term = kq_shuffle_float(term, lane / 8 * 8 + i / 8);
            }
            if (lane % 8 == 0) terms[slab * tokens + token] = term;
        }
    }
    kq_sync_block();
    if (kq_thread() >= tokens) return;
    float sum = 0;
    for (int slab = 0; slab < input->slabs; slab++) sum += terms[slab * tokens + kq_thread()];
    *kq_row(product->output, (size_t)kq_block() + (size_t)kq_thread() * kq_blocks()) = sum;
}

/* A unit here is a square's rows. */
KQ_INLINE void take_square(const kq_matmul_args *args, int side) {
    const int index = kq_block() / args->units, unit = kq_block() - index * args->units;
    if (index >= kq_job_count(&args->routing, args->most_jobs)) return;
    const kq_gpu_product *product = &args->products[kq_product_of(args, unit)];
    const int first_tile = (unit - product->first_unit) * side / KQ_TILE_ROWS;
    const int threads = KQ_FLOAT_THREADS(side), teams = KQ_FLOAT_TEAMS(side) > 1 ? kq_threads() / threads : 1;
    const block_work work = {args,
                             kq_job_at(&args->routing, index),
                             side,
                             first_tile,
                             KQ_DIVIDE_UP(product->rows, KQ_TILE_ROWS) - first_tile,
                             teams,
                             KQ_FLOAT_TEAMS(side) > 1 ? kq_uniform(kq_thread() / threads) : 0,
                             kq_thread() % threads};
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
    if (work.team) return;
    KQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const kq_group_ending ends =
            kq_plan_group(args, product, work.job, warp_group(&work) + i % 2, first_tile + warp_tile(&work) + i / 2);
        kq_finish_group(args, product, work.job, &ends, in_tensor_order(sums.quad[i / 2][i % 2]),
                        in_tensor_order(gates.quad[i / 2][i % 2]));
    }
}

KQ_INLINE void take_floats(const kq_matmul_args *args, int side) {
    kq_begin();
    take_square(args, side);
    if (args->lone_row) take_lone_row(args, &args->products[args->product_count - 1]);
}

KQ_KERNEL(kq_floats_32, kq_matmul_args, KQ_FLOAT_TEAMS(32) * KQ_FLOAT_THREADS(32), 1) { take_floats(args, 32); }
KQ_KERNEL(kq_floats_64, kq_matmul_args, KQ_FLOAT_THREADS(64), 2) { take_floats(args, 64); }
