#include "options.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <unistd.h>

typedef enum { SWITCH, TEXT, INTEGER, REAL, LIST, SIZE, SEED } value_kind;

typedef struct {
    uint64_t commands;
    const char *flag, *alias, *value_name;
    value_kind kind;
    size_t offset, size;
    const char *help;
    double least, most;
} option;

enum {
    GENERATING = RUN | CHAT | SERVE,
    WITH_MODEL = GENERATING | LOGITS | TOKENIZE | INSPECT | PERPLEXITY | BATTERY | BENCH,
    WITH_TEXT = RUN | LOGITS | TOKENIZE,
    WITH_ARMS = PERPLEXITY | BATTERY,
    MAX_TOKENS = 1 << 24,
};

#define IN(field) offsetof(options, field), sizeof((options *)0)->field

/* clang-format off */
static const option table[] = {
    {WITH_MODEL, "-m", "--model", "FILE", TEXT, IN(model_path), "a GGUF file, or any shard of a split one"},
    {WITH_MODEL, "-hf", "--hf-repo", "ORG/REPO[:QUANT]", TEXT, IN(hub_spec),
     "a model on Hugging Face, downloaded once; give this or -m"},
    {WITH_MODEL | SELFTEST, "--device", "-dev", "D", TEXT, IN(device),
     "auto (default: a GPU if there is one), cpu, cpu:TIER, cuda[:N], rocm[:N], tt[:N] or ref; "
     "`keepquant devices` lists them"},
    {WITH_MODEL | SELFTEST, "-t", "--threads", "N", INTEGER, IN(threads), "CPU threads (default: all allowed)",
     0, 1024},
    {WITH_MODEL, "-c", "--ctx-size", "N", INTEGER, IN(load.context),
     "the context, in tokens for each sequence (default: what the job needs, if it fits)", 0, MAX_TOKENS},
    {WITH_MODEL, "-b", "--batch-size", "N", INTEGER, IN(load.batch), "the most tokens in one step (default 512)",
     1, 32768},
    {WITH_MODEL, "--memory-budget", NULL, "SIZE", SIZE, IN(load.memory_budget),
     "device memory the model may take, as 24G or 512M (default: what is free)"},
    {WITH_MODEL, "--expand", NULL, NULL, SWITCH, IN(load.expand),
     "decode the weights to bf16 and keep activations in float, to compare with"},
    {WITH_MODEL, "--cache-bits", NULL, "8|16", INTEGER, IN(load.cache_bits),
     "bits of each cached key and value (default 16); 8 halves the cache, and changes the logits a little", 8, 16},
    {WITH_MODEL, "-ctk", "--cache-type-k", "TYPE", TEXT, IN(key_type),
     "llama.cpp's spelling of --cache-bits: f16 or q8_0, with -ctv"},
    {WITH_MODEL, "-ctv", "--cache-type-v", "TYPE", TEXT, IN(value_type), "the same type as -ctk"},

    {WITH_TEXT, "-p", "--prompt", "TEXT", TEXT, IN(prompt), "the text (default: standard input)"},
    {WITH_TEXT | CHAT | PERPLEXITY, "-f", "--file", "FILE", TEXT, IN(text_path),
     "the text, from a file: UTF-8 or UTF-16, with any line ends, less one final newline"},
    {WITH_TEXT | PERPLEXITY, "-bf", "--binary-file", "FILE", TEXT, IN(binary_path),
     "the text, from a file, byte for byte"},
    {WITH_TEXT, "--no-parse-special", NULL, NULL, SWITCH, IN(plain_text), "keep text such as <|im_end|> as plain text"},
    {LOGITS, "--ids", NULL, "N,N,...", LIST, IN(ids), "token ids, in place of text", 0, INT_MAX},
    {LOGITS, "-o", "--output", "FILE", TEXT, IN(output_path), "where the logits go, as little-endian f32"},

    {GENERATING, "-n", "--n-predict", "N", INTEGER, IN(new_tokens),
     "the most tokens to add (default -1: until the text ends)", -1, INT_MAX},
    {RUN, "--ignore-eos", NULL, NULL, SWITCH, IN(ignore_end), "go on past the token that ends a text"},
    {GENERATING, "--temp", "--temperature", "T", REAL, IN(sampling.temperature),
     "0 takes the likeliest token (default 0.8; a file may bring its own sampling defaults)", 0, 1000},
    {RUN | CHAT, "--seed", "-s", "S", SEED, IN(sampling.seed), "the seed for sampling (default -1: random)"},
    {GENERATING, "--top-k", NULL, "N", INTEGER, IN(sampling.top_k),
     "keep the N likeliest tokens (default 40); 0 keeps all", 0, INT_MAX},
    {GENERATING, "--top-p", NULL, "P", REAL, IN(sampling.top_p),
     "keep the likeliest tokens that sum to P (default 0.95)", 0, 1},
    {GENERATING, "--min-p", NULL, "P", REAL, IN(sampling.min_p),
     "drop tokens below P times the likeliest (default 0.05)", 0, 1},
    {GENERATING, "--repeat-penalty", NULL, "X", REAL, IN(sampling.repeat_penalty),
     "divide a recent token's logit by X (default 1: off)", 0.001, 1000},
    {GENERATING, "--presence-penalty", NULL, "X", REAL, IN(sampling.presence_penalty),
     "subtract X from a recent token's logit (default 0)", -1000, 1000},
    {GENERATING, "--frequency-penalty", NULL, "X", REAL, IN(sampling.frequency_penalty),
     "subtract X for each time that it came (default 0)", -1000, 1000},
    {GENERATING, "--repeat-last-n", NULL, "N", INTEGER, IN(sampling.penalty_window),
     "tokens that count as recent (default 64); -1 for all", -1, INT_MAX},

    {CHAT, "-p", "--prompt", "TEXT", TEXT, IN(prompt), "answer this one message, and exit; so does -f"},
    {CHAT, "-sys", "--system-prompt", "TEXT", TEXT, IN(system_prompt), "the conversation's system message"},
    {CHAT | SERVE, "--chat-template-file", NULL, "FILE", TEXT, IN(template_path),
     "a Jinja template, in place of the model's own"},
    {CHAT | SERVE, "--chat-template-kwargs", NULL, "JSON", TEXT, IN(template_variables),
     "more variables for the template, as '{\"enable_thinking\": false}'"},
    {SERVE, "--host", NULL, "H", TEXT, IN(host),
     "the address to listen on (default 127.0.0.1); any but loopback needs --api-key"},
    {SERVE, "--port", NULL, "P", INTEGER, IN(port), "the port (default 8080); 0 takes a free one", 0, 65535},
    {SERVE, "--api-key", NULL, "KEY", TEXT, IN(api_key), "what clients must send (default: $KEEPQUANT_API_KEY)"},
    {SERVE, "--alias", "-a", "NAME", TEXT, IN(alias), "the model's name in answers"},
    {SERVE, "--parallel", "-np", "N", INTEGER, IN(load.sequences), "requests that run together (default 4)", 1, 1024},
    {SERVE, "--queue", NULL, "N", INTEGER, IN(queue_length), "requests that may wait (default 64)", 0, 10000},

    {INSPECT, "--parallel", "-np", "N", INTEGER, IN(load.sequences), "sequences to plan for (default 1)", 1, 1024},
    {GENERATING | INSPECT, "--no-speculation", NULL, NULL, SWITCH, IN(no_speculation),
     "draft no tokens ahead, and do not load the file's drafting (MTP) block; the text is the same"},
    {GENERATING | BENCH, "--drafts", NULL, "N", INTEGER, IN(drafts),
     "tokens to draft at each step, up to 7 (default: as many as save time)", 1, KQ_MAX_DRAFTS},
    {CHAT | SERVE | INSPECT, "--checkpoints", NULL, "N", INTEGER, IN(checkpoints),
     "recurrent states saved for prompt reuse (default: 4 a sequence, if they fit)", 0, 4096},
    {INSPECT, "--ops", NULL, NULL, SWITCH, IN(list_ops), "list the ops in place of the tensors"},

    {WITH_ARMS, "--against", NULL, "OTHER", TEXT, IN(against),
     "compare with this file on another device, with --expand (`expand`), or with the 16-bit cache (`cache16`)"},
    {WITH_ARMS, "--against-model", NULL, "FILE", TEXT, IN(against_model), "compare with another file of the model"},
    {PERPLEXITY, "--chunks", NULL, "N", INTEGER, IN(chunks), "the most chunks to score; each is -c tokens, or 512",
     1, INT_MAX},
    {BATTERY, "--oracle", NULL, "FILE", TEXT, IN(oracle_path),
     "compare with the tokens and logits that --record wrote"},
    {BATTERY, "--record", NULL, "FILE", TEXT, IN(record_path), "write the tokens and logits, and compare nothing"},
    {BATTERY, "--max-gap", NULL, "NATS", REAL, IN(max_gap),
     "fail if the other finds a pick this much less likely than its own (default 0.5)", 0, 1000},
    {BATTERY, "--prompts", NULL, NULL, SWITCH, IN(list_prompts), "print the prompts' ids, and do nothing else"},

    {BENCH, "-p", "--n-prompt", "N,...", LIST, IN(prompt_lengths), "prompt lengths (default 512)", 0, MAX_TOKENS},
    {BENCH, "-n", "--n-gen", "N,...", LIST, IN(decode_lengths), "tokens to decode (default 128)", 0, MAX_TOKENS},
    {BENCH, "-d", "--n-depth", "N,...", LIST, IN(depths), "tokens already in the context (default 0)", 0, MAX_TOKENS},
    {BENCH, "-npl", "--parallel", "N,...", LIST, IN(parallel), "sequences that decode together (default 1)", 1, 1023},
    {BENCH, "-r", "--repetitions", "N", INTEGER, IN(repetitions), "samples of each test (default 5)", 1, 100000},
    {BENCH, "--no-warmup", NULL, NULL, SWITCH, IN(no_warmup), "leave out the untimed first run of each test"},
    {BENCH, "-o", "--output", "md|json", TEXT, IN(format), "a table (default) or JSON"},
    {BENCH, "--timeline", NULL, NULL, SWITCH, IN(timeline),
     "time each op of a step, beside the least that it could take"},
    {BENCH, "--acceptance", NULL, "PERCENT,...", LIST, IN(acceptances),
     "time speculation with this share of the drafts made right", 0, 100},
    {BENCH, "--kernels", NULL, NULL, SWITCH, IN(kernels), "time matrix products alone; it needs no model"},
    {BENCH, "--type", NULL, "TYPE,...", TEXT, IN(types), "with --kernels: formats (default: all)"},
    {BENCH, "--shape", NULL, "RxC[xE],...", TEXT, IN(shapes),
     "with --kernels: rows, columns and experts (default 17408x5120,512x2048x256)"},
    {BENCH, "--tokens", NULL, "N,...", LIST, IN(token_counts), "with --kernels: token counts (default 1,8,512)",
     1, 32768},

    {SELFTEST, "--filter", NULL, "TEXT", TEXT, IN(filter), "run only the checks whose name contains TEXT"},
    {DEVICES, "--markdown", NULL, NULL, SWITCH, IN(markdown), "print the table of formats by device"},
    {INSPECT | WITH_ARMS, "--json", NULL, NULL, SWITCH, IN(json), "print the result as JSON"},
    {WITH_MODEL, "-v", "--verbose", NULL, SWITCH, IN(verbose), "print the load time and the memory used"},
    {SELFTEST, "-v", "--verbose", NULL, SWITCH, IN(verbose), "print every check"},
    {UINT_MAX, "-h", "--help", NULL, SWITCH, IN(help), "print this"},
};
/* clang-format on */

_Static_assert(COUNT(table) <= COUNT(((options *)0)->given), "options.given has a place for each row");

static double read_number(const option *row, const char *text, const char **end) {
    char *after;
    const double number = row->kind == REAL ? strtod(text, &after) : (double)strtoll(text, &after, 10);
    *end = after + (row->kind == LIST ? strspn(after, " ") : 0);
    if (after == text || (**end && (row->kind != LIST || **end != ',')) ||
        !(number >= row->least && number <= row->most)) {
        const char *wanted = row->kind == REAL ? "a number" : row->kind == LIST ? "whole numbers" : "a whole number";
        fail_usage("%s takes %s from %.10g to %.10g, not '%.40s'", row->flag, wanted, row->least, row->most, text);
    }
    return number;
}

/* A flag that is given again adds to its list. */
static void read_list(const option *row, const char *text, integer_list *list) {
    int *items = allocate((size_t)list->count + strlen(text), sizeof *items);
    if (list->items) memcpy(items, list->items, (size_t)list->count * sizeof *items);
    free(list->items);
    list->items = items;
    do {
        const int item = (int)read_number(row, text, &text);
        items[list->count++] = item;
    } while (*text++);
}

static uint64_t read_size(const option *row, const char *text) {
    static const char units[] = "KkMmGgTt";
    char *rest;
    double bytes = strtod(text, &rest);
    const char *unit = *rest ? strchr(units, *rest) : NULL;
    if (unit) {
        bytes *= (double)(1ull << 10 * ((unit - units) / 2 + 1));
        rest += 1 + (rest[1] == 'i');
    }
    if (!(bytes >= 1 && bytes < 0x1p63) || (*rest && strcasecmp(rest, "B") != 0))
        fail_usage("%s takes a size such as 24G or 512M, not '%s'", row->flag, text);
    return (uint64_t)bytes;
}

uint64_t random_seed(void) {
    uint32_t seed;
    if (getrandom(&seed, sizeof seed, 0) != sizeof seed) fail("cannot draw a seed: %s", strerror(errno));
    return seed;
}

static uint64_t read_seed(const option *row, const char *text) {
    if (!strcmp(text, "-1")) return random_seed();
    char *end;
    errno = 0;
    const uint64_t seed = strtoull(text, &end, 10);
    if (end == text || *end || errno || strchr(text, '-'))
        fail_usage("%s takes a whole number from 0 up, or -1, not '%s'", row->flag, text);
    return seed;
}

static void store(const option *row, const char *text, void *field) {
    switch (row->kind) {
    case SWITCH: *(bool *)field = true; break;
    case TEXT: *(const char **)field = text; break;
    case INTEGER: *(int *)field = (int)read_number(row, text, &text); break;
    case REAL: *(float *)field = (float)read_number(row, text, &text); break;
    case LIST: read_list(row, text, field); break;
    case SIZE: *(uint64_t *)field = read_size(row, text); break;
    case SEED: *(uint64_t *)field = read_seed(row, text); break;
    }
}

static bool spells(const char *flag, const char *argument, size_t length) {
    return flag && strlen(flag) == length && !strncmp(flag, argument, length);
}

static const option *find_option(command_id command, const char *argument, size_t length) {
    for (const option *row = table; row < table + COUNT(table); row++)
        if (row->commands & command && (spells(row->flag, argument, length) || spells(row->alias, argument, length)))
            return row;
    if (spells("-ngl", argument, length) || spells("--n-gpu-layers", argument, length))
        fail_usage("there is no %.*s: the whole model goes on one --device, by default a GPU", (int)length, argument);
    if (argument[0] == '-') fail_usage("this command has no flag '%.*s'", (int)length, argument);
    const bool takes_text = command & (WITH_TEXT | CHAT);
    fail_usage("'%.200s' follows no flag%s%s", argument, command & WITH_MODEL ? "; a model follows -m or -hf" : "",
               takes_text ? ", and a text follows -p, in quotes" : "");
}

/* llama.cpp names a cache by a type of weights. Only its width counts here. */
static int bits_of_cache_type(const char *flag, const char *name) {
    if (!name) return 16;
    const kq_type *type;
    for (size_t i = 0; (type = kq_type_at(i)); i++) {
        const int bits = (int)(8 * type->block_bytes / type->block_weights);
        if (!strcasecmp(name, type->name) && (bits == 8 || bits == 16)) return bits;
    }
    fail_usage("%s takes f16 or q8_0, not '%.40s'", flag, name);
}

static void settle_cache_bits(options *parsed) {
    const int given = parsed->load.cache_bits;
    if (given % 8) fail_usage("--cache-bits takes 8 or 16, not %d", given);
    if (!parsed->key_type && !parsed->value_type) return;
    const int bits = parsed->load.cache_bits = bits_of_cache_type("-ctk", parsed->key_type);
    if (bits != bits_of_cache_type("-ctv", parsed->value_type))
        fail_usage("keys and values share one type: give -ctk and -ctv the same, or use --cache-bits");
    if (given && given != bits) fail_usage("--cache-bits %d contradicts -ctk and -ctv", given);
}

options options_parse(command_id command, int count, char **arguments) {
    options parsed = {.new_tokens = -1,
                      .checkpoints = KQ_AUTOMATIC,
                      .max_gap = 0.5f,
                      .repetitions = 5,
                      .format = "md",
                      .host = "127.0.0.1",
                      .port = 8080,
                      .queue_length = 64};
    for (int i = 0; i < count; i++) {
        const size_t length = strcspn(arguments[i], "=");
        const option *row = find_option(command, arguments[i], length);
        const char *value = arguments[i][length] ? arguments[i] + length + 1 : "";
        if (row->kind == SWITCH && arguments[i][length]) fail_usage("%s takes no value", row->flag);
        if (row->kind != SWITCH && !arguments[i][length]) {
            if (++i == count) fail_usage("%s needs a value: %s", row->flag, row->value_name);
            value = arguments[i];
        }
        store(row, value, (char *)&parsed + row->offset);
        parsed.given[row - table] = true;
    }
    settle_cache_bits(&parsed);
    if (parsed.drafts && parsed.no_speculation) fail_usage("--drafts contradicts --no-speculation");
    return parsed;
}

void options_free(options *parsed) {
    for (const option *row = table; row < table + COUNT(table); row++)
        if (row->kind == LIST) free(((integer_list *)((char *)parsed + row->offset))->items);
}

/* Breaks the text at spaces, and indents the lines after the first. */
static void print_wrapped(const char *text, int indent, size_t width) {
    const char *space;
    while (strlen(text) > width && (space = memrchr(text, ' ', width + 1))) {
        printf("%.*s\n%*s", (int)(space - text), text, indent, "");
        text = space + 1;
    }
    puts(text);
}

/* Only a terminal gets wrapped lines: the man page and the completion read one for each flag. */
void options_print_help(command_id command) {
    enum { INDENT = 35, NARROWEST = 60 };
    struct winsize screen = {0};
    const bool wraps = !ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) && screen.ws_col >= NARROWEST;
    for (const option *row = table; row < table + COUNT(table); row++) {
        if (!(row->commands & command)) continue;
        const int width = printf("  %s%s%s %s", row->flag, row->alias ? ", " : "", row->alias ? row->alias : "",
                                 row->value_name ? row->value_name : "");
        printf("%*s", MAX(INDENT - width, 1), "");
        print_wrapped(row->help, INDENT, wraps ? screen.ws_col - INDENT - 1u : SIZE_MAX);
    }
}

kq_sampling options_sampling(const options *parsed, const kq_file *file) {
    kq_sampling sampling = kq_sampling_defaults(file);
    sampling.seed = random_seed();
    for (const option *row = table; row < table + COUNT(table); row++) {
        const size_t offset = row->offset - offsetof(options, sampling);
        if (offset < sizeof sampling && parsed->given[row - table])
            memcpy((char *)&sampling + offset, (const char *)parsed + row->offset, row->size);
    }
    return sampling;
}
