/* Models from Hugging Face, kept in its standard cache, and the command that converts a folder of one. */
#pragma once

#include "keepquant.h"

/* Finds ORG/REPO[:QUANT] in the cache, or downloads it, and converts it if it is not GGUF. Prints its progress, and
 * the cause of a failure, on standard error. The caller frees *path. */
bool hub_resolve(const char *spec, char **path);

/* kq_convert, which prints its progress and the cause of a failure. */
kq_status convert_with_progress(const char *folder, const char *path, const char *mix);

/* `keepquant quantize FOLDER OUT.gguf [MIX]`, with argv[0] being "quantize". Returns the exit status. */
int quantize_command(int argc, char **argv);
