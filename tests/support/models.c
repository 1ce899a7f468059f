#include "support/models.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/random.h"
#include "support/test.h"

enum { MOST_WORDS = 40 };

static void run_synth(const char *arguments, char *path) {
    char *text = strdup(arguments), *rest = text;
    char *words[MOST_WORDS] = {BUILD_FOLDER "/keepquant-synth", strsep(&rest, " "), path};
    for (int i = 3; rest && i < MOST_WORDS - 1; i++) words[i] = strsep(&rest, " ");
    posix_spawn_file_actions_t quiet;
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child;
    int status = -1;
    if (!posix_spawn(&child, words[0], &quiet, NULL, words, environ)) waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&quiet);
    free(text);
    if (status) fail_msg("keepquant-synth %s failed", arguments);
}

kq_file *synthetic_file(const char *arguments) {
    char path[] = BUILD_FOLDER "/tiny-XXXXXX.gguf";
    assert_int_equal(close(mkstemps(path, (int)strlen(".gguf"))), 0);
    run_synth(arguments, path);
    kq_file *file;
    assert_ok(kq_file_open(path, &file));
    unlink(path);
    return file;
}

const kq_token *test_tokens(void) {
    static kq_token tokens[MOST_TEST_TOKENS];
    uint64_t random = 1;
    for (int i = 0; i < MOST_TEST_TOKENS; i++) tokens[i] = (kq_token)(kq_random(&random) % TINY_VOCABULARY);
    return tokens;
}

float *logits_of(const kq_file *file, kq_device *device, kq_model_options options, const kq_token *tokens, int count) {
    if (!options.context) options.context = count;
    kq_model *model;
    assert_ok(kq_model_load(file, device, &options, &model));
    assert_int_equal(kq_model_describe(model)->vocabulary, TINY_VOCABULARY);
    float *logits = calloc((size_t)count * TINY_VOCABULARY, sizeof *logits);
    assert_ok(kq_model_step(model, &(kq_feed){kq_model_sequence(model, 0), tokens, count, count, logits}, 1));
    kq_model_free(model);
    return logits;
}

bool same_logits(const float *a, const float *b, int rows) {
    return !memcmp((const void *)a, (const void *)b, (size_t)rows * TINY_VOCABULARY * sizeof *a);
}
