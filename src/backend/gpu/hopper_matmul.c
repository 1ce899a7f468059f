/* Launching Hopper's own products: one launch for each format. A GLU is two passes unless the relay kernel takes both
 * of its matrices: the gate's stores, and the weight's gates its results by what is there. */
#include "backend/gpu/matrices.h"

enum {
    LEAST_TOKENS = 2,
    SMALL_BYTES = 8 << 20, /* of weights, which a kernel brings into the cache while the one before it runs */
    LEAST_ROWS = 256,      /* a smaller matrix is worth taking only in another's launch */
    MOST_RELAYED = 1024,   /* tokens */
};

/* Experts' shares vary, so a job has room for more than the average. */
static int routed_width(int rows, int experts) {
    return rows <= 4 * (int64_t)experts    ? 8
           : rows <= 10 * (int64_t)experts ? 16
           : rows <= 64 * (int64_t)experts ? KQ_RELAY_TOKENS
                                           : KQ_SHEET_ROWS;
}

size_t kq_hopper_sheets(const kq_gpu *gpu, int rows, int experts) {
    if (!gpu->hopper || rows < KQ_MAX(LEAST_TOKENS, experts / 2)) return 0;
    const size_t padding = experts ? (size_t)(experts + 1) * routed_width(rows, experts) : 0;
    return KQ_DIVIDE_UP(rows + padding, KQ_SHEET_ROWS);
}

static kq_hopper_launch *find_launch(kq_hopper_plan *plan, const kq_format *format, bool paired, bool gated) {
    kq_hopper_launch *launch = plan->launches;
    while (launch < plan->launches + plan->count &&
           (launch->format != format || launch->paired != paired || launch->gated != gated))
        launch++;
    return launch;
}

static void add(kq_hopper_plan *plan, const kq_product *product, const kq_weight *weight, const kq_weight *gate,
                kq_hopper_ending ending) {
    kq_hopper_launch *launch = find_launch(plan, weight->format, gate, ending == KQ_END_GATE);
    if (launch == plan->launches + plan->count)
        plan->launches[plan->count++] = (kq_hopper_launch){weight->format, gate, ending == KQ_END_GATE};
    kq_hopper_work *work = &launch->args.work;
    kq_add_codebook(&work->codebooks, weight);
    work->steps = weight->columns / KQ_STEP;
    work->products[work->product_count++] = (kq_hopper_product){{weight->data, gate ? gate->data : NULL},
                                                                kq_gpu_matrix_of(weight).expert_bytes,
                                                                kq_vector_data(product->bias),
                                                                kq_gpu_rows_of(product->output),
                                                                weight->rows,
                                                                .ending = (int)ending};
}

/* With a few tokens a launch is much of an op's time, and the split kernel takes all formats in one. But a narrow
 * format has eight times the terms to pass through shared memory there. */
bool kq_hopper_suits(const kq_matmul_op *op, int tokens) {
    enum { SMALL_WEIGHTS = 8 << 20 };
    const kq_weight *first = op->products->weight;
    bool mixed = false;
    for (const kq_product *product = op->products; product < op->products + op->product_count; product++)
        mixed |= product->weight->format != first->format || (product->gate && product->gate->format != first->format);
    if (!mixed || op->expert_ids || tokens > KQ_RELAY_TOKENS) return true;
    return (int64_t)first->rows * first->columns >= SMALL_WEIGHTS &&
           (tokens > KQ_TOKEN_GROUP || first->format->family == KQ_FAMILY_NARROW);
}

bool kq_hopper_take(kq_hopper_plan *plan, const kq_product *product, kq_gpu_routing *routing) {
    const kq_weight *weight = product->weight, *gate = product->gate;
    const bool in_pairs = weight->rows % 2 == 0 && product->output->stride % 2 == 0 &&
                          product->output->stride <= UINT32_MAX && (uintptr_t)product->output->data % 8 == 0;
    if (!in_pairs || weight->columns % KQ_STEP || weight->format->family == KQ_FAMILY_FLOAT) return false;
    if (gate && (product->add || gate->format->family == KQ_FAMILY_FLOAT)) return false;
    const bool paired = gate && gate->format == weight->format;
    const bool joins_others = find_launch(plan, weight->format, paired, gate && !paired) < plan->launches + plan->count;
    if (!routing->ids && !joins_others && weight->rows < LEAST_ROWS) return false;
    if (routing->ids) routing->job_rows = routed_width(routing->rows, routing->experts);
    if (gate && !paired) add(plan, product, gate, NULL, KQ_END_STORE);
    add(plan, product, weight, paired ? gate : NULL,
        gate && !paired ? KQ_END_GATE
        : product->add  ? KQ_END_ADD
                        : KQ_END_STORE);
    return true;
}

void kq_cut_patches(kq_hopper_work *work, int panel_tiles, int job_rows) {
    work->panel_tiles = panel_tiles;
    work->routing.job_rows = job_rows;
    work->most_jobs = kq_gpu_most_jobs(&work->routing);
    work->streams = work->routing.rows <= (int64_t)job_rows * work->routing.experts;
    work->panels = 0;
    for (kq_hopper_product *product = work->products; product < work->products + work->product_count; product++)
        product->first_panel = work->panels, work->panels += KQ_DIVIDE_UP(product->rows, panel_tiles * KQ_TILE_ROWS);
}

static bool relays(kq_hopper_kind kind) { return kind < KQ_HOPPER_64; }
static int sheet_tokens(kq_hopper_kind kind) { return kind == KQ_HOPPER_64 ? 64 : 128; }

static int64_t count_patches(const kq_hopper_work *work, kq_hopper_kind kind) {
    return (int64_t)KQ_DIVIDE_UP(work->panels, relays(kind) ? 1 : 2) * work->most_jobs;
}

/* Narrower patches keep more multiprocessors busy, but decode the weights more often. */
static int64_t sheet_nanoseconds(const kq_gpu *gpu, const kq_hopper_launch *launch, kq_hopper_kind kind) {
    enum { STARTING = 4000 };
    static const int wide_step[] = {[KQ_HOPPER_64] = 1350, [KQ_HOPPER_128] = 2100},
                     narrow_step[] = {[KQ_HOPPER_64] = 2200, [KQ_HOPPER_128] = 3850};
    kq_hopper_work work = launch->args.work;
    kq_cut_patches(&work, KQ_PANEL_TILES, sheet_tokens(kind));
    const int64_t patches = KQ_MAX(count_patches(&work, kind), gpu->multiprocessors);
    const int step = (launch->format->family == KQ_FAMILY_WIDE ? wide_step : narrow_step)[kind];
    return (STARTING + patches * work.steps * step / gpu->multiprocessors) << launch->paired;
}

/* Routed rows are sorted into jobs of one size for all launches, so that decides. */
static void choose_kernel(const kq_gpu *gpu, kq_hopper_launch *launch) {
    const kq_gpu_routing routing = launch->args.work.routing;
    kq_relay_args relay;
    int64_t least = INT64_MAX;
    launch->kind = KQ_HOPPER_128;
    if (routing.ids ? routing.job_rows <= KQ_RELAY_TOKENS : routing.rows <= MOST_RELAYED) {
        least = kq_plan_relay(gpu, launch->format, &launch->args.work, &relay);
        launch->kind = relay.work.routing.job_rows <= KQ_TOKEN_GROUP ? KQ_RELAY_1 : KQ_RELAY_4;
    }
    for (kq_hopper_kind kind = KQ_HOPPER_64; !routing.ids && routing.rows > KQ_RELAY_TOKENS && kind <= KQ_HOPPER_128;
         kind++) {
        const int64_t cost = sheet_nanoseconds(gpu, launch, kind);
        if (cost < least) least = cost, launch->kind = kind;
    }
    if (relays(launch->kind)) launch->args = relay;
    else kq_cut_patches(&launch->args.work, KQ_PANEL_TILES, sheet_tokens(launch->kind));
}

void kq_hopper_shape(const kq_gpu *gpu, kq_hopper_plan *plan, kq_quantize_args *quantize) {
    for (kq_hopper_launch *launch = plan->launches; launch < plan->launches + plan->count; launch++) {
        kq_hopper_work *work = &launch->args.work;
        work->routing = quantize->routing;
        work->codebooks.all = gpu->codebooks;
        choose_kernel(gpu, launch);
        const kq_family family = launch->format->family;
        work->input = (relays(launch->kind) ? quantize->records : quantize->sheets)[family];
        if (relays(launch->kind)) {
            quantize->forms |= KQ_RECORD_FORM(family);
            continue;
        }
        quantize->forms |= KQ_SHEET_FORM(family) | (work->routing.ids ? KQ_PLACED_FORM : 0);
        launch->flags = quantize->zeros + quantize->zero_count;
        quantize->zero_count += kq_hopper_flag_count(gpu) << launch->paired;
    }
}

/* A block's list has room for so many whole patches, the parts of three more, and its end. */
static int count_blocks(const kq_gpu *gpu, const kq_hopper_launch *launch) {
    const int64_t patches = count_patches(&launch->args.work, launch->kind), each = gpu->multiprocessors;
    return (int)KQ_MIN(patches, each * KQ_DIVIDE_UP(patches, each * (KQ_MAX_PIECES - 4)));
}

static kq_gpu_kernel kernel_of(const kq_hopper_launch *launch) {
    return KQ_KERNEL_hopper_matmul + KQ_HOPPER_KINDS * kq_gpu_format_index(launch->format) + launch->kind;
}

static kq_status launch_sheets(kq_gpu_queue *queue, const kq_hopper_launch *launch, kq_hopper_args *args) {
    kq_hopper_work *work = &args->work;
    const int blocks = count_blocks(queue->gpu, launch);
    const kq_gpu_prefetch small = {work->products->data[0], (int)KQ_MIN(work->products->expert_bytes, SMALL_BYTES)};
    if (!work->routing.ids) kq_divide_prefetch((kq_gpu_prefetch[2]){small}, blocks, args->own_weights);
    return kq_gpu_launch(queue, kernel_of(launch), blocks, KQ_HOPPER_THREADS, KQ_HOPPER_SHARED, args);
}

static kq_status launch_passes(kq_gpu_queue *queue, const kq_hopper_launch *launch, float *handover) {
    kq_hopper_args args = {launch->args.work, .handover = handover, .flags = launch->flags}, gates = args;
    if (launch->paired) {
        for (int i = 0; i < args.work.product_count; i++) {
            gates.work.products[i].data[0] = args.work.products[i].data[1];
            args.work.products[i].ending = KQ_END_GATE;
        }
        gates.flags += kq_hopper_flag_count(queue->gpu);
        KQ_TRY(launch_sheets(queue, launch, &gates));
    }
    return launch_sheets(queue, launch, &args);
}

static kq_status launch_relay(kq_gpu_queue *queue, const kq_hopper_launch *launch) {
    const kq_relay_args *args = &launch->args;
    return kq_gpu_launch(queue, kernel_of(launch), count_blocks(queue->gpu, launch), KQ_RELAY_THREADS,
                         args->stages_at + args->stages * args->stage_bytes, args);
}

kq_status kq_hopper_launch_all(kq_gpu_queue *queue, const kq_hopper_plan *plan, float *handover) {
    for (int i = 0; i < 2 * plan->count; i++) {
        const kq_hopper_launch *launch = &plan->launches[i % plan->count];
        if (launch->gated != (i >= plan->count)) continue;
        KQ_TRY(relays(launch->kind) ? launch_relay(queue, launch) : launch_passes(queue, launch, handover));
    }
    return KQ_OK;
}
