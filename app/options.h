/* The command line's flags. One table parses them and writes their help. */
#pragma once

#include "support.h"

/* Each command is a bit, so that a flag can name those that take it. */
typedef enum {
    RUN = 1 << 0,
    LOGITS = 1 << 1,
    TOKENIZE = 1 << 2,
    INSPECT = 1 << 3,
    PERPLEXITY = 1 << 4,
    BATTERY = 1 << 5,
    BENCH = 1 << 6,
    SELFTEST = 1 << 7,
    DEVICES = 1 << 8,
    CHAT = 1 << 9,
    SERVE = 1 << 10,
} command_id;

typedef struct {
    int *items; /* NULL if the flag was not given */
    int count;
} integer_list;

/* Zero or NULL stands for a flag that was not given, unless options_parse sets a default. */
typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding): there is one, grouped by command */
    const char *model_path, *hub_spec, *device;
    int threads;
    kq_model_options load;
    const char *key_type, *value_type; /* of the cache; options_parse turns them into load.cache_bits */
    bool help, json, verbose;

    const char *prompt, *text_path, *binary_path;
    bool plain_text;
    integer_list ids;

    int new_tokens;
    bool ignore_end, no_speculation;
    int drafts, checkpoints;
    kq_sampling sampling; /* see options_sampling */

    const char *template_path, *template_variables, *system_prompt;
    const char *host, *api_key, *alias;
    int port, queue_length;

    const char *output_path;
    bool list_ops, markdown;
    const char *filter;

    const char *against, *against_model, *oracle_path, *record_path;
    int chunks;
    float max_gap;
    bool list_prompts;

    integer_list prompt_lengths, decode_lengths, depths, parallel, token_counts, acceptances;
    int repetitions;
    const char *format, *types, *shapes;
    bool kernels, timeline, no_warmup;

    bool given[128]; /* by row of the table */
} options;

/* Parses what follows the command's name. It exits on a wrong flag. */
options options_parse(command_id command, int count, char **arguments);
void options_free(options *parsed);
void options_print_help(command_id command);

/* 32 random bits. */
uint64_t random_seed(void);

/* The file's defaults under the flags that were given, with a random seed unless one was. */
kq_sampling options_sampling(const options *parsed, const kq_file *file);
