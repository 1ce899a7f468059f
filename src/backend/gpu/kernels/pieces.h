/* What Hopper's two kinds of product share: a block's list of pieces, and what becomes of their sums. */
#pragma once

#include "backend/gpu/hopper_args.h"
#include "backend/gpu/kernels/hopper.h"
#include "backend/gpu/kernels/jobs.h"

#define KQ_CODEC (&KQ_JOIN(kq_, KQ_FORMAT))

KQ_INLINE kq_barrier *kq_stage_filled(int stage) { return (kq_barrier *)kq_shared() + stage; }
KQ_INLINE kq_barrier *kq_stage_emptied(int stage) { return kq_stage_filled(KQ_MAX_STAGES + stage); }
KQ_INLINE kq_piece *kq_pieces(void) { return (kq_piece *)(kq_shared() + KQ_PIECES_AT); }

/* Waits until the jobs are listed. The next kernel starts only then, so a later product can take the same jobs without
 * waiting. */
KQ_INLINE void kq_await_jobs(const kq_hopper_work *work) {
    if (work->sorted_earlier) kq_see_earlier();
    else if (work->routing.ids) kq_await_previous();
    kq_release_next();
}

KQ_INLINE kq_piece kq_whole_piece(const kq_hopper_work *work, int panel, int job) {
    int product = 0;
    KQ_UNROLL
    for (int i = 1; i < KQ_GPU_PRODUCTS; i++)
        product += i < work->product_count && panel >= work->products[i].first_panel;
    const int first_tile = (panel - work->products[product].first_panel) * work->panel_tiles;
    const kq_piece piece = {kq_job_at(&work->routing, job), job, product, first_tile, 0, work->steps};
    return piece;
}

/* The tiles of the piece that exist. */
KQ_INLINE int kq_piece_tiles(const kq_hopper_work *work, const kq_piece *piece) {
    const int all = KQ_DIVIDE_UP(work->products[piece->product].rows, KQ_TILE_ROWS);
    return KQ_MIN(all - piece->first_tile, work->panel_tiles);
}

/* From a product's data to the first step of the piece's first tile. */
KQ_INLINE size_t kq_piece_offset(const kq_hopper_work *work, const kq_piece *piece) {
    return KQ_MAX(piece->job.expert, 0) * work->products[piece->product].expert_bytes +
           (size_t)(piece->first_tile * work->steps) * kq_tile_bytes(&KQ_CODEC->format, KQ_STEP);
}

/* Ends a tile of a piece for its first `count` tokens, of at most n. Sum 4j + 2r + c is row 2g + r and token 8j + 2t +
 * c. */
KQ_INLINE void kq_finish_tile(const kq_hopper_work *work, const kq_piece *piece, int tile, int count, int n,
                              float *sums) {
    enum { AT_ONCE = 16 }; /* loads in flight */
    const kq_hopper_product *product = &work->products[piece->product];
    const kq_gpu_job job = piece->job;
    const int row = (piece->first_tile + tile) * KQ_TILE_ROWS + kq_lane_id() / 4 * 2;
    if (row >= product->rows) return;
    const int token = kq_lane_id() % 4 * 2, tokens = count - token;
    const unsigned stride = (unsigned)(product->output.stride / 2);
    kq_float_pair *output = (kq_float_pair *)(product->output.data + row);
    if (product->bias) {
        const kq_float_pair bias = *(const kq_float_pair *)(product->bias + row);
        KQ_UNROLL
        for (int j = 0; j < KQ_SHEET_ROWS / 2; j++)
            if (j < n / 2) sums[j] += bias.value[j / 2 % 2];
    }
    KQ_UNROLL
    for (int first = 0; first < KQ_SHEET_ROWS / 4; first += AT_ONCE) {
        if (first >= n / 4) break;
        kq_float_pair old[AT_ONCE] = {{{0}}};
        unsigned rows[AT_ONCE];
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) rows[i] = (unsigned)(job.first + token + (first + i) / 2 * 8 + i % 2);
        if (work->routing.order) {
            KQ_UNROLL
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i < n / 4 && (first + i) / 2 * 8 + i % 2 < tokens)
                    rows[i] = (unsigned)work->routing.order[rows[i]];
        }
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < n / 4 && product->ending != KQ_END_STORE && (first + i) / 2 * 8 + i % 2 < tokens)
                old[i] = output[(size_t)rows[i] * stride];
        KQ_UNROLL
        for (int ending = KQ_END_ADD; ending <= KQ_END_GATE; ending++) {
            if (product->ending != ending) continue;
            KQ_UNROLL
            for (int i = 0; i < 2 * AT_ONCE; i++) {
                const int j = 2 * first + i;
                const float before = old[i / 4 * 2 + i % 2].value[i / 2 % 2];
                if (j < n / 2) sums[j] = ending == KQ_END_ADD ? before + sums[j] : kq_silu(before) * sums[j];
            }
        }
        if (job.expert < 0) {
            const float bad = kq_bad_result(&work->routing);
            KQ_UNROLL
            for (int j = 2 * first; j < 2 * (first + AT_ONCE); j++)
                if (j < n / 2) sums[j] = bad;
        }
        KQ_UNROLL
        for (int i = first; i < first + AT_ONCE; i++) {
            const int column = i / 2 * 8 + i % 2, j = i / 2 * 4 + i % 2;
            if (i >= n / 4 || column >= tokens) continue;
            const kq_float_pair pair = {{sums[j], sums[j + 2]}};
            output[(size_t)rows[i - first] * stride] = pair;
        }
    }
}
