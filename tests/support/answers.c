#include "support/answers.h"

#include <string.h>

#include "engine/generator.h"
#include "support/models.h"
#include "support/test.h"

workbench open_workbench(const char *arguments, kq_device *device, kq_model_options options) {
    static kq_device *cpu;
    if (!cpu) assert_ok(kq_device_open("cpu", 1, &cpu));
    workbench bench = {synthetic_file(arguments), device ? device : cpu};
    if (!options.context) options.context = TEST_CONTEXT;
    assert_ok(kq_model_load(bench.file, bench.device, &options, &bench.model));
    const kq_model_options plain = {options.context, .cache_bits = options.cache_bits};
    assert_ok(kq_model_load(bench.file, bench.device, &plain, &bench.plain));
    assert_ok(kq_generator_create(bench.model, NULL, &bench.generator));
    return bench;
}

void close_workbench(workbench *bench) {
    kq_generator_free(bench->generator);
    kq_model_free(bench->model);
    kq_model_free(bench->plain);
    kq_file_close(bench->file);
}

kq_request request_of(const kq_token *tokens, int count, int limit) {
    return (kq_request){tokens, count, .limit = limit, .logprobs = true, .top_logprobs = TEST_TOP};
}

uint64_t submit(const workbench *bench, kq_request request, answer *output) {
    uint64_t id;
    *output = (answer){0};
    request.user = output;
    assert_ok(kq_generator_submit(bench->generator, &request, &id));
    return id;
}

void step(const workbench *bench) {
    const kq_event *events;
    const int count = kq_generator_step(bench->generator, &events);
    for (const kq_event *event = events; event < events + count; event++) {
        answer *output = event->user;
        assert_true(!output->last.end && output->count + event->count <= MOST_ANSWERED);
        memcpy(output->tokens + output->count, event->tokens, event->count * sizeof *output->tokens);
        if (event->logprobs)
            memcpy(output->logprobs + output->count, event->logprobs, event->count * sizeof *output->logprobs);
        output->count += event->count;
        output->steps++;
        output->last = *event;
    }
}

void finish(const workbench *bench) {
    while (kq_generator_active(bench->generator)) step(bench);
}

answer plain_answer(const workbench *bench, kq_request request) {
    answer plain = {0};
    kq_sampler *sampler;
    assert_ok(kq_sampler_create(&request.sampling, TINY_VOCABULARY, &sampler));
    float logits[TINY_VOCABULARY];
    kq_feed feed = {kq_model_sequence(bench->plain, 0), request.tokens, request.count, 1, logits};
    kq_sequence_clear(feed.sequence);
    for (; plain.count < (request.limit ? request.limit : MOST_ANSWERED); plain.count++, feed.count = 1) {
        if (kq_model_step(bench->plain, &feed, 1) == KQ_ERROR_CONTEXT) break;
        feed.tokens = &plain.tokens[plain.count];
        plain.tokens[plain.count] =
            kq_sample(sampler, logits, kq_sequence_tokens(feed.sequence), (size_t)kq_sequence_length(feed.sequence));
        if (request.logprobs)
            kq_find_logprobs(logits, TINY_VOCABULARY, *feed.tokens, TEST_TOP, plain.logprobs[plain.count]);
    }
    kq_sampler_free(sampler);
    return plain;
}

void check_answer(const workbench *bench, kq_request request, const answer *output) {
    const answer plain = plain_answer(bench, request);
    assert_int_equal(output->count, plain.count);
    assert_memory_equal(output->tokens, plain.tokens, sizeof plain.tokens);
    assert_memory_equal(output->logprobs, plain.logprobs, sizeof plain.logprobs);
}

answer ask(const workbench *bench, kq_request request) {
    answer output;
    submit(bench, request, &output);
    finish(bench);
    check_answer(bench, request, &output);
    return output;
}

const kq_token *edited(kq_token *tokens, int same) {
    for (int i = 0; i < TEST_CONTEXT; i++)
        tokens[i] = (test_tokens()[i] + (i >= same ? same + 1 : 0)) % TINY_VOCABULARY;
    return tokens;
}

kq_request with_boundaries(const kq_token *tokens, int count, int boundary_count) {
    static const int boundaries[] = {20, 70, 131, 160, 190};
    kq_request request = request_of(tokens, count, 4);
    request.boundaries = boundaries;
    request.boundary_count = boundary_count;
    return request;
}
