/* keepquant: GGUF language models with the weights kept quantized on the device.
 *
 * A function that can fail returns a kq_status, and kq_last_error() then has the message. The library never prints,
 * exits or aborts on input. A device, and everything made on it, serves one thread at a time; a tokenizer may be
 * shared. Every close and free function accepts NULL. Zeroed options mean the defaults. */
#ifndef KEEPQUANT_H
#define KEEPQUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KQ_API __attribute__((visibility("default")))

/* ---- Errors ---- */

typedef enum {
    KQ_OK,
    KQ_ERROR_ARGUMENT,    /* the caller passed something invalid */
    KQ_ERROR_IO,          /* a file could not be read or written */
    KQ_ERROR_FORMAT,      /* a file is damaged, or is not what it should be */
    KQ_ERROR_UNSUPPORTED, /* valid, but nothing here runs it */
    KQ_ERROR_MEMORY,      /* it does not fit, on the host or the device */
    KQ_ERROR_DEVICE,      /* the device is absent or failed */
    KQ_ERROR_CONTEXT,     /* the tokens do not fit in the sequence */
    KQ_ERROR_NUMERIC,     /* a result is not finite */
} kq_status;

/* The message of this thread's last failure. It stays valid until the next one. */
KQ_API const char *kq_last_error(void);
KQ_API const char *kq_version(void);

/* Reports long work. `done` and `total` are in the work's own unit. */
typedef void kq_progress(void *user, uint64_t done, uint64_t total);

/* ---- Tensor types, numbered as in GGUF ---- */

typedef struct {
    uint32_t id;
    const char *name; /* "Q4_K" */
    int block_weights, block_bytes;
} kq_type;

/* The weight types of this build, by index from 0; NULL past the last. */
KQ_API const kq_type *kq_type_at(size_t index);

/* ---- Devices ---- */

typedef struct kq_device kq_device;

typedef struct {
    char name[32];         /* as kq_device_open takes it: "cpu:avx2", "cuda:0" */
    char description[256]; /* the hardware, or why it is not available */
    bool available;
    uint64_t total_bytes, free_bytes; /* only kq_device_describe knows what an accelerator has free */
    int threads;                      /* 0 for an accelerator */
} kq_device_info;

/* Lists this build's devices, absent ones too, the best first. Returns how many there are, and fills up to `room`. */
KQ_API size_t kq_device_list(kq_device_info *devices, size_t room);

/* `name` is "auto" (or NULL), "cpu", "cpu:TIER", "cuda[:N]", "rocm[:N]", "tt[:N]", or "ref" for the slow reference. A
 * named device that is absent is an error. `threads` is for the CPU: 0 takes what affinity and cgroup limits allow. */
KQ_API kq_status kq_device_open(const char *name, int threads, kq_device **device);
KQ_API void kq_device_close(kq_device *device);
KQ_API kq_device_info kq_device_describe(const kq_device *device);

/* One row of a device's kernel table. */
typedef struct {
    const char *op;      /* "matmul" */
    const kq_type *type; /* NULL for an op without quantized weights */
    const char *name;
    bool inexact; /* its results are close to the reference's, where every other kernel's are the same bits */
} kq_kernel_info;

/* Fills `kernel` with row `index`; false past the last. */
KQ_API bool kq_device_kernel(const kq_device *device, size_t index, kq_kernel_info *kernel);

/* Measures the device's ceilings: bytes read a second, and 8-bit multiplies plus adds a second. */
KQ_API kq_status kq_device_measure(kq_device *device, double *bytes_per_second, double *ops_per_second);

/* Checks every kernel of the device against the reference. `report` hears of each check, with NULL for `failure` if
 * it passed. Only checks whose name contains `filter` run, or all if it is NULL. */
typedef void kq_selftest_report(void *user, const char *check, const char *failure);
KQ_API kq_status kq_selftest(kq_device *device, const char *filter, kq_selftest_report *report, void *user);

/* ---- Matrices: the kernels alone ---- */

typedef struct kq_matrix kq_matrix;

typedef struct {
    uint32_t type;
    int64_t columns, rows;
    int experts;    /* matrices in the stack; 0 for a plain matrix */
    int max_tokens; /* the most that one product will take; 0 for 512 */
    int max_slots;  /* the most experts that a token will use; 0 for 8 */
} kq_matrix_shape;

/* Copies `size` bytes of GGUF blocks from the host to the device, still quantized. Products allocate nothing. */
KQ_API kq_status kq_matrix_create(kq_device *device, const kq_matrix_shape *shape, const void *blocks, size_t size,
                                  kq_matrix **matrix);
KQ_API void kq_matrix_free(kq_matrix *matrix);

typedef enum { KQ_F32, KQ_F16, KQ_BF16 } kq_element;

typedef struct {
    int tokens;
    const void *input; /* rows of `columns` elements */
    kq_element input_element;
    size_t input_stride; /* elements from one row to the next; 0 for dense rows */
    float *output;       /* one row of `rows` floats for each token, or for each token and slot */
    size_t output_stride;

    /* For a stack of experts: */
    const int32_t *expert_ids; /* [tokens][slots] */
    int slots;
    bool input_per_slot; /* one input row for each token and slot, in place of one for each token */

    /* With `on_device` the pointers are the device's, and the work is only queued on `stream` (a CUstream), so it can
     * be captured in a graph. A bad expert id then gives a row of NaN, and an error from kq_matrix_check. */
    bool on_device;
    void *stream;
} kq_product_args;

KQ_API kq_status kq_matrix_multiply(kq_matrix *matrix, const kq_product_args *args);

/* Waits for `stream`, and reports any bad expert id that on-device products met since the last check. */
KQ_API kq_status kq_matrix_check(kq_matrix *matrix, void *stream);

/* The median time of one product, with the weights rotated through more memory than any cache holds. */
KQ_API kq_status kq_matrix_time(kq_device *device, const kq_matrix_shape *shape, int tokens, double *seconds);

/* ---- Model files ---- */

/* A GGUF file, or all shards of a split one, with only its header read. It must outlive what is made from it. */
typedef struct kq_file kq_file;

KQ_API kq_status kq_file_open(const char *path, kq_file **file);
KQ_API void kq_file_close(kq_file *file);

/* Converts a folder in Hugging Face's layout (config.json, tokenizer.json, *.safetensors) to a GGUF file. `mix` is a
 * name such as "Q4_K_M", or NULL for that one. The file appears under `path` only when it is complete. With a
 * NULL `path` it only checks the mix and config.json. */
KQ_API kq_status kq_convert(const char *folder, const char *path, const char *mix, kq_progress *progress, void *user);

/* ---- Text ---- */

typedef int32_t kq_token;
typedef struct kq_tokenizer kq_tokenizer;

KQ_API kq_status kq_tokenizer_create(const kq_file *file, kq_tokenizer **tokenizer);
KQ_API void kq_tokenizer_free(kq_tokenizer *tokenizer);

enum {
    KQ_TOKENIZE_ADD_SPECIAL = 1,   /* add the BOS and EOS tokens that the model wants around a text */
    KQ_TOKENIZE_PARSE_CONTROL = 2, /* let text such as <|im_end|> become a control token */
};

/* Tokenizes UTF-8 text. The caller frees *tokens with free(). */
KQ_API kq_status kq_tokenize(const kq_tokenizer *tokenizer, const char *text, size_t size, unsigned flags,
                             kq_token **tokens, size_t *count);

/* A token's bytes, which may be part of a character. Empty for an id out of range. */
KQ_API const char *kq_token_bytes(const kq_tokenizer *tokenizer, kq_token token, size_t *size);
KQ_API bool kq_token_is_control(const kq_tokenizer *tokenizer, kq_token token);
KQ_API bool kq_token_ends_text(const kq_tokenizer *tokenizer, kq_token token);
/* The token that starts a text, or -1 if the model adds none. */
KQ_API kq_token kq_token_start(const kq_tokenizer *tokenizer);

/* Turns tokens into valid UTF-8 as they come: it holds back an unfinished character, and replaces bad bytes with
 * U+FFFD. Control tokens give no text. What these calls return is NUL-terminated, and valid until the next one. */
typedef struct kq_text_stream kq_text_stream;

KQ_API kq_status kq_text_stream_create(const kq_tokenizer *tokenizer, kq_text_stream **stream);
KQ_API const char *kq_text_stream_push(kq_text_stream *stream, kq_token token, size_t *size);
KQ_API const char *kq_text_stream_finish(kq_text_stream *stream, size_t *size);
KQ_API void kq_text_stream_free(kq_text_stream *stream);

/* ---- Chat ---- */

/* A parsed chat template. Threads may share it. The tokenizer must outlive it. */
typedef struct kq_chat kq_chat;

/* `source` is a Jinja template, or NULL for the file's own. */
KQ_API kq_status kq_chat_create(const kq_file *file, const kq_tokenizer *tokenizer, const char *source, kq_chat **chat);
KQ_API void kq_chat_free(kq_chat *chat);
/* Whether the template's source has that text, such as the name of a variable. */
KQ_API bool kq_chat_mentions(const kq_chat *chat, const char *text);

typedef struct {
    const char *text; /* NUL-terminated */
    size_t size;
    const kq_token *tokens;
    int count;
    const int *boundaries; /* the position after each token that ends a message, ascending */
    int boundary_count;
} kq_prompt;

/* `json` is an object of the template's variables: "messages" and "tools" as in OpenAI's API, and any others, such as
 * "enable_thinking". No text of it becomes a control token. A conversation that the template refuses is
 * KQ_ERROR_ARGUMENT. */
KQ_API kq_status kq_chat_render(const kq_chat *chat, const char *json, size_t size, kq_prompt **prompt);
KQ_API void kq_prompt_free(kq_prompt *prompt);

/* Sorts a model's tokens, as they come, into reasoning, content and tool calls, and ends them at a stop string. */
typedef struct kq_reply kq_reply;

typedef struct {
    enum { KQ_REPLY_CONTENT, KQ_REPLY_REASONING, KQ_REPLY_TOOL_CALL } kind;
    const char *text; /* the next whole characters, or all of a call's arguments as a JSON object */
    size_t size;
    const char *name; /* of the tool */
} kq_reply_part;

typedef struct {
    const kq_prompt *prompt;  /* what is being answered; with NULL, all is content */
    const char *const *stops; /* at most 16, of 1 to 256 bytes */
    int stop_count;
    void (*receive)(void *user, const kq_reply_part *part);
    void *user;
} kq_reply_options;

/* The tokenizer, the prompt and the stop strings must outlive the reply. */
KQ_API kq_status kq_reply_create(const kq_tokenizer *tokenizer, const kq_reply_options *options, kq_reply **reply);
KQ_API kq_status kq_reply_push(kq_reply *reply, kq_token token);
/* Hands over what was held back. A tool call that is unfinished or malformed comes as content. */
KQ_API kq_status kq_reply_finish(kq_reply *reply);
/* Whether a stop string came. Later tokens are ignored. */
KQ_API bool kq_reply_stopped(const kq_reply *reply);
KQ_API void kq_reply_free(kq_reply *reply);

/* ---- Sampling ---- */

typedef struct {
    float temperature; /* 0 takes the most likely token */
    int top_k;         /* 0 for no limit */
    float top_p, min_p;
    float repeat_penalty, presence_penalty, frequency_penalty;
    int penalty_window; /* how many of the last tokens the penalties see */
    uint64_t seed;
} kq_sampling;

typedef struct kq_sampler kq_sampler;

/* The file's own defaults where it has them, and llama.cpp's otherwise. `file` may be NULL. */
KQ_API kq_sampling kq_sampling_defaults(const kq_file *file);
/* Whether the result is always the highest logit, which a model can pick without handing over its logits. */
KQ_API bool kq_sampling_is_greedy(const kq_sampling *sampling);

KQ_API kq_status kq_sampler_create(const kq_sampling *sampling, int vocabulary, kq_sampler **sampler);
KQ_API void kq_sampler_free(kq_sampler *sampler);

/* Picks the token that follows `history`. It depends on the seed, the history and the logits alone. */
KQ_API kq_token kq_sample(kq_sampler *sampler, const float *logits, const kq_token *history, size_t length);

/* ---- Models ---- */

typedef struct kq_model kq_model;
typedef struct kq_sequence kq_sequence;

enum { KQ_AUTOMATIC = -1 };

typedef struct {
    int context;            /* tokens in each sequence; 0 picks a length that fits */
    int batch;              /* the most tokens in one step; 0 for 512 */
    int sequences;          /* 0 for 1 */
    uint64_t memory_budget; /* bytes on the device; 0 for what is free there */
    bool expand;            /* decode the weights to bf16 and keep activations in float */
    int cache_bits;         /* of each cached key and value: 16, or 8 for half the memory and other logits; 0 for 16 */

    /* For an early first token on the CPU: leave each matrix in the file until a second step uses it. If the file is
     * written to meanwhile, a step that needs it fails with KQ_ERROR_IO. Other devices ignore this. */
    bool lazy;

    /* For a kq_generator: */
    bool speculation; /* draft tokens ahead, with the file's MTP block if it can be loaded too */
    int checkpoints;  /* saved recurrent states, shared by the sequences; KQ_AUTOMATIC picks a number that fits */

    kq_progress *progress;
    void *progress_user;
} kq_model_options;

typedef struct {
    const char *architecture;
    int layers, vocabulary, trained_context;
    uint64_t parameters;
    int mtp_blocks;         /* multi-token prediction blocks that the file declares */
    bool mtp_present;       /* whether it also holds their tensors */
    bool mtp_loaded;        /* whether the first of them drafts */
    bool vision_present;    /* whether it bundles a vision tower, which is never loaded */
    const char *inexact_op; /* an op of the model whose kernel on this device is inexact; NULL if there is none */

    /* The options, with their defaults filled in. A model without recurrent layers needs no checkpoints. */
    int context, batch, sequences, checkpoints, cache_bits;
    bool speculation;

    /* Bytes on the device. The attention cache grows with the context; the recurrent state does not. */
    uint64_t weight_bytes, cache_bytes, state_bytes, checkpoint_bytes, scratch_bytes, total_bytes;
    uint64_t budget_bytes;
    uint64_t measured_bytes; /* what loading took from an accelerator's free memory; otherwise 0 */
    bool fits;
    int max_context; /* the longest that fits, up to the trained one or `context`; 0 if none does */

    uint64_t token_bytes; /* of weights, read to decode one token */
    uint64_t token_ops;   /* multiplies plus adds with the layers' weights, for one token */
} kq_model_info;

typedef struct {
    const char *name;
    const char *type;   /* in the file */
    const char *role;   /* "embedding", "tied", "matrix", "experts", "vector" or "unused" */
    const char *route;  /* "quantized", "float", "expanded", "decoded" (a vector, to f32), "skipped" or "refused" */
    const char *kernel; /* NULL if no kernel of its own reads it */
    int64_t shape[4];   /* contiguous dimension first; 1 where unused */
    uint64_t file_bytes, resident_bytes;
} kq_tensor_info;

typedef struct {
    kq_model_info model;
    size_t tensor_count;
    const kq_tensor_info *tensors;
    const char *refusal; /* names what the device has no kernel for; NULL if it can run everything */
    const char *program; /* the ops as text, one a line */
} kq_inspection;

/* What kq_model_load would do, from the header alone. A missing kernel or too little memory is no failure here. */
KQ_API kq_status kq_inspect(const kq_file *file, const kq_device *device, const kq_model_options *options,
                            kq_inspection **inspection);
KQ_API void kq_inspection_free(kq_inspection *inspection);

/* Refuses, before it reads a weight, a model that has no kernel for some tensor or does not fit. It takes all the
 * memory that the model will ever need. `options` may be NULL. */
KQ_API kq_status kq_model_load(const kq_file *file, kq_device *device, const kq_model_options *options,
                               kq_model **model);
KQ_API void kq_model_free(kq_model *model);
KQ_API const kq_model_info *kq_model_describe(const kq_model *model);

/* A sequence is the tokens that the model has read, and its memory of them. The model owns it, and it starts empty.
 * `index` is below the model's `sequences`; NULL otherwise. */
KQ_API kq_sequence *kq_model_sequence(kq_model *model, int index);
KQ_API int kq_sequence_length(const kq_sequence *sequence);
KQ_API const kq_token *kq_sequence_tokens(const kq_sequence *sequence);
KQ_API void kq_sequence_clear(kq_sequence *sequence);
/* Makes `to` the same as `from`, another sequence of the same model. */
KQ_API kq_status kq_sequence_copy(kq_sequence *to, const kq_sequence *from);

/* Tokens to append to a sequence, and where the results of the last `outputs` of them go. */
typedef struct {
    kq_sequence *sequence;
    const kq_token *tokens;
    int count, outputs;
    float *logits;   /* [outputs][vocabulary], or NULL */
    kq_token *picks; /* [outputs], or NULL: the highest logit, found on the device; the lowest id on a tie */
} kq_feed;

/* Runs the feeds, each of a different sequence, together and `batch` tokens at a time. A sequence's results depend on
 * its tokens alone. KQ_ERROR_ARGUMENT and KQ_ERROR_CONTEXT change nothing; any other failure clears the sequences. */
KQ_API kq_status kq_model_step(kq_model *model, const kq_feed *feeds, int count);

typedef struct {
    char shape[128];     /* the op, with its formats and sizes */
    double seconds;      /* the median */
    uint64_t bytes;      /* of weights and remembered values that it must read or write */
    uint64_t operations; /* multiplies plus adds */
} kq_op_time;

/* Times each op of a step that fits in one batch, `repetitions` times. It gives no results, and clears the feeds'
 * sequences. The caller frees *ops with free(). */
KQ_API kq_status kq_model_timeline(kq_model *model, const kq_feed *feeds, int count, int repetitions, kq_op_time **ops,
                                   int *op_count);

/* ---- Generation ---- */

/* Answers requests, one in each of a model's sequences, together. An answer depends on its request alone: not on the
 * other requests, on what is cached, or on speculation. The model's sequences are the generator's while it lasts. */
typedef struct kq_generator kq_generator;

/* The tokenizer says which tokens end a text; with NULL none does. It and the model must outlive the generator. */
KQ_API kq_status kq_generator_create(kq_model *model, const kq_tokenizer *tokenizer, kq_generator **generator);
KQ_API void kq_generator_free(kq_generator *generator);

enum { KQ_MAX_TOP_LOGPROBS = 20, KQ_MAX_DRAFTS = 7, KQ_NO_DRAFTS = -1 };

typedef struct {
    const kq_token *tokens; /* the prompt */
    int count;
    const int *boundaries; /* optional, ascending: lengths that a later prompt may share with this one */
    int boundary_count;
    kq_sampling sampling;
    int limit;       /* the most tokens to add; 0 for no limit */
    bool ignore_end; /* go on past a token that ends a text */
    bool logprobs;
    int top_logprobs;
    int drafts; /* with speculation, the tokens to draft at each step; 0 for as many as pay, or KQ_NO_DRAFTS */
    /* For tests and benchmarks: `limit` tokens that replace whatever is drafted for those places of the answer. They
     * set how many drafts are accepted, and cannot change the answer. */
    const kq_token *imposed_drafts;
    void *user;
} kq_request;

/* Copies the request, and gives it the idle sequence that has read most of its prompt. With none idle it fails with
 * KQ_ERROR_MEMORY: the caller keeps the queue. `id` may be NULL; an id is never 0 and never reused. */
KQ_API kq_status kq_generator_submit(kq_generator *generator, const kq_request *request, uint64_t *id);
/* Ends a request at once, with no further event, and keeps what it read for reuse. An ended request is ignored. */
KQ_API void kq_generator_cancel(kq_generator *generator, uint64_t id);
/* How many requests have not ended. */
KQ_API int kq_generator_active(const kq_generator *generator);

typedef struct {
    kq_token token;
    float logprob; /* from the raw logits, before penalties and temperature */
} kq_logprob;

typedef enum {
    KQ_END_NONE,
    KQ_END_TOKEN, /* the event's last token ends the text */
    KQ_END_LIMIT,
    KQ_END_CONTEXT,
    KQ_END_FAILURE, /* kq_last_error() has the message, and the generator stays usable */
} kq_end;

typedef struct {
    uint64_t id;
    void *user;
    const kq_token *tokens; /* new in this step */
    int count;
    const kq_logprob *logprobs; /* [count][1 + top_logprobs]: the token, then the likeliest first; NULL unless wanted */
    kq_end end;
    int cached;            /* tokens of the prompt that were not computed again */
    int drafted, accepted; /* so far */
} kq_event;

/* Runs one batch, and returns the number of events: one for each request that gained tokens or ended. They stay valid,
 * through any submit or cancel, until the next step. */
KQ_API int kq_generator_step(kq_generator *generator, const kq_event **events);

#ifdef __cplusplus
}
#endif

#endif
