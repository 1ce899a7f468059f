#include "chat_input.h"

#include <errno.h>
#include <locale.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };

static char *prompt_of(EditLine *editor) {
    chat_input *input;
    el_get(editor, EL_CLIENTDATA, &input);
    return input->continues ? "  " : "> ";
}

/* UTF-8 is read as it comes, since a program may wait for each answer. UTF-16, whose mark starts with a byte that
 * UTF-8 never has, is decoded whole. */
static void open_lines(chat_input *input) {
    input->lines = stdin;
    if (ungetc(getchar(), stdin) < 0xfe) return;
    input->decoded = read_input(&(options){0});
    input->lines = fmemopen(input->decoded.data, input->decoded.size, "r");
    if (!input->lines) fail("out of host memory");
}

void chat_input_open(chat_input *input) {
    if (!isatty(STDIN_FILENO)) {
        open_lines(input);
        return;
    }
    setlocale(LC_CTYPE, "C.UTF-8"); /* models read UTF-8, and libedit drops what its locale cannot spell */
    input->editor = el_init("keepquant", stdin, stderr, stderr);
    input->history = history_init();
    if (!input->editor || !input->history) fail("out of host memory");
    history(input->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(input->editor, EL_CLIENTDATA, input);
    el_set(input->editor, EL_PROMPT, prompt_of);
    el_set(input->editor, EL_EDITOR, "emacs");
    el_set(input->editor, EL_HIST, history, input->history);
    el_set(input->editor, EL_SIGNAL, 1);
    el_set(input->editor, EL_BIND, "^I", "ed-insert", NULL);
    el_source(input->editor, NULL);
}

void chat_input_close(chat_input *input) {
    if (input->decoded.data) fclose(input->lines);
    free(input->decoded.data);
    if (!input->editor) return;
    el_end(input->editor);
    history_end(input->history);
}

static bool append_line(chat_input *input, buffer *message) {
    if (input->editor) {
        const char *line = el_gets(input->editor, &(int){0});
        if (!line) return false;
        if (line[0] != '\n') history(input->history, &(HistEvent){0}, H_ENTER, line);
        buffer_append(message, line, strlen(line));
        return true;
    }
    char *line = NULL;
    const ssize_t size = getline(&line, &(size_t){0}, input->lines);
    if (size > 0) {
        const size_t mark = strncmp(line, "\xef\xbb\xbf", 3) ? 0 : 3;
        buffer_append(message, line + mark, (size_t)size - mark);
    }
    free(line);
    return size > 0;
}

static bool take_off(buffer *message, char last) {
    const bool found = message->size && message->data[message->size - 1] == last;
    if (found) message->data[--message->size] = 0;
    return found;
}

/* Lines that are waiting already were pasted with this one. */
static bool more_was_pasted(const chat_input *input) {
    int waiting = 0;
    if (input->editor) el_set(input->editor, EL_PREP_TERM, 1); /* or a last line without its end would not count */
    if (input->editor) ioctl(STDIN_FILENO, FIONREAD, &waiting);
    if (input->editor && !waiting) el_set(input->editor, EL_PREP_TERM, 0);
    return waiting > 0;
}

bool chat_input_read(chat_input *input, buffer *message) {
    message->size = 0;
    for (input->continues = false;; input->continues = true) {
        errno = 0;
        if (!append_line(input, message)) {
            const bool interrupted = errno == EINTR;
            if (input->editor) fputc('\n', stderr);
            if (interrupted) message->size = 0;
            return message->size || (interrupted && input->editor);
        }
        take_off(message, '\n');
        take_off(message, '\r');
        if (!take_off(message, '\\') && !more_was_pasted(input)) return true;
        buffer_append(message, "\n", 1);
    }
}
