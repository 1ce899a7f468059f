/* Products of a few tokens, or with few rows. It is compiled once for each KQ_GROUPS. */
#define KQ_TERM_FLOATS (KQ_GROUPS * KQ_TOKEN_GROUP * KQ_TILE_ROWS)

#include "backend/gpu/kernels/split.h"
#include "backend/gpu/kernels/batch_step.h"

KQ_INLINE void compute_item(const kq_matmul_args *args, const kq_round *round, const kq_item *item,
                            const uint32_t *codebooks) {
    kq_batch_work work;
    kq_batch_take_job(&work, args, kq_job_of_tile(round, item->owner));
    work.step = item->step;
    work.slabs = item->slabs;
    work.terms = (kq_float_quad *)item->terms;
#define KQ_FORMAT_CASE(codec) kq_quantized_batch_step(codec, item->staged, codebooks, args, &work, true)
#define KQ_FLOAT_CASE(element) \
    kq_float_batch_step(element, kq_shuffle_pointer(round->source, item->index), args, &work, true)
    KQ_SWITCH_FORMAT(item->matrix->format)
}

KQ_INLINE kq_float_quad add_terms(const kq_matmul_args *args, const kq_round *round, int tile, int group) {
    kq_float_quad *area =
        (kq_float_quad *)kq_terms_at(args, kq_shuffle_int(round->area, tile)) + (group * KQ_WARP + kq_lane_id());
    const int terms = kq_round_terms(args, round, kq_matrix_at(args, kq_shuffle_int(round->matrix, tile)));
    kq_float_quad sums = {{0, 0, 0, 0}};
    if (round->first_step) sums = *area;
    KQ_UNROLL_BY(4)
    for (size_t term = 1; term <= (size_t)terms; term++) {
        const kq_float_quad next = area[term * (KQ_TERM_FLOATS / 4)];
        KQ_UNROLL
        for (int i = 0; i < 4; i++) sums.value[i] += next.value[i];
    }
    if (!kq_round_is_last(args, round)) *area = sums;
    return sums;
}

/* A warp adds up one group of tokens of one unit. */
KQ_INLINE void finish_round(const kq_matmul_args *args, const kq_round *round) {
    for (int task = kq_warp_id(); task / KQ_GROUPS * args->sides < round->tiles; task += kq_warps()) {
        const int tile = task / KQ_GROUPS * args->sides, group = task % KQ_GROUPS;
        const kq_gpu_job job = kq_job_of_tile(round, tile);
        if (group * KQ_TOKEN_GROUP >= job.count) continue;
        const kq_float_quad sums = add_terms(args, round, tile, group);
        const kq_float_quad gates = args->sides == 2 ? add_terms(args, round, tile + 1, group) : sums;
        if (kq_round_is_last(args, round))
            kq_finish_group(args, &args->products[kq_shuffle_int(round->matrix, tile) / 2], job, group,
                            kq_shuffle_int(round->tile, tile), sums.value, gates.value);
    }
}

KQ_KERNEL(KQ_JOIN(kq_split_, KQ_GROUPS), kq_matmul_args, KQ_SPLIT_THREADS, 1) {
    kq_split_state state;
    kq_split_begin(args, &state);
    kq_split_run(args, &state);
}
