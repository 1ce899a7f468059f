/* keepquant-bandwidth-bench MODEL.gguf...: the CPU's decoding as a share of its memory bandwidth.
 *
 * A shared machine's bandwidth changes within seconds. So each decoding step is paired with a loop that does nothing
 * but read as many bytes of the same weights, and the share is the median over the pairs. */
#include <stdio.h>

#include "backend/cpu/cpu.h"
#include "base/clock.h"
#include "base/median.h"
#include "base/random.h"
#include "engine/engine.h"

enum { STEPS = 128, MEBIBYTE = 1 << 20 };

static kq_status time_pairs(kq_model *model, const char *path) {
    const kq_model_info *info = kq_model_describe(model);
    const size_t read_bytes = info->token_bytes / MEBIBYTE * MEBIBYTE;
    const double step_bytes = (double)info->token_bytes + 2.0 * (double)info->state_bytes;
    double rates[STEPS], bandwidths[STEPS], shares[STEPS];
    uint64_t random = 0;
    for (int step = 0; step < STEPS; step++) {
        kq_token token = (kq_token)(kq_random(&random) % (uint64_t)info->vocabulary);
        const double start = kq_seconds_now();
        kq_cpu_read_all(kq_cpu_of(model->device), model->memory, read_bytes);
        const double middle = kq_seconds_now();
        KQ_TRY(kq_model_step(model, &(kq_feed){kq_model_sequence(model, 0), &token, 1, 1}, 1));
        rates[step] = 1 / (kq_seconds_now() - middle);
        bandwidths[step] = (double)read_bytes / (middle - start);
        shares[step] = 100 * rates[step] * step_bytes / bandwidths[step];
    }
    const double share = kq_median(shares, STEPS);
    printf("| %s | %.1f | %.1f | %.0f%% | %.0f%% |\n", path, kq_median(rates, STEPS),
           kq_median(bandwidths, STEPS) / 1e9, share, share * (double)info->token_bytes / step_bytes);
    return KQ_OK;
}

static kq_status time_model(kq_device *cpu, const char *path) {
    kq_file *file;
    kq_model *model;
    KQ_TRY(kq_file_open(path, &file));
    kq_status status = kq_model_load(file, cpu, &(kq_model_options){.context = STEPS}, &model);
    if (status == KQ_OK) status = time_pairs(model, path);
    kq_model_free(model);
    kq_file_close(file);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("usage: keepquant-bandwidth-bench MODEL.gguf...\n", stderr);
        return 2;
    }
    kq_device *cpu = NULL;
    kq_status status = kq_device_open("cpu", 0, &cpu);
    puts("| Model | Tokens/s | Plain reads, GB/s | Share | Counting weights alone |\n|---|--:|--:|--:|--:|");
    for (int i = 1; i < argc && status == KQ_OK; i++) status = time_model(cpu, argv[i]);
    if (status) fprintf(stderr, "%s\n", kq_last_error());
    kq_device_close(cpu);
    return status != KQ_OK;
}
