/* Requests together and after each other: every answer is the one that a plain loop gives, bit for bit. */
#include <math.h>
#include <string.h>

#include "base/random.h"
#include "engine/generator.h"
#include "support/answers.h"
#include "support/models.h"
#include "support/test.h"

static void a_conversation_sees_nothing_of_another(void **state) {
    (void)state;
    const kq_request other = request_of(test_tokens() + 100, 30, 20);
    for (int sequences = 1; sequences <= 2; sequences++) {
        workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.batch = 8, .sequences = sequences});
        for (int length = 1; length <= 9; length += 8) {
            const kq_request request = request_of(test_tokens(), length, 6);
            ask(&bench, other);
            ask(&bench, request);

            answer output;
            const uint64_t id = submit(&bench, other, &output);
            while (!output.count) step(&bench);
            if (sequences == 1) kq_generator_cancel(bench.generator, id);
            ask(&bench, request);
            if (sequences == 1) assert_int_equal(output.count, 1);
            else check_answer(&bench, other, &output);
        }
        close_workbench(&bench);
    }
}

typedef struct {
    kq_token prompt[TEST_CONTEXT];
    kq_request request;
    answer output;
    uint64_t id;
} client;

static void start_client(const workbench *bench, client *user, uint64_t *random) {
    const int count = 1 + (int)(kq_random(random) % 150);
    const kq_token *prompt = edited(user->prompt, (int)(kq_random(random) % 4) * 45);
    user->request = with_boundaries(prompt, count, (count >= 20) + (count >= 70) + (count >= 131));
    user->request.limit = 1 + (int)(kq_random(random) % 12);
    user->request.drafts = (int)(kq_random(random) % 4);
    user->request.sampling = (kq_sampling){(float)(kq_random(random) % 2), .top_p = 1, .seed = kq_random(random)};
    answer plain = plain_answer(bench, user->request);
    plain.tokens[kq_random(random) % 8] = 0;
    user->request.imposed_drafts = plain.tokens;
    user->id = submit(bench, user->request, &user->output);
    user->request.imposed_drafts = NULL;
}

static void serve_a_crowd(const char *arguments, int batch, int cache_bits) {
    enum { CLIENTS = 4, REQUESTS = 40 };
    const kq_model_options options = {
        .batch = batch, .sequences = CLIENTS, .cache_bits = cache_bits, .speculation = true, .checkpoints = 9};
    workbench bench = open_workbench(arguments, NULL, options);
    client clients[CLIENTS] = {0};
    uint64_t random = (uint64_t)batch;
    int cached = 0, accepted = 0;
    for (int checked = 0; checked < REQUESTS; step(&bench)) {
        for (client *user = clients; user < clients + CLIENTS; user++) {
            if (user->id && user->output.last.end) {
                check_answer(&bench, user->request, &user->output);
                checked++, cached += user->output.last.cached, accepted += user->output.last.accepted;
            }
            if (user->id && (user->output.last.end || kq_random(&random) % 100 == 0))
                kq_generator_cancel(bench.generator, user->id), user->id = 0;
            if (!user->id && kq_random(&random) % 3 == 0) start_client(&bench, user, &random);
        }
    }
    assert_true(cached > 0 && (accepted > 0 || batch < CLIENTS));
    close_workbench(&bench);
}

static void a_crowd_that_comes_and_goes(void **state) {
    (void)state;
    serve_a_crowd(HYBRID " --mtp 1", 48, 16);
    serve_a_crowd(HYBRID " --mtp 1", 40, 8);
    serve_a_crowd(HYBRID " --mtp 1", 3, 16);
    serve_a_crowd(HYBRID, 17, 16);
    serve_a_crowd(DENSE, 32, 16);
}

static void an_answer_goes_on_while_prompts_are_read(void **state) {
    (void)state;
    workbench bench = open_workbench(DENSE, NULL, (kq_model_options){.batch = 16, .sequences = 3});
    answer running, long_one, short_one;
    submit(&bench, request_of(test_tokens(), 3, 100), &running);
    step(&bench);
    submit(&bench, request_of(test_tokens() + 10, 300, 1), &long_one);
    submit(&bench, request_of(test_tokens() + 20, 15, 1), &short_one);
    step(&bench);
    assert_int_equal(short_one.last.end, KQ_END_LIMIT);
    while (!long_one.count) step(&bench);
    assert_int_equal(running.count, 2 + 300 / 15);
    close_workbench(&bench);
}

static void the_ways_to_end(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID " --mtp 1", NULL, (kq_model_options){20, .speculation = true});
    for (int count = 15; count <= 20; count++) {
        kq_request request = request_of(test_tokens(), count, 10);
        const answer plain = plain_answer(&bench, request);
        request.imposed_drafts = plain.tokens, request.drafts = 3;
        const answer output = ask(&bench, request);
        assert_true(output.last.end == KQ_END_CONTEXT && output.count == 21 - count);
    }
    assert_int_equal(ask(&bench, request_of(test_tokens(), 5, 0)).last.end, KQ_END_CONTEXT);
    assert_int_equal(ask(&bench, request_of(test_tokens(), 5, 3)).last.end, KQ_END_LIMIT);
    close_workbench(&bench);
}

static void an_end_token_ends_the_answer_even_among_accepted_drafts(void **state) {
    (void)state;
    workbench bench = open_workbench(DENSE, NULL, (kq_model_options){.speculation = true});
    kq_tokenizer *tokenizer;
    assert_ok(kq_tokenizer_create(bench.file, &tokenizer));
    kq_generator_free(bench.generator);
    assert_ok(kq_generator_create(bench.model, tokenizer, &bench.generator));
    kq_request request = request_of(test_tokens(), 4, MOST_ANSWERED);
    request.sampling = (kq_sampling){1000, .top_p = 1};
    answer plain, output;
    int end = MOST_ANSWERED;
    while (end == MOST_ANSWERED) {
        assert_true(++request.sampling.seed < 100);
        plain = plain_answer(&bench, request);
        for (end = 0; end < MOST_ANSWERED && !kq_token_ends_text(tokenizer, plain.tokens[end]);) end++;
    }
    request.imposed_drafts = plain.tokens;
    for (request.drafts = 1; request.drafts <= 3; request.drafts++) {
        submit(&bench, request, &output);
        finish(&bench);
        assert_true(output.last.end == KQ_END_TOKEN && output.count == end + 1);
    }
    request.ignore_end = true;
    assert_int_equal(ask(&bench, request).last.end, KQ_END_LIMIT);
    close_workbench(&bench);
    kq_tokenizer_free(tokenizer);
}

static void bad_requests_change_nothing(void **state) {
    (void)state;
    workbench bench = open_workbench(DENSE, NULL, (kq_model_options){0});
    const kq_token *tokens = test_tokens(), unknown[] = {TINY_VOCABULARY};
    const struct {
        kq_request request;
        kq_status status;
        const char *message;
    } cases[] = {
        {{tokens, 0}, KQ_ERROR_ARGUMENT, "empty"},
        {{tokens, TEST_CONTEXT + 1}, KQ_ERROR_CONTEXT, "401 tokens"},
        {{unknown, 1}, KQ_ERROR_ARGUMENT, "outside the vocabulary"},
        {{tokens, 9, (const int[]){5, 4}, 2}, KQ_ERROR_ARGUMENT, "boundaries"},
        {{tokens, 9, (const int[]){10}, 1}, KQ_ERROR_ARGUMENT, "boundaries"},
        {{tokens, 9, .sampling.temperature = -1}, KQ_ERROR_ARGUMENT, "temperature"},
        {{tokens, 9, .limit = -1}, KQ_ERROR_ARGUMENT, "limit"},
        {{tokens, 9, .top_logprobs = 21}, KQ_ERROR_ARGUMENT, "logprobs"},
        {{tokens, 9, .drafts = 8}, KQ_ERROR_ARGUMENT, "drafts"},
        {{tokens, 9, .limit = 1, .imposed_drafts = unknown}, KQ_ERROR_ARGUMENT, "outside the vocabulary"},
        {{tokens, 9}, KQ_ERROR_MEMORY, "in use"},
    };
    answer output;
    const kq_request request = request_of(tokens, 30, 5);
    submit(&bench, request, &output);
    for (size_t i = 0; i < KQ_COUNT(cases); i++)
        assert_fails(kq_generator_submit(bench.generator, &cases[i].request, NULL), cases[i].status, cases[i].message);
    finish(&bench);
    check_answer(&bench, request, &output);
    close_workbench(&bench);
}

static kq_status failing_run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    (void)device, (void)schedule, (void)first, (void)batch;
    return kq_fail(KQ_ERROR_DEVICE, "unplugged");
}

static void the_generator_outlives_a_failed_step(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.batch = 32, .checkpoints = 4});
    const kq_request request = with_boundaries(test_tokens(), 80, 2);
    answer output;
    submit(&bench, request, &output);
    step(&bench);
    kq_backend broken = kq_cpu_backend;
    broken.run = failing_run;
    bench.device->backend = &broken;
    finish(&bench);
    bench.device->backend = &kq_cpu_backend;
    assert_int_equal(output.last.end, KQ_END_FAILURE);
    assert_string_equal(kq_last_error(), "unplugged");
    assert_int_equal(ask(&bench, request).last.cached, 0);
    close_workbench(&bench);
}

/* Spoils the first pick of a step, as logits that are not finite do. */
static kq_status spoiling_read(kq_device *device, void *host, const void *from, size_t size) {
    KQ_TRY(kq_cpu_backend.read(device, host, from, size));
    if (size == 2 * sizeof(int32_t)) *(int32_t *)host = -1;
    return KQ_OK;
}

static void bad_logits_fail_their_own_request_alone(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.sequences = 2});
    const kq_request request = request_of(test_tokens(), 9, 5);
    answer spoiled, sound;
    submit(&bench, request, &spoiled);
    submit(&bench, request, &sound);
    kq_backend spoiling = kq_cpu_backend;
    spoiling.read = spoiling_read;
    bench.device->backend = &spoiling;
    finish(&bench);
    bench.device->backend = &kq_cpu_backend;
    assert_true(spoiled.last.end == KQ_END_FAILURE && !spoiled.count && strstr(kq_last_error(), "not finite"));
    check_answer(&bench, request, &sound);
    close_workbench(&bench);
}

static void logprobs_are_the_log_softmax(void **state) {
    (void)state;
    const float logits[] = {1, 3, -100, 3, 2, 0.5f};
    const kq_token expected[] = {2, 1, 3, 4};
    double sum = 0;
    for (size_t i = 0; i < KQ_COUNT(logits); i++) sum += exp((double)logits[i]);
    kq_logprob found[KQ_COUNT(expected)];
    kq_find_logprobs(logits, KQ_COUNT(logits), 2, 3, found);
    for (size_t i = 0; i < KQ_COUNT(expected); i++) {
        assert_int_equal(found[i].token, expected[i]);
        assert_true(fabs(found[i].logprob - (logits[expected[i]] - log(sum))) < 1e-5);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_conversation_sees_nothing_of_another),
        cmocka_unit_test(a_crowd_that_comes_and_goes),
        cmocka_unit_test(an_answer_goes_on_while_prompts_are_read),
        cmocka_unit_test(the_ways_to_end),
        cmocka_unit_test(an_end_token_ends_the_answer_even_among_accepted_drafts),
        cmocka_unit_test(bad_requests_change_nothing),
        cmocka_unit_test(the_generator_outlives_a_failed_step),
        cmocka_unit_test(bad_logits_fail_their_own_request_alone),
        cmocka_unit_test(logprobs_are_the_log_softmax),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
