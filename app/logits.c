/* `logits` and `tokenize`: what a model makes of a text, for other programs to compare. */
#include <errno.h>
#include <openssl/evp.h>

#include "arm.h"
#include "commands.h"
#include "output.h"
#include "progress.h"

int tokenize_command(const options *flags) {
    arm model = arm_open(flags);
    const tokens input = arm_read_tokens(&model);
    print_json(json_tokens(input.ids, (size_t)input.count), 0);
    free(input.ids);
    arm_close(&model);
    return EXIT_SUCCESS;
}

static void check_digest(bool done) {
    if (!done) fail("OpenSSL cannot compute SHA-256%s", errno == ENOMEM ? ": out of host memory" : "");
}

static void write_logits(arm *model, tokens input) {
    const char *path = model->flags.output_path;
    const int vocabulary = model->info->vocabulary, batch = MIN(model->info->batch, input.count);
    arm_check_tokens(model, input); /* before the output file is touched */

    const size_t row_size = (size_t)vocabulary * sizeof(float);
    float *logits = allocate((size_t)batch, row_size);
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    check_digest(digest && EVP_DigestInit(digest, EVP_sha256()));
    FILE *file = NULL;
    progress_begin("computing logits");
    for (int first = 0; first < input.count; first += batch) {
        progress_update((uint64_t)first, (uint64_t)input.count);
        const int count = MIN(batch, input.count - first);
        arm_feed(model, input.ids + first, count, count, logits, NULL);
        check_digest(EVP_DigestUpdate(digest, logits, (size_t)count * row_size));
        if (path && !file) file = create_file(path, model->path);
        if (file) write_items(file, path, logits, (size_t)count, row_size);
    }
    progress_clear();
    if (file) close_file(file, path);

    uint8_t sum[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    check_digest(EVP_DigestFinal(digest, sum, &size));
    for (unsigned i = 0; i < size; i++) printf("%02x", sum[i]);
    putchar('\n');
    EVP_MD_CTX_free(digest);
    free(logits);
}

int logits_command(const options *flags) {
    if (flags->ids.items && (flags->prompt || flags->text_path || flags->binary_path))
        fail_usage("give either --ids or a text");
    arm model = arm_open(flags);
    const tokens input = flags->ids.items ? (tokens){flags->ids.items, flags->ids.count} : arm_read_tokens(&model);
    if (!input.count) fail("the text is empty, so it has no logits");
    arm_load(&model, input.count, input.count);
    write_logits(&model, input);
    if (!flags->ids.items) free(input.ids);
    arm_close(&model);
    return EXIT_SUCCESS;
}
