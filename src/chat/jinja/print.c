#include "chat/jinja/print.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

bool kq_read_real(kq_marked text, double *real) {
    char copy[400], *end;
    if (!text.size || text.size >= sizeof copy || memchr(text.data, 'x', text.size)) return false;
    memcpy(copy, text.data, text.size);
    copy[text.size] = 0;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return false;
    *real = strtod_l(copy, &end, plain);
    freelocale(plain);
    return end == copy + text.size;
}

/* The fewest digits that read back as `real`, and the power of ten of the first. */
static int shortest_digits(double real, char digits[static 32], int *exponent) {
    char text[48];
    for (int precision = 0; precision < 17; precision++) {
        snprintf(text, sizeof text, "%.*e", precision, real);
        if (strtod(text, NULL) == real) break;
    }
    int count = 0;
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9') digits[count++] = *at;
    digits[count] = 0;
    *exponent = (int)strtol(at + 1, NULL, 10);
    return count;
}

static void print_real(kq_sandbox *box, kq_marked *out, double real, bool json) {
    static const char zeros[] = "0000000000000000";
    kq_sandbox_spend(box, 100);
    if (signbit(real) && !isnan(real)) kq_marked_put(box, out, "-");
    if (!isfinite(real)) {
        kq_marked_put(box, out, isnan(real) ? (json ? "NaN" : "nan") : (json ? "Infinity" : "inf"));
        return;
    }
    char digits[32];
    int exponent;
    const int count = shortest_digits(fabs(real), digits, &exponent), whole = exponent + 1;
    if (exponent < -4 || exponent >= 16)
        kq_marked_print(box, out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, exponent);
    else if (whole <= 0) kq_marked_print(box, out, "0.%.*s%s", -whole, zeros, digits);
    else if (whole >= count) kq_marked_print(box, out, "%s%.*s.0", digits, whole - count, zeros);
    else kq_marked_print(box, out, "%.*s.%s", whole, digits, digits + whole);
}

static bool is_printable(int32_t point) {
    const utf8proc_category_t category = utf8proc_category(point);
    return point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void print_escape(kq_sandbox *box, kq_marked *out, int32_t point, bool json) {
    static const char characters[] = "\"'\\\n\r\t\b\f", letters[] = "\"'\\nrtbf";
    const char *known = point < 0x80 ? memchr(characters, point, json ? 8 : 6) : NULL;
    if (known) kq_marked_print(box, out, "\\%c", letters[known - characters]);
    else if (!json && point < 0x100) kq_marked_print(box, out, "\\x%02x", point);
    else if (point < 0x10000) kq_marked_print(box, out, "\\u%04x", point);
    else if (!json) kq_marked_print(box, out, "\\U%08x", point);
    else kq_marked_print(box, out, "\\u%04x\\u%04x", 0xd7c0 + (point >> 10), 0xdc00 + (point & 0x3ff));
}

static void print_quoted(kq_sandbox *box, kq_marked *out, kq_marked text, const kq_print_style *style) {
    const bool doubled = style->json || (memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size));
    const char *quote = doubled ? "\"" : "'";
    kq_marked_put(box, out, quote);
    kq_sandbox_spend(box, text.size / 8);
    size_t written = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        const int32_t point = kq_marked_next(text, &end);
        const bool shown = style->json ? point >= ' ' && !(style->ascii && point > '~') : is_printable(point);
        if (shown && point != *quote && point != '\\') continue;
        kq_marked_append(box, out, kq_marked_part(text, written, start));
        print_escape(box, out, point, style->json);
        written = end;
    }
    kq_marked_append(box, out, kq_marked_part(text, written, text.size));
    kq_marked_put(box, out, quote);
}

static void print_at(kq_sandbox *box, kq_marked *out, kq_object value, const kq_print_style *style, int level);

static void break_line(kq_sandbox *box, kq_marked *out, const kq_print_style *style, int level) {
    if (!style->indent) return;
    kq_marked_put(box, out, "\n");
    kq_sandbox_spend(box, (size_t)level / 4);
    while (level--) kq_marked_append(box, out, *style->indent);
}

static void print_pair(kq_sandbox *box, kq_marked *out, const kq_object *pair, const kq_print_style *style, int level) {
    const char *quote = style->json && pair[0].kind != KQ_STRING ? "\"" : "";
    kq_marked_put(box, out, quote);
    print_at(box, out, pair[0], style, level);
    kq_marked_put(box, out, quote);
    kq_marked_append(box, out, style->after_key);
    print_at(box, out, pair[1], style, level);
}

static void print_collection(kq_sandbox *box, kq_marked *out, kq_object value, const kq_print_style *style, int level) {
    const bool is_dict = value.kind == KQ_DICT, is_tuple = value.flavour == KQ_TUPLE && !style->json;
    kq_objects *values = is_dict ? kq_object_pairs(box, value, KQ_PLAIN).values : value.values;
    if (is_dict && style->sort_keys) kq_objects_sort(box, values, kq_object_items(box, value), false);
    kq_marked_put(box, out, is_dict ? "{" : is_tuple ? "(" : "[");
    for (size_t i = 0; i < values->count; i++) {
        if (i) kq_marked_append(box, out, style->after_item);
        break_line(box, out, style, level + 1);
        if (is_dict) print_pair(box, out, values->items[i].values->items, style, level + 1);
        else print_at(box, out, values->items[i], style, level + 1);
    }
    if (values->count) break_line(box, out, style, level);
    kq_marked_put(box, out, is_dict ? "}" : !is_tuple ? "]" : values->count == 1 ? ",)" : ")");
}

static void print_at(kq_sandbox *box, kq_marked *out, kq_object value, const kq_print_style *style, int level) {
    static const char *const truths[2][2] = {{"False", "True"}, {"false", "true"}};
    kq_sandbox_enter(box);
    if (value.flavour == KQ_VIEW || value.flavour == KQ_GENERATOR)
        kq_sandbox_raise(box, "a lazy sequence is printed without the filter 'list'");
    if (value.kind == KQ_NONE) kq_marked_put(box, out, style->json ? "null" : "None");
    else if (value.kind == KQ_BOOLEAN) kq_marked_put(box, out, truths[style->json][value.integer]);
    else if (value.kind == KQ_INTEGER) kq_marked_print(box, out, "%lld", (long long)value.integer);
    else if (value.kind == KQ_REAL) print_real(box, out, value.real, style->json);
    else if (value.kind == KQ_STRING) print_quoted(box, out, value.text, style);
    else if (value.kind == KQ_LIST || value.kind == KQ_DICT) print_collection(box, out, value, style, level);
    else if (value.kind == KQ_UNDEFINED && !style->json) kq_marked_put(box, out, "Undefined");
    else kq_object_refuse(box, value, "data that can be printed");
    kq_sandbox_leave(box);
}

void kq_object_print(kq_sandbox *box, kq_marked *out, kq_object value, const kq_print_style *style) {
    print_at(box, out, value, style, 0);
}

kq_marked kq_object_repr(kq_sandbox *box, kq_object value) {
    kq_marked out = kq_marked_of("");
    print_at(box, &out, value, &(kq_print_style){.after_item = kq_marked_of(", "), .after_key = kq_marked_of(": ")}, 0);
    return out;
}

kq_marked kq_object_string(kq_sandbox *box, kq_object value) {
    if (value.kind == KQ_STRING) return value.text;
    return value.kind == KQ_UNDEFINED ? kq_marked_of("") : kq_object_repr(box, value);
}

kq_object kq_object_escape(kq_sandbox *box, kq_object value) {
    static const char characters[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.flavour == KQ_MARKUP) return value;
    const kq_marked text = kq_object_string(box, value);
    kq_marked out = kq_marked_of("");
    kq_sandbox_spend(box, text.size);
    for (size_t at = 0; at < text.size; at++) {
        const char *known = memchr(characters, text.data[at], KQ_COUNT(entities));
        kq_marked_append(box, &out,
                         known ? kq_marked_of(entities[known - characters]) : kq_marked_part(text, at, at + 1));
    }
    return (kq_object){KQ_STRING, KQ_MARKUP, .text = out};
}
