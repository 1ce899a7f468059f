/* What the selftest does not see of the CPU back end: its threads, their limits, and the caller's floating-point modes.
 */
#include <fenv.h>
#include <glob.h>
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/cores.h"
#include "backend/cpu/cpu.h"
#include "backend/cpu/layout.h"
#include "support/devices.h"
#include "support/products.h"
#include "support/selftest.h"

enum { ITEMS = 100, PATIENCE_MS = 60000 };

static atomic_int visits[ITEMS], finished;

static void visit(const void *job, int item, void *scratch) {
    (void)job, (void)scratch;
    visits[item]++;
}

static void every_item_is_done_once(void **state) {
    (void)state;
    static const int threads[] = {1, 2, 3, 16, 40};
    for (size_t i = 0; i < KQ_COUNT(threads); i++) {
        kq_pool *pool;
        assert_ok(kq_pool_create(threads[i], &pool));
        for (int job = 0; job < 3 * ITEMS; job++) {
            kq_pool_run(pool, visit, NULL, job % ITEMS);
            for (int item = 0; item < ITEMS; item++)
                assert_int_equal(atomic_exchange(&visits[item], 0), item < job % ITEMS);
        }
        kq_pool_free(pool);
    }
}

/* The thread that takes item *job stands still until all the others are done. */
static void stall(const void *job, int item, void *scratch) {
    (void)scratch;
    for (int ms = 0; item == *(const int *)job && finished < ITEMS - 1 && ms < PATIENCE_MS; ms++) usleep(1000);
    visits[item] = finished++;
}

static void a_stalled_thread_loses_its_share(void **state) {
    (void)state;
    kq_pool *pool;
    assert_ok(kq_pool_create(2, &pool));
    for (int first_of_share = 0; first_of_share < ITEMS; first_of_share += ITEMS / 2) {
        finished = 0;
        kq_pool_run(pool, stall, &first_of_share, ITEMS);
        assert_int_equal(visits[first_of_share], ITEMS - 1);
    }
    kq_pool_free(pool);
}

static int runnable_threads(void) {
    glob_t found;
    assert_int_equal(glob("/proc/self/task/*/stat", 0, NULL, &found), 0);
    int count = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "r");
        char status = 0;
        if (!file) continue;
        count += fscanf(file, "%*s %*s %c", &status) == 1 && status == 'R';
        fclose(file);
    }
    globfree(&found);
    return count;
}

static void idle_threads_sleep(void **state) {
    (void)state;
    kq_pool *pool;
    assert_ok(kq_pool_create(4, &pool));
    for (int thread = 0; thread < 4; thread++) /* far past the end of the array, which must not fault */
        kq_pool_expect(pool, thread, visits, 1 << 20);
    kq_pool_run(pool, visit, NULL, ITEMS);
    for (int ms = 0; ms < PATIENCE_MS && runnable_threads() > 1; ms++) usleep(1000);
    assert_int_equal(runnable_threads(), 1);
    kq_pool_free(pool);
}

static void threads_follow_the_affinity_mask(void **state) {
    (void)state;
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    kq_device *device;
    assert_ok(kq_device_open("cpu", 0, &device));
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
    assert_int_equal(kq_device_describe(device).threads, 1);
    kq_device_close(device);
}

#define MOUNT BUILD_FOLDER "/tests/cgroups"

static void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static int cores_in(const char *memberships) {
    write_file(MOUNT "/memberships", memberships);
    return kq_cgroup_cores(MOUNT "/memberships", MOUNT, 16);
}

static void threads_follow_the_tightest_quota(void **state) {
    (void)state;
    static const char *const folders[] = {MOUNT, MOUNT "/a", MOUNT "/a/b", MOUNT "/cpu,cpuacct"};
    for (size_t i = 0; i < KQ_COUNT(folders); i++) mkdir(folders[i], 0777);
    write_file(MOUNT "/cpu.max", "max 100000\n");
    write_file(MOUNT "/a/cpu.max", "250000 100000\n");
    write_file(MOUNT "/a/b/cpu.max", "800000 100000\n");
    assert_int_equal(cores_in("0::/\n"), 16);
    assert_int_equal(cores_in("0::/a/b\n"), 3);

    write_file(MOUNT "/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    write_file(MOUNT "/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(cores_in("4:cpu,cpuacct:/\n"), 16);
    write_file(MOUNT "/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(cores_in("5:memory:/outside\n4:cpu,cpuacct:/outside/the/container\n"), 1);
}

/* Workers inherit the modes of the thread that opens the device, and the caller computes too. */
static void the_callers_modes_change_nothing_and_are_kept(void **state) {
    (void)state;
    enum { COLUMNS = 256, ROWS = 4096, TOKENS = 32 };
    const kq_format *format = kq_format_of_element(KQ_F32);
    float *weights = random_floats((int64_t)COLUMNS * ROWS, 1), *input = random_floats((int64_t)COLUMNS * TOKENS, 2);
    for (int i = 0; i < COLUMNS; i++) input[i] *= 0x1p-135f;
    float *expected = multiply(reference_device(), format, COLUMNS, ROWS, weights, TOKENS, input);
    assert_int_equal(fpclassify(expected[0]), FP_SUBNORMAL);

    fesetround(FE_UPWARD);
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040); /* flush to zero, and read subnormals as zero */
#endif
    kq_device *device;
    assert_ok(kq_device_open("cpu", 4, &device));
    float *got = multiply(device, format, COLUMNS, ROWS, weights, TOKENS, input);
    const int rounding = fegetround();
    fesetenv(FE_DFL_ENV);
    assert_int_equal(rounding, FE_UPWARD);
    check_same_bits(got, expected, (size_t)ROWS * TOKENS, "subnormal and rounded sums", "cpu");
    kq_device_close(device);
    free(weights), free(input), free(expected), free(got);
}

/* One thread never splits the positions, and many split them wherever there is room. */
static void attention_is_the_same_however_it_is_split(void **state) {
    (void)state;
    for (int threads = 1; threads <= 24; threads += 23) {
        kq_device *device;
        assert_ok(kq_device_open("cpu", threads, &device));
        assert_ok(kq_selftest(device, "attention/", fail_on_failure, NULL));
        kq_device_close(device);
    }
}

static void ragged_weights_are_not_padded(void **state) {
    (void)state;
    kq_device *device;
    assert_ok(kq_device_open("cpu", 1, &device));
    const kq_format *format;
    for (size_t i = 0; (format = kq_format_at(i)); i++) {
        const size_t file_bytes = kq_row_bytes(format, 512) * 17 * 100;
        const kq_weight weight = {"stack", format, 512, 17, 100};
        assert_in_range(device->backend->weight_bytes(device, &weight), file_bytes, file_bytes + KQ_PANEL_OVERHANG);
    }
    kq_device_close(device);
}

static void a_tier_opens_as_itself_or_not_at_all(void **state) {
    (void)state;
    const size_t count = kq_cpu_backend.list(NULL, 0);
    kq_device_info *listed = calloc(count, sizeof *listed);
    assert_int_equal(kq_cpu_backend.list(listed, count), count);
    assert_true(listed[0].available);
    kq_device *device;
    for (size_t i = 0; i < count; i++) {
        if (!listed[i].available) {
            assert_fails(kq_device_open(listed[i].name, 1, &device), KQ_ERROR_DEVICE, "lacks");
            continue;
        }
        assert_ok(kq_device_open(listed[i].name, 1, &device));
        assert_string_equal(kq_device_describe(device).name, listed[i].name);
        kq_device_close(device);
    }
    free(listed);
    assert_fails(kq_device_open("cpu:avx", 1, &device), KQ_ERROR_DEVICE, "cpu:avx");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_item_is_done_once),
        cmocka_unit_test(a_stalled_thread_loses_its_share),
        cmocka_unit_test(idle_threads_sleep),
        cmocka_unit_test(threads_follow_the_affinity_mask),
        cmocka_unit_test(threads_follow_the_tightest_quota),
        cmocka_unit_test(the_callers_modes_change_nothing_and_are_kept),
        cmocka_unit_test(attention_is_the_same_however_it_is_split),
        cmocka_unit_test(ragged_weights_are_not_padded),
        cmocka_unit_test(a_tier_opens_as_itself_or_not_at_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
