/* Drafts never change an answer, and are made where they pay. */
#include <string.h>

#include "base/random.h"
#include "engine/generator.h"
#include "support/answers.h"
#include "support/devices.h"
#include "support/models.h"
#include "support/test.h"

static const kq_model_options speculating = {.speculation = true, .checkpoints = 1};
static const kq_sampling warm = {0.9f, 50, 0.95f, .repeat_penalty = 1.3f, .penalty_window = 8, .seed = 7};

/* The first step yields token 0, so the second checks drafts of tokens 1 to `drafts`. */
static void reject_each_draft(const workbench *bench, kq_request request) {
    const answer plain = plain_answer(bench, request);
    for (int wrong = 1; wrong <= request.drafts + 1; wrong++) {
        answer imposed = plain, output;
        imposed.tokens[wrong] = (plain.tokens[wrong] + 1) % TINY_VOCABULARY;
        request.imposed_drafts = imposed.tokens;
        submit(bench, request, &output);
        while (output.steps < 2) step(bench);
        assert_int_equal(output.last.drafted, request.drafts);
        assert_int_equal(output.last.accepted, wrong - 1);
        finish(bench);
        check_answer(bench, request, &output);
    }
}

static void a_draft_is_rejected_at_each_position(void **state) {
    (void)state;
    const char *const models[] = {HYBRID, HYBRID " --mtp 1",
                                  "qwen35moe --layers 2 --attention-interval 2 --mtp 1 --tied 0", "llama --layers 1"};
    for (size_t i = 0; i < KQ_COUNT(models); i++) {
        workbench bench = open_workbench(models[i], NULL, speculating);
        assert_int_equal(kq_model_describe(bench.model)->mtp_loaded, strstr(models[i], "--mtp") != NULL);
        kq_request request = request_of(test_tokens(), 124, 18); /* the drafts cross into the cache's next span */
        request.drafts = KQ_MAX_DRAFTS;
        reject_each_draft(&bench, request);
        request.sampling = warm;
        reject_each_draft(&bench, request);
        close_workbench(&bench);
    }
}

static void every_device_reuses_and_speculates(void **state) {
    (void)state;
    for (kq_device *const *device = test_devices(); *device; device++) {
        workbench bench =
            open_workbench(HYBRID " --mtp 1", *device, (kq_model_options){16, .speculation = true, .checkpoints = 1});
        kq_request request = request_of(test_tokens(), 3, 5);
        request.drafts = 2;
        reject_each_draft(&bench, request);
        close_workbench(&bench);
    }
}

/* The answer ends on accepted drafts, which only the journal has. Two requests go on from there, one in a copy. */
static void the_cpu_computes_an_accepted_draft_once(void **state) {
    (void)state;
    enum { PROMPT = 9, LIMIT = 1 + KQ_STEP_TOKENS };
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.sequences = 2, .speculation = true});
    kq_token text[PROMPT + LIMIT];
    kq_request request = request_of(memcpy(text, test_tokens(), sizeof text), PROMPT, LIMIT);
    const answer plain = plain_answer(&bench, request);
    request.imposed_drafts = plain.tokens, request.drafts = KQ_MAX_DRAFTS;
    assert_int_equal(ask(&bench, request).last.accepted, KQ_MAX_DRAFTS);

    memcpy(text + PROMPT, plain.tokens, LIMIT * sizeof *text);
    request = request_of(text, PROMPT + LIMIT, 3);
    answer outputs[2];
    for (int i = 0; i < 2; i++) submit(&bench, request, &outputs[i]);
    finish(&bench);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(outputs[i].last.cached, PROMPT + LIMIT - 1);
        check_answer(&bench, request, &outputs[i]);
    }
    close_workbench(&bench);
}

static void a_device_that_shortlists_keeps_its_logits(void **state) {
    (void)state;
    int tried = 0;
    for (kq_device *const *device = test_devices(); *device; device++) {
        if (!(*device)->backend->read_shortlists) continue;
        workbench bench = open_workbench(DENSE, *device, (kq_model_options){16, .sequences = 2, .speculation = true});
        const kq_request greedy = {test_tokens() + 9, 2, .limit = 4};
        kq_request sampled = {test_tokens(), 3, .sampling = kq_sampling_defaults(NULL), .limit = 5, .drafts = 2};
        sampled.sampling.presence_penalty = 1.5f;
        const answer plain = plain_answer(&bench, sampled);
        sampled.imposed_drafts = plain.tokens;
        answer other;
        submit(&bench, greedy, &other);
        assert_true(ask(&bench, sampled).last.accepted > 0);
        assert_true(bench.generator->logits[0] == 0);

        sampled.sampling.top_k = 0, sampled.limit = 2;
        ask(&bench, sampled);
        assert_true(bench.generator->logits[0] != 0);
        close_workbench(&bench);
        tried++;
    }
    if (!tried) skip();
}

/* The block's hidden state at its last guess. */
static void read_draft(const workbench *bench, float *hidden) {
    assert_ok(kq_read_rows(bench->model, kq_stage_of(bench->model, KQ_STAGE_DRAFT)->hidden, 0, 1, hidden));
}

static void the_mtp_cache_is_as_if_the_text_were_one_prompt(void **state) {
    (void)state;
    enum { PROMPT = 21, LIMIT = 24, MOST_WIDTH = 1024 };
    workbench bench =
        open_workbench(HYBRID " --mtp 1", NULL, (kq_model_options){.batch = 8, .speculation = true, .checkpoints = 1});
    workbench fresh = open_workbench(HYBRID " --mtp 1", NULL, (kq_model_options){.speculation = true});
    kq_token text[PROMPT + LIMIT];
    kq_request request = request_of(memcpy(text, test_tokens(), sizeof text), PROMPT, LIMIT);
    answer imposed = plain_answer(&bench, request), output, unused;
    memcpy(text + PROMPT, imposed.tokens, LIMIT * sizeof *text);
    imposed.tokens[2] ^= 1, imposed.tokens[3] ^= 1, imposed.tokens[10] ^= 1;
    request.imposed_drafts = imposed.tokens, request.drafts = 2;
    submit(&bench, request, &output);
    while (output.count < LIMIT - 6) {
        step(&bench);
        if (!output.count) continue;
        kq_sequence_clear(kq_model_sequence(fresh.model, 0));
        request.count = PROMPT + output.count - 1;
        const uint64_t id = submit(&fresh, request, &unused);
        step(&fresh);
        float got[MOST_WIDTH] = {0}, expected[MOST_WIDTH] = {0};
        read_draft(&bench, got);
        read_draft(&fresh, expected);
        assert_memory_equal(got, expected, sizeof got);
        kq_generator_cancel(fresh.generator, id);
    }
    close_workbench(&fresh);
    close_workbench(&bench);
}

static void look_up_drafts_what_followed_the_longest_repeat(void **state) {
    (void)state;
    workbench bench = open_workbench("llama --layers 1", NULL, speculating);
    kq_slot *slot = bench.generator->batched[0] = bench.generator->slots;
    const kq_token text[] = {1, 2, 3, 10, 11, 12, 9, 2, 3, 20, 1, 2, 3};
    const struct {
        int length, drafts;
        kq_token expected[3];
    } cases[] = {{13, 3, {10, 11, 12}}, {9, 3, {10, 11, 12}}, {11, 0}, {7, 0}};
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        const uint64_t id = submit(&bench, (kq_request){text, cases[i].length, .drafts = 3}, &(answer){0});
        bench.generator->batched_count = slot->job.outputs = 1;
        assert_ok(kq_draft(bench.generator, &(int){0}));
        assert_int_equal(slot->job.drafts, cases[i].drafts);
        assert_memory_equal(slot->text + cases[i].length, cases[i].expected, cases[i].drafts * sizeof *text);
        kq_generator_cancel(bench.generator, id);
    }
    close_workbench(&bench);
}

static void wrong_drafts_soon_stop(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID " --mtp 1", NULL, speculating);
    kq_request request = request_of(test_tokens(), 5, MOST_ANSWERED);
    answer imposed = plain_answer(&bench, request);
    for (int i = 0; i < MOST_ANSWERED; i++) imposed.tokens[i] ^= 1;
    request.imposed_drafts = imposed.tokens;
    assert_in_range(ask(&bench, request).last.drafted, 1, 8);
    close_workbench(&bench);
}

/* Tokens for each plain step's time, on an imagined device where each further row and each round cost this much. */
static double simulated_speed(int percent, double row, double round) {
    kq_costs costs = {0};
    kq_record record = {0};
    uint64_t random = 1;
    double seconds = 0;
    int tokens = 0;
    for (int unread = 1; tokens < 2000; tokens += unread) {
        const int drafts = kq_paying_drafts(&costs, &record, KQ_MTP_MATCH, 4, 1, true), rows = unread + drafts;
        for (unread = 1; unread <= drafts; unread++) {
            const bool right = (int)(kq_random(&random) % 100) < percent;
            kq_record_draft(&record, KQ_MTP_MATCH, unread - 1, right);
            if (!right) break;
        }
        if (!drafts) kq_record_draft(&record, KQ_MTP_MATCH, 0, (int)(kq_random(&random) % 100) < percent);
        const kq_step_cost cost = {rows, unread, drafts, 1 + row * (rows - 1), round * drafts};
        kq_note_step(&costs, cost);
        seconds += cost.model_seconds + cost.draft_seconds;
    }
    return tokens / seconds;
}

static void drafts_follow_what_they_cost(void **state) {
    (void)state;
    assert_true(simulated_speed(75, 0.04, 0.03) > 2);
    assert_true(simulated_speed(0, 0.04, 0.03) > 0.99);
    assert_true(simulated_speed(75, 1, 0.03) > 0.95);
    assert_true(simulated_speed(50, 0.04, 1) > 0.95);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_draft_is_rejected_at_each_position),
        cmocka_unit_test(every_device_reuses_and_speculates),
        cmocka_unit_test(the_cpu_computes_an_accepted_draft_once),
        cmocka_unit_test(a_device_that_shortlists_keeps_its_logits),
        cmocka_unit_test(the_mtp_cache_is_as_if_the_text_were_one_prompt),
        cmocka_unit_test(look_up_drafts_what_followed_the_longest_repeat),
        cmocka_unit_test(wrong_drafts_soon_stop),
        cmocka_unit_test(drafts_follow_what_they_cost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
