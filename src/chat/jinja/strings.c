/* The methods of strings, and the filters that first make their subject one. */
#include <utf8proc.h>

#include "chat/jinja/builtin.h"
#include "chat/jinja/print.h"

kq_marked kq_join(kq_sandbox *box, const kq_objects *items, kq_marked separator) {
    kq_marked out = kq_marked_of("");
    kq_sandbox_spend(box, items->count);
    for (size_t i = 0; i < items->count; i++) {
        if (i) kq_marked_append(box, &out, separator);
        kq_marked_append(box, &out, kq_object_string(box, items->items[i]));
    }
    return out;
}

static kq_object join(kq_sandbox *box, const kq_call *call) {
    return kq_text(kq_join(box, kq_object_items(box, call->given[0]), call->self.text));
}

static kq_object strip(kq_sandbox *box, const kq_call *call) {
    const bool given = kq_is_given(call->given[0]);
    const kq_marked characters = given ? kq_object_text(box, call->given[0]) : (kq_marked){0};
    kq_object stripped = call->self;
    stripped.text = kq_marked_strip(box, stripped.text, call->variant, given ? &characters : NULL);
    return stripped;
}

static kq_object has_affix(kq_sandbox *box, const kq_call *call) {
    kq_object affix = call->given[0];
    const kq_objects affixes = affix.flavour == KQ_TUPLE ? *affix.values : (kq_objects){&affix, 1};
    const kq_marked text = call->self.text;
    for (size_t i = 0; i < affixes.count; i++) {
        const kq_marked part = kq_object_text(box, affixes.items[i]);
        kq_sandbox_scan(box, KQ_SANDBOX_BYTES_PER_STEP + part.size);
        if (kq_marked_has_at(text, call->variant == KQ_LEFT ? 0 : text.size - part.size, part)) return kq_boolean(true);
    }
    return kq_boolean(false);
}

static kq_object remove_affix(kq_sandbox *box, const kq_call *call) {
    const kq_marked text = call->self.text;
    const size_t size = has_affix(box, call).integer ? kq_object_text(box, call->given[0]).size : 0;
    return kq_text(call->variant == KQ_LEFT ? kq_marked_part(text, size, text.size)
                                            : kq_marked_part(text, 0, text.size - size));
}

static int64_t most_cuts(kq_sandbox *box, kq_object limit) {
    return kq_is_given(limit) ? kq_object_whole(box, limit) : -1;
}

static kq_object split_words(kq_sandbox *box, kq_marked text, int64_t cuts) {
    const kq_object words = kq_collection(box, KQ_LIST, KQ_PLAIN);
    while ((text = kq_marked_strip(box, text, KQ_LEFT, NULL)).size) {
        size_t end = words.values->count == (size_t)cuts ? text.size : 0;
        for (size_t next = end; end < text.size && !kq_is_space(kq_marked_next(text, &next));) end = next;
        kq_sandbox_spend(box, end / 8);
        kq_objects_push(box, words.values, kq_text(kq_marked_part(text, 0, end)));
        text = kq_marked_part(text, end, text.size);
    }
    return words;
}

static kq_object split_at(kq_sandbox *box, kq_marked text, kq_marked separator, int64_t cuts) {
    if (!separator.size) kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "an empty separator or pattern is not supported");
    const kq_object parts = kq_collection(box, KQ_LIST, KQ_PLAIN);
    for (size_t start = 0;;) {
        const size_t end = parts.values->count == (size_t)cuts ? SIZE_MAX : kq_marked_find(box, text, start, separator);
        kq_objects_push(box, parts.values, kq_text(kq_marked_part(text, start, KQ_MIN(end, text.size))));
        if (end == SIZE_MAX) return parts;
        start = end + separator.size;
    }
}

static kq_object split(kq_sandbox *box, const kq_call *call) {
    const int64_t cuts = most_cuts(box, call->given[1]);
    if (!kq_is_given(call->given[0])) return split_words(box, call->self.text, cuts);
    return split_at(box, call->self.text, kq_object_text(box, call->given[0]), cuts);
}

/* As for Python's str.splitlines. */
static bool ends_line(int32_t point) {
    return (point >= '\n' && point <= '\r') || (point >= 0x1c && point <= 0x1e) || point == 0x85 || point == 0x2028 ||
           point == 0x2029;
}

static kq_object split_lines(kq_sandbox *box, const kq_call *call) {
    const kq_marked text = call->self.text;
    const kq_object lines = kq_collection(box, KQ_LIST, KQ_PLAIN);
    kq_sandbox_spend(box, text.size / 8);
    size_t start = 0;
    for (size_t at = 0, next = 0; at < text.size; at = next) {
        const int32_t point = kq_marked_next(text, &next);
        if (!ends_line(point)) continue;
        kq_objects_push(box, lines.values, kq_text(kq_marked_part(text, start, at)));
        if (kq_marked_has_at(text, at, kq_marked_of("\r\n"))) next++;
        start = next;
    }
    if (start < text.size) kq_objects_push(box, lines.values, kq_text(kq_marked_part(text, start, text.size)));
    return lines;
}

static kq_object replace(kq_sandbox *box, const kq_call *call) {
    const kq_object parts =
        split_at(box, call->self.text, kq_object_string(box, call->given[0]), most_cuts(box, call->given[2]));
    if (parts.values->count == 1) return call->self;
    return kq_text(kq_join(box, parts.values, kq_object_string(box, call->given[1])));
}

static kq_object count(kq_sandbox *box, const kq_call *call) {
    return kq_integer((int64_t)split_at(box, call->self.text, kq_object_text(box, call->given[0]), -1).values->count -
                      1);
}

static kq_object find(kq_sandbox *box, const kq_call *call) {
    const size_t at = kq_marked_find(box, call->self.text, 0, kq_object_text(box, call->given[0]));
    return kq_integer(at == SIZE_MAX ? -1 : (int64_t)kq_marked_length(box, kq_marked_part(call->self.text, 0, at)));
}

typedef enum { LOWER, UPPER, CAPITALIZED, TITLE_METHOD, TITLE_FILTER } casing;

static bool starts_word(casing style, int32_t previous) {
    if (style == UPPER || previous < 0) return style != LOWER;
    if (style == TITLE_FILTER)
        return kq_is_space(previous) || (previous && previous < 0x80 && strchr("-({[<", previous));
    return style == TITLE_METHOD && utf8proc_tolower(previous) == utf8proc_toupper(previous);
}

static kq_object change_case(kq_sandbox *box, const kq_call *call) {
    enum { SHARP_S = 0xdf };
    const kq_marked text = call->self.text;
    kq_marked out = kq_marked_of("");
    kq_sandbox_spend(box, text.size / 2);
    int32_t previous = -1;
    for (size_t at = 0; at < text.size;) {
        const bool foreign = text.foreign && text.foreign[at], raised = starts_word((casing)call->variant, previous);
        const int32_t point = previous = kq_marked_next(text, &at);
        if (raised && point == SHARP_S)
            kq_marked_append_bytes(box, &out, call->variant == UPPER ? "SS" : "Ss", 2, foreign);
        else kq_marked_append_point(box, &out, raised ? utf8proc_toupper(point) : utf8proc_tolower(point), foreign);
    }
    return kq_text(out);
}

static kq_object format_argument(kq_sandbox *box, const kq_arguments *arguments, kq_marked field, size_t *next) {
    const bool numbered = field.size == 1 && field.data[0] >= '0' && field.data[0] <= '9';
    const size_t index = numbered ? (size_t)(field.data[0] - '0') : field.size ? SIZE_MAX : (*next)++;
    const kq_object value = index < arguments->positional.count
                                ? arguments->positional.items[index]
                                : kq_objects_get(box, &arguments->named, kq_text(field));
    if (value.kind == KQ_ABSENT)
        kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED, "the field {%.*s} has no value, or is not supported",
                        KQ_SHOWN(field));
    return value;
}

/* Only {}, {0} and {name}. */
static kq_object format(kq_sandbox *box, const kq_call *call) {
    const kq_marked text = call->self.text;
    kq_marked out = kq_marked_of("");
    kq_sandbox_spend(box, text.size);
    for (size_t at = 0, next = 0; at < text.size; at++) {
        kq_marked piece = kq_marked_part(text, at, at + 1);
        if ((text.data[at] == '{' || text.data[at] == '}') && kq_marked_has_at(text, at + 1, piece)) {
            at++;
        } else if (text.data[at] == '{') {
            const size_t end = kq_marked_find(box, text, at, kq_marked_of("}"));
            if (end == SIZE_MAX) kq_sandbox_raise(box, "a format's brace is not closed");
            piece = kq_object_string(box, format_argument(box, call->all, kq_marked_part(text, at + 1, end), &next));
            at = end;
        }
        kq_marked_append(box, &out, piece);
    }
    return kq_text(out);
}

static kq_object indent(kq_sandbox *box, const kq_call *call) {
    const kq_object width = call->given[0];
    kq_marked margin = width.kind == KQ_STRING ? width.text : kq_marked_of(""), out = kq_marked_of("");
    if (width.kind != KQ_STRING)
        for (int64_t i = kq_is_given(width) ? kq_object_whole(box, width) : 4; i > 0; i--)
            kq_marked_put(box, &margin, " ");
    kq_call ended = *call;
    kq_marked_put(box, &ended.self.text, "\n");
    const kq_objects *lines = split_lines(box, &ended).values;
    for (size_t i = 0; i < lines->count; i++) {
        const kq_marked line = lines->items[i].text;
        if (i) kq_marked_put(box, &out, "\n");
        if (i ? line.size || kq_object_true(call->given[2]) : kq_object_true(call->given[1]))
            kq_marked_append(box, &out, margin);
        kq_marked_append(box, &out, line);
    }
    return kq_text(out);
}

static kq_object flavoured(kq_sandbox *box, const kq_call *call) {
    (void)box;
    return call->variant ? (kq_object){KQ_STRING, KQ_MARKUP, .text = call->self.text} : call->self;
}

static kq_object escape(kq_sandbox *box, const kq_call *call) { return kq_object_escape(box, call->self); }

const kq_builtin kq_string_methods[] = {
    {"strip", strip, KQ_BOTH_SIDES, {"chars"}},
    {"lstrip", strip, KQ_LEFT, {"chars"}},
    {"rstrip", strip, KQ_RIGHT, {"chars"}},
    {"startswith", has_affix, KQ_LEFT, {"prefix"}},
    {"endswith", has_affix, KQ_RIGHT, {"suffix"}},
    {"removeprefix", remove_affix, KQ_LEFT, {"prefix"}},
    {"removesuffix", remove_affix, KQ_RIGHT, {"suffix"}},
    {"split", split, 0, {"sep", "maxsplit"}},
    {"splitlines", split_lines},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"count", count, 0, {"sub"}},
    {"find", find, 0, {"sub"}},
    {"join", join, 0, {"iterable"}},
    {"format", format, 0, {"*"}},
    {"lower", change_case, LOWER},
    {"upper", change_case, UPPER},
    {"capitalize", change_case, CAPITALIZED},
    {"title", change_case, TITLE_METHOD},
    {0},
};

const kq_builtin kq_string_filters[] = {
    {"string", flavoured, false},
    {"safe", flavoured, true},
    {"escape", escape},
    {"e", escape},
    {"trim", strip, KQ_BOTH_SIDES, {"chars"}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"indent", indent, 0, {"width", "first", "blank"}},
    {"lower", change_case, LOWER},
    {"upper", change_case, UPPER},
    {"capitalize", change_case, CAPITALIZED},
    {"title", change_case, TITLE_FILTER},
    {0},
};
