/* Products of many tokens on Hopper. It is compiled once for each KQ_FORMAT.
 *
 * Each block stays on its multiprocessor, and takes patches of 128 rows by n tokens: one warpgroup fetches, and two
 * multiply. The last patches are cut along the columns so that all blocks finish together. A cut keeps the
 * order of additions: a block does the head of a patch first and hands over the sums; the next block does its tail
 * last. */
#include "backend/gpu/kernels/hopper_step.h"
#include "backend/gpu/kernels/pieces.h"
#include "backend/gpu/kernels/ring.h"

#define FORMAT (&KQ_CODEC->format)

enum { BAND = 8 };

/* A turn is KQ_MAX_STAGES for each pass through the stages, plus the stage. One register is all that it can have. */
KQ_INLINE int stage_of(unsigned turn) { return (int)(turn % KQ_MAX_STAGES); }
KQ_INLINE int parity_of(unsigned turn) { return (int)(turn / KQ_MAX_STAGES % 2); }

KQ_INLINE unsigned next_turn(int n, unsigned turn) {
    return stage_of(turn) == kq_sheet_stages(FORMAT, n) - 1 ? (turn | (KQ_MAX_STAGES - 1)) + 1 : turn + 1;
}

KQ_INLINE uint8_t *stage_at(int n, int index) {
    return kq_shared() + (kq_sheet_stages_at(FORMAT) + index * kq_sheet_stage_bytes(FORMAT, n));
}

KQ_INLINE kq_piece *pieces_of(int half) { return kq_pieces() + (size_t)(half * KQ_MAX_PIECES); }

KQ_INLINE kq_piece find_piece(const kq_hopper_work *work, int half, int index) {
    const int block = kq_block(), pairs = KQ_DIVIDE_UP(work->panels, 2);
    const int jobs = kq_job_count(&work->routing, work->most_jobs), patches = pairs * jobs;
    const int blocks = KQ_MIN(kq_blocks(), patches), steps = work->steps;
    kq_piece piece = {{0}};
    if (block >= blocks) return piece;
    const int whole_waves = patches / blocks - (patches % blocks != 0);
    int patch = index * blocks + block, first_step = 0, end_step = steps;
    if (index >= whole_waves) {
        const int total = (patches - whole_waves * blocks) * steps, share = total / blocks,
                  fuller = total - share * blocks;
        const int begin = share * block + KQ_MIN(block, fuller), end = begin + share + (block < fuller);
        patch = (end - 1) / steps - (index - whole_waves);
        if (begin == end || (patch + 1) * steps <= begin) return piece;
        first_step = KQ_MAX(begin - patch * steps, 0), end_step = KQ_MIN(end - patch * steps, steps);
        patch += whole_waves * blocks;
    }
    /* Bands of tokens keep their activations in the L2 cache while the weights pass. */
    const int band = patch / (BAND * pairs), within = patch - band * BAND * pairs;
    const int width = KQ_MIN(BAND, jobs - BAND * band);
    piece = kq_whole_piece(work, within / width * 2 + half, BAND * band + within % width);
    piece.first_step = first_step, piece.end_step = end_step;
    return piece;
}

/* A warp is slow to start a copy, so one fetches the bundles, one the margin, and two the weights. */
KQ_INLINE void produce(const kq_hopper_work *work, int n, int producer) {
    const int step_bytes = kq_tile_bytes(FORMAT, KQ_STEP), half = producer % 2;
    const int bytes = producer == 0 ? kq_margin_at(n) : producer == 1 ? kq_margin_bytes(FORMAT, n) : step_bytes;
    const int at =
        producer < 2 ? producer * kq_margin_at(n) : kq_weights_at(FORMAT, n) + half * KQ_PANEL_TILES * step_bytes;
    unsigned turn = 0;
    for (const kq_piece *piece = pieces_of(half); piece->job.count; piece++) {
        const int sheet = piece->job_index / (KQ_SHEET_ROWS / n), part = piece->job_index % (KQ_SHEET_ROWS / n);
        const int count = producer < 2 ? 1 : KQ_MAX(kq_piece_tiles(work, piece), 0);
        const uint8_t *from = producer < 2
                                  ? work->input + ((size_t)sheet * work->steps + piece->first_step) * KQ_SHEET_BYTES +
                                        (producer * KQ_SHEET_MARGIN + part * bytes)
                                  : work->products[piece->product].data[0] + kq_piece_offset(work, piece) +
                                        (size_t)piece->first_step * step_bytes;
        KQ_NO_UNROLL
        for (int left = piece->end_step - piece->first_step; left > 0; left--, turn = next_turn(n, turn)) {
            kq_barrier_wait(kq_stage_emptied(stage_of(turn)), !parity_of(turn));
            kq_copy_pieces_start(kq_stage_filled(stage_of(turn)), stage_at(n, stage_of(turn)) + at, from, bytes, count,
                                 work->steps * step_bytes, producer >= 2 && work->streams);
            from += producer < 2 ? KQ_SHEET_BYTES : step_bytes;
        }
    }
}

KQ_INLINE void hand_over(const kq_hopper_args *args, int n, int block, float *sums, bool receive) {
    int32_t *flag = args->flags + (block * KQ_STAGE_TILES + kq_warp_id());
    kq_float_quad *kept = (kq_float_quad *)(args->handover + (size_t)(block * KQ_HANDOVER_FLOATS(n))) + kq_thread();
    if (receive) kq_await_flag(flag, 1);
    KQ_UNROLL
    for (int j = 0; j < KQ_MAX_SUMS; j += 4, kept += KQ_HOPPER_CONSUMERS) {
        if (j >= n / 2) break;
        kq_float_quad four = {{sums[j], sums[j + 1], sums[j + 2], sums[j + 3]}};
        if (receive) four = *kept;
        else *kept = four;
        sums[j] = four.value[0], sums[j + 1] = four.value[1], sums[j + 2] = four.value[2], sums[j + 3] = four.value[3];
    }
    if (!receive) kq_raise_flag(flag, 1);
}

KQ_INLINE void consume(const kq_hopper_args *args, int n, kq_codebook codebooks) {
    const int warp = kq_uniform(kq_warp_id());
    if (FORMAT->family == KQ_FAMILY_WIDE && warp >= 4) kq_give_turn(0);
    unsigned turn = 0;
    for (const kq_piece *piece = pieces_of(warp / KQ_PANEL_TILES); kq_uniform(piece->job.count); piece++) {
        float sums[KQ_MAX_SUMS] = {0};
        if (kq_uniform(piece->first_step)) hand_over(args, n, kq_block() - 1, sums, true);
        KQ_NO_UNROLL
        for (int left = kq_uniform(piece->end_step - piece->first_step); left > 0; left--, turn = next_turn(n, turn)) {
            const int index = kq_uniform(stage_of(turn));
            const uint8_t *bundles = stage_at(n, index);
            const kq_stage stage = {bundles, bundles + kq_margin_at(n),
                                    bundles + (kq_weights_at(FORMAT, n) + warp * kq_tile_bytes(FORMAT, KQ_STEP)),
                                    codebooks, warp / 4};
            kq_barrier_wait(kq_stage_filled(index), parity_of(turn));
            if (FORMAT->family == KQ_FAMILY_NARROW) kq_narrow_hopper_step(KQ_CODEC, n, &stage, sums);
            else kq_wide_hopper_step(KQ_CODEC, n, &stage, sums);
            kq_yield_shared();
            kq_barrier_arrive(kq_stage_emptied(index));
        }
        if (kq_uniform(piece->end_step) < args->work.steps) hand_over(args, n, kq_block(), sums, false);
        else kq_finish_tile(&args->work, piece, warp % KQ_PANEL_TILES, piece->job.count, n, sums);
    }
}

KQ_INLINE void multiply(const kq_hopper_args *args, int n) {
    const kq_hopper_work *work = &args->work;
    if (kq_thread() < kq_sheet_stages(FORMAT, n)) {
        kq_copy_barrier_init(kq_stage_filled(kq_thread()), KQ_HOPPER_PRODUCERS);
        kq_copy_barrier_init(kq_stage_emptied(kq_thread()), KQ_HOPPER_CONSUMERS);
    }
    const kq_gpu_codebooks wanted = {work->codebooks.all, FORMAT->codebook_first, FORMAT->codebook_entries, 0};
    kq_stage_codebooks(wanted, 0, kq_shared() + KQ_HOPPER_CODEBOOK_AT);
    if (kq_warp_id() == KQ_STAGE_TILES) kq_prefetch_upcoming(args->own_weights);
    kq_await_jobs(work);
    if (kq_thread() < 2 * KQ_MAX_PIECES)
        kq_pieces()[kq_thread()] = find_piece(work, kq_thread() / KQ_MAX_PIECES, kq_thread() % KQ_MAX_PIECES);
    kq_sync_block();
    const int warp = kq_uniform(kq_warp_id());
    if (warp < KQ_STAGE_TILES + 2) kq_await_previous(); /* the weights need not wait */
    if (warp >= KQ_STAGE_TILES) {
        KQ_KEEP_REGISTERS(24);
        produce(work, n, warp - KQ_STAGE_TILES);
    } else {
        KQ_TAKE_REGISTERS(240);
        consume(args, n, kq_staged_codebooks(wanted, kq_shared() + KQ_HOPPER_CODEBOOK_AT));
    }
}

KQ_KERNEL(KQ_JOIN(kq_hopper_64_, KQ_FORMAT), kq_hopper_args, KQ_HOPPER_THREADS, 1) { multiply(args, 64); }
KQ_KERNEL(KQ_JOIN(kq_hopper_128_, KQ_FORMAT), kq_hopper_args, KQ_HOPPER_THREADS, 1) { multiply(args, 128); }
