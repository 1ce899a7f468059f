/* Launching Hopper's kernels for many tokens: one launch for each format. A GLU is two passes, because its matrices may
 * differ in format: the gate's stores, and the weight's gates its results by what is there. */
#include <limits.h>

#include "backend/gpu/matrices.h"

/* A smaller matrix is worth taking only in another's launch. */
enum { LEAST_ROWS = 256 };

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
    args->products[args->product_count++] = (kq_hopper_product){
        weight->data, kq_vector_data(product->bias), kq_gpu_rows_of(product->output), weight->rows, args->panels,
        (int)ending};
    args->panels += KQ_DIVIDE_UP(weight->rows, KQ_PANEL_TILES * KQ_TILE_ROWS);
}

bool kq_hopper_take(kq_hopper_plan *plan, const kq_product *product) {
    const kq_weight *weight = product->weight, *gate = product->gate;
    const bool paired =
        weight->rows % 2 == 0 && product->output->stride % 2 == 0 && (uintptr_t)product->output->data % 8 == 0;
    if (!paired || weight->columns % KQ_STEP || weight->format->family == KQ_FAMILY_FLOAT) return false;
    if (gate && (product->add || gate->format->family == KQ_FAMILY_FLOAT)) return false;
    if (weight->rows < LEAST_ROWS && find_launch(plan, weight->format, gate) == plan->count) return false;
    if (gate) add(plan, gate, product, KQ_END_STORE);
    add(plan, weight, product, gate ? KQ_END_GATE : product->add ? KQ_END_ADD : KQ_END_STORE);
    return true;
}

/* Narrower patches keep more multiprocessors busy, but decode the weights more often. */
static int choose_width(const kq_gpu *gpu, const kq_format *format, const kq_hopper_args *args) {
    static const int wide_cost[KQ_HOPPER_WIDTHS] = {67, 79, 119}, narrow_cost[KQ_HOPPER_WIDTHS] = {75, 120, 210};
    int best = 0;
    int64_t least = INT64_MAX;
    for (int width = 0; width < KQ_HOPPER_WIDTHS; width++) {
        const int64_t patches = (int64_t)args->panels * KQ_DIVIDE_UP(args->tokens, 32 << width);
        const int64_t cost =
            (format->family == KQ_FAMILY_WIDE ? wide_cost : narrow_cost)[width] * KQ_MAX(patches, gpu->multiprocessors);
        if (cost < least) least = cost, best = width;
    }
    return best;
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
        args->tokens = quantized->input.rows;
        args->sheets = quantized->sheets[format->family];
        args->codebooks = gpu->codebooks;
        args->handover = handover;
        args->flags = quantized->zeros + (size_t)index * kq_hopper_flag_count(gpu);

        const int width = choose_width(gpu, format, args);
        const int kernel = KQ_KERNEL_hopper_matmul +
                           KQ_HOPPER_WIDTHS * kq_gpu_matrix_of(&(kq_weight){.format = format}).format + width;
        const int64_t patches = (int64_t)args->panels * KQ_DIVIDE_UP(args->tokens, 32 << width);
        KQ_TRY(kq_gpu_launch(queue, (kq_gpu_kernel)kernel, (int)KQ_MIN(patches, gpu->multiprocessors),
                             KQ_HOPPER_THREADS, KQ_HOPPER_SHARED, args));
    }
    return KQ_OK;
}
