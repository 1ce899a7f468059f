/* A user's messages: from a terminal, with line editing and history, or else from the lines of standard input. */
#pragma once

#include <histedit.h>

#include "buffer.h"
#include "input.h"

typedef struct {
    EditLine *editor; /* NULL without a terminal */
    History *history;
    bool continues;
    FILE *lines;  /* without a terminal */
    text decoded; /* what `lines` reads, if the input was UTF-16 */
} chat_input;

/* `input` starts zeroed, and must stay where it is. */
void chat_input_open(chat_input *input);
void chat_input_close(chat_input *input);

/* False at the end of the input. A line that ends in a backslash goes on, and Ctrl-C gives an empty message. */
bool chat_input_read(chat_input *input, buffer *message);
