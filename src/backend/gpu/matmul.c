/* Embed and matmul ops: their workspace, and which kernels take them. */
#include <string.h>

#include "backend/gpu/matrices.h"

/* Of the next op's weights: about what memory delivers between two kernels. More only delays the kernel that asks. */
enum { PREFETCHED_BYTES = 6 << 20 };

enum { MANY_ROWS_WARPS = 10, SORTING_WARPS = 8, SORTED_BY_A_BLOCK = 1024, MOST_SORTERS = 32 };

#define CODEC(name) &kq_##name,
static const kq_codec *const codecs[] = {KQ_FORMATS(CODEC)};

int kq_gpu_format_index(const kq_format *format) {
    if (format->family == KQ_FAMILY_FLOAT) return KQ_GPU_FLOAT_FORMATS + (int)format->element;
    int index = 0;
    while (codecs[index]->format.type.id != format->type.id) index++;
    return index;
}

kq_gpu_matrix kq_gpu_matrix_of(const kq_weight *weight) {
    if (!weight) return (kq_gpu_matrix){.format = KQ_GPU_NO_FORMAT};
    const kq_format *format = weight->format;
    const int tile_bytes = kq_tile_bytes(format, weight->columns);
    return (kq_gpu_matrix){
        .data = weight->data,
        .expert_bytes = (size_t)KQ_DIVIDE_UP(weight->rows, KQ_TILE_ROWS) * tile_bytes,
        .tile_bytes = tile_bytes,
        .step_bytes = kq_tile_bytes(format, KQ_STEP),
        .format = (uint8_t)kq_gpu_format_index(format),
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

kq_gpu_routing kq_gpu_routing_of(const kq_matmul_op *op, int tokens) {
    const int slots = op->expert_ids ? op->slots : 1;
    const int divisor = op->input_per_slot ? 1 : slots;
    const kq_gpu_rows ids = kq_gpu_rows_of(op->expert_ids);
    return (kq_gpu_routing){.ids = (const int32_t *)ids.data,
                            .stride = ids.stride,
                            .bad_id = op->bad_id,
                            .slots = slots,
                            .experts = op->products[0].weight->experts,
                            .rows = tokens * slots,
                            .job_rows = 1,
                            .input_divisor = divisor,
                            .input_reciprocal = KQ_DIVIDE_UP(1u << 31, (unsigned)divisor)};
}

kq_gpu_input kq_gpu_input_of(const kq_matmul_op *op, int tokens) {
    const kq_value *input = op->input;
    const int columns = op->products[0].weight->columns, rows = op->input_per_slot ? tokens * op->slots : tokens;
    return (kq_gpu_input){
        .data = input->data,
        .stride = input->stride,
        .norm = kq_vector_data(op->norm),
        .epsilon = op->epsilon,
        .element = (int)input->element,
        .columns = columns,
        .slabs = KQ_DIVIDE_UP(columns, KQ_SLAB),
        .steps = KQ_DIVIDE_UP(columns, KQ_STEP),
        .rows = rows,
        .plain = input->element == KQ_F32 && columns % 8 == 0 && (uintptr_t)input->data % 16 == 0 &&
                 ((rows == 1 && !op->outputs_only) || input->stride % 4 == 0),
    };
}

/* Describes the op for `tokens` tokens, with room for every form of the input that its kernels might want. */
static kq_quantize_args lay_out(const kq_gpu *gpu, const kq_matmul_op *op, int tokens, kq_carving *carving,
                                float **handover) {
    kq_quantize_args args = {.input = kq_gpu_input_of(op, tokens), .routing = kq_gpu_routing_of(op, tokens)};
    const int rows = args.routing.rows, experts = args.routing.experts;
    if (op->expert_ids) {
        args.routing.order = kq_carve(carving, sizeof(int32_t) * rows);
        args.routing.places = kq_carve(carving, sizeof(int32_t) * rows);
        args.routing.job_count = kq_carve(carving, sizeof(int32_t));
        args.routing.counters = kq_carve(carving, sizeof(int32_t) * 2 * (experts + 1));
        args.routing.jobs = kq_carve(carving, sizeof(kq_gpu_job) * rows);
    }
    const size_t steps = (size_t)args.input.steps, sheets = kq_hopper_sheets(gpu, rows, op->expert_ids ? experts : 0);
    for (int family = 0; family < KQ_FAMILIES; family++) {
        if (!uses_family(op, family)) continue;
        args.records[family] = kq_carve(carving, args.input.rows * steps * kq_record_bytes(family));
        if (family != KQ_FAMILY_FLOAT) args.sheets[family] = kq_carve(carving, sheets * steps * KQ_SHEET_BYTES);
    }
    if (!sheets) return args;
    args.zeros = kq_carve(carving, sizeof(int32_t) * KQ_HOPPER_LAUNCHES * kq_hopper_flag_count(gpu));
    *handover = kq_carve(carving, sizeof(float) * (size_t)KQ_HANDOVER_FLOATS(KQ_SHEET_ROWS) * gpu->multiprocessors);
    return args;
}

static size_t workspace_bytes(const kq_gpu *gpu, const kq_op *op, const kq_limits *limits) {
    kq_carving carving = {0};
    lay_out(gpu, &op->matmul, op->matmul.outputs_only ? limits->outputs : limits->tokens, &carving, &(float *){NULL});
    return carving.used;
}

void kq_find_upcoming(const kq_gpu_queue *queue, const kq_op *op, kq_gpu_prefetch upcoming[2]) {
    do op += op->kind == KQ_OP_ROUTE && op->route.mixture_ops ? op->route.mixture_ops : 1;
    while (op < queue->end && op->kind != KQ_OP_MATMUL);
    if (op == queue->end || op->matmul.expert_ids) return;
    const kq_product *first = op->matmul.products;
    const kq_weight *weights[2] = {first->weight, first->gate};
    if (!first->gate && op->matmul.product_count > 1) weights[1] = first[1].weight;
    for (int i = 0; i < 2 && weights[i]; i++) {
        const size_t size = kq_gpu_matrix_of(weights[i]).expert_bytes;
        upcoming[i] =
            (kq_gpu_prefetch){weights[i]->data, (int)KQ_MIN(size, (size_t)PREFETCHED_BYTES / (weights[1] ? 2 : 1))};
    }
}

/* Few rows want the least delay, so a warp for each step; many want many small blocks. */
static kq_status launch_quantize(kq_gpu_queue *queue, kq_quantize_args *args) {
    const kq_gpu_input *input = &args->input;
    if (args->sorters && args->routing.places) { /* the rows' places must be known first */
        KQ_TRY(kq_gpu_launch(queue, KQ_KERNEL_quantize, args->sorters, KQ_QUANTIZE_THREADS, 0, args));
        args->sorters = 0;
    }
    int warps = KQ_MIN(input->steps, KQ_QUANTIZE_THREADS / KQ_WARP);
    if (input->rows * input->steps > queue->gpu->multiprocessors * KQ_WARP)
        warps = KQ_MIN(KQ_DIVIDE_UP(input->steps, input->norm ? 2 : 4), MANY_ROWS_WARPS);
    if (args->sorters) warps = KQ_MAX(warps, SORTING_WARPS);
    return kq_gpu_launch(queue, KQ_KERNEL_quantize, kq_leading_blocks(args) + input->rows, warps * KQ_WARP, 0, args);
}

static int record_forms(const kq_matmul_args *args) {
    int forms = 0;
    for (int i = 0; i < 2 * args->product_count; i++)
        if (args->products[i / 2].side[i % 2].data) forms |= KQ_RECORD_FORM(args->products[i / 2].side[i % 2].family);
    return forms;
}

static int count_sorters(const kq_gpu_routing *routing) {
    return kq_counts_in_shared(routing) ? KQ_MIN(1 + routing->rows / SORTED_BY_A_BLOCK, MOST_SORTERS) : 1;
}

/* The experts' second product finds in the workspace what their first one sorted. */
static void plan_sorting(kq_gpu_queue *queue, const kq_op *op, kq_quantize_args *quantize, kq_hopper_plan *plan) {
    kq_gpu_routing *routing = &quantize->routing;
    if (!(quantize->forms & KQ_PLACED_FORM)) routing->places = NULL;
    const kq_gpu_sorting last = queue->sorted;
    queue->sorted =
        (kq_gpu_sorting){op + 1, routing->ids, routing->experts, routing->job_rows, routing->places, plan->count};
    const bool sorted = op->matmul.input_per_slot && last.next == op && last.ids == routing->ids &&
                        last.experts == routing->experts && last.job_rows == routing->job_rows &&
                        last.placed == queue->sorted.placed;
    quantize->sorters = routing->order && !sorted ? count_sorters(routing) : 0;
    for (int i = 0; i < plan->count; i++) plan->launches[i].args.work.sorted_earlier = sorted && last.awaited;
}

static kq_status launch_matmul(kq_gpu_queue *queue, const kq_op *whole) {
    const kq_gpu *gpu = queue->gpu;
    const kq_matmul_op *op = &whole->matmul;
    const int tokens = op->outputs_only ? queue->batch->outputs : queue->batch->tokens;
    kq_matvec_launch matvec;
    if (kq_gpu_plan_matvec(gpu, op, tokens, &matvec)) return kq_gpu_launch_matvec(queue, &matvec, whole);

    float *handover = NULL;
    kq_quantize_args quantize = lay_out(gpu, op, tokens, &(kq_carving){queue->workspace}, &handover);
    if (op->outputs_only) quantize.input.gather = queue->step;

    kq_matmul_args args = {.input = quantize.input, .routing = quantize.routing, .codebooks = {gpu->codebooks}};
    memcpy(args.records, quantize.records, sizeof args.records);
    kq_hopper_plan plan = {0};
    const bool for_hopper = handover && kq_hopper_suits(op, tokens);
    for (const kq_product *product = op->products; product < op->products + op->product_count; product++)
        if (!for_hopper || !kq_hopper_take(&plan, product, &quantize.routing)) kq_gpu_add_product(&args, product);

    if (!plan.count) kq_find_upcoming(queue, whole, args.upcoming);
    const kq_gpu_kernel kernel = args.product_count ? kq_gpu_choose_batch_kernel(gpu, &args) : KQ_KERNEL_COUNT;
    if (!plan.count) quantize.routing = args.routing;
    quantize.forms = record_forms(&args);
    kq_hopper_shape(gpu, &plan, &quantize);
    plan_sorting(queue, whole, &quantize, &plan);
    KQ_TRY(launch_quantize(queue, &quantize));
    if (args.product_count) KQ_TRY(kq_gpu_launch_batch(queue, kernel, &args));
    return kq_hopper_launch_all(queue, &plan, handover);
}

const kq_gpu_op kq_gpu_matmul = {launch_matmul, workspace_bytes};
