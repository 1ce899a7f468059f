/* The file that a command writes, one at a time. It takes its name only when complete, and a failure removes it. */
#pragma once

#include "support.h"

/* Refuses `model_path`. A device or a pipe is written directly. */
FILE *create_file(const char *path, const char *model_path);
void write_items(FILE *file, const char *path, const void *items, size_t count, size_t size);
void close_file(FILE *file, const char *path);
