/* Launching the matvec, split and sweep kernels: how each divides its shared memory and its work. */
#include <limits.h>

#include "backend/gpu/matrices.h"

enum {
    SPLIT_WARPS = KQ_SPLIT_THREADS / KQ_WARP,
    SWEEP_WARPS = KQ_SWEEP_THREADS / KQ_WARP,
    MOST_JOB_ROWS = KQ_MAX_TOKEN_GROUPS * KQ_TOKEN_GROUP,
    SWEEP_WARP_ITEMS = 16, /* enough to hide a block's start */
};

#define EACH_MATRIX(args, matrix)                                                            \
    for (int index_ = 0; index_ < 2 * (args)->product_count; index_++)                       \
        for (const kq_gpu_matrix *(matrix) = &(args)->products[index_ / 2].side[index_ % 2]; \
             (matrix) && (matrix)->data; (matrix) = NULL)

static void add_codebook(kq_matmul_args *args, const kq_weight *weight) {
    if (!weight || !weight->format->codebook_entries) return;
    const int first = weight->format->codebook_first, end = first + weight->format->codebook_entries;
    if (!args->codebook_words) args->codebook_first = first;
    const int last_end = KQ_MAX(end, args->codebook_first + args->codebook_words);
    args->codebook_first = KQ_MIN(first, args->codebook_first);
    args->codebook_words = last_end - args->codebook_first;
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
    args->slot_bytes = KQ_MAX(args->slot_bytes, KQ_MAX(added->side[0].step_bytes, added->side[1].step_bytes));
    add_codebook(args, product->weight);
    add_codebook(args, product->gate);
}

const kq_gpu_matrix *kq_gpu_main_matrix(const kq_matmul_args *args) {
    const kq_gpu_matrix *largest = args->products[0].side;
    EACH_MATRIX(args, matrix) if (matrix->expert_bytes > largest->expert_bytes) largest = matrix;
    return largest;
}

static int most_step_terms(const kq_matmul_args *args) {
    int terms = 0;
    EACH_MATRIX(args, matrix) terms = KQ_MAX(terms, matrix->step_terms);
    return terms;
}

/* Places the barriers, the codebooks and the matvec's records. Returns the bytes they take. */
static int place_fixed(kq_matmul_args *args, bool with_records) {
    args->codebooks_at = KQ_RING_BARRIER_BYTES;
    int used = args->codebooks_at + 4 * args->codebook_words;
    for (int family = 0; family < KQ_FAMILIES; family++) args->records_at[family] = 0;
    EACH_MATRIX(args, matrix) {
        if (!with_records || args->records_at[matrix->family]) continue;
        args->records_at[matrix->family] = used;
        used += args->input.rows * args->input.steps * kq_record_bytes(matrix->family);
    }
    return KQ_ROUND_UP(used, 128);
}

/* The room for one step of any unit. */
static int least_terms(const kq_matmul_args *args) { return args->sides * (1 + most_step_terms(args)); }

/* The steps of a round that leave the fewest warps idle. Each round also costs about one item for its barriers, and
 * each step of it a little for its activations. */
static int choose_round_steps(const kq_matmul_args *args, int tiles, int warps) {
    const int steps = args->input.steps, main_terms = kq_gpu_main_matrix(args)->step_terms;
    const int most =
        KQ_MIN((args->term_capacity / args->sides - 1) / most_step_terms(args), warps * KQ_WARP / args->sides);
    int best = 1, least_cost = INT_MAX;
    for (int size = KQ_MIN(steps, most); size > 0; size--) {
        const int room = KQ_MIN(KQ_MIN(args->term_capacity / (1 + size * main_terms), KQ_WARP), warps * KQ_WARP / size);
        const int at_once = KQ_MIN(room / args->sides * args->sides, tiles);
        int cost = 0;
        for (int i = 0; i < 4; i++) { /* whole and last groups of tiles, by whole and last groups of steps */
            const int round_tiles = i % 2 ? tiles % at_once : at_once, round_steps = i / 2 ? steps % size : size;
            const int rounds = (i % 2 ? 1 : tiles / at_once) * (i / 2 ? 1 : steps / size);
            if (round_tiles && round_steps)
                cost += rounds * (warps * (KQ_DIVIDE_UP(round_tiles * round_steps, warps) + 1) + round_steps / 2);
        }
        if (cost < least_cost) least_cost = cost, best = size;
    }
    return best;
}

static kq_status launch_split(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args) {
    const kq_gpu *gpu = queue->gpu;
    const bool matvec = kernel == KQ_KERNEL_matvec;
    const int term_bytes = (int)sizeof(float) * KQ_TILE_ROWS * args->routing.job_rows;
    const int units = args->units * kq_gpu_most_jobs(&args->routing), blocks = KQ_MIN(units, gpu->multiprocessors);
    const int tiles = KQ_DIVIDE_UP(units, blocks) * args->sides, steps = args->input.steps;

    args->ring_at = place_fixed(args, matvec);
    const int room = gpu->shared_bytes - args->ring_at,
              ring_room = KQ_MIN(room - least_terms(args) * term_bytes, matvec ? room * 3 / 4 : room / 2);
    int warps = SPLIT_WARPS;
    while (warps > 1 && warps * args->slot_bytes > ring_room) warps /= 2;
    const int wanted_depth =
        KQ_MIN(KQ_DIVIDE_UP(tiles * steps, warps), tune(matvec ? "KQ_DEPTH" : "KQ_SDEPTH", matvec ? 4 : 2));
    args->ring_depth = KQ_MAX(
        KQ_MIN(wanted_depth, KQ_MIN(ring_room, tune("KQ_RING", 200) << 10) / KQ_MAX(warps * args->slot_bytes, 1)), 1);
    args->terms_at = args->ring_at + warps * args->ring_depth * args->slot_bytes;

    /* A block that asks for no more than it needs leaves room for the next kernel to start beside it. */
    const int round_tiles = KQ_MIN(tiles, KQ_WARP), main_terms = kq_gpu_main_matrix(args)->step_terms;
    const int wanted_terms =
        round_tiles * (1 + steps * main_terms) + args->sides * steps * (most_step_terms(args) - main_terms);
    args->term_capacity = KQ_MIN(wanted_terms, (gpu->shared_bytes - args->terms_at) / term_bytes);
    args->round_steps = choose_round_steps(args, tiles, warps);
    args->early = tune("KQ_EARLY", 0);
    for (int i = 0; i < 2; i++)
        args->upcoming[i].warp_bytes = args->upcoming[i].warp_bytes / (blocks * warps) / 128 * 128;
    return kq_gpu_launch(queue, kernel, blocks, warps * KQ_WARP,
                         KQ_MAX(args->terms_at + args->term_capacity * term_bytes, tune("KQ_MINSHARED", 0) << 10),
                         args);
}

bool kq_gpu_matvec_fits(const kq_gpu *gpu, const kq_matmul_args *args) {
    kq_matmul_args trial = *args;
    return (args->input.rows == 1 || !args->input.norm) && place_fixed(&trial, true) <= gpu->shared_bytes / 2;
}

kq_status kq_gpu_launch_matvec(kq_gpu_queue *queue, kq_matmul_args *args) {
    args->routing.order = NULL; /* each row is a job of its own */
    return launch_split(queue, KQ_KERNEL_matvec, args);
}

kq_gpu_kernel kq_gpu_choose_batch_kernel(const kq_gpu *gpu, kq_matmul_args *args) {
    kq_gpu_routing *routing = &args->routing;
    const int rows =
        routing->ids ? KQ_DIVIDE_UP(routing->rows, routing->experts) : routing->rows; /* of a matrix, on average */
    const int64_t matrices = KQ_MIN(routing->rows, routing->experts);
    const int64_t tasks = matrices * KQ_DIVIDE_UP(rows, MOST_JOB_ROWS) * args->units;
    routing->job_rows = MOST_JOB_ROWS;
    if (rows > KQ_TOKEN_GROUP / (routing->ids ? 2 : 1) && tasks >= (int64_t)gpu->multiprocessors * tune("KQ_SWEEP", 16))
        return KQ_KERNEL_sweep;
    const bool fits = least_terms(args) * MOST_JOB_ROWS * KQ_TILE_ROWS * (int)sizeof(float) <= gpu->shared_bytes / 3;
    if (rows > KQ_TOKEN_GROUP && tasks >= gpu->multiprocessors / 2 &&
        kq_gpu_main_matrix(args)->family == KQ_FAMILY_WIDE && fits)
        return KQ_KERNEL_split_4;
    routing->job_rows = KQ_TOKEN_GROUP;
    return KQ_KERNEL_split_1;
}

static kq_status launch_sweep(kq_gpu_queue *queue, kq_matmul_args *args) {
    const int gate_bytes = MOST_JOB_ROWS * KQ_TILE_ROWS * SWEEP_WARPS * (int)sizeof(float);
    args->terms_at = place_fixed(args, false);
    args->ring_at = args->terms_at + (args->sides == 2 ? gate_bytes : 0);
    args->ring_depth = args->ring_at + 2 * SWEEP_WARPS * args->slot_bytes <= queue->gpu->shared_bytes ? 2 : 1;
    args->warp_units = KQ_MAX(SWEEP_WARP_ITEMS / (args->input.steps * args->sides), 1);
    const int blocks = kq_gpu_most_jobs(&args->routing) * KQ_DIVIDE_UP(args->units, args->warp_units * SWEEP_WARPS);
    return kq_gpu_launch(queue, KQ_KERNEL_sweep, blocks, KQ_SWEEP_THREADS,
                         args->ring_at + args->ring_depth * SWEEP_WARPS * args->slot_bytes, args);
}

kq_status kq_gpu_launch_batch(kq_gpu_queue *queue, kq_gpu_kernel kernel, kq_matmul_args *args) {
    return kernel == KQ_KERNEL_sweep ? launch_sweep(queue, args) : launch_split(queue, kernel, args);
}
