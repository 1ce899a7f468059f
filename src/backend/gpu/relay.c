/* Planning the relay kernel: the size of its jobs and panels, its shared memory and its pace. */
#include "backend/gpu/matrices.h"

enum {
    MOST_TILES = 20,
    ENOUGH_STAGES = 4,
    ENOUGH_BYTES = 110 << 10, /* of weights in the stages: without a pace, more only get in each other's way */
    PACE_PER_MILLE = 915,     /* of memory's nominal rate: just under what it delivers */
    LEAD_NANOSECONDS = 1000,
};

static int count_groups(const kq_relay_args *args) { return KQ_DIVIDE_UP(args->work.routing.job_rows, KQ_TOKEN_GROUP); }

/* The steps that the busiest block is likely to have. Experts' last jobs are their smallest. */
static int64_t block_steps(const kq_gpu *gpu, const kq_hopper_work *work) {
    const int blocks = gpu->multiprocessors;
    if (!work->routing.ids) return KQ_DIVIDE_UP((int64_t)work->panels * work->most_jobs, blocks) * work->steps;
    return ((int64_t)work->panels * KQ_MIN(work->most_jobs, work->routing.experts) + blocks) * work->steps / blocks;
}

/* Whether it is known what each block takes from memory. */
static bool is_paced(const kq_hopper_work *work) { return work->streams && !work->routing.ids; }

/* Leaves fewer than two stages if it cannot be done. */
static void lay_out(const kq_gpu *gpu, const kq_format *format, kq_relay_args *args) {
    kq_hopper_work *work = &args->work;
    const int step_bytes = kq_tile_bytes(format, KQ_STEP);
    args->gate_tiles = work->products->data[1] ? work->panel_tiles : 0;
    args->tiles = work->panel_tiles + args->gate_tiles;
    kq_spread_codebooks(gpu, &work->codebooks, (int)KQ_MIN(block_steps(gpu, work), INT16_MAX) * args->tiles);
    args->added_at = KQ_HOPPER_CODEBOOK_AT + (4 * work->codebooks.words << work->codebooks.doublings);
    args->sums_at = args->added_at + KQ_RELAY_THREADS * (int)sizeof(uint64_t);
    args->sum_bytes = count_groups(args) * KQ_GROUP_SUM_BYTES;
    args->stages_at = KQ_ROUND_UP(args->sums_at + args->tiles * args->sum_bytes, 128);
    args->weights_at = count_groups(args) * KQ_GROUP_RECORD_BYTES;
    args->stage_bytes = KQ_ROUND_UP(args->weights_at + args->tiles * step_bytes, 128);
    const int enough =
        KQ_MAX(KQ_DIVIDE_UP(is_paced(work) ? KQ_HOPPER_SHARED : ENOUGH_BYTES, args->tiles * step_bytes), ENOUGH_STAGES);
    args->stages = KQ_MIN(KQ_MIN((KQ_HOPPER_SHARED - args->stages_at) / args->stage_bytes, enough),
                          KQ_MIN(KQ_MAX_STAGES, KQ_RELAY_THREADS / args->tiles));
    args->consumers = KQ_MIN(KQ_RELAY_CONSUMERS, args->stages * args->tiles);
    args->tile_advance = args->consumers % args->tiles;
    args->step_advance = args->consumers / args->tiles;
}

/* A step takes as long as its items do on a busy multiprocessor, or as one waits for another. With few stages, memory
 * cannot work ahead. */
static int64_t nanoseconds(const kq_gpu *gpu, const kq_format *format, const kq_relay_args *args) {
    enum { STARTING = 5000, RELAYING = 100, GROUP_FETCHING = 25, MEMORY_DELAY = 1200 };
    const int groups = count_groups(args), passing = args->tiles == args->consumers ? 0 : 10;
    const int item = passing + (format->family == KQ_FAMILY_WIDE ? 35 + 22 * groups : 25 + 40 * groups);
    const int chained = kq_holds_terms(format, groups) ? RELAYING : 6 * item;
    const int ahead = KQ_MAX(args->stages - KQ_DIVIDE_UP(args->consumers, args->tiles), 1);
    const int step = KQ_MAX(KQ_MAX(args->tiles * item, chained), MEMORY_DELAY / ahead) + groups * GROUP_FETCHING;
    return STARTING + block_steps(gpu, &args->work) * step;
}

static void set_pace(const kq_gpu *gpu, const kq_format *format, kq_relay_args *args) {
    const int step_bytes = kq_tile_bytes(format, KQ_STEP), blocks = KQ_MIN(args->work.panels, gpu->multiprocessors);
    const int rate = gpu->bytes_a_nanosecond * PACE_PER_MILLE / 1000;
    if (!rate) return; /* the driver does not say */
    args->step_nanoseconds = blocks * args->tiles * step_bytes / rate;
    args->lead_bytes =
        KQ_MIN(LEAD_NANOSECONDS * rate / (blocks * args->tiles) / 16 * 16, args->work.steps * step_bytes);
}

int64_t kq_plan_relay(const kq_gpu *gpu, const kq_format *format, const kq_hopper_work *work, kq_relay_args *best) {
    const kq_gpu_routing *routing = &work->routing;
    const int sides = work->products->data[1] ? 2 : 1;
    const int most_rows =
        routing->ids ? routing->job_rows : KQ_MIN(KQ_ROUND_UP(routing->rows, KQ_TOKEN_GROUP), KQ_RELAY_TOKENS);
    int64_t least = INT64_MAX;
    kq_relay_args args = {*work};
    const bool has_jobs_enough = routing->ids || routing->rows > 2 * KQ_RELAY_TOKENS;
    for (int rows = has_jobs_enough ? most_rows : KQ_TOKEN_GROUP; rows <= most_rows; rows += KQ_TOKEN_GROUP) {
        for (int tiles = 1; tiles * sides <= MOST_TILES; tiles++) {
            kq_cut_patches(&args.work, tiles, rows);
            args.work.codebooks = work->codebooks;
            lay_out(gpu, format, &args);
            if (args.stages < 2) break;
            const int64_t cost = nanoseconds(gpu, format, &args);
            if (cost < least) least = cost, *best = args;
        }
    }
    if (is_paced(&best->work)) set_pace(gpu, format, best);
    return least;
}
