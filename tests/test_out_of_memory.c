/* Each job runs once for every allocation that it makes, its libraries' too, with that one failing, and again with all
 * from it on failing. It must give its usual result or KQ_ERROR_MEMORY, and keep nothing. */
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/error.h"
#include "support/digest.h"
#include "support/gguf_image.h"
#include "support/models.h"
#include "support/safetensors.h"

/* ---- The allocator ---- */

/* Not instrumented, because a sanitizer allocates before it is ready. */
#define PLAIN __attribute__((no_sanitize("address", "undefined")))
#define HOOK PLAIN __attribute__((visibility("default")))
#define REAL(name) (__interceptor_##name ? __interceptor_##name : __libc_##name)
#define DECLARE_REAL(type, name, ...) \
    type __libc_##name(__VA_ARGS__);  \
    __attribute__((weak)) type __interceptor_##name(__VA_ARGS__)

DECLARE_REAL(void *, malloc, size_t);
DECLARE_REAL(void *, calloc, size_t, size_t);
DECLARE_REAL(void *, realloc, void *, size_t);
DECLARE_REAL(void *, memalign, size_t, size_t);
DECLARE_REAL(void, free, void *);
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);

/* Only the job's own thread is refused, so that its allocations come in one order. */
static _Thread_local long made, first_failing, last_failing;
static atomic_long blocks, mappings;

PLAIN static bool refuses(void) {
    const long number = ++made;
    return number >= first_failing && number <= last_failing && (errno = ENOMEM);
}

PLAIN static void *counted(void *block) {
    blocks += !!block;
    return block;
}

HOOK void *malloc(size_t size) { return refuses() ? NULL : counted(REAL(malloc)(size)); }
HOOK void *calloc(size_t nmemb, size_t size) { return refuses() ? NULL : counted(REAL(calloc)(nmemb, size)); }
HOOK void *realloc(void *ptr, size_t size) { return !ptr ? malloc(size) : refuses() ? NULL : REAL(realloc)(ptr, size); }

HOOK void *aligned_alloc(size_t alignment, size_t size) {
    return refuses() ? NULL : counted(REAL(memalign)(alignment, size));
}

HOOK void free(void *ptr) {
    blocks -= !!ptr;
    REAL(free)(ptr);
}

/* The linker sends the library's own calls here. */
void *__real_mmap64(void *address, size_t size, int protection, int flags, int descriptor, off_t offset);
int __real_munmap(void *address, size_t size);

void *__wrap_mmap64(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    if (refuses()) return MAP_FAILED;
    mappings += (long)size;
    return __real_mmap64(address, size, protection, flags, descriptor, offset);
}

int __wrap_munmap(void *address, size_t size) {
    mappings -= (long)size;
    return __real_munmap(address, size);
}

/* A sanitizer has its own strdup, which the hooks miss, and its own count. */
static long heap_in_use(void) {
    kq_set_error("no failure"); /* the last message is the one thing that stays */
    return __sanitizer_get_current_allocated_bytes ? (long)__sanitizer_get_current_allocated_bytes() : blocks;
}

static int lowest_free_descriptor(void) {
    const int descriptor = dup(STDERR_FILENO);
    close(descriptor);
    return descriptor;
}

/* ---- Failing in turn ---- */

static uint64_t result;

static void note(const void *bytes, size_t size) { result = result * 31 + fnv1a(bytes, size); }

static void fail_each_allocation(kq_status (*job)(void)) {
    assert_ok(job()); /* so that libc makes what it keeps */
    result = made = 0;
    assert_ok(job());
    const uint64_t usual = result;
    const long count = made, heap = heap_in_use(), mapped = mappings, descriptor = lowest_free_descriptor();
    long refusals = 0;
    for (long turn = 0; turn < 2 * count; turn++) {
        result = made = 0;
        first_failing = 1 + turn / 2;
        last_failing = turn % 2 ? INT32_MAX : first_failing;
        const kq_status status = job();
        last_failing = 0;
        if (status ? status != KQ_ERROR_MEMORY || !strcasestr(kq_last_error(), "memory") : result != usual)
            fail_msg("turn %ld of %ld gave status %d and another result: %s", turn, 2 * count, status, kq_last_error());
        if (heap_in_use() != heap || mappings != mapped || lowest_free_descriptor() != descriptor)
            fail_msg("turn %ld of %ld leaks", turn, 2 * count);
        refusals += status != KQ_OK;
    }
    assert_in_range(refusals, count, 2 * count);
    print_message("%ld allocations\n", count);
}

/* Runs a call unless one has failed. */
#define THEN(call) (status = status ? status : (call))

/* ---- The jobs ---- */

static kq_file *file;
static kq_tokenizer *tokenizer;

static kq_status tokenize(void) {
    static const char text[] = "A cafe\u0301<|im_end|> of the words";
    kq_tokenizer *own = NULL;
    kq_text_stream *stream = NULL;
    kq_token *tokens = NULL;
    size_t count = 0, size;
    kq_status status = kq_tokenizer_create(file, &own);
    THEN(kq_tokenize(own, text, strlen(text), KQ_TOKENIZE_PARSE_CONTROL, &tokens, &count));
    THEN(kq_text_stream_create(own, &stream));
    for (size_t i = 0; !status && i < count; i++) {
        const char *piece = kq_text_stream_push(stream, tokens[i], &size);
        note(piece, size);
    }
    free(tokens);
    kq_text_stream_free(stream);
    kq_tokenizer_free(own);
    return status;
}

static void note_part(void *user, const kq_reply_part *part) {
    (void)user;
    note(&part->kind, sizeof part->kind);
    note(part->text, part->size);
}

static kq_status converse(void) {
    static const char json[] = "{\"messages\": [{\"role\": \"user\", \"content\": \"A text longer than a buffer\"}], "
                               "\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\"}}]}";
    static const char answer[] = "<think>a</think>b<tool_call><function=f><parameter=n>[1]</parameter></function>"
                                 "</tool_call><tool_call>{\"name\": \"f\", \"arguments\": \"{}\"}</tool_call>";
    static char source[8192];
    if (!*source) {
        FILE *stored = fopen(TEST_DATA "/chat/tools.jinja", "r");
        assert_true(stored && fread(source, 1, sizeof source - 1, stored) && !fclose(stored));
    }
    kq_chat *chat = NULL;
    kq_prompt *prompt = NULL;
    kq_reply *reply = NULL;
    kq_status status = kq_chat_create(file, tokenizer, source, &chat);
    if (!THEN(kq_chat_render(chat, json, strlen(json), &prompt))) note(prompt->text, prompt->size);
    THEN(kq_reply_create(tokenizer, &(kq_reply_options){prompt, .receive = note_part}, &reply));
    for (const char *byte = answer; *byte; byte++) THEN(kq_reply_push(reply, *byte));
    THEN(kq_reply_finish(reply));
    kq_reply_free(reply);
    kq_prompt_free(prompt);
    kq_chat_free(chat);
    return status;
}

static kq_status generate(void) {
    const kq_model_options options = {.context = 16, .lazy = true, .speculation = true, .checkpoints = 1};
    const kq_request request = {(kq_token[]){1, 2, 3},      3,          (int[]){2},      1,
                                kq_sampling_defaults(NULL), .limit = 2, .logprobs = true};
    kq_device *device = NULL;
    kq_inspection *inspection = NULL;
    kq_model *model = NULL;
    kq_generator *generator = NULL;
    kq_status status = kq_device_open("cpu", 1, &device);
    if (!THEN(kq_inspect(file, device, &options, &inspection))) note(inspection->program, strlen(inspection->program));
    THEN(kq_model_load(file, device, &options, &model));
    THEN(kq_generator_create(model, NULL, &generator));
    THEN(kq_generator_submit(generator, &request, NULL));
    for (const kq_event *event; !status && kq_generator_active(generator);) {
        if (!kq_generator_step(generator, &event)) continue;
        if (event->end == KQ_END_FAILURE) status = KQ_ERROR_MEMORY;
        for (int i = 0; i < event->count; i++) note(&event->logprobs[i], sizeof *event->logprobs);
    }
    kq_generator_free(generator);
    kq_model_free(model);
    kq_inspection_free(inspection);
    kq_device_close(device);
    return status;
}

static kq_status multiply(void) {
    enum { Q8_0 = 8 };
    static const uint8_t weights[34] = {0, 0x3c, 5};
    const float input[32] = {127};
    float output = 0;
    kq_device *device = NULL;
    kq_matrix *matrix = NULL;
    kq_status status = kq_device_open("cpu", 2, &device);
    THEN(kq_matrix_create(device, &(kq_matrix_shape){Q8_0, 32, 1, .max_tokens = 1}, weights, sizeof weights, &matrix));
    THEN(kq_matrix_multiply(matrix, &(kq_product_args){1, input, .output = &output}));
    note(&output, sizeof output);
    kq_matrix_free(matrix);
    kq_device_close(device);
    return status;
}

#define FOLDER BUILD_FOLDER "/tests/out-of-memory"

static void save_checkpoint(void) {
    static const char config[] = "{\"model_type\": \"llama\", \"num_hidden_layers\": 1, \"hidden_size\": 2, "
                                 "\"intermediate_size\": 2, \"vocab_size\": 2, \"max_position_embeddings\": 8, "
                                 "\"num_attention_heads\": 1, \"rope_theta\": 500000.0}";
    static const char vocabulary[] = "{\"pre_tokenizer\": {\"type\": \"ByteLevel\"}, \"model\": {\"vocab\": "
                                     "{\"a\": 0, \"aa\": 1}, \"merges\": [\"a a\"]}}";
    static const char tensors[] = "embed_tokens.weight 2,2 norm.weight 2 layers.0.input_layernorm.weight 2 "
                                  "layers.0.post_attention_layernorm.weight 2 layers.0.self_attn.q_proj.weight 2,2 "
                                  "layers.0.self_attn.k_proj.weight 2,2 layers.0.self_attn.v_proj.weight 2,2 "
                                  "layers.0.self_attn.o_proj.weight 2,2 layers.0.mlp.gate_proj.weight 2,2 "
                                  "layers.0.mlp.up_proj.weight 2,2 layers.0.mlp.down_proj.weight 2,2";
    char header[SAFETENSORS_HEADER_BYTES];
    const size_t data_bytes = describe_tensors(tensors, header);
    mkdir(FOLDER, 0700);
    save(FOLDER "/config.json", config, strlen(config));
    save(FOLDER "/tokenizer.json", vocabulary, strlen(vocabulary));
    save_safetensors(FOLDER "/model.safetensors", header, strlen(header), data_bytes);
}

static kq_status convert_and_open(void) {
    kq_file *made_file = NULL;
    kq_status status = kq_convert(FOLDER, FOLDER "/out.gguf", "F16", NULL, NULL);
    assert_true(access(FOLDER "/out.gguf.partial", F_OK) && !access(FOLDER "/out.gguf", F_OK) == !status);
    THEN(kq_file_open(FOLDER "/out.gguf", &made_file));
    const kq_gguf_value *value;
    for (size_t i = 0; !status && (value = kq_gguf_value_at(made_file, i)); i++) {
        double number = 0;
        if (value->type != KQ_GGUF_STRING) kq_gguf_real(value, 0, &number);
        note(value->key, strlen(value->key));
        note(&number, sizeof number);
    }
    kq_file_close(made_file);
    unlink(FOLDER "/out.gguf");
    return status;
}

static void run_job(void **job) { fail_each_allocation(*job); }

#define JOB(job) \
    { #job, run_job, .initial_state = (job) }

int main(void) {
    file = synthetic_file("qwen35moe --layers 2 --attention-interval 2 --mtp 1 --width 64 --heads 2 --kv-heads 1 "
                          "--key-heads 1 --value-heads 1 --experts 2 --expert-ffn 32 --shared-ffn 32 --mix Q8_0");
    assert_ok(kq_tokenizer_create(file, &tokenizer));
    save_checkpoint();
    const struct CMUnitTest tests[] = {JOB(tokenize), JOB(converse), JOB(generate), JOB(multiply),
                                       JOB(convert_and_open)};
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    kq_tokenizer_free(tokenizer);
    kq_file_close(file);
    return failures;
}
