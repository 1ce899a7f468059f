/* A program that needs only libc, to be cross-compiled.
 *
 *   driver DEVICE           runs the selftest
 *   driver DEVICE MODEL N   writes the logits of tokens 0 to N - 1 to standard output, the last from a step of its own
 */
#include <stdio.h>
#include <stdlib.h>

#include "keepquant.h"

static void check(kq_status status) {
    if (status == KQ_OK) return;
    fprintf(stderr, "%s\n", kq_last_error());
    exit(1);
}

static void report(void *user, const char *name, const char *failure) {
    (void)user;
    printf("%s: %s\n", name, failure ? failure : "ok");
}

static void write_logits(kq_device *device, const char *path, int count) {
    kq_file *file;
    kq_model *model;
    check(kq_file_open(path, &file));
    check(kq_model_load(file, device, &(kq_model_options){.context = count, .batch = count - 1}, &model));
    const size_t floats = (size_t)count * kq_model_describe(model)->vocabulary;
    kq_token *tokens = calloc((size_t)count, sizeof *tokens);
    float *logits = calloc(floats, sizeof *logits);
    if (!tokens || !logits) exit(1);
    for (int i = 0; i < count; i++) tokens[i] = i;
    check(kq_model_step(model, &(kq_feed){kq_model_sequence(model, 0), tokens, count, count, logits}, 1));
    fwrite(logits, sizeof *logits, floats, stdout);
    free(tokens);
    free(logits);
    kq_model_free(model);
    kq_file_close(file);
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 4) return 2;
    kq_device *device;
    check(kq_device_open(argv[1], 0, &device));
    if (argc == 2) check(kq_selftest(device, NULL, report, NULL));
    else write_logits(device, argv[2], atoi(argv[3]));
    kq_device_close(device);
    return 0;
}
