/* Products of many tokens on Hopper. It is compiled once for each KQ_FORMAT.
 *
 * Each block stays on its multiprocessor, and takes patches of 128 rows by n tokens: one warpgroup fetches, and two
 * multiply. The last patches are cut along the columns so that all blocks finish together. A cut keeps the
 * order of additions: a block does the head of a patch first and hands over the sums; the next block does its tail
 * last. */
#include "backend/gpu/kernels/hopper_step.h"
#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/ring.h"

#define CODEC (&KQ_JOIN(kq_, KQ_FORMAT))
#define FORMAT (&CODEC->format)

enum { BAND = 8 };

typedef struct {
    int panel, job, first_step, end_step;
} piece;

/* A turn is KQ_MAX_STAGES for each pass through the stages, plus the stage. One register is all that it can have. */
KQ_INLINE int stage_of(unsigned turn) { return (int)(turn % KQ_MAX_STAGES); }
KQ_INLINE int parity_of(unsigned turn) { return (int)(turn / KQ_MAX_STAGES % 2); }

KQ_INLINE unsigned next_turn(const kq_hopper_args *args, int n, unsigned turn) {
    const int stages = n <= KQ_FEW_TOKENS ? args->stages : kq_stages_within(FORMAT, n, KQ_HOPPER_SHARED);
    return stage_of(turn) == stages - 1 ? (turn | (KQ_MAX_STAGES - 1)) + 1 : turn + 1;
}

KQ_INLINE uint8_t *stage_at(int n, int index) {
    return kq_shared() + (kq_stages_at(FORMAT) + index * kq_stage_bytes(FORMAT, n));
}
KQ_INLINE kq_barrier *filled(int index) { return (kq_barrier *)kq_shared() + index; }
KQ_INLINE kq_barrier *emptied(int index) { return filled(KQ_MAX_STAGES + index); }

/* The block's piece `index`; false past its last. */
KQ_INLINE bool find_piece(const kq_hopper_args *args, int n, int block, int index, piece *found) {
    const int columns = kq_job_count(&args->routing, KQ_DIVIDE_UP(args->routing.rows, n)),
              patches = args->panels * columns;
    const int blocks = KQ_MIN(kq_blocks(), patches), steps = args->steps;
    if (block >= blocks) return false;
    const int whole_waves = patches / blocks - (patches % blocks != 0);
    int patch = index * blocks + block;
    found->first_step = 0, found->end_step = steps;
    if (index >= whole_waves) {
        const int total = (patches - whole_waves * blocks) * steps, share = total / blocks,
                  fuller = total - share * blocks;
        const int begin = share * block + KQ_MIN(block, fuller), end = begin + share + (block < fuller);
        patch = (end - 1) / steps - (index - whole_waves);
        if (begin == end || (patch + 1) * steps <= begin) return false;
        found->first_step = KQ_MAX(begin - patch * steps, 0), found->end_step = KQ_MIN(end - patch * steps, steps);
        patch += whole_waves * blocks;
    }
    /* Bands of tokens keep their activations in the L2 cache while the weights pass. */
    const int band = patch / (BAND * args->panels), within = patch - band * BAND * args->panels;
    const int width = KQ_MIN(BAND, columns - BAND * band);
    found->panel = within / width, found->job = BAND * band + within % width;
    return true;
}

KQ_INLINE const kq_hopper_product *product_of(const kq_hopper_args *args, int panel) {
    int index = 0;
    KQ_UNROLL
    for (int i = 1; i < KQ_GPU_PRODUCTS; i++)
        index += i < args->product_count && panel >= args->products[i].first_panel;
    return &args->products[index];
}

/* Lane i has the first record of the job's row i. */
KQ_INLINE void fetch_records(const uint8_t *records, uint32_t first, int rows, int producer, uint8_t *stage) {
    const int bytes = kq_record_bytes(KQ_FAMILY_WIDE), at = 16 * kq_lane_id();
    KQ_NO_UNROLL
    for (int row = producer; row < rows; row += KQ_HOPPER_PRODUCERS) {
        const uint8_t *record = records + (size_t)kq_shuffle(first, row) * bytes;
        if (at < bytes) kq_copy_quad(stage + (row * (CODEC->looks_up ? KQ_PADDED_RECORD : bytes) + at), record + at);
    }
}

/* A warp takes a tenth of a microsecond to start a copy, so several share a stage's. */
KQ_INLINE void produce(const kq_hopper_args *args, int n, int block, int producer) {
    const int step_bytes = kq_tile_bytes(FORMAT, KQ_STEP), margin_at = kq_margin_at(n),
              margin = kq_margin_bytes(FORMAT, n);
    const bool gathers = kq_takes_records(FORMAT, n);
    unsigned turn = 0;
    piece work;
    for (int i = 0; find_piece(args, n, block, i, &work); i++) {
        const kq_hopper_product *product = product_of(args, work.panel);
        const int first_tile = (work.panel - product->first_panel) * KQ_PANEL_TILES;
        const int tiles = KQ_DIVIDE_UP(product->rows, KQ_TILE_ROWS) - first_tile, part = work.job % (KQ_SHEET_ROWS / n);
        const kq_gpu_job job = kq_job_at(&args->routing, work.job);
        uint32_t record = gathers ? kq_input_row(&args->routing, job, kq_lane_id()) * args->steps + work.first_step : 0;
        const uint8_t *sheet =
            args->input + ((size_t)(work.job / (KQ_SHEET_ROWS / n)) * args->steps + work.first_step) * KQ_SHEET_BYTES;
        const uint8_t *weights = product->data + KQ_MAX(job.expert, 0) * product->expert_bytes +
                                 (size_t)(first_tile * args->steps + work.first_step) * step_bytes;
        KQ_NO_UNROLL
        for (int left = work.end_step - work.first_step; left > 0;
             left--, record++, sheet += KQ_SHEET_BYTES, weights += step_bytes, turn = next_turn(args, n, turn)) {
            uint8_t *stage = stage_at(n, stage_of(turn));
            kq_barrier *barrier = filled(stage_of(turn));
            kq_barrier_wait(emptied(stage_of(turn)), !parity_of(turn));
            if (!gathers && producer == 0)
                kq_copy_start(barrier, stage, sheet + (size_t)(part * margin_at), margin_at, false);
            if (!gathers && producer == 1)
                kq_copy_start(barrier, stage + margin_at, sheet + (KQ_SHEET_MARGIN + part * margin), margin, false);
            KQ_NO_UNROLL
            for (int tile = producer; tile < KQ_PANEL_TILES; tile += KQ_HOPPER_PRODUCERS)
                kq_copy_start(barrier, stage + (kq_weights_at(FORMAT, n) + tile * step_bytes),
                              weights + (size_t)(tile * args->steps) * step_bytes, tile < tiles ? step_bytes : 0,
                              args->streams);
            if (gathers)
                fetch_records(args->input, record, job.count, producer, stage), kq_arrive_after_copies(barrier);
        }
    }
}

/* The lane's rows are `row` and the next. */
KQ_INLINE void finish(const kq_hopper_args *args, const kq_hopper_product *product, int n, int row, kq_gpu_job job,
                      float *sums) {
    enum { AT_ONCE = 16 }; /* loads in flight */
    if (row >= product->rows) return;
    const int token = kq_lane_id() % 4 * 2, tokens = job.count - token;
    const unsigned stride = (unsigned)(product->output.stride / 2);
    kq_float_pair *output = (kq_float_pair *)(product->output.data + row);
    if (product->bias) {
        const kq_float_pair bias = *(const kq_float_pair *)(product->bias + row);
        KQ_UNROLL
        for (int j = 0; j < KQ_MAX_SUMS; j++)
            if (j < n / 2) sums[j] += bias.value[j / 2 % 2];
    }
    KQ_UNROLL
    for (int first = 0; first < KQ_MAX_SUMS / 2; first += AT_ONCE) {
        if (first >= n / 4) break;
        kq_float_pair old[AT_ONCE] = {{{0}}};
        unsigned rows[AT_ONCE];
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) rows[i] = (unsigned)(job.first + token + (first + i) / 2 * 8 + i % 2);
        if (args->routing.order) {
            KQ_UNROLL
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i < n / 4 && (first + i) / 2 * 8 + i % 2 < tokens)
                    rows[i] = (unsigned)args->routing.order[rows[i]];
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
            const float bad = kq_bad_result(&args->routing);
            KQ_UNROLL
            for (int j = 2 * first; j < 2 * (first + AT_ONCE); j++) sums[j] = bad;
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

KQ_INLINE void hand_over(const kq_hopper_args *args, int n, int block, float *sums, bool receive) {
    int32_t *flag = args->flags + (1 + block * KQ_PANEL_TILES + kq_warp_id());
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

/* Takes a piece's steps for the first `live` of the n tokens. */
KQ_INLINE void take_steps(const kq_hopper_args *args, int n, int live, int warp, piece work, kq_codebook codebooks,
                          unsigned *turn, float *sums) {
    KQ_NO_UNROLL
    for (int left = work.end_step - work.first_step; left > 0; left--, *turn = next_turn(args, n, *turn)) {
        const int index = kq_uniform(stage_of(*turn));
        const uint8_t *bundles = stage_at(n, index);
        const kq_stage stage = {bundles, bundles + kq_margin_at(n),
                                bundles + (kq_weights_at(FORMAT, n) + warp * kq_tile_bytes(FORMAT, KQ_STEP)), codebooks,
                                warp / 4};
        kq_barrier_wait(filled(index), parity_of(*turn));
        if (FORMAT->family == KQ_FAMILY_NARROW) kq_narrow_hopper_step(CODEC, live, &stage, sums);
        else if (n <= KQ_FEW_TOKENS && CODEC->looks_up) kq_levels_warp_step(CODEC, live, &stage, sums);
        else if (n <= KQ_FEW_TOKENS) kq_wide_warp_step(CODEC, live, &stage, sums);
        else kq_wide_hopper_step(CODEC, live, &stage, sums);
        kq_yield_shared();
        kq_barrier_arrive(emptied(index));
    }
}

KQ_INLINE void consume(const kq_hopper_args *args, int n, int block, kq_codebook codebooks) {
    const int warp = kq_uniform(kq_warp_id()), lane = kq_lane_id();
    if (kq_takes_turns(FORMAT, n) && warp >= 4) kq_give_turn(0);
    unsigned turn = 0;
    piece work;
    for (int i = 0; find_piece(args, n, block, i, &work); i++) {
        float sums[KQ_MAX_SUMS] = {0};
        if (work.first_step) hand_over(args, n, block - 1, sums, true);
        const int tokens = n <= KQ_FEW_TOKENS ? kq_uniform(kq_job_at(&args->routing, work.job).count) : n;
        if (n == KQ_FEW_TOKENS && tokens <= n / 2) take_steps(args, n, n / 2, warp, work, codebooks, &turn, sums);
        else if (tokens <= n - KQ_BUNDLE_ROWS)
            take_steps(args, n, n - KQ_BUNDLE_ROWS, warp, work, codebooks, &turn, sums);
        else take_steps(args, n, n, warp, work, codebooks, &turn, sums);
        const kq_hopper_product *product = product_of(args, work.panel);
        const int tile = (work.panel - product->first_panel) * KQ_PANEL_TILES + warp;
        if (work.end_step < args->steps) hand_over(args, n, block, sums, false);
        else finish(args, product, n, tile * KQ_TILE_ROWS + lane / 4 * 2, kq_job_at(&args->routing, work.job), sums);
    }
}

KQ_INLINE void multiply(const kq_hopper_args *args, int n) {
    if (kq_thread() < KQ_MAX_STAGES) {
        kq_copy_barrier_init(filled(kq_thread()),
                             KQ_PANEL_TILES + (kq_takes_records(FORMAT, n) ? KQ_HOPPER_PRODUCERS * KQ_WARP : 2));
        kq_copy_barrier_init(emptied(kq_thread()), KQ_HOPPER_CONSUMERS);
    }
    const kq_gpu_codebooks wanted = {args->codebooks, FORMAT->codebook_first, FORMAT->codebook_entries, 0};
    kq_codebook codebooks = kq_staged_codebooks(wanted, kq_shared() + KQ_STAGE_BARRIER_BYTES);
    kq_stage_codebooks(wanted, 0, kq_shared() + KQ_STAGE_BARRIER_BYTES);
    if (kq_warp_id() == KQ_PANEL_TILES) kq_prefetch_upcoming(args->own_weights);
    kq_begin();
    int block = kq_block();
    if (args->cuts) block = kq_take_ticket(args->flags, (int32_t *)emptied(KQ_MAX_STAGES));
    else kq_sync_block();
    const int warp = kq_uniform(kq_warp_id());
    if (warp >= KQ_PANEL_TILES) {
        kq_give_registers();
        produce(args, n, block, warp - KQ_PANEL_TILES);
    } else {
        kq_take_registers(KQ_HOPPER_BLOCKS(n));
        consume(args, n, block, codebooks);
    }
}

#define KERNEL(n) \
    KQ_KERNEL(KQ_JOIN(kq_hopper_##n##_, KQ_FORMAT), kq_hopper_args, KQ_HOPPER_THREADS, KQ_HOPPER_BLOCKS(n))
KERNEL(16) { multiply(args, 16); }
KERNEL(32) { multiply(args, 32); }
KERNEL(64) { multiply(args, 64); }
KERNEL(128) { multiply(args, 128); }
