/* `keepquant quantize`. */
#include <stdio.h>
#include <string.h>

#include "hub.h"
#include "progress.h"
#include "support.h"
#include "text.h"

static const char usage[] = "usage: keepquant quantize FOLDER OUT.gguf [MIX]: convert a model to GGUF\n\n"
                            "FOLDER holds config.json, tokenizer.json and *.safetensors, as on Hugging Face.\n"
                            "MIX is Q4_K_M (the default), Q5_K_M, Q6_K, Q8_0, F16, BF16 or F32.\n\n"
                            "example: keepquant quantize my-finetune my-finetune.gguf Q8_0\n";

kq_status convert_with_progress(const char *folder, const char *path, const char *mix) {
    const char *slash = strrchr(path, '/');
    file_progress progress = {"converting to", slash ? slash + 1 : path};
    const kq_status status = kq_convert(folder, path, mix, progress_of_file, &progress);
    progress_clear();
    if (status != KQ_OK) report_error("%s", kq_last_error());
    return status;
}

int quantize_command(int argc, char **argv) {
    bool well_formed = argc == 3 || argc == 4;
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h")) return fputs(usage, stdout) == EOF;
        well_formed &= argv[i][0] != '-';
    }
    if (!well_formed) fail_usage("quantize takes FOLDER OUT.gguf [MIX], and no flags");
    /* The extension keeps a mix in the wrong place from becoming a file's name, and an input from being replaced. */
    if (!ends_with(argv[2], ".gguf")) fail_usage("the output's name must end in .gguf, and '%s' does not", argv[2]);
    const kq_status status = convert_with_progress(argv[1], argv[2], argc == 4 ? argv[3] : NULL);
    return status == KQ_OK ? EXIT_SUCCESS : status == KQ_ERROR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
}
