/* keepquant-text-bench MODEL.gguf < TEXT: times making the tokenizer, tokenizing the text, and sampling. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/median.h"
#include "base/random.h"
#include "keepquant.h"

enum { RUNS = 15, SAMPLES = 300, VOCABULARY = 248320, HISTORY = 64, FAVOURITES = 200 };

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

static void report(const char *what, double *times) { printf("%-32s %9.1f us\n", what, kq_median(times, RUNS)); }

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

/* A bell curve, and in `peaked` logits a few favourites far above it, as a trained model gives. */
static void draw_logits(float *logits, bool peaked, uint64_t *random) {
    for (int i = 0; i < VOCABULARY; i++)
        logits[i] = 2.5f * (kq_random_signed(random) + kq_random_signed(random) + kq_random_signed(random));
    for (int i = 0; peaked && i < FAVOURITES; i++) logits[kq_random(random) % VOCABULARY] = 18 - 2 * logf((float)i + 1);
}

/* The mean, since a few draws take longer than most. */
static void time_sampler(const char *what, kq_sampling settings) {
    static float logits[VOCABULARY];
    kq_token history[HISTORY + 2 * SAMPLES];
    uint64_t random = 0;
    double totals[2] = {0};
    kq_sampler *sampler;
    check(kq_sampler_create(&settings, VOCABULARY, &sampler));
    for (int run = 0; run < 2 * SAMPLES; run++) {
        draw_logits(logits, run % 2, &random);
        for (int i = 0; i < HISTORY + run; i++) history[i] = (kq_token)(kq_random(&random) % VOCABULARY);
        const double start = microseconds();
        kq_sample(sampler, logits, history, (size_t)HISTORY + run);
        totals[run % 2] += microseconds() - start;
    }
    kq_sampler_free(sampler);
    printf("%-32s %9.1f us peaked, %6.1f us flat\n", what, totals[1] / SAMPLES, totals[0] / SAMPLES);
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

    kq_sampling settings = kq_sampling_defaults(NULL);
    time_sampler("sample with the defaults", settings);
    settings.repeat_penalty = 1.1f;
    time_sampler("with a repeat penalty", settings);
    settings = kq_sampling_defaults(NULL), settings.top_k = 0;
    time_sampler("with no top-k", settings);
    time_sampler("temperature alone", (kq_sampling){1, .top_p = 1});
    time_sampler("top-p 0.95 alone", (kq_sampling){1, .top_p = 0.95f});
    time_sampler("top-p 0.5 alone", (kq_sampling){1, .top_p = 0.5f});
    time_sampler("top-k 1,000 and top-p 0.95", (kq_sampling){1, 1000, 0.95f});
    time_sampler("top-k 50,000 and top-p 0.95", (kq_sampling){1, 50000, 0.95f});
    return 0;
}
