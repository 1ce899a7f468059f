/* Embed and matmul ops: their workspace, and which kernels take them. */
#include "backend/gpu/matrices.h"

/* What the L2 cache can take of the next op's weights without losing them before they are read. */
enum { PREFETCHED_BYTES = 12 << 20 };

#define TYPE_ID(name) &kq_##name.format.type.id,
static const uint32_t *const quantized_ids[] = {KQ_FORMATS(TYPE_ID)};

kq_gpu_matrix kq_gpu_matrix_of(const kq_weight *weight) {
    if (!weight) return (kq_gpu_matrix){.format = KQ_GPU_NO_FORMAT};
    const kq_format *format = weight->format;
    const bool is_float = format->family == KQ_FAMILY_FLOAT;
    int index = is_float ? KQ_GPU_FLOAT_FORMATS + (int)format->element : 0;
    while (!is_float && *quantized_ids[index] != format->type.id) index++;
    const int tile_bytes = kq_tile_bytes(format, weight->columns);
    return (kq_gpu_matrix){
        .data = weight->data,
        .expert_bytes = (size_t)KQ_DIVIDE_UP(weight->rows, KQ_TILE_ROWS) * tile_bytes,
        .tile_bytes = tile_bytes,
        .step_bytes = is_float ? 0 : kq_tile_bytes(format, KQ_STEP),
        .format = (uint8_t)index,
        .family = (uint8_t)format->family,
        .step_terms = (uint8_t)kq_step_terms(format),
    };
}

static kq_status launch_embed(kq_gpu_queue *queue, const kq_op *op) {
    const kq_weight *table = op->embed.table;
    const kq_embed_args args = {kq_gpu_matrix_of(table), queue->gpu->codebooks, queue->step,
                                kq_gpu_rows_of(op->embed.output), table->columns};
    const int blocks = queue->batch->tokens * KQ_DIVIDE_UP(table->columns, 4 * KQ_PACK_THREADS);
    return kq_gpu_launch(queue, KQ_KERNEL_embed, blocks, KQ_PACK_THREADS, 0, &args);
}

const kq_gpu_op kq_gpu_embed = {launch_embed};

static bool uses_family(const kq_matmul_op *op, int family) {
    for (const kq_product *product = op->products; product < op->products + op->product_count; product++)
        if ((int)product->weight->format->family == family ||
            (product->gate && (int)product->gate->format->family == family))
            return true;
    return false;
}

static bool may_use_hopper(const kq_gpu *gpu, const kq_matmul_op *op, int tokens) {
    return gpu->hopper && !op->expert_ids && tokens >= KQ_HOPPER_LEAST_TOKENS;
}

/* Describes the op for `tokens` tokens, with room for every form of the input that its kernels might want. */
static kq_quantize_args lay_out(const kq_gpu *gpu, const kq_matmul_op *op, int tokens, kq_carving *carving,
                                float **handover) {
    const kq_weight *weight = op->products[0].weight;
    const int slots = op->expert_ids ? op->slots : 1, divisor = op->input_per_slot ? 1 : slots, rows = tokens * slots;
    kq_quantize_args args = {
        .input = {op->input->data, op->input->stride, kq_vector_data(op->norm), NULL, op->epsilon,
                  (int)op->input->element, weight->columns, KQ_DIVIDE_UP(weight->columns, KQ_STEP), rows / divisor},
        .routing = {.bad_id = op->bad_id,
                    .slots = slots,
                    .experts = weight->experts,
                    .rows = rows,
                    .job_rows = 1,
                    .input_divisor = divisor},
    };
    const size_t steps = (size_t)args.input.steps;
    for (int family = 0; family < KQ_FAMILIES; family++) {
        if (!uses_family(op, family)) continue;
        args.records[family] = kq_carve(carving, args.input.rows * steps * kq_record_bytes(family));
        if (may_use_hopper(gpu, op, tokens) && family != KQ_FAMILY_FLOAT)
            args.sheets[family] = kq_carve(carving, KQ_DIVIDE_UP(tokens, KQ_SHEET_ROWS) * steps * KQ_SHEET_BYTES);
    }
    if (may_use_hopper(gpu, op, tokens)) {
        args.zeros = kq_carve(carving, sizeof(int32_t) * KQ_HOPPER_LAUNCHES * kq_hopper_flag_count(gpu));
        *handover = kq_carve(carving, sizeof(float) * KQ_HANDOVER_FLOATS * gpu->multiprocessors);
    }
    if (!op->expert_ids) return args;
    args.routing.ids = op->expert_ids->data;
    args.routing.stride = op->expert_ids->stride;
    args.routing.order = kq_carve(carving, sizeof(int32_t) * rows);
    args.routing.job_count = kq_carve(carving, sizeof(int32_t));
    args.routing.counters = kq_carve(carving, sizeof(int32_t) * (weight->experts + 1));
    args.routing.jobs = kq_carve(carving, sizeof(kq_gpu_job) * rows);
    return args;
}

static size_t workspace_bytes(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits) {
    kq_carving carving = {0};
    lay_out(gpu, &op->matmul, op->matmul.outputs_only ? limits->outputs : limits->tokens, &carving, &(float *){NULL});
    return carving.used;
}

/* Until the launch divides them among its warps, the ranges' sizes are whole. Routed weights are not known yet. */
static void find_upcoming(const kq_gpu_queue *queue, const kq_op *op, kq_gpu_prefetch upcoming[2]) {
    do op++;
    while (op < queue->end && op->kind != KQ_OP_MATMUL);
    if (op == queue->end || op->matmul.expert_ids) return;
    const kq_product *first = op->matmul.products;
    const kq_weight *weights[2] = {first->weight, first->gate                    ? first->gate
                                                  : op->matmul.product_count > 1 ? first[1].weight
                                                                                 : NULL};
    for (int i = 0; i < 2 && weights[i]; i++) {
        const size_t size = kq_gpu_matrix_of(weights[i]).expert_bytes;
        upcoming[i] = (kq_gpu_prefetch){
            weights[i]->data, (int)KQ_MIN(size, (size_t)(tune("KQ_PREFETCH", 12) << 20) / (weights[1] ? 2 : 1))};
    }
}

static kq_status launch_quantize(kq_gpu_queue *queue, kq_quantize_args *args) {
    /* Few rows want the least delay, so a warp for each step; many want many small blocks. */
    const kq_gpu_input *input = &args->input;
    const int most_warps =
        input->rows <= queue->gpu->multiprocessors ? KQ_QUANTIZE_THREADS / KQ_WARP : tune("KQ_QW", 8);
    args->block_rows = input->norm ? 1 : KQ_MAX(8 / input->steps, 1);
    const int items = args->block_rows * input->steps;
    const int warps = KQ_MAX(KQ_DIVIDE_UP(items, KQ_DIVIDE_UP(items, most_warps)), args->routing.order ? 16 : 1);
    return kq_gpu_launch(queue, KQ_KERNEL_quantize, 1 + KQ_DIVIDE_UP(input->rows, args->block_rows), warps * KQ_WARP, 0,
                         args);
}

/* Drops the forms of the input that no kernel will read. */
static void keep_wanted_forms(kq_quantize_args *quantize, kq_matmul_args *args, const kq_hopper_plan *plan) {
    uint8_t *records[KQ_FAMILIES] = {NULL}, *sheets[KQ_FAMILIES] = {NULL};
    for (int i = 0; i < 2 * args->product_count; i++) {
        const kq_gpu_matrix *matrix = &args->products[i / 2].side[i % 2];
        if (matrix->data) records[matrix->family] = quantize->records[matrix->family];
    }
    for (int i = 0; i < plan->count; i++)
        sheets[plan->launches[i].format->family] = quantize->sheets[plan->launches[i].format->family];
    for (int family = 0; family < KQ_FAMILIES; family++) {
        args->records[family] = quantize->records[family] = records[family];
        quantize->sheets[family] = sheets[family];
    }
}

static kq_status launch_matmul(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_gpu *gpu = queue->gpu;
    const kq_matmul_op *op = &whole->matmul;
    const int tokens = op->outputs_only ? queue->batch->outputs : queue->batch->tokens;
    float *handover = NULL;
    kq_quantize_args quantize = lay_out(gpu, op, tokens, &(kq_carving){queue->workspace}, &handover);
    if (op->outputs_only) quantize.input.gather = queue->step;

    kq_matmul_args args = {.input = quantize.input, .routing = quantize.routing, .codebooks = gpu->codebooks};
    kq_hopper_plan plan = {0};
    for (const kq_product *product = op->products; product < op->products + op->product_count; product++)
        if (!may_use_hopper(gpu, op, tokens) || !kq_hopper_take(&plan, product)) kq_gpu_add_product(&args, product);
    if (!plan.count) find_upcoming(queue, whole, args.upcoming);
    if (tokens == 1 && kq_gpu_matvec_fits(gpu, &args)) return kq_gpu_launch_matvec(queue, &args);

    const kq_gpu_kernel kernel = args.product_count ? kq_gpu_choose_batch_kernel(gpu, &args) : KQ_KERNEL_COUNT;
    quantize.routing = args.routing;
    quantize.zero_count = plan.count * kq_hopper_flag_count(gpu);
    keep_wanted_forms(&quantize, &args, &plan);
    KQ_TRY(launch_quantize(queue, &quantize));
    if (args.product_count) KQ_TRY(kq_gpu_launch_batch(queue, kernel, &args));
    return kq_hopper_launch(queue, &plan, &quantize, handover);
}

const kq_gpu_op kq_gpu_matmul = {launch_matmul, workspace_bytes};
