/* Products of one token. Each block normalizes and quantizes the input for itself, while its weights arrive. */
#define KQ_TERM_FLOATS KQ_TILE_ROWS

#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/split.h"
#include "backend/gpu/kernels/vector_step.h"

KQ_INLINE const uint8_t *record_of(const kq_matmul_args *args, int family, int index) {
    return kq_shared() + (args->records_at[family] + index * kq_record_bytes(family));
}

KQ_INLINE void quantized_step(const kq_codec *codec, const kq_matmul_args *args, const kq_item *item, int index,
                              const uint32_t *codebooks) {
    const uint8_t *record = record_of(args, codec->format.family, index);
    if (codec->format.family == KQ_FAMILY_WIDE)
        kq_wide_vector_step(codec, item->staged, codebooks, record, item->terms);
    else kq_narrow_vector_step(codec, item->staged, item->slabs, record, item->terms);
}

KQ_INLINE void compute_item(const kq_matmul_args *args, const kq_round *round, const kq_item *item,
                            const uint32_t *codebooks) {
    int index = item->step;
    if (args->input.rows > 1) index += kq_shuffle_int(round->job.first, item->owner) * args->input.steps;
#define KQ_FORMAT_CASE(codec) quantized_step(codec, args, item, index, codebooks)
#define KQ_FLOAT_CASE(element)                                                                             \
    kq_float_vector_step(element, kq_shuffle_pointer(round->source, item->index), item->step, item->slabs, \
                         record_of(args, KQ_FAMILY_FLOAT, index), item->terms)
    KQ_SWITCH_FORMAT(item->matrix->format)
}

/* Each half of a warp adds up one tile: a weight's and its gate's, or two units. */
KQ_INLINE void finish_round(const kq_matmul_args *args, const kq_round *round) {
    const int row = kq_lane_id() % KQ_TILE_ROWS;
    for (int pair = 2 * kq_warp_id(); pair < round->tiles; pair += 2 * kq_warps()) {
        const int wanted = pair + kq_lane_id() / KQ_TILE_ROWS, tile = KQ_MIN(wanted, round->tiles - 1);
        const int matrix = kq_shuffle_int(round->matrix, tile),
                  first_row = kq_shuffle_int(round->tile, tile) * KQ_TILE_ROWS;
        const kq_gpu_job job = kq_job_of_tile(round, tile);
        float *area = kq_terms_at(args, kq_shuffle_int(round->area, tile)) + row;
        const int terms = wanted == tile ? kq_round_terms(args, round, kq_matrix_at(args, matrix)) : 0;
        float sum = round->first_step && terms ? *area : 0;
        KQ_UNROLL_BY(4)
        for (size_t term = 1; term <= (size_t)terms; term++) sum += area[term * KQ_TERM_FLOATS];
        const float gate = kq_swap_float(sum, KQ_TILE_ROWS);
        if (!terms) continue;
        if (!kq_round_is_last(args, round)) *area = sum;
        else if (matrix % 2 == 0) kq_finish(args, &args->products[matrix / 2], job, 0, first_row + row, sum, gate);
    }
}

KQ_KERNEL(kq_matvec, kq_matmul_args, KQ_SPLIT_THREADS, 2) {
    const kq_eight norm = kq_first_norm(&args->input);
    kq_split_state state;
    kq_split_begin(args, &state);
    kq_activation_forms forms = {{NULL}, {NULL}, false};
    KQ_UNROLL
    for (int family = 0; family < KQ_FAMILIES; family++)
        if (args->records_at[family]) forms.records[family] = kq_shared() + args->records_at[family];
    kq_quantize_rows(&args->input, 0, args->input.rows, &forms, kq_terms_at(args, 0), norm);
    kq_split_run(args, &state);
}
