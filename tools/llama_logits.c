/* Serves llama.cpp's logits over standard input and output, for llama_battery.py, which builds it.
 *
 *     llama_logits MODEL CONTEXT CACHE_BITS     the cache is q8_0 for 8 bits, and else f16
 *
 * It first writes the vocabulary's size. A request is a position, a count and that many tokens, all int32; position 0
 * starts a new sequence. The answer is one row of f32 logits for each token. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static bool read_integers(int32_t *integers, size_t count) {
    return fread(integers, sizeof *integers, count, stdin) == count;
}

static void log_errors(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    const int32_t length = (int32_t)strtol(argv[2], NULL, 10);
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    /* With BLAS, a batch of 32 tokens or more would bypass the quantized path and run in float. */
    if (ggml_backend_reg_by_name("BLAS")) ggml_backend_unload(ggml_backend_reg_by_name("BLAS"));
    struct llama_model_params model_settings = llama_model_default_params();
    model_settings.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(argv[1], model_settings);
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = length;
    if (strtol(argv[3], NULL, 10) == 8) settings.type_k = settings.type_v = GGML_TYPE_Q8_0;
    settings.n_threads = settings.n_threads_batch = 1;
    struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
    if (!context) return 1;

    const int32_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    fwrite(&vocabulary, sizeof vocabulary, 1, stdout);
    struct llama_batch batch = llama_batch_init(length, 0, 1);
    for (int32_t position; !fflush(stdout) && read_integers(&position, 1);) {
        if (!read_integers(&batch.n_tokens, 1) || batch.n_tokens > length) return 1;
        if (!read_integers(batch.token, batch.n_tokens)) return 1;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.pos[i] = position + i;
            batch.n_seq_id[i] = 1;
            batch.logits[i] = 1;
            batch.seq_id[i][0] = 0;
        }
        if (position == 0) llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        fwrite(llama_get_logits(context), sizeof(float) * vocabulary, batch.n_tokens, stdout);
    }
    return 0;
}
