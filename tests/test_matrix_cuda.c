/* Products inside another engine: on its own CUDA memory and stream, captured in its own graph. The GPU
 * emulator has the same interface, so it stands in for the driver in a second run. */
#include <dlfcn.h>
#include <stdlib.h>

#include "base/half.h"
#include "support/devices.h"
#include "support/products.h"
#include "support/test.h"

enum { COLUMNS = 512, HIDDEN = 256, ROWS = 77, EXPERTS = 6, SLOTS = 2, CAPTURE_GLOBAL = 0, NON_BLOCKING = 1 };

static void *driver, *stream;
static kq_device *device;

static void *driver_function(const char *name) {
    void *function = dlsym(driver, name);
    if (!function) fail_msg("the CUDA driver lacks %s", name);
    return function;
}

/* Every argument of the calls used here is a pointer or an integer. */
typedef int driver_call(uintptr_t, uintptr_t, uintptr_t, void *last);
/* Calls that take a stream as their fourth argument get ours. */
#define CUDA(name, a, b, c) \
    assert_int_equal(((driver_call *)driver_function(name))((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), stream), 0)

/* In the primary context, as the CUDA runtime would be. */
static void start_engine(const char *library, const char *name) {
    driver = dlopen(library, RTLD_NOW);
    if (!driver || kq_device_open(name, 0, &device) != KQ_OK) skip();
    void *context = NULL;
    CUDA("cuDevicePrimaryCtxRetain", &context, 0, 0);
    CUDA("cuCtxPushCurrent_v2", context, 0, 0);
    CUDA("cuStreamCreate", &stream, NON_BLOCKING, 0);
}

static void *device_buffer(size_t size) {
    void *data = NULL;
    CUDA("cuMemAlloc_v2", &data, size, 0);
    return data;
}

/* The second product reads the first one's output. */
static void multiply_both(kq_matrix *const matrices[2], int tokens, const float *input, float *hidden,
                          const int32_t *ids, float *output, void *on_stream) {
    const kq_product_args up = {tokens, input, .output = hidden, .on_device = on_stream, on_stream};
    const kq_product_args down = {tokens, hidden, .output = output, .expert_ids = ids,
                                  SLOTS,  false,  on_stream,        on_stream};
    assert_ok(kq_matrix_multiply(matrices[0], &up));
    assert_ok(kq_matrix_multiply(matrices[1], &down));
}

static void check_graph(kq_matrix *const matrices[2], int tokens) {
    static float hidden[MOST_SWITCHING_TOKENS * HIDDEN];
    static float got[MOST_SWITCHING_TOKENS * SLOTS * ROWS], expected[KQ_COUNT(got)];
    int32_t ids[MOST_SWITCHING_TOKENS * SLOTS];
    const size_t input_bytes = sizeof(float) * tokens * COLUMNS, outputs = (size_t)tokens * SLOTS * ROWS;
    void *on_device[] = {device_buffer(input_bytes), device_buffer(sizeof hidden), device_buffer(sizeof ids),
                         device_buffer(sizeof got)};

    /* Global capture fails on any allocation, transfer or wait. Nothing has run before it. */
    void *graph = NULL, *executable = NULL;
    CUDA("cuStreamBeginCapture_v2", stream, CAPTURE_GLOBAL, 0);
    multiply_both(matrices, tokens, on_device[0], on_device[1], on_device[2], on_device[3], stream);
    CUDA("cuStreamEndCapture", stream, &graph, 0);
    CUDA("cuGraphInstantiateWithFlags", &executable, graph, 0);

    for (int replay = 0; replay < 3; replay++) {
        float *input = random_floats((int64_t)tokens * COLUMNS, replay);
        for (int i = 0; i < MOST_SWITCHING_TOKENS * SLOTS; i++) ids[i] = (i * i + replay) % EXPERTS;
        multiply_both(matrices, tokens, input, hidden, ids, expected, NULL);
        const bool bad = replay == 1;
        if (bad) ids[0] = EXPERTS;
        for (int i = 0; bad && i < ROWS; i++) expected[i] = kq_float_of(KQ_NAN_BITS);

        CUDA("cuMemcpyHtoDAsync_v2", on_device[0], input, input_bytes);
        CUDA("cuMemcpyHtoDAsync_v2", on_device[2], ids, sizeof ids);
        CUDA("cuGraphLaunch", executable, stream, 0);
        assert_int_equal(kq_matrix_check(matrices[1], stream), bad ? KQ_ERROR_ARGUMENT : KQ_OK);
        CUDA("cuMemcpyDtoHAsync_v2", got, on_device[3], outputs * sizeof *got);
        CUDA("cuStreamSynchronize", stream, 0, 0);
        check_same_bits(got, expected, outputs, "a replayed graph", kq_device_describe(device).name);
        free(input);
    }
    CUDA("cuGraphExecDestroy", executable, 0, 0);
    CUDA("cuGraphDestroy", graph, 0, 0);
    for (size_t i = 0; i < KQ_COUNT(on_device); i++) CUDA("cuMemFree_v2", on_device[i], 0, 0);
}

static void check_engine(const char *library, const char *name) {
    start_engine(library, name);
    const char *const names[] = {"Q4_K", "IQ2_XS", "Q8_0", "BF16"};
    for (size_t n = 0; n < KQ_COUNT(names); n++) {
        const kq_format *format = kq_format_named(names[n]);
        void *blocks = random_blocks(format, KQ_MAX(COLUMNS * HIDDEN, HIDDEN * ROWS * EXPERTS), n);
        kq_matrix *const matrices[] = {
            make_matrix(device, (kq_matrix_shape){format->type.id, COLUMNS, HIDDEN}, blocks),
            make_matrix(device, (kq_matrix_shape){format->type.id, HIDDEN, ROWS, EXPERTS}, blocks),
        };
        for (const int *tokens = switching_counts(device); *tokens; tokens++) check_graph(matrices, *tokens);
        kq_matrix_free(matrices[0]);
        kq_matrix_free(matrices[1]);
        free(blocks);
    }
    CUDA("cuStreamDestroy_v2", stream, 0, 0);
    CUDA("cuCtxPopCurrent_v2", &(void *){NULL}, 0, 0);
    kq_device_close(device);
}

static void a_captured_graph_gives_the_host_paths_bits(void **state) {
    (void)state;
    check_engine("libcuda.so.1", "cuda:0");
}

static void so_does_the_emulators(void **state) {
    (void)state;
    check_engine("libkeepquant_fibers.so", "cuda:fibers0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_captured_graph_gives_the_host_paths_bits),
        cmocka_unit_test(so_does_the_emulators),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
