/* keepquant-text-bench MODEL.gguf < TEXT: times making the tokenizer, tokenizing the text, and sampling. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/random.h"
#include "keepquant.h"

enum { RUNS = 15, VOCABULARY = 248320, HISTORY = 64 };

static void check(kq_status status) {
    if (status == KQ_OK) return;
    fprintf(stderr, "%s\n", kq_last_error());
    exit(1);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void report(const char *what, double *times) {
    qsort(times, RUNS, sizeof *times, compare);
    printf("%-32s %9.1f us\n", what, times[RUNS / 2]);
}

static void time_tokenizer(const kq_file *file, const char *text, size_t size) {
    double making[RUNS], tokenizing[RUNS];
    for (int run = 0; run < RUNS; run++) {
        kq_tokenizer *tokenizer;
        kq_token *tokens;
        size_t count;
        const double start = microseconds();
        check(kq_tokenizer_create(file, &tokenizer));
        const double made = microseconds();
        check(kq_tokenize(tokenizer, text, size, 0, &tokens, &count));
        tokenizing[run] = microseconds() - made;
        making[run] = made - start;
        free(tokens);
        kq_tokenizer_free(tokenizer);
    }
    report("make the tokenizer", making);
    report("tokenize the text", tokenizing);
}

static void time_sampler(const char *what, kq_sampling settings) {
    static float logits[VOCABULARY];
    kq_token history[HISTORY];
    uint64_t random = 0;
    double times[RUNS];
    kq_sampler *sampler;
    check(kq_sampler_create(&settings, VOCABULARY, &sampler));
    for (int run = 0; run < RUNS; run++) {
        for (int i = 0; i < VOCABULARY; i++) logits[i] = 10 * kq_random_signed(&random);
        for (int i = 0; i < HISTORY; i++) history[i] = (kq_token)(kq_random(&random) % VOCABULARY);
        const double start = microseconds();
        kq_sample(sampler, logits, history, HISTORY);
        times[run] = microseconds() - start;
    }
    kq_sampler_free(sampler);
    report(what, times);
}

int main(int argc, char **argv) {
    char *text = NULL;
    size_t room;
    const ssize_t size = argc == 2 ? getdelim(&text, &room, 0, stdin) : -1;
    if (size < 0) {
        fputs("usage: keepquant-text-bench MODEL.gguf < TEXT\n", stderr);
        return 2;
    }
    kq_file *file;
    check(kq_file_open(argv[1], &file));
    time_tokenizer(file, text, (size_t)size);
    kq_file_close(file);
    free(text);

    kq_sampling plain = kq_sampling_defaults(NULL), penalized = plain, unlimited = plain;
    penalized.repeat_penalty = 1.1f;
    unlimited.top_k = 0;
    time_sampler("sample with the defaults", plain);
    time_sampler("sample with a repeat penalty", penalized);
    time_sampler("sample with no top-k", unlimited);
    return 0;
}
