/* Launching Hopper's kernels for many tokens: one launch for each format. A GLU is two passes, because its matrices may
 * differ in format: the gate's stores, and the weight's gates its results by what is there. */
#include <limits.h>

#include "backend/gpu/matrices.h"

enum {
    LEAST_TOKENS = 2,
    ENOUGH_STAGES = 3,     /* for few tokens: more requests in flight only get in each other's way */
    SMALL_BYTES = 8 << 20, /* of weights, which a kernel brings into the cache while the one before it runs */
    LEAST_ROWS = 256,      /* a smaller matrix is worth taking only in another's launch */
};

/* Experts' shares vary, so a job has room for more than the average. */
static int routed_width(int rows, int experts) {
    return rows <= 12 * (int64_t)experts   ? 16
           : rows <= 28 * (int64_t)experts ? 32
           : rows <= 60 * (int64_t)experts ? 64
                                           : 128;
}

size_t kq_hopper_sheets(const kq_gpu *gpu, int rows, int experts) {
    if (!gpu->hopper || rows < KQ_MAX(LEAST_TOKENS, experts)) return 0;
    const size_t padding = experts ? (size_t)(experts + 1) * routed_width(rows, experts) : 0;
    return KQ_DIVIDE_UP(rows + padding, KQ_SHEET_ROWS);
}

static int find_launch(const kq_hopper_plan *plan, const kq_format *format, bool gated) {
    int index = 0;
    while (index < plan->count && (plan->launches[index].format != format || plan->launches[index].gated != gated))
        index++;
    return index;
}

static void add(kq_hopper_plan *plan, const kq_weight *weight, const kq_product *product, kq_hopper_ending ending) {
    const int index = find_launch(plan, weight->format, ending == KQ_END_GATE);
    plan->count = KQ_MAX(plan->count, index + 1);
    plan->launches[index].format = weight->format;
    plan->launches[index].gated = ending == KQ_END_GATE;
    kq_hopper_args *args = &plan->launches[index].args;
    args->products[args->product_count++] = (kq_hopper_product){weight->data,
                                                                kq_gpu_matrix_of(weight).expert_bytes,
                                                                kq_vector_data(product->bias),
                                                                kq_gpu_rows_of(product->output),
                                                                weight->rows,
                                                                args->panels,
                                                                (int)ending};
    args->panels += KQ_DIVIDE_UP(weight->rows, KQ_PANEL_TILES * KQ_TILE_ROWS);
}

/* Up to 32 tokens, splitting the columns is faster unless the panels come near to filling the GPU. A narrow format has
 * eight times the terms to pass through shared memory there, and one of levels twice the work, so they gain
 * here even at a few tokens. */
static bool is_worth_a_launch(const kq_gpu *gpu, const kq_weight *weight, int tokens) {
    if (tokens > KQ_FEW_TOKENS) return weight->rows >= LEAST_ROWS;
    if (tokens <= KQ_TOKEN_GROUP && weight->format->family == KQ_FAMILY_WIDE && !kq_gpu_looks_up(weight->format))
        return false;
    return weight->rows >= gpu->multiprocessors * (tokens > 16 ? 32 : 64);
}

bool kq_hopper_take(const kq_gpu *gpu, kq_hopper_plan *plan, const kq_product *product, kq_gpu_routing *routing) {
    const kq_weight *weight = product->weight, *gate = product->gate;
    const bool paired = weight->rows % 2 == 0 && product->output->stride % 2 == 0 &&
                        product->output->stride <= UINT32_MAX && (uintptr_t)product->output->data % 8 == 0;
    if (!paired || weight->columns % KQ_STEP || weight->format->family == KQ_FAMILY_FLOAT) return false;
    if (gate && (product->add || gate->format->family == KQ_FAMILY_FLOAT)) return false;
    const bool joins_others = find_launch(plan, weight->format, gate) < plan->count;
    if (!routing->ids && !joins_others && !is_worth_a_launch(gpu, weight, routing->rows)) return false;
    if (routing->ids) routing->job_rows = routed_width(routing->rows, routing->experts);
    if (gate) add(plan, gate, product, KQ_END_STORE);
    add(plan, weight, product, gate ? KQ_END_GATE : product->add ? KQ_END_ADD : KQ_END_STORE);
    return true;
}

static int64_t count_patches(const kq_hopper_args *args, int tokens) {
    kq_gpu_routing routing = args->routing;
    routing.job_rows = tokens;
    return (int64_t)args->panels * kq_gpu_most_jobs(&routing);
}

/* Narrower patches keep more multiprocessors busy, but decode the weights more often. The costs are of one step. */
static int choose_width(const kq_gpu *gpu, const kq_format *format, const kq_hopper_args *args) {
    static const int wide_cost[KQ_HOPPER_WIDTHS] = {50, 72, 79, 119},
                     narrow_cost[KQ_HOPPER_WIDTHS] = {50, 80, 120, 210};
    int best = 0;
    int64_t least = INT64_MAX;
    for (int width = 0; width < KQ_HOPPER_WIDTHS; width++) {
        if (args->routing.ids && 16 << width == args->routing.job_rows) return width;
        const int64_t patches = count_patches(args, 16 << width);
        const int64_t cost =
            (format->family == KQ_FAMILY_WIDE ? wide_cost : narrow_cost)[width] * KQ_MAX(patches, gpu->multiprocessors);
        if (cost < least) least = cost, best = width;
    }
    return best;
}

int kq_hopper_shape(const kq_gpu *gpu, kq_hopper_plan *plan, const kq_gpu_routing *routing) {
    int forms = 0;
    for (int i = 0; i < plan->count; i++) {
        const kq_format *format = plan->launches[i].format;
        kq_hopper_args *args = &plan->launches[i].args;
        args->routing = *routing;
        plan->launches[i].width = choose_width(gpu, format, args);
        args->routing.job_rows = 16 << plan->launches[i].width;
        if (kq_takes_records(format, args->routing.job_rows)) forms |= KQ_RECORD_FORM(format->family);
        else forms |= KQ_SHEET_FORM(format->family) | (routing->ids ? KQ_PLACED_FORM : 0);
    }
    return forms;
}

kq_status kq_hopper_launch(kq_gpu_queue *queue, kq_hopper_plan *plan, const kq_quantize_args *quantized,
                           float *handover) {
    const kq_gpu *gpu = queue->gpu;
    for (int i = 0; i < 2 * plan->count; i++) {
        const int index = i % plan->count;
        if (plan->launches[index].gated != (i >= plan->count)) continue;
        const kq_format *format = plan->launches[index].format;
        kq_hopper_args *args = &plan->launches[index].args;
        args->steps = quantized->input.steps;
        const int tokens = args->routing.job_rows;
        args->input = (kq_takes_records(format, tokens) ? quantized->records : quantized->sheets)[format->family];
        args->codebooks = gpu->codebooks;
        args->handover = handover;
        args->flags = quantized->zeros + (size_t)index * kq_hopper_flag_count(gpu);

        const int kernel =
            KQ_KERNEL_hopper_matmul + KQ_HOPPER_WIDTHS * kq_gpu_format_index(format) + plan->launches[index].width;
        const int64_t patches = count_patches(args, tokens);
        const bool shares = KQ_HOPPER_BLOCKS(tokens) == 2 && patches >= 2 * (int64_t)gpu->multiprocessors;
        const int blocks = (int)KQ_MIN(patches, gpu->multiprocessors << shares);
        const int shared_bytes = shares ? KQ_HOPPER_BLOCK_SHARED(tokens) : KQ_HOPPER_SHARED;
        args->stages = KQ_MIN(kq_stages_within(format, tokens, shared_bytes), ENOUGH_STAGES + shares);
        args->streams = args->routing.rows <= (int64_t)tokens * args->routing.experts;
        args->cuts = args->routing.ids || patches % blocks;
        const kq_gpu_prefetch small = {args->products->data, (int)KQ_MIN(args->products->expert_bytes, SMALL_BYTES)};
        if (!args->routing.ids) kq_divide_prefetch((kq_gpu_prefetch[2]){small}, blocks, args->own_weights);
        KQ_TRY(kq_gpu_launch(queue, (kq_gpu_kernel)kernel, blocks, KQ_HOPPER_THREADS, shared_bytes, args));
    }
    return KQ_OK;
}
