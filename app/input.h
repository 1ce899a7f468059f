/* The text that a command works on: from -p, -f, -bf or standard input. */
#pragma once

#include "options.h"

typedef struct {
    char *data;
    size_t size;
} text;

/* The caller frees the data. */
text read_input(const options *flags);
