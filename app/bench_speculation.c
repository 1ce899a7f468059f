/* `bench --acceptance`: decoding speed when a set share of the drafts is right. The model drafts as usual, and its
 * drafts are then replaced by its own plain answer with some tokens spoiled. So this measures what speculation costs,
 * and says nothing of how well a model drafts. */
#include <string.h>

#include "arm.h"
#include "bench_support.h"
#include "ceiling.h"
#include "commands.h"
#include "progress.h"

enum { PLAIN = -1 };

typedef struct {
    arm model;
    json_t *results; /* NULL for a table */
    int steps, depth, sequences;
    kq_token *prompt, *imposed;
    kq_token *answers; /* [sequences][steps + 1], without speculation */
    unsigned random_state;
} bench;

typedef struct {
    kq_token *answer;
    int count;
} stream;

typedef struct {
    double *speeds;
    int drafted, accepted;
} outcome;

static void submit(bench *state, int index, int percent, stream *output) {
    const int vocabulary = state->model.info->vocabulary, limit = state->steps + 1;
    unsigned prompt_state = (unsigned)index;
    for (int i = 0; i <= state->depth; i++) state->prompt[i] = rand_r(&prompt_state) % vocabulary;
    *output = (stream){state->answers + (ptrdiff_t)index * limit};
    for (int i = 0, to_spoil = (limit * (100 - percent) + 50) / 100; i < limit; i++) {
        const bool spoiled = rand_r(&state->random_state) % (limit - i) < to_spoil;
        state->imposed[i] = (output->answer[i] + spoiled) % vocabulary;
        to_spoil -= spoiled;
    }
    const kq_request request = {state->prompt,
                                state->depth + 1,
                                .limit = limit,
                                .drafts = percent == PLAIN ? KQ_NO_DRAFTS : state->model.flags.drafts,
                                .imposed_drafts = state->imposed,
                                .user = output};
    check(kq_generator_submit(state->model.generator, &request, NULL));
}

static void receive(const kq_event *event, int percent, outcome *sum) {
    if (event->end == KQ_END_FAILURE) fail("%s", kq_last_error());
    stream *output = event->user;
    const size_t size = (size_t)event->count * sizeof *event->tokens;
    if (percent == PLAIN) memcpy(output->answer + output->count, event->tokens, size);
    if (memcmp(output->answer + output->count, event->tokens, size) != 0) fail("speculation changed the answer");
    output->count += event->count;
    if (event->end) sum->drafted += event->drafted, sum->accepted += event->accepted;
}

/* The clock starts when the last prompt has been read. */
static double tokens_per_second(bench *state, int percent, outcome *sum) {
    stream *outputs = allocate((size_t)state->sequences, sizeof *outputs);
    for (int i = 0; i < state->sequences; i++) submit(state, i, percent, &outputs[i]);
    double start = 0;
    int decoded = 0;
    while (kq_generator_active(state->model.generator)) {
        const kq_event *events;
        const int count = kq_generator_step(state->model.generator, &events);
        bool read_prompt = false;
        for (int i = 0; i < count; i++) {
            read_prompt |= !((stream *)events[i].user)->count;
            receive(&events[i], percent, sum);
            decoded += events[i].count;
        }
        if (read_prompt) start = seconds_now(), decoded = 0;
    }
    free(outputs);
    return decoded / (seconds_now() - start);
}

static void report(const bench *state, int percent, const outcome *result, double plain) {
    const double median = median_of(result->speeds, state->model.flags.repetitions);
    const char *drafter = state->model.info->mtp_loaded ? "MTP" : "look-up";
    if (!state->results)
        printf("| %6d | %7d | %9d | %-7s | %17d%% | %7d | %8d | %9.2f | %9.2f | %6.3f |\n", state->steps, state->depth,
               state->sequences, drafter, percent, result->drafted, result->accepted, plain, median, median / plain);
    else
        json_array_append_new(state->results,
                              json_pack("{si si si ss si si si sf sf}", "n_gen", state->steps, "n_depth", state->depth,
                                        "n_parallel", state->sequences, "drafter", drafter, "imposed_acceptance",
                                        percent, "drafted", result->drafted, "accepted", result->accepted,
                                        "plain_median_ts", plain, "median_ts", median));
    fflush(stdout);
}

/* The arms take turns, so that a drift of the machine touches them alike. */
static void run_test(bench *state) {
    const options *flags = &state->model.flags;
    const integer_list percents = flags->acceptances;
    outcome *results = allocate((size_t)percents.count + 1, sizeof *results), *plain = results + percents.count;
    double *speeds = allocate(((size_t)percents.count + 1) * (size_t)flags->repetitions, sizeof *speeds);
    for (int i = 0; i <= percents.count; i++) results[i].speeds = speeds + (ptrdiff_t)i * flags->repetitions;
    progress_begin("timing speculation");
    for (int sample = 0; sample < flags->repetitions; sample++) {
        progress_update((uint64_t)sample, (uint64_t)flags->repetitions);
        plain->speeds[sample] = tokens_per_second(state, PLAIN, plain);
        for (int i = 0; i < percents.count; i++)
            results[i].speeds[sample] = tokens_per_second(state, percents.items[i], &results[i]);
    }
    progress_clear();
    const double plain_speed = median_of(plain->speeds, flags->repetitions);
    for (int i = 0; i < percents.count; i++) report(state, percents.items[i], &results[i], plain_speed);
    free(speeds);
    free(results);
}

int bench_speculation_command(const options *flags) {
    const integer_list steps = list_or(flags->decode_lengths, (integer_list){(int[]){128}, 1});
    const integer_list depths = list_or(flags->depths, (integer_list){(int[]){0}, 1});
    const integer_list parallel = list_or(flags->parallel, (integer_list){(int[]){1}, 1});
    if (largest(flags->prompt_lengths) || !largest(steps)) fail_usage("--acceptance times decoding: give -n, not -p");
    const int context = largest(depths) + largest(steps) + 1;

    bench state = {.results = wants_json(flags) ? json_array() : NULL, .model = arm_open(flags), .random_state = 1};
    state.model.flags.load.sequences = largest(parallel);
    arm_load_generator(&state.model, context, context);
    state.prompt = allocate((size_t)context, sizeof *state.prompt);
    state.imposed = allocate((size_t)context, sizeof *state.imposed);
    state.answers = allocate((size_t)context * (size_t)largest(parallel), sizeof *state.answers);
    if (!state.results)
        puts("| tokens |   depth | sequences | drafter | imposed acceptance | drafted | accepted | plain t/s |       "
             "t/s |  ratio |\n"
             "|--:|--:|--:|---|--:|--:|--:|--:|--:|--:|");
    for (int d = 0; d < depths.count; d++)
        for (int n = 0; n < steps.count; n++)
            for (int s = 0; s < parallel.count && steps.items[n]; s++) {
                state.depth = depths.items[d], state.steps = steps.items[n], state.sequences = parallel.items[s];
                run_test(&state);
            }
    if (state.results) print_json(state.results, JSON_INDENT(2));
    free(state.prompt);
    free(state.imposed);
    free(state.answers);
    arm_close(&state.model);
    return EXIT_SUCCESS;
}
