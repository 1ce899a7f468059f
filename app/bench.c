/* `bench`: tokens a second for prompts and for decoding, counted as llama-bench counts them. */
#include <math.h>

#include "arm.h"
#include "bench_support.h"
#include "ceiling.h"
#include "commands.h"
#include "progress.h"
#include "timeline.h"

enum { WARMUP_STEPS = 4 };

/* Either `prompt` tokens of one sequence, or `steps` tokens of each of several, after `depth` tokens. */
typedef struct {
    int prompt, steps, depth, sequences;
} test;

typedef struct {
    arm model;
    ceiling limit;
    json_t *results;        /* NULL for a table */
    kq_sequence *prefilled; /* holds the depth, for each run to copy; NULL if no test has one */
    kq_token *ids;          /* [context] */
    kq_feed *feeds;
    unsigned random_state;
} bench;

/* Random tokens keep a mixture of experts from settling on the same few. */
static kq_token *draw_tokens(bench *state, int count) {
    for (int i = 0; i < count; i++) state->ids[i] = rand_r(&state->random_state) % state->model.info->vocabulary;
    return state->ids;
}

static void step_one(bench *state, kq_sequence *sequence, int count) {
    kq_token pick;
    check(kq_model_step(state->model.model, &(kq_feed){sequence, draw_tokens(state, count), count, 1, NULL, &pick}, 1));
}

/* A device may queue a copy. So the last token of the depth is fed after it, and its result waited for. */
static void reach_depth(bench *state, test run) {
    if (run.depth > 1 && kq_sequence_length(state->prefilled) != run.depth - 1) {
        kq_sequence_clear(state->prefilled);
        step_one(state, state->prefilled, run.depth - 1);
    }
    for (int i = 0; i < run.sequences; i++) {
        kq_sequence *sequence = kq_model_sequence(state->model.model, i);
        kq_sequence_clear(sequence);
        if (run.depth > 1) check(kq_sequence_copy(sequence, state->prefilled));
        if (run.depth) step_one(state, sequence, 1);
    }
}

static double tokens_per_second(bench *state, test run) {
    reach_depth(state, run);
    kq_model *model = state->model.model;
    kq_token *picks = state->ids + run.sequences;
    for (int i = 0; i < run.sequences; i++)
        state->feeds[i] = (kq_feed){kq_model_sequence(model, i), &state->ids[i], 1, 1, NULL, &picks[i]};

    const double start = seconds_now();
    if (run.prompt) step_one(state, state->model.sequence, run.prompt);
    for (int step = 0; step < run.steps; step++) {
        draw_tokens(state, run.sequences);
        check(kq_model_step(model, state->feeds, run.sequences));
    }
    return (run.prompt + (double)run.steps * run.sequences) / (seconds_now() - start);
}

typedef struct {
    char text[64];
} label;

static label name_of(test run) {
    label name;
    int used = snprintf(name.text, sizeof name, "%s%d", run.prompt ? "pp" : "tg", run.prompt + run.steps);
    if (run.sequences > 1) used += snprintf(name.text + used, sizeof name - (size_t)used, " x %d", run.sequences);
    if (run.depth) snprintf(name.text + used, sizeof name - (size_t)used, " @ d%d", run.depth);
    return name;
}

static void print_row(const bench *state, test run, double mean, double deviation, double median) {
    const kq_model_info *info = state->model.info;
    printf("| %-22s | %10.2f ± %-8.2f | %10.2f |", name_of(run).text, mean, deviation, median);

    /* A step reads the weights once, and for each sequence reads the cache and rewrites the state. */
    const double cached = (run.depth + (run.prompt + run.steps) / 2.0) / info->context;
    const double memory = ((double)info->cache_bytes * cached + 2.0 * (double)info->state_bytes) / info->sequences;
    const double step_tokens = MIN(run.prompt ? run.prompt : run.sequences, info->batch);
    const double step_bytes = (double)info->token_bytes + memory * MIN(run.sequences, info->batch);
    print_share(state->limit, median / step_tokens * step_bytes, median * (double)info->token_ops);
}

static json_t *result_json(const bench *state, test run, double mean, double deviation, double median,
                           json_t *samples) {
    const kq_model_info *info = state->model.info;
    const kq_device_info device = kq_device_describe(state->model.device);
    return json_pack("{so ss ss si si si si si si sf sf sf sO sI sI}", "model_filename", json_text(state->model.path),
                     "architecture", info->architecture, "device", device.name, "n_threads", device.threads, "n_batch",
                     info->batch, "n_prompt", run.prompt, "n_gen", run.steps, "n_depth", run.depth, "n_parallel",
                     run.sequences, "avg_ts", mean, "stddev_ts", deviation, "median_ts", median, "samples_ts", samples,
                     "total_bytes", (json_int_t)info->total_bytes, "measured_bytes", (json_int_t)info->measured_bytes);
}

static void show_timeline(bench *state, test run) {
    kq_model *model = state->model.model;
    const int count = run.prompt ? MIN(run.prompt, state->model.info->batch) : 1;
    reach_depth(state, run);
    const kq_token *ids = draw_tokens(state, count * run.sequences);
    for (int i = 0; i < run.sequences; i++) state->feeds[i] = (kq_feed){kq_model_sequence(model, i), ids + i, count, 1};
    const label name = name_of((test){run.prompt ? count : 0, !run.prompt, run.depth, run.sequences});
    timeline step = {name.text, state->limit};
    check(
        kq_model_timeline(model, state->feeds, run.sequences, state->model.flags.repetitions, &step.ops, &step.count));
    progress_clear();
    report_timeline(step, state->results);
    free(step.ops);
}

static void time_test(bench *state, test run) {
    const int count = state->model.flags.repetitions;
    if (!state->model.flags.no_warmup)
        tokens_per_second(state, (test){run.prompt, MIN(run.steps, WARMUP_STEPS), run.depth, run.sequences});
    double *speeds = allocate((size_t)count, sizeof *speeds), mean = 0, squares = 0;
    json_t *samples = json_array();
    for (int i = 0; i < count; i++) {
        progress_update((uint64_t)i + 1, (uint64_t)count + 1);
        speeds[i] = tokens_per_second(state, run);
        mean += speeds[i] / count;
        json_array_append_new(samples, json_real(speeds[i]));
    }
    progress_clear();
    for (int i = 0; i < count; i++) squares += (speeds[i] - mean) * (speeds[i] - mean);
    const double deviation = sqrt(squares / MAX(count - 1, 1)), median = median_of(speeds, count);
    if (state->results)
        json_array_append_new(state->results, result_json(state, run, mean, deviation, median, samples));
    else print_row(state, run, mean, deviation, median);
    json_decref(samples);
    free(speeds);
}

static void run_test(bench *state, test run) {
    if (!run.prompt && !run.steps) return;
    progress_begin("timing %s", name_of(run).text);
    progress_update(0, 1);
    (state->model.flags.timeline ? show_timeline : time_test)(state, run);
}

int bench_command(const options *flags) {
    if (flags->kernels + flags->timeline + !!flags->acceptances.items > 1)
        fail_usage("give only one of --kernels, --timeline and --acceptance");
    if (flags->drafts && !flags->acceptances.items) fail_usage("--drafts goes with --acceptance");
    if (flags->kernels) return bench_kernels_command(flags);
    if (flags->types || flags->shapes || flags->token_counts.items)
        fail_usage("--type, --shape and --tokens go with --kernels");
    if (flags->acceptances.items) return bench_speculation_command(flags);
    const integer_list prompts = list_or(flags->prompt_lengths, (integer_list){(int[]){512}, 1});
    const integer_list steps = list_or(flags->decode_lengths, (integer_list){(int[]){128}, 1});
    const integer_list depths = list_or(flags->depths, (integer_list){(int[]){0}, 1});
    const integer_list parallel = list_or(flags->parallel, (integer_list){(int[]){1}, 1});
    const int longest = MAX(largest(prompts), largest(steps)), context = largest(depths) + longest;
    if (!longest) fail_usage("-p and -n are both 0, so there is nothing to time");

    options settings = *flags;
    const int sequences = largest(parallel);
    settings.load.sequences = sequences + (largest(depths) > 1);
    if (!settings.load.context) settings.load.context = context;
    bench state = {.results = wants_json(flags) ? json_array() : NULL, .model = arm_open(&settings), .random_state = 1};
    arm_open_device(&state.model);
    if (!state.results || flags->timeline) state.limit = measure_ceiling(state.model.device);
    arm_load(&state.model, context, context);
    state.prefilled = kq_model_sequence(state.model.model, sequences);
    state.ids = allocate((size_t)MAX(context, 2 * sequences), sizeof *state.ids);
    state.feeds = allocate((size_t)sequences, sizeof *state.feeds);

    if (!state.results && !flags->timeline)
        printf("| %-22s | %21s | %10s | %18s |\n|---|--:|--:|--:|\n", "test", "tokens/s", "median", "share of ceiling");
    for (const int *depth = depths.items; depth < depths.items + depths.count; depth++) {
        for (int p = 0; p < prompts.count; p++) run_test(&state, (test){prompts.items[p], 0, *depth, 1});
        for (int n = 0; n < steps.count; n++)
            for (int s = 0; s < parallel.count; s++)
                run_test(&state, (test){0, steps.items[n], *depth, parallel.items[s]});
    }
    if (state.results) print_json(state.results, JSON_INDENT(2));
    free(state.feeds);
    free(state.ids);
    arm_close(&state.model);
    return EXIT_SUCCESS;
}
