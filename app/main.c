/* The keepquant program: finds the command, and hands it its flags. */
#include <string.h>

#include "commands.h"
#include "hub/hub.h"

typedef struct {
    const char *name, *summary;
    command_id id;
    int (*run)(const options *flags);
    int (*run_unparsed)(int count, char **arguments); /* for a command that reads its own arguments */
} command;

static const command commands[] = {
    {"run", "continue a text", RUN, run_command},
    {"chat", "hold a conversation through the model's chat template", CHAT, chat_command},
    {"serve", "answer OpenAI's HTTP API", SERVE, serve_command},
    {"logits", "write the logits of every position, and print their SHA-256", LOGITS, logits_command},
    {"tokenize", "print a text's token ids", TOKENIZE, tokenize_command},
    {"inspect", "from the header alone: each tensor's kernel, the memory needed, and whether it fits", INSPECT,
     inspect_command},
    {"perplexity", "score a text, alone or against another arm", PERPLEXITY, perplexity_command},
    {"battery", "compare 16 greedy continuations with another arm's", BATTERY, battery_command},
    {"bench", "time prompts and decoding, or matrix products alone", BENCH, bench_command},
    {"selftest", "check every kernel of a device against the reference", SELFTEST, selftest_command},
    {"devices", "list the devices, and the formats each admits", DEVICES, devices_command},
    {"quantize", "convert a safetensors folder to a GGUF file", .run_unparsed = quantize_command},
};

static void print_commands(FILE *out) {
    fputs("usage: keepquant COMMAND [FLAGS]\n\nRuns GGUF models with the weights kept quantized.\n\n", out);
    for (size_t i = 0; i < COUNT(commands); i++) fprintf(out, "  %-11s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`keepquant COMMAND --help` lists a command's flags, and `keepquant --version` prints the version.\n", out);
}

static int run(const command *chosen, int count, char **arguments) {
    if (chosen->run_unparsed) return chosen->run_unparsed(count, arguments);
    options flags = options_parse(chosen->id, count - 1, arguments + 1);
    int status = EXIT_SUCCESS;
    if (flags.help) {
        printf("usage: keepquant %s [FLAGS]: %s\n\n", chosen->name, chosen->summary);
        options_print_help(chosen->id);
    } else {
        status = chosen->run(&flags);
    }
    options_free(&flags);
    return status;
}

static int dispatch(int count, char **arguments) {
    const char *name = arguments[0];
    for (size_t i = 0; i < COUNT(commands); i++)
        if (!strcmp(name, commands[i].name)) return run(&commands[i], count, arguments);
    if (!strcmp(name, "--version")) printf("keepquant %s\n", kq_version());
    else if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) print_commands(stdout);
    else fail_usage("there is no command '%s'", name);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_commands(stderr);
        return EXIT_USAGE;
    }
    const int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) || ferror(stdout)) fail("cannot write to standard output");
    return status;
}
