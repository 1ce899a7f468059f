#include "ceiling.h"

ceiling measure_ceiling(kq_device *device) {
    ceiling limit = {0};
    const kq_status status = kq_device_measure(device, &limit.bytes_per_second, &limit.ops_per_second);
    if (status == KQ_ERROR_UNSUPPORTED) return (ceiling){0};
    check(status);
    const kq_device_info info = kq_device_describe(device);
    fprintf(stderr, "%s (%s): reads %.1f GB/s, and does %.2f TOP/s of 8-bit arithmetic\n", info.name, info.description,
            limit.bytes_per_second / 1e9, limit.ops_per_second / 1e12);
    return limit;
}

void print_share(ceiling limit, double bytes_per_second, double ops_per_second) {
    if (limit.bytes_per_second <= 0 || limit.ops_per_second <= 0) {
        printf(" %18s |\n", "-");
    } else {
        const double bandwidth = bytes_per_second / limit.bytes_per_second;
        const double arithmetic = ops_per_second / limit.ops_per_second;
        printf(" %3.0f%% of %-10s |\n", 100 * MAX(bandwidth, arithmetic),
               bandwidth > arithmetic ? "bandwidth" : "arithmetic");
    }
    fflush(stdout);
}
