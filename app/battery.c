/* `battery`: sixteen greedy continuations of an oracle, and how this arm fares when it is fed the same tokens. */
#include <string.h>

#include "commands.h"
#include "distribution.h"
#include "progress.h"
#include "record.h"

static const char *const prompts[BATTERY_PROMPTS] = {
    "The river froze early that year, and the ferryman",
    "A lighthouse keeper's three most important duties are",
    "To sharpen a kitchen knife on a whetstone, first",
    "Question: Why does bread go stale faster in the refrigerator?\nAnswer:",
    "The planets in order from the Sun are Mercury, Venus,",
    "A train leaves at 09:40 and the trip takes 2 hours and 35 minutes, so it arrives at",
    "2, 3, 5, 7, 11, 13, 17,",
    "def median(values):\n    \"\"\"Return the middle value of a list.\"\"\"\n",
    "/* Reverses a string in place. */\nvoid reverse(char *text) {\n",
    "SELECT customer_id, SUM(amount) FROM orders",
    "{\"city\": \"Lisbon\", \"country\": \"Portugal\", \"population\":",
    "Dear Ms Okafor,\n\nThank you for your letter about the delayed shipment.",
    "Le marché ouvre à sept heures, et les premiers clients",
    "Der Zug nach München hatte Verspätung, weil",
    "春天到了，公园里的",
    "Yes",
};

typedef struct {
    int equal, identical; /* prompts with the oracle's tokens; with its logits too, bit for bit */
    double max_gap, divergence_sum;
    json_t *rows;
} verdict;

static record tokenize_prompts(arm *model) {
    record asked = {0};
    for (int i = 0; i < BATTERY_PROMPTS; i++)
        asked.answers[i].prompt = arm_tokenize(model, prompts[i], strlen(prompts[i]));
    return asked;
}

static void load_for(arm *model, const record *asked) {
    int longest = 0;
    for (int i = 0; i < BATTERY_PROMPTS; i++) longest = MAX(longest, asked->answers[i].prompt.count);
    arm_load(model, longest + BATTERY_STEPS, longest + BATTERY_STEPS);
}

/* Decodes token by token, going on from each of `forced` in place of its own pick. The two may be the same array. */
static void continue_prompt(arm *model, answer *out, const kq_token *forced) {
    const size_t vocabulary = (size_t)model->info->vocabulary;
    out->logits = allocate(BATTERY_STEPS * vocabulary, sizeof *out->logits);
    kq_sequence_clear(model->sequence);
    arm_feed(model, out->prompt.ids, out->prompt.count, 1, out->logits, out->picks);
    for (int step = 1; step < BATTERY_STEPS; step++)
        arm_feed(model, &forced[step - 1], 1, 1, out->logits + step * vocabulary, &out->picks[step]);
}

static record answer_prompts(arm *model) {
    record answered = tokenize_prompts(model);
    load_for(model, &answered);
    answered.vocabulary = model->info->vocabulary;
    progress_begin("continuing the prompts");
    for (size_t i = 0; i < BATTERY_PROMPTS; i++) {
        progress_update(i, BATTERY_PROMPTS);
        continue_prompt(model, &answered.answers[i], answered.answers[i].picks);
    }
    progress_clear();
    return answered;
}

/* While every pick so far is the oracle's, being fed its tokens is the same as decoding freely. */
static void judge_prompt(arm *model, const answer *oracle, verdict *total) {
    const int vocabulary = model->info->vocabulary;
    answer ours = {oracle->prompt};
    progress_update(json_array_size(total->rows), BATTERY_PROMPTS);
    continue_prompt(model, &ours, oracle->picks);
    progress_clear();
    int equal_steps = 0;
    double gap = 0;
    for (int step = 0; step < BATTERY_STEPS; step++) {
        const size_t row = (size_t)step * (size_t)vocabulary;
        const distribution theirs = distribution_of(oracle->logits + row, vocabulary);
        const distribution mine = distribution_of(ours.logits + row, vocabulary);
        equal_steps += equal_steps == step && ours.picks[step] == oracle->picks[step];
        gap = MAX(gap, log_probability(&theirs, theirs.top) - log_probability(&theirs, ours.picks[step]));
        total->divergence_sum += divergence(&theirs, &mine);
    }
    total->equal += equal_steps == BATTERY_STEPS;
    total->identical += !memcmp(ours.logits, oracle->logits, (size_t)vocabulary * BATTERY_STEPS * sizeof(float));
    total->max_gap = MAX(total->max_gap, gap);
    json_array_append_new(total->rows, json_pack("{si sf}", "equal_tokens", equal_steps, "gap", gap));
    if (!model->flags.json)
        printf("prompt %2zu: the first %2d tokens are equal, gap %.4f\n", json_array_size(total->rows), equal_steps,
               gap);
    free(ours.logits);
}

static bool promises_same_bits(const arm *loaded) {
    const char *op = loaded->info->inexact_op;
    if (op)
        fprintf(stderr, "the %s op is inexact on %s, so the logits need not be identical\n", op,
                kq_device_describe(loaded->device).name);
    return !op;
}

static bool judge(arm *model, const record *oracle, bool oracle_is_exact) {
    load_for(model, oracle);
    const bool must_be_identical = oracle_is_exact && promises_same_bits(model);
    arm_check_vocabulary(model, oracle->vocabulary);
    verdict total = {.rows = json_array()};
    progress_begin("comparing");
    for (int i = 0; i < BATTERY_PROMPTS; i++) judge_prompt(model, &oracle->answers[i], &total);

    const bool passed =
        total.max_gap <= model->flags.max_gap && (!must_be_identical || total.identical == BATTERY_PROMPTS);
    const double mean_divergence = total.divergence_sum / (BATTERY_PROMPTS * BATTERY_STEPS);
    if (model->flags.json)
        print_json(json_pack("{sb sb si si sf sf sO}", "passed", passed, "must_be_identical", must_be_identical,
                             "strictly_equal", total.equal, "identical_logits", total.identical, "max_gap",
                             total.max_gap, "kl_divergence", mean_divergence, "prompts", total.rows),
                   JSON_INDENT(2));
    else
        printf("%s: %d of %d strictly equal, %d with identical logits; largest gap %.4f nat; mean KL divergence %.6f\n",
               passed ? "passed" : "FAILED", total.equal, BATTERY_PROMPTS, total.identical, total.max_gap,
               mean_divergence);
    json_decref(total.rows);
    return passed;
}

static void print_prompts(const record *asked) {
    json_t *list = json_array();
    for (const answer *each = asked->answers; each < asked->answers + BATTERY_PROMPTS; each++)
        json_array_append_new(list, json_tokens(each->prompt.ids, (size_t)each->prompt.count));
    print_json(list, 0);
}

int battery_command(const options *flags) {
    const int tasks =
        (flags->against || flags->against_model) + !!flags->oracle_path + !!flags->record_path + flags->list_prompts;
    if (tasks != 1) fail_usage("give one of --against, --against-model, --oracle, --record and --prompts");
    arm model = arm_open(flags);
    record answers;
    bool passed = true;
    if (flags->list_prompts) {
        answers = tokenize_prompts(&model);
        print_prompts(&answers);
    } else if (flags->record_path) {
        answers = answer_prompts(&model);
        record_write(&answers, flags->record_path, model.path);
    } else if (flags->oracle_path) {
        answers = record_read(flags->oracle_path);
        passed = judge(&model, &answers, false);
    } else {
        arm other = arm_open_other(&model);
        const bool same_arithmetic = !flags->against_model && other.flags.load.expand == flags->load.expand &&
                                     (other.flags.load.cache_bits == 8) == (flags->load.cache_bits == 8);
        answers = answer_prompts(&other);
        const bool exact = same_arithmetic && promises_same_bits(&other);
        arm_close(&other); /* first, so that the two need not fit together */
        passed = judge(&model, &answers, exact);
    }
    record_free(&answers);
    arm_close(&model);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
