/* The keepquant program: finds the command, and hands it its flags. */
#include <string.h>

#include "commands.h"
#include "hub/hub.h"

typedef struct {
    const char *name, *summary, *example;
    command_id id;
    int (*run)(const options *flags);
    int (*run_unparsed)(int count, char **arguments); /* for a command that reads its own arguments */
} command;

static const command commands[] = {
    {"run", "continue a text", "-m model.gguf -p 'Once upon a time' -n 64", RUN, run_command},
    {"chat", "hold a conversation", "-hf HuggingFaceTB/SmolLM2-135M-Instruct", CHAT, chat_command},
    {"serve", "answer OpenAI's HTTP API", "-m model.gguf --port 8080 --parallel 8", SERVE, serve_command},
    {"logits", "write every position's logits, and print their SHA-256", "-m model.gguf --ids 1,2,3 -o logits.bin",
     LOGITS, logits_command},
    {"tokenize", "print a text's token ids", "-m model.gguf -p Hello", TOKENIZE, tokenize_command},
    {"inspect", "list each tensor's kernel, and say whether the model fits", "-m model.gguf -c 8192 --memory-budget 8G",
     INSPECT, inspect_command},
    {"perplexity", "score a text, alone or against another device or file",
     "-m model.gguf -f text.txt --against expand", PERPLEXITY, perplexity_command},
    {"battery", "compare 16 greedy answers with another device's or file's", "-m model.gguf --against cpu", BATTERY,
     battery_command},
    {"bench", "time prompts and decoding, or matrix products alone", "-m model.gguf -p 512 -n 128", BENCH,
     bench_command},
    {"selftest", "check every kernel of a device against the reference", "--device cpu", SELFTEST, selftest_command},
    {"devices", "list the devices, and the formats that each runs", "--markdown", DEVICES, devices_command},
    {"quantize", "convert a safetensors folder to a GGUF file", .run_unparsed = quantize_command},
};

static void print_commands(FILE *out) {
    fputs("usage: keepquant COMMAND [FLAGS]\n\nRuns GGUF models with the weights kept quantized.\n\n", out);
    for (size_t i = 0; i < COUNT(commands); i++) fprintf(out, "  %-11s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`keepquant COMMAND --help` lists a command's flags.\n`keepquant --version` prints the version.\n", out);
}

static int run(const command *chosen, int count, char **arguments) {
    if (chosen->run_unparsed) return chosen->run_unparsed(count, arguments);
    options flags = options_parse(chosen->id, count - 1, arguments + 1);
    int status = EXIT_SUCCESS;
    if (flags.help) {
        printf("usage: keepquant %s [FLAGS]: %s\n\n", chosen->name, chosen->summary);
        options_print_help(chosen->id);
        printf("\nexample: keepquant %s %s\n", chosen->name, chosen->example);
    } else {
        status = chosen->run(&flags);
    }
    options_free(&flags);
    return status;
}

static int dispatch(int count, char **arguments) {
    if (count == 2 && !strcmp(arguments[0], "help")) {
        arguments[0] = arguments[1];
        arguments[1] = "--help";
    }
    const char *name = arguments[0];
    for (size_t i = 0; i < COUNT(commands); i++)
        if (!strcmp(name, commands[i].name)) return run(&commands[i], count, arguments);
    if (!strcmp(name, "--version")) printf("keepquant %s\n", kq_version());
    else if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) print_commands(stdout);
    else if (*name == '-') fail_usage("a command, such as run or chat, must come before '%s'", name);
    else fail_usage("there is no command '%s'", name);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    watch_json_allocations();
    if (argc < 2) {
        print_commands(stderr);
        return EXIT_USAGE;
    }
    const int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) || ferror(stdout)) fail("cannot write to standard output");
    return status;
}
