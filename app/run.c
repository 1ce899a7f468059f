/* `run`: continues a text, and streams what it adds. */
#include <inttypes.h>
#include <unistd.h>

#include "arm.h"
#include "commands.h"

typedef struct {
    arm *model;
    kq_sampler *sampler; /* NULL if the device's own pick will do */
    float *logits;
} chooser;

static kq_token next_token(const chooser *choose, const kq_token *ids, int count) {
    kq_token pick;
    arm_feed(choose->model, ids, count, 1, choose->logits, &pick);
    if (!choose->sampler) return pick;
    const kq_sequence *sequence = choose->model->sequence;
    return kq_sample(choose->sampler, choose->logits, kq_sequence_tokens(sequence),
                     (size_t)kq_sequence_length(sequence));
}

static void show(const char *piece, const size_t *size) {
    if (fwrite(piece, 1, *size, stdout) != *size || fflush(stdout)) fail("cannot write to standard output");
}

static void generate(const chooser *choose, tokens prompt) {
    const arm *model = choose->model;
    const options *flags = &model->flags;
    kq_text_stream *stream;
    check(kq_text_stream_create(model->tokenizer, &stream));
    size_t size;
    bool context_is_full = false;

    const double start = seconds_now();
    kq_token token = next_token(choose, prompt.ids, prompt.count);
    const double prompt_end = seconds_now();
    int steps = 0;
    for (; flags->ignore_end || !kq_token_ends_text(model->tokenizer, token); steps++) {
        show(kq_text_stream_push(stream, token, &size), &size);
        if (steps + 1 == flags->new_tokens) break;
        context_is_full = kq_sequence_length(model->sequence) == model->info->context;
        if (context_is_full) break;
        token = next_token(choose, &token, 1);
    }
    const double end = seconds_now();
    show(kq_text_stream_finish(stream, &size), &size);
    show("\n", &(size_t){1});
    kq_text_stream_free(stream);

    if (context_is_full) fprintf(stderr, "stopped: the context of %d tokens is full\n", model->info->context);
    fprintf(stderr, "%s: %d prompt tokens at %.1f/s", kq_device_describe(model->device).name, prompt.count,
            prompt.count / (prompt_end - start));
    if (steps) fprintf(stderr, ", %d decoded at %.1f/s", steps, steps / (end - prompt_end));
}

int run_command(const options *flags) {
    arm model = arm_open(flags);
    const text input = read_input(flags);
    const tokens prompt = arm_tokenize(&model, input.data, input.size);
    if (!prompt.count) fail("the prompt is empty, and this model has no token to start a text with");
    arm_load(&model, prompt.count, flags->new_tokens < 0 ? INT64_MAX : (int64_t)prompt.count + flags->new_tokens);

    const kq_sampling sampling = options_sampling(flags, model.file);
    chooser choose = {&model};
    if (!kq_sampling_is_greedy(&sampling)) {
        check(kq_sampler_create(&sampling, model.info->vocabulary, &choose.sampler));
        choose.logits = allocate((size_t)model.info->vocabulary, sizeof *choose.logits);
    }
    if (flags->new_tokens) {
        /* A reader sees the whole text, and a pipe gets only the result. */
        if (isatty(STDOUT_FILENO) && isatty(STDERR_FILENO)) fwrite(input.data, 1, input.size, stderr);
        generate(&choose, prompt);
        if (choose.sampler) fprintf(stderr, ", seed %" PRIu64, sampling.seed);
        fputc('\n', stderr);
    }

    kq_sampler_free(choose.sampler);
    free(choose.logits);
    free(prompt.ids);
    free(input.data);
    arm_close(&model);
    return EXIT_SUCCESS;
}
