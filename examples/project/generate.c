/* Continues a text greedily, on the best device: generate MODEL.gguf TEXT. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <keepquant.h>

static void check(bool done) {
    if (done) return;
    fprintf(stderr, "%s\n", kq_last_error());
    exit(EXIT_FAILURE);
}

static void show(void *out, const kq_reply_part *part) { fwrite(part->text, 1, part->size, out); }

static void answer(kq_generator *generator, const kq_tokenizer *tokenizer, const char *text) {
    kq_token *tokens;
    size_t count;
    kq_reply *reply;
    check(!kq_tokenize(tokenizer, text, strlen(text), KQ_TOKENIZE_ADD_SPECIAL, &tokens, &count));
    check(!kq_reply_create(tokenizer, &(kq_reply_options){.receive = show, .user = stdout}, &reply));

    kq_request request = {.tokens = tokens, .count = (int)count, .sampling = kq_sampling_defaults(NULL), .limit = 32};
    request.sampling.temperature = 0;
    check(!kq_generator_submit(generator, &request, NULL));
    while (kq_generator_active(generator)) {
        const kq_event *event;
        if (!kq_generator_step(generator, &event)) continue;
        check(event->end != KQ_END_FAILURE);
        for (int i = 0; i < event->count; i++) check(!kq_reply_push(reply, event->tokens[i]));
    }
    check(!kq_reply_finish(reply));
    putchar('\n');
    kq_reply_free(reply);
    free(tokens);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: generate MODEL.gguf TEXT\n", stderr);
        return 2;
    }
    kq_file *file;
    kq_tokenizer *tokenizer;
    kq_device *device;
    kq_model *model;
    kq_generator *generator;
    check(!kq_file_open(argv[1], &file));
    check(!kq_tokenizer_create(file, &tokenizer));
    check(!kq_device_open("auto", 0, &device));
    check(!kq_model_load(file, device, &(kq_model_options){.context = 1024}, &model));
    check(!kq_generator_create(model, tokenizer, &generator));

    answer(generator, tokenizer, argv[2]);

    kq_generator_free(generator);
    kq_model_free(model);
    kq_device_close(device);
    kq_tokenizer_free(tokenizer);
    kq_file_close(file);
    return 0;
}
