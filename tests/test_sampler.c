/* The sampler against the probabilities that its settings define. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/compiler.h"
#include "base/random.h"
#include "gguf/writer.h"
#include "support/test.h"
#include "text/candidates.h"
#include "text/sampler.h"

enum { FEW = 5, DRAWS = 20000, MANY = 5003 };

static const double few_probabilities[FEW] = {0.15, 0.4, 0.05, 0.3, 0.1};

static kq_token sample_once(kq_sampling settings, const float *logits, int vocabulary, const kq_token *history,
                            size_t length) {
    kq_sampler *sampler;
    assert_ok(kq_sampler_create(&settings, vocabulary, &sampler));
    const kq_token token = kq_sample(sampler, logits, history, length);
    assert_int_equal(kq_sample(sampler, logits, history, length), token);
    kq_sampler_free(sampler);
    return token;
}

/* Counts the picks at successive positions. Without penalties the history's tokens are not read. */
static void tally(kq_sampling settings, const float *logits, int vocabulary, int draws, int *counts) {
    kq_sampler *sampler;
    assert_ok(kq_sampler_create(&settings, vocabulary, &sampler));
    for (int position = 0; position < draws; position++) counts[kq_sample(sampler, logits, NULL, position)]++;
    kq_sampler_free(sampler);
}

/* `kept` has an x for each token that the settings should leave. */
static void check_frequencies(kq_sampling settings, const char *kept) {
    float logits[FEW];
    double weights[FEW], total = 0;
    int counts[FEW] = {0};
    for (int i = 0; i < FEW; i++) {
        logits[i] = (float)log(few_probabilities[i]) + 7;
        total += weights[i] = kept[i] == 'x' ? pow(few_probabilities[i], 1 / settings.temperature) : 0;
    }
    tally(settings, logits, FEW, DRAWS, counts);
    for (int i = 0; i < FEW; i++) {
        const double share = weights[i] / total, deviation = sqrt(DRAWS * share * (1 - share));
        assert_true(fabs(counts[i] - DRAWS * share) <= 4 * deviation);
    }
}

static void frequencies_follow_the_settings(void **state) {
    (void)state;
    check_frequencies((kq_sampling){.temperature = 1, .top_p = 1}, "xxxxx");
    check_frequencies((kq_sampling){.temperature = 0.5f, .top_p = 1, .seed = 1}, "xxxxx");
    check_frequencies((kq_sampling){.temperature = 1, .top_k = 3, .top_p = 1}, "xx.x.");
    check_frequencies((kq_sampling){.temperature = 3, .top_p = 0.69f}, ".x.x.");
    check_frequencies((kq_sampling){.temperature = 3, .top_p = 0.71f}, "xx.x.");
    check_frequencies((kq_sampling){.temperature = 1, .top_k = 3, .top_p = 0.8f}, ".x.x.");
    check_frequencies((kq_sampling){.temperature = 2, .top_p = 1, .min_p = 0.2f}, "xx.xx");
    check_frequencies((kq_sampling){.temperature = 1, .top_p = 0}, ".x...");
}

static void top_k_keeps_the_best_in_any_order_of_logits(void **state) {
    (void)state;
    enum { TOP = 7 };
    for (int order = 0; order < 4; order++) {
        float logits[MANY];
        int counts[MANY] = {0};
        uint64_t random = 1;
        for (int i = 0; i < MANY; i++) {
            const float ties = roundf(3 * kq_random_signed(&random));
            logits[i] = (const float[]){(float)i, (float)-i, ties, kq_random_signed(&random)}[order];
        }
        tally((kq_sampling){.temperature = 1e6f, .top_k = TOP, .top_p = 1}, logits, MANY, 200, counts);
        for (int i = 0; i < MANY; i++) {
            int better = 0;
            for (int j = 0; j < MANY && better < TOP; j++)
                better += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
            assert_int_equal(counts[i] > 0, better < TOP);
        }
    }
}

enum { SHAPES = 6 };

/* Spread evenly, tied, all equal, crowded under one favourite, partly masked, and of every magnitude. */
static void draw_logits(int shape, float *logits) {
    uint64_t random = 3;
    for (int i = 0; i < MANY; i++) {
        const float x = kq_random_signed(&random), masked = i % 3 ? -1e30f : -INFINITY;
        logits[i] = (const float[SHAPES]){
            6 * x, roundf(3 * x), 1, i == 77 ? 9 : x / 1e4f, i % 2 ? masked : x, -ldexpf(1, (int)(120 * x))}[shape];
    }
}

static int better_first(const void *a, const void *b, void *logits) {
    const int i = *(const int *)a, j = *(const int *)b;
    const float *x = logits;
    return x[i] == x[j] ? i - j : x[i] > x[j] ? -1 : 1;
}

static void sort_tokens(float *logits, int *order) {
    for (int i = 0; i < MANY; i++) order[i] = i;
    qsort_r(order, MANY, sizeof *order, better_first, logits);
}

/* Each goal lies halfway through a token's weight, where no rounding can move the cut. */
static void a_cut_keeps_what_a_sort_would(void **state) {
    (void)state;
    static const int counts[] = {1, 2, 40, 700, 1600};
    kq_candidates list, spare, peaks;
    assert_true(kq_candidates_allocate(&list, MANY) && kq_candidates_allocate(&spare, MANY) &&
                kq_candidates_allocate(&peaks, KQ_COLUMNS));
    for (int trial = 0; trial < 2 * SHAPES; trial++) {
        float logits[MANY];
        int order[MANY];
        draw_logits(trial / 2, logits);
        sort_tokens(logits, order);
        for (const int *count = counts; count < counts + KQ_COUNT(counts); count++) {
            const float best = kq_fill(&list, logits, MANY, &peaks);
            double sums[KQ_DIVIDE_UP(MANY, KQ_CANDIDATE_BLOCK)], goal = 0;
            kq_weigh(&list, best, (float)(trial % 2), -FLT_MAX, sums);
            for (int i = 0; i < *count; i++) goal += list.weights[order[i]] / (i + 1 < *count ? 1.0 : 2.0);
            const float floor = kq_cut(&list, best, -FLT_MAX, goal, &spare);
            for (int i = 0; i < MANY; i++) assert_int_equal(list.logits[order[i]] >= floor, i < *count);
        }
    }
    kq_candidates_free(&list), kq_candidates_free(&spare), kq_candidates_free(&peaks);
}

/* Half of the first draws land outside top-p. The better and the worse half of those inside must get their shares. */
static void top_p_keeps_the_odds_among_many(void **state) {
    (void)state;
    enum { TRIES = 3000 };
    for (int trial = 0; trial < 8; trial++) {
        const kq_sampling settings = {.temperature = 2, .top_k = trial % 2 * 3001, .top_p = 0.6f};
        float logits[MANY];
        int order[MANY], counts[MANY] = {0}, kept = 0, inside = 0, better = 0;
        draw_logits(trial / 2, logits);
        sort_tokens(logits, order);
        double total = 0, halves[2] = {0};
        for (int i = 0; i < (settings.top_k ? settings.top_k : MANY); i++) total += exp((double)logits[order[i]]);
        for (double sum = 0; sum < 0.6 * total; kept++) sum += exp((double)logits[order[kept]]);
        tally(settings, logits, MANY, TRIES, counts);
        for (int i = 0; i < kept; i++) {
            halves[2 * i / kept] += exp(logits[order[i]] / 2.0);
            inside += counts[order[i]], better += 2 * i < kept ? counts[order[i]] : 0;
        }
        const double share = halves[0] / (halves[0] + halves[1]);
        assert_int_equal(inside, TRIES);
        assert_true(fabs(better - TRIES * share) <= 4 * sqrt(TRIES * share * (1 - share)));
    }
}

static void a_pick_depends_on_seed_and_position_alone(void **state) {
    (void)state;
    /* Pinned, so that a machine or a change that alters what a seed means is noticed. */
    static const kq_token pinned[] = {1667, 4722, 2213, 4896, 1376, 4852};
    float logits[MANY];
    uint64_t random = 2;
    for (int i = 0; i < MANY; i++) logits[i] = 4 * kq_random_signed(&random);
    const kq_sampling settings = {.temperature = 0.9f, .top_p = 0.9f, .seed = 42};
    kq_sampling reseeded = settings;
    reseeded.seed++;
    for (size_t position = KQ_COUNT(pinned); position--;) {
        assert_int_equal(sample_once(settings, logits, MANY, NULL, position), pinned[position]);
        assert_int_not_equal(sample_once(reseeded, logits, MANY, NULL, position), pinned[position]);
    }
}

static void penalties_see_their_window(void **state) {
    (void)state;
    static const float logits[] = {4, 3.5f, 2.5f}, negative[] = {-1, -1.2f, -1.5f};
    static const kq_token history[] = {1, 99, -1, 0, 0};
    static const struct {
        kq_sampling settings;
        const float *logits;
        kq_token expected;
    } cases[] = {
        {{.repeat_penalty = 2, .penalty_window = 0}, logits, 0},
        {{.repeat_penalty = 2, .penalty_window = 4}, logits, 1},
        {{.repeat_penalty = 2, .penalty_window = 64}, logits, 2},
        {{.repeat_penalty = 2, .penalty_window = -1}, negative, 2},
        {{.presence_penalty = 0.4f, .penalty_window = 4}, logits, 0},
        {{.presence_penalty = 0.6f, .penalty_window = 4}, logits, 1},
        {{.frequency_penalty = 0.4f, .penalty_window = 4}, logits, 1},
        {{.frequency_penalty = 0.4f, .penalty_window = 1}, logits, 0},
    };
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        assert_int_equal(sample_once(cases[i].settings, cases[i].logits, 3, history, KQ_COUNT(history)),
                         cases[i].expected);
        assert_int_equal(kq_sampling_is_greedy(&cases[i].settings), i == 0);
    }
}

static void masked_and_extreme_logits_are_safe(void **state) {
    (void)state;
    const kq_sampling warm = {.temperature = 100, .top_p = 1}, cold = {.temperature = 1e-45f, .top_p = 1};
    assert_int_equal(sample_once(warm, (const float[]){-INFINITY, NAN, -3e38f}, 3, NULL, 0), 2);
    assert_int_equal(sample_once(warm, (const float[]){3e38f, INFINITY, 0}, 3, NULL, 0), 1);
    assert_int_equal(sample_once(warm, (const float[]){-INFINITY, NAN}, 2, NULL, 0), -1);
    assert_int_equal(sample_once(cold, (const float[]){1, 2, 1.99f}, 3, NULL, 0), 1);
    assert_int_equal(sample_once((kq_sampling){0}, (const float[]){-1, -0.0f, 0}, 3, NULL, 0), 1);
}

static void bad_settings_are_refused_by_name(void **state) {
    (void)state;
    kq_sampler *sampler;
    assert_fails(kq_sampler_create(&(kq_sampling){.temperature = NAN}, 9, &sampler), KQ_ERROR_ARGUMENT, "temperature");
    assert_fails(kq_sampler_create(&(kq_sampling){.top_k = -2}, 9, &sampler), KQ_ERROR_ARGUMENT, "top-k");
    assert_fails(kq_sampler_create(&(kq_sampling){.top_p = 95}, 9, &sampler), KQ_ERROR_ARGUMENT, "top-p");
    assert_fails(kq_sampler_create(&(kq_sampling){0}, 0, &sampler), KQ_ERROR_ARGUMENT, "tokens");
}

static void a_file_sets_the_defaults_that_are_usable(void **state) {
    (void)state;
    const char *path = BUILD_FOLDER "/test_sampler.gguf";
    kq_gguf_writer *writer;
    kq_file *file;
    assert_ok(kq_gguf_writer_create(&writer));
    kq_gguf_put_f32(writer, "general.sampling.temp", 0.5f);
    kq_gguf_put_u32(writer, "general.sampling.top_k", 20);
    kq_gguf_put_f32(writer, "general.sampling.top_p", 7);
    assert_ok(kq_gguf_begin(writer, path));
    assert_ok(kq_gguf_finish(writer, false));
    kq_gguf_writer_free(writer);
    assert_ok(kq_file_open(path, &file));
    const kq_sampling own = kq_sampling_defaults(file), plain = kq_sampling_defaults(NULL);
    assert_true(own.temperature == 0.5f && own.top_k == 20 && own.top_p == 0.95f);
    assert_true(plain.temperature == 0.8f && plain.top_k == 40 && !kq_sampling_is_greedy(&plain));
    kq_file_close(file);
    unlink(path);
}

static kq_shortlist shortlist_of(const float *logits) {
    kq_shortlist list;
    for (int token = 0, count = 0; token < MANY; token++) {
        int better = 0;
        for (int other = 0; other < MANY; other++)
            better += logits[other] > logits[token] || (logits[other] == logits[token] && other < token);
        if (better < KQ_SHORTLIST) list.tokens[count] = token, list.logits[count++] = logits[token];
    }
    return list;
}

static void a_shortlist_gives_the_rows_token_or_none(void **state) {
    (void)state;
    enum { ROWS = 6, SETTINGS = 400, HISTORY = 300 };
    uint64_t random = 1;
    int told = 0;
    for (int row = 0; row < ROWS; row++) {
        float logits[MANY];
        const int levels = row % 2 ? 60 : 1 << 20; /* few make ties */
        for (int i = 0; i < MANY; i++)
            logits[i] = 20 * (float)(kq_random(&random) % levels) / (float)levels - 4.0f * (float)row;
        const kq_shortlist list = shortlist_of(logits);
        kq_token history[HISTORY];
        for (int i = 0; i < HISTORY; i++) history[i] = i % 4 ? list.tokens[kq_random(&random) % KQ_SHORTLIST] : i;
        for (int i = 0; i < SETTINGS; i++) {
            const kq_sampling settings = {.temperature = (float)(i % 3),
                                          .top_k = (int)(kq_random(&random) % 140),
                                          .top_p = i % 2 ? 1 : 0.7f,
                                          .min_p = i % 5 ? 0 : 0.9f,
                                          .repeat_penalty = i % 7   ? 1
                                                            : i % 2 ? 0.5f
                                                                    : 1.3f,
                                          .presence_penalty = i % 11 ? 1.5f : -2,
                                          .penalty_window = i % 4 * 25 - (i % 8 == 0),
                                          .seed = kq_random(&random)};
            kq_sampler *sampler;
            assert_ok(kq_sampler_create(&settings, MANY, &sampler));
            const kq_token token = kq_sample_shortlist(sampler, &list, history, HISTORY);
            if (token >= 0) assert_int_equal(token, kq_sample(sampler, logits, history, HISTORY));
            told += token >= 0;
            kq_sampler_free(sampler);
        }
    }
    assert_in_range(told, ROWS * SETTINGS / 3, ROWS * SETTINGS * 9 / 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frequencies_follow_the_settings),
        cmocka_unit_test(top_k_keeps_the_best_in_any_order_of_logits),
        cmocka_unit_test(a_cut_keeps_what_a_sort_would),
        cmocka_unit_test(top_p_keeps_the_odds_among_many),
        cmocka_unit_test(a_pick_depends_on_seed_and_position_alone),
        cmocka_unit_test(penalties_see_their_window),
        cmocka_unit_test(a_shortlist_gives_the_rows_token_or_none),
        cmocka_unit_test(masked_and_extreme_logits_are_safe),
        cmocka_unit_test(bad_settings_are_refused_by_name),
        cmocka_unit_test(a_file_sets_the_defaults_that_are_usable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
