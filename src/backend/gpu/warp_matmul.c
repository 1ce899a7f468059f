/* Launching the split, sweep and float kernels: how each divides its shared memory and its work. */
#include <limits.h>

#include "backend/gpu/matrices.h"

enum {
    SPLIT_WARPS = KQ_SPLIT_THREADS / KQ_WARP,
    SWEEP_WARPS = KQ_SWEEP_THREADS / KQ_WARP,
    MOST_JOB_ROWS = KQ_MAX_TOKEN_GROUPS * KQ_TOKEN_GROUP,
    RING_DEPTH = 2,
    SWEEP_WARP_ITEMS = 16, /* enough to hide a block's start */
};

#define EACH_MATRIX(args, matrix)                                                            \
    for (int index_ = 0; index_ < 2 * (args)->product_count; index_++)                       \
        for (const kq_gpu_matrix *(matrix) = &(args)->products[index_ / 2].side[index_ % 2]; \
             (matrix) && (matrix)->data; (matrix) = NULL)

void kq_add_codebook(kq_gpu_codebooks *used, const kq_weight *weight) {
    if (!weight || !weight->format->codebook_entries) return;
    const int first = weight->format->codebook_first, end = first + weight->format->codebook_entries;
    if (!used->words) used->first = first;
    const int last_end = KQ_MAX(end, used->first + used->words);
    used->first = KQ_MIN(first, used->first);
    used->words = last_end - used->first;
}

void kq_gpu_add_product(kq_matmul_args *args, const kq_product *product) {
    kq_gpu_product *added = &args->products[args->product_count++];
    *added = (kq_gpu_product){{kq_gpu_matrix_of(product->weight), kq_gpu_matrix_of(product->gate)},
                              kq_vector_data(product->bias),
                              kq_gpu_rows_of(product->output),
                              product->weight->rows,
                              args->units,
                              product->add};
    args->units += KQ_DIVIDE_UP(added->rows, KQ_TILE_ROWS);
    args->sides = KQ_MAX(args->sides, product->gate ? 2 : 1);
    for (int side = 0; side < 2; side++)
        if (added->side[side].family != KQ_FAMILY_FLOAT)
            args->slot_bytes = KQ_MAX(args->slot_bytes, added->side[side].step_bytes);
    for (int later = args->product_count; later < KQ_GPU_PRODUCTS; later++) args->products[later].first_unit = INT_MAX;
    kq_add_codebook(&args->codebooks, product->weight);
    kq_add_codebook(&args->codebooks, product->gate);
}

static const kq_gpu_matrix *largest_matrix(const kq_matmul_args *args) {
    const kq_gpu_matrix *largest = args->products[0].side;
    EACH_MATRIX(args, matrix) if (matrix->expert_bytes > largest->expert_bytes) largest = matrix;
    return largest;
}

static int most_step_terms(const kq_matmul_args *args) {
    int terms = 1;
    EACH_MATRIX(args, matrix) terms = KQ_MAX(terms, matrix->step_terms);
    return terms;
}

/* The terms of one step of any unit, and its sums. */
static int least_terms(const kq_matmul_args *args) { return args->sides * (1 + most_step_terms(args)); }

/* Chooses the round that leaves the fewest warps idle. A round also costs about an item for its barriers, and each of
 * its steps a little for the activations. */
static void shape_rounds(kq_matmul_args *args, int units, int warps, int term_room) {
    const int steps = args->input.steps, terms = most_step_terms(args), sides = args->sides;
    int64_t least_cost = INT64_MAX;
    for (int size = KQ_MIN(units, 2 * warps / sides); size > 0; size--) {
        const int tiles = size * sides, most = KQ_MIN((term_room / tiles - 1) / terms, warps * KQ_WARP / tiles);
        for (int length = KQ_MIN(steps, most); length > 0 && length + warps > KQ_MIN(steps, most); length--) {
            const int turns = steps / length * (KQ_DIVIDE_UP(tiles * length, warps) + 1) +
                              (steps % length ? KQ_DIVIDE_UP(tiles * (steps % length), warps) + 1 : 0);
            const int64_t cost = (int64_t)KQ_DIVIDE_UP(units, size) * (turns * warps + steps / 2);
            if (cost < least_cost) least_cost = cost, args->round_tiles = tiles, args->round_steps = length;
        }
    }
    args->tile_reciprocal = KQ_DIVIDE_UP(1 << 16, args->round_tiles);
}

static kq_status launch_split(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args) {
    const kq_gpu *gpu = queue->gpu;
    const int term_bytes = (int)sizeof(float) * KQ_TILE_ROWS * args->routing.job_rows;
    const int units = args->units * args->most_jobs, blocks = KQ_MIN(units, gpu->multiprocessors),
              block_units = KQ_DIVIDE_UP(units, blocks);
    const int warp_items = KQ_DIVIDE_UP(block_units * args->sides * args->input.steps, SPLIT_WARPS),
              stage_bytes = SPLIT_WARPS * args->slot_bytes;

    kq_spread_codebooks(gpu, &args->codebooks, warp_items * SPLIT_WARPS);
    args->ring_at = kq_codebooks_end(args->codebooks);
    const int depth =
        KQ_MIN(KQ_MIN(warp_items, RING_DEPTH), (gpu->shared_bytes - args->ring_at) / 2 / KQ_MAX(stage_bytes, 1));
    args->ring_depth = gpu->hopper ? KQ_MAX(depth, 1) : 0;
    args->terms_at = args->ring_at + args->ring_depth * stage_bytes;
    shape_rounds(args, block_units, SPLIT_WARPS, (gpu->shared_bytes - args->terms_at) / term_bytes);
    args->area_bytes = (1 + args->round_steps * most_step_terms(args)) * term_bytes;
    kq_divide_prefetch(args->upcoming, blocks, args->upcoming);

    return kq_gpu_launch(queue, kernel, blocks, KQ_SPLIT_THREADS, args->terms_at + args->round_tiles * args->area_bytes,
                         args);
}

static bool all_floats(const kq_matmul_args *args) {
    EACH_MATRIX(args, matrix) if (matrix->family != KQ_FAMILY_FLOAT) return false;
    return true;
}

kq_gpu_kernel kq_gpu_choose_batch_kernel(const kq_gpu *gpu, kq_matmul_args *args) {
    kq_gpu_routing *routing = &args->routing;
    const int rows =
        routing->ids ? KQ_DIVIDE_UP(routing->rows, routing->experts) : routing->rows; /* of a matrix, on average */
    const int64_t matrices = KQ_MIN(routing->rows, routing->experts);
    const int64_t tasks = matrices * KQ_DIVIDE_UP(rows, MOST_JOB_ROWS) * args->units;
    routing->job_rows = MOST_JOB_ROWS;
    if (all_floats(args) && rows > 2 * KQ_TOKEN_GROUP && tasks >= gpu->multiprocessors) {
        if (rows <= MOST_JOB_ROWS || tasks < 8 * (int64_t)gpu->multiprocessors) return KQ_KERNEL_floats_32;
        routing->job_rows = 64;
        return KQ_KERNEL_floats_64;
    }
    if (rows > KQ_TOKEN_GROUP / (routing->ids ? 2 : 1) && tasks >= (int64_t)gpu->multiprocessors * 2 * SWEEP_WARPS)
        return KQ_KERNEL_sweep;
    const bool fits = least_terms(args) * MOST_JOB_ROWS * KQ_TILE_ROWS * (int)sizeof(float) <= gpu->shared_bytes / 3;
    if (rows > KQ_TOKEN_GROUP && tasks >= gpu->multiprocessors / 2 &&
        largest_matrix(args)->family != KQ_FAMILY_NARROW && fits)
        return KQ_KERNEL_split_4;
    routing->job_rows = KQ_TOKEN_GROUP;
    return KQ_KERNEL_split_1;
}

static kq_status launch_sweep(kq_gpu_queue *queue, kq_matmul_args *args) {
    const int gate_bytes = MOST_JOB_ROWS * KQ_TILE_ROWS * SWEEP_WARPS * (int)sizeof(float);
    args->terms_at = kq_codebooks_end(args->codebooks);
    args->ring_at = args->terms_at + (args->sides == 2 ? gate_bytes : 0);
    args->ring_depth = queue->gpu->hopper ? RING_DEPTH : 0;

    args->warp_units = KQ_MAX(SWEEP_WARP_ITEMS / (args->input.steps * args->sides), 1);
    const int blocks = args->most_jobs * KQ_DIVIDE_UP(args->units, args->warp_units * SWEEP_WARPS);
    return kq_gpu_launch(queue, KQ_KERNEL_sweep, blocks, KQ_SWEEP_THREADS,
                         args->ring_at + args->ring_depth * SWEEP_WARPS * args->slot_bytes, args);
}

/* As the gate of a shared expert does. */
static bool ends_in_lone_row(const kq_matmul_args *args) {
    const kq_gpu_product *last = &args->products[args->product_count - 1];
    return args->product_count > 1 && last->rows == 1 && last->side[0].format == KQ_GPU_FLOAT_FORMATS + KQ_F32 &&
           !last->side[1].data && !last->bias && !last->add && !args->routing.ids &&
           args->input.steps * KQ_STEP_SLABS * (int)sizeof(float) <= KQ_FLOAT_SHARED(1);
}

static kq_status launch_floats(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args) {
    const int side = args->routing.job_rows;
    args->units = 0;
    for (kq_gpu_product *product = args->products; product < args->products + args->product_count; product++)
        product->first_unit = args->units, args->units += KQ_DIVIDE_UP(product->rows, side);
    args->lone_row = ends_in_lone_row(args);
    args->units -= args->lone_row;
    const int blocks = args->units * args->most_jobs;
    const kq_gpu *gpu = queue->gpu;
    const int wanted = KQ_MAX(KQ_FLOAT_TEAMS(side) / KQ_DIVIDE_UP(blocks, gpu->multiprocessors), 1);
    const int teams = KQ_MIN(wanted, gpu->shared_bytes / KQ_FLOAT_TEAM_SHARED(side));
    const int shared_bytes = teams > 1 ? teams * KQ_FLOAT_TEAM_SHARED(side) : KQ_FLOAT_SHARED(side);
    return kq_gpu_launch(queue, kernel, blocks, teams * KQ_FLOAT_THREADS(side),
                         kq_spreading_shared(gpu, blocks, shared_bytes), args);
}

kq_status kq_gpu_launch_batch(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args) {
    args->most_jobs = kq_gpu_most_jobs(&args->routing);
    if (kernel == KQ_KERNEL_floats_32 || kernel == KQ_KERNEL_floats_64) return launch_floats(queue, kernel, args);
    return kernel == KQ_KERNEL_sweep ? launch_sweep(queue, args) : launch_split(queue, kernel, args);
}
