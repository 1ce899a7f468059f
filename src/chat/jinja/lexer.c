#include "chat/jinja/lexer.h"

#include <errno.h>
#include <stdlib.h>

#include "chat/jinja/print.h"

#define DIGITS "0123456789"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS
#define SPACES " \t\n\v\f"
#define fail_syntax(in, ...) kq_sandbox_fail((in)->box, KQ_ERROR_FORMAT, __VA_ARGS__)

typedef struct {
    kq_sandbox *box;
    const char *start, *at, *end; /* *end is NUL */
    kq_lexeme *last;
} lexer;

static kq_marked span(const char *from, const char *to) { return (kq_marked){from, NULL, (size_t)(to - from)}; }

static void move_to(lexer *in, const char *to) {
    while (in->at < to) in->box->line += *in->at++ == '\n';
}

static void emit(lexer *in, kq_lexeme_kind kind, kq_object value) {
    in->last = in->last->next = kq_sandbox_allocate(in->box, sizeof *in->last);
    *in->last = (kq_lexeme){kind, in->box->line, value};
}

static void emit_spelled(lexer *in, kq_lexeme_kind kind, size_t size) {
    emit(in, kind, kq_text(span(in->at, in->at + size)));
    in->at += size;
}

static int32_t read_code(lexer *in, const char *digits, size_t least, size_t most, int base) {
    char copy[9] = "";
    const size_t count = strspn(in->at, digits);
    memcpy(copy, in->at, KQ_MIN(count, most));
    in->at += KQ_MIN(count, most);
    const long point = strtol(copy, NULL, base);
    if (count < least || point > 0x10ffff || (point >= 0xd800 && point < 0xe000))
        fail_syntax(in, "a string has a bad escape");
    return (int32_t)point;
}

/* After the backslash. */
static void read_escape(lexer *in, kq_marked *text) {
    static const char letters[] = "\\'\"nrtabfv", characters[] = "\\'\"\n\r\t\a\b\f\v";
    const char letter = *in->at, *known = memchr(letters, letter, sizeof letters - 1);
    const size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (known || digits || letter == '\n') move_to(in, in->at + 1);
    if (letter == '\n') return;
    const int32_t point = known                            ? characters[known - letters]
                          : digits                         ? read_code(in, DIGITS "abcdefABCDEF", digits, digits, 16)
                          : letter >= '0' && letter <= '7' ? read_code(in, "01234567", 1, 3, 8)
                                                           : '\\';
    kq_marked_append_point(in->box, text, point, false);
}

static void read_string(lexer *in) {
    const char stops[] = {*in->at++, '\\', 0};
    kq_marked text = kq_marked_of("");
    for (;;) {
        const char *stop = in->at + strcspn(in->at, stops);
        if (!*stop) fail_syntax(in, "a string is not closed");
        kq_marked_append(in->box, &text, span(in->at, stop));
        move_to(in, stop + 1);
        if (*stop != '\\') break;
        read_escape(in, &text);
    }
    text.room = NULL; /* renderings share it, so none may write after it */
    emit(in, KQ_LEXEME_LITERAL, kq_text(text));
}

static void read_number(lexer *in) {
    const char *whole_end = in->at + strspn(in->at, DIGITS), *end = whole_end;
    if (in->at[-1] != '.') {
        if (*end == '.' && strspn(end + 1, DIGITS)) end += 1 + strspn(end + 1, DIGITS);
        if (*end == 'e' || *end == 'E') {
            const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
            if (strspn(exponent, DIGITS)) end = exponent + strspn(exponent, DIGITS);
        }
    }
    errno = 0;
    kq_object number = end == whole_end ? kq_integer(strtoll(in->at, NULL, 10)) : kq_real(0);
    if (errno || (number.kind == KQ_REAL && !kq_read_real(span(in->at, end), &number.real)))
        kq_sandbox_fail(in->box, KQ_ERROR_UNSUPPORTED, "a number is too long");
    emit(in, KQ_LEXEME_LITERAL, number);
    in->at = end;
}

/* Moves past `closer`, which is at `at` and may have a sign before it, and past the white space that it takes. */
static void close_tag(lexer *in, const char *at, char sign) {
    const char *rest = at + 2;
    if (sign == '-') rest = kq_marked_strip(in->box, span(rest, in->end), KQ_LEFT, NULL).data;
    else if (sign != '+' && *at != '}' && *rest == '\n') rest++;
    move_to(in, rest);
}

static bool is_sign(char character) { return character == '-' || character == '+'; }

static size_t symbol_size(const char *at) {
    static const char *const pairs[] = {"**", "//", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < KQ_COUNT(pairs); i++)
        if (!strncmp(at, pairs[i], 2)) return 2;
    return strchr("+-*/%~<>=.,:|()[]{}", *at) ? 1 : 0;
}

static void read_tag(lexer *in, const char *closer) {
    for (int open_brackets = 0;;) {
        move_to(in, in->at + strspn(in->at, SPACES));
        const char first = *in->at, *unsigned_at = in->at + is_sign(first);
        if (!first) fail_syntax(in, "a tag is not closed");
        if (!open_brackets && !strncmp(unsigned_at, closer, 2)) {
            emit(in, KQ_LEXEME_SYMBOL, kq_word(closer));
            close_tag(in, unsigned_at, first);
            return;
        }
        if (first == '"' || first == '\'') read_string(in);
        else if (strchr(DIGITS, first)) read_number(in);
        else if (strchr(NAME_CHARACTERS, first)) emit_spelled(in, KQ_LEXEME_NAME, strspn(in->at, NAME_CHARACTERS));
        else if (symbol_size(in->at)) emit_spelled(in, KQ_LEXEME_SYMBOL, symbol_size(in->at));
        else fail_syntax(in, "a tag has an unexpected character");
        if (strchr("([{", first)) open_brackets++;
        else if (open_brackets && strchr(")]}", first)) open_brackets--;
    }
}

/* Emits the text up to the tag at `tag`, less the white space that the tag takes. */
static void read_text(lexer *in, const char *tag) {
    kq_marked text = span(in->at, tag);
    if (*tag && tag[2] == '-') {
        text = kq_marked_strip(in->box, text, KQ_RIGHT, NULL);
    } else if (*tag && tag[1] != '{' && tag[2] != '+') {
        const char *newline = memrchr(text.data, '\n', text.size), *line = newline ? newline + 1 : text.data;
        if ((line == in->start || line[-1] == '\n') && !kq_marked_strip(in->box, span(line, tag), KQ_LEFT, NULL).size)
            text = span(text.data, line);
    }
    if (text.size) emit(in, KQ_LEXEME_TEXT, kq_text(text));
    move_to(in, tag);
}

/* The "%}" of a tag at `tag` that holds `word` alone, or NULL. */
static const char *bare_tag_end(const char *tag, const char *word) {
    const char *at = tag + 2 + is_sign(tag[2]);
    at += strspn(at, SPACES);
    if (strncmp(at, word, strlen(word)) != 0) return NULL;
    at += strlen(word);
    at += strspn(at, SPACES);
    at += is_sign(*at);
    return strncmp(at, "%}", 2) ? NULL : at;
}

static void read_raw(lexer *in, const char *opener_end) {
    close_tag(in, opener_end, opener_end[-1] == '-' ? '-' : '+');
    for (const char *tag = in->at; (tag = strstr(tag, "{%")); tag += 2) {
        const char *end = bare_tag_end(tag, "endraw");
        if (!end) continue;
        read_text(in, tag);
        close_tag(in, end, end[-1]);
        return;
    }
    fail_syntax(in, "a raw block is not closed");
}

static void read_all(lexer *in) {
    for (;;) {
        const char *tag = in->at;
        while (*tag && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1]))) tag++;
        read_text(in, tag);
        if (!*tag) return;
        const char *inside = tag + 2 + is_sign(tag[2]), *end;
        if (tag[1] == '#') {
            if (!(end = strstr(inside, "#}"))) fail_syntax(in, "a comment is not closed");
            close_tag(in, end, end > inside ? end[-1] : 0);
        } else if (tag[1] == '%' && (end = bare_tag_end(tag, "raw"))) {
            read_raw(in, end);
        } else {
            emit_spelled(in, KQ_LEXEME_SYMBOL, 2);
            in->at = inside;
            read_tag(in, tag[1] == '%' ? "%}" : "}}");
        }
    }
}

const kq_lexeme *kq_jinja_lex(kq_sandbox *box, kq_marked source) {
    box->line = 1;
    if (memchr(source.data, 0, source.size)) kq_sandbox_fail(box, KQ_ERROR_FORMAT, "it holds a NUL byte");
    /* Jinja makes every line end a newline, and drops the last. */
    char *copy = kq_sandbox_allocate(box, source.size + 1), *end = copy;
    for (size_t i = 0; i < source.size; i++)
        if (source.data[i] != '\n' || !i || source.data[i - 1] != '\r')
            *end++ = source.data[i] == '\r' ? '\n' : source.data[i];
    if (end > copy && end[-1] == '\n') *--end = 0;

    kq_lexeme head = {0};
    lexer in = {box, copy, copy, end, &head};
    read_all(&in);
    emit(&in, KQ_LEXEME_END, kq_word("the end"));
    return head.next;
}
