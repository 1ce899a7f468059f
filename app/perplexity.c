/* `perplexity`, cut up as llama-perplexity does so that the figures compare: separate chunks of one context, each
 * begun with the start token if the model has one, and scored over its second half. */
#include <math.h>

#include "arm.h"
#include "commands.h"
#include "distribution.h"
#include "progress.h"

enum { DEFAULT_CHUNK = 512, SHORTEST_CHUNK = 3, ROWS_AT_ONCE = 128 };

typedef struct {
    int count;
    double sum, squares;
} statistic;

typedef struct {
    statistic loss, other_loss, divergence;
    double max_divergence;
    int same_tops;
} scores;

static void add_sample(statistic *samples, double value) {
    samples->count++;
    samples->sum += value;
    samples->squares += value * value;
}

static double mean_of(statistic samples) { return samples.sum / samples.count; }

static double standard_error(statistic samples) {
    const double variance = samples.squares / samples.count - mean_of(samples) * mean_of(samples);
    return variance > 0 ? sqrt(variance / (samples.count - 1)) : 0;
}

static double perplexity_of(statistic loss) { return exp(mean_of(loss)); }

/* `other_logits` may be NULL. */
static void score_token(scores *total, const float *logits, const float *other_logits, int vocabulary, kq_token next) {
    const distribution ours = distribution_of(logits, vocabulary);
    add_sample(&total->loss, -log_probability(&ours, next));
    if (!other_logits) return;
    const distribution other = distribution_of(other_logits, vocabulary);
    const double apart = divergence(&other, &ours);
    add_sample(&total->other_loss, -log_probability(&other, next));
    add_sample(&total->divergence, apart);
    total->max_divergence = MAX(total->max_divergence, apart);
    total->same_tops += ours.top == other.top;
}

static void score_chunk(arm *arms, int arm_count, const kq_token *ids, int length, float *const *logits,
                        scores *total) {
    const int vocabulary = arms->info->vocabulary;
    for (int a = 0; a < arm_count; a++) {
        kq_sequence_clear(arms[a].sequence);
        arm_feed(&arms[a], ids, length / 2, 0, NULL, NULL);
    }
    for (int first = length / 2; first < length - 1; first += ROWS_AT_ONCE) {
        const int count = MIN(ROWS_AT_ONCE, length - 1 - first);
        for (int a = 0; a < arm_count; a++) arm_feed(&arms[a], ids + first, count, count, logits[a], NULL);
        for (int i = 0; i < count; i++) {
            const size_t row = (size_t)i * (size_t)vocabulary;
            score_token(total, logits[0] + row, logits[1] ? logits[1] + row : NULL, vocabulary, ids[first + i + 1]);
        }
    }
}

static void print_scores(const scores *total, int chunks, int length, bool as_json) {
    const double perplexity = perplexity_of(total->loss), error = perplexity * standard_error(total->loss);
    if (!isfinite(error)) fail("the perplexity overflows: the mean loss is %g nats", mean_of(total->loss));
    json_t *result = json_pack("{sf sf si si si}", "perplexity", perplexity, "perplexity_error", error, "tokens",
                               total->loss.count, "chunks", chunks, "chunk_length", length);
    if (!as_json)
        printf("perplexity %.4f +/- %.4f, over %d tokens in %d chunks of %d\n", perplexity, error, total->loss.count,
               chunks, length);
    if (total->divergence.count) {
        const double other = perplexity_of(total->other_loss), same = (double)total->same_tops / total->loss.count;
        const double mean = mean_of(total->divergence), mean_error = standard_error(total->divergence);
        json_object_update_new(result, json_pack("{sf sf sf sf sf}", "other_perplexity", other, "kl_divergence", mean,
                                                 "kl_divergence_error", mean_error, "max_kl_divergence",
                                                 total->max_divergence, "same_top_token", same));
        if (!as_json)
            printf(
                "the other arm's perplexity %.4f\nKL divergence %.6f +/- %.6f, at most %.6f\nsame top token %.2f%%\n",
                other, mean, mean_error, total->max_divergence, 100 * same);
    }
    if (as_json) print_json(result, JSON_INDENT(2));
    else json_decref(result);
}

int perplexity_command(const options *flags) {
    options settings = *flags;
    settings.plain_text = true;
    const int length = settings.load.context = flags->load.context ? flags->load.context : DEFAULT_CHUNK;
    if (length < SHORTEST_CHUNK) fail_usage("perplexity needs a context of at least %d", SHORTEST_CHUNK);
    arm arms[2] = {arm_open(&settings)};
    arms[1] = arm_open_other(&arms[0]);
    const int arm_count = arms[1].file ? 2 : 1;

    const tokens input = arm_read_tokens(&arms[0]);
    const int chunks = flags->chunks ? MIN(flags->chunks, input.count / length) : input.count / length;
    if (!chunks) fail("the text has %d tokens, fewer than one chunk of %d; -c sets a shorter one", input.count, length);
    float *logits[2] = {0};
    for (int a = 0; a < arm_count; a++) {
        arm_load(&arms[a], length, length);
        arm_check_vocabulary(&arms[0], arms[a].info->vocabulary);
        logits[a] = allocate(ROWS_AT_ONCE * sizeof(float), (size_t)arms[a].info->vocabulary);
    }
    arm_check_tokens(&arms[0], input);

    scores total = {0};
    const kq_token start = kq_token_start(arms[0].tokenizer);
    progress_begin("scoring %d chunks", chunks);
    for (int chunk = 0; chunk < chunks; chunk++) {
        progress_update((uint64_t)chunk, (uint64_t)chunks);
        kq_token *ids = input.ids + (size_t)chunk * (size_t)length;
        if (start >= 0) ids[0] = start;
        score_chunk(arms, arm_count, ids, length, logits, &total);
    }
    progress_clear();
    print_scores(&total, chunks, length, flags->json);

    for (int a = 0; a < arm_count; a++) {
        free(logits[a]);
        arm_close(&arms[a]);
    }
    free(input.ids);
    return EXIT_SUCCESS;
}
