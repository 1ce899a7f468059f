/* `run`: continues a text, and streams what it adds. */
#include <inttypes.h>
#include <unistd.h>

#include "arm.h"
#include "commands.h"
#include "progress.h"

static void show(const char *piece, const size_t *size) {
    if (fwrite(piece, 1, *size, stdout) != *size || fflush(stdout)) fail("cannot write to standard output");
}

/* Decoding is timed from its second step if there is one, because the first finishes a lazy load. */
typedef struct {
    double prompt_end, decoding_start;
    int untimed; /* tokens before that */
} timing;

/* Streams the answer, and returns its last event with the count of all its tokens. */
static kq_event stream_answer(const arm *model, text input, int prompt_length, timing *times) {
    kq_text_stream *stream;
    check(kq_text_stream_create(model->tokenizer, &stream));
    size_t size;
    kq_event last = {0};
    int count = 0, events = 0;
    progress_begin("reading the prompt");
    while (!last.end) {
        const kq_event *event = arm_step(model, prompt_length);
        if (!event) continue;
        if (!count) {
            times->prompt_end = seconds_now();
            /* A reader sees the whole text, and a pipe gets only the result. */
            if (isatty(STDOUT_FILENO) && isatty(STDERR_FILENO)) fwrite(input.data, 1, input.size, stderr);
        }
        last = *event;
        count += last.count;
        if (++events == 1 || (events == 2 && !last.end)) {
            times->decoding_start = seconds_now();
            times->untimed = count;
        }
        for (int i = 0; i < last.count - (last.end == KQ_END_TOKEN); i++)
            show(kq_text_stream_push(stream, last.tokens[i], &size), &size);
    }
    show(kq_text_stream_finish(stream, &size), &size);
    show("\n", &(size_t){1});
    kq_text_stream_free(stream);
    last.count = count;
    return last;
}

static void generate(const arm *model, text input, tokens prompt) {
    const options *flags = &model->flags;
    const kq_request request = {prompt.ids,
                                prompt.count,
                                .sampling = options_sampling(flags, model->file),
                                .limit = MAX(flags->new_tokens, 0),
                                .ignore_end = flags->ignore_end,
                                .drafts = flags->drafts};
    const double start = seconds_now();
    timing times = {start};
    check(kq_generator_submit(model->generator, &request, NULL));
    const kq_event answer = stream_answer(model, input, prompt.count, &times);
    const double end = seconds_now();

    if (answer.end == KQ_END_CONTEXT)
        fprintf(stderr, "stopped: the context of %d tokens is full\n", model->info->context);
    fprintf(stderr, "%s: %d prompt tokens at %.1f/s", kq_device_describe(model->device).name, prompt.count,
            prompt.count / (times.prompt_end - start));
    if (answer.count > 1)
        fprintf(stderr, ", %d decoded at %.1f/s", answer.count - 1,
                (answer.count - times.untimed) / (end - times.decoding_start));
    if (answer.drafted) fprintf(stderr, ", %d of %d drafts accepted", answer.accepted, answer.drafted);
    if (!kq_sampling_is_greedy(&request.sampling)) fprintf(stderr, ", seed %" PRIu64, request.sampling.seed);
    fputc('\n', stderr);
}

int run_command(const options *flags) {
    arm model = arm_open(flags);
    model.flags.checkpoints = 0; /* there is no next prompt */
    model.flags.load.lazy = true;
    const text input = read_input(flags);
    const tokens prompt = arm_tokenize(&model, input.data, input.size);
    if (!prompt.count) fail("the prompt is empty, and this model has no token to start a text with");
    arm_load_generator(&model, prompt.count,
                       flags->new_tokens < 0 ? INT64_MAX : (int64_t)prompt.count + flags->new_tokens);
    if (flags->new_tokens) generate(&model, input, prompt);
    free(prompt.ids);
    free(input.data);
    arm_close(&model);
    return EXIT_SUCCESS;
}
