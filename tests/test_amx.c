/* The AMX tier's products against the reference, with its tile instructions emulated. A processor that has AMX also
 * runs the real ones, in the selftest. */
#include "backend/cpu/cpu.h"
#include "support/selftest.h"

extern const kq_tier kq_tier_emulated_amx;

static void emulated_tiles_give_the_references_bits(void **state) {
    (void)state;
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512vbmi")) skip();
    kq_device *device;
    assert_ok(kq_device_open("cpu:avx512", 0, &device));
    kq_tier_emulated_amx.prepare();
    ((kq_cpu *)device)->tier = &kq_tier_emulated_amx;
    assert_ok(kq_selftest(device, "matmul/", fail_on_failure, NULL));
    kq_device_close(device);
#else
    skip();
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(emulated_tiles_give_the_references_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
