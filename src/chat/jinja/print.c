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

static void print_real(kq_run *run, kq_marked *out, double real, bool json) {
    static const char zeros[] = "0000000000000000";
    kq_run_spend(run, 100);
    if (signbit(real) && !isnan(real)) kq_marked_put(run, out, "-");
    if (!isfinite(real)) {
        kq_marked_put(run, out, isnan(real) ? (json ? "NaN" : "nan") : (json ? "Infinity" : "inf"));
        return;
    }
    char digits[32];
    int exponent;
    const int count = shortest_digits(fabs(real), digits, &exponent), whole = exponent + 1;
    if (exponent < -4 || exponent >= 16)
        kq_marked_print(run, out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, exponent);
    else if (whole <= 0) kq_marked_print(run, out, "0.%.*s%s", -whole, zeros, digits);
    else if (whole >= count) kq_marked_print(run, out, "%s%.*s.0", digits, whole - count, zeros);
    else kq_marked_print(run, out, "%.*s.%s", whole, digits, digits + whole);
}

static bool is_printable(int32_t point) {
    const utf8proc_category_t category = utf8proc_category(point);
    return point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void print_escape(kq_run *run, kq_marked *out, int32_t point, bool json) {
    static const char characters[] = "\"'\\\n\r\t\b\f", letters[] = "\"'\\nrtbf";
    const char *known = point < 0x80 ? memchr(characters, point, json ? 8 : 6) : NULL;
    if (known) kq_marked_print(run, out, "\\%c", letters[known - characters]);
    else if (!json && point < 0x100) kq_marked_print(run, out, "\\x%02x", point);
    else if (point < 0x10000) kq_marked_print(run, out, "\\u%04x", point);
    else if (!json) kq_marked_print(run, out, "\\U%08x", point);
    else kq_marked_print(run, out, "\\u%04x\\u%04x", 0xd7c0 + (point >> 10), 0xdc00 + (point & 0x3ff));
}

static void print_quoted(kq_run *run, kq_marked *out, kq_marked text, const kq_print_style *style) {
    const bool doubled = style->json || (memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size));
    const char *quote = doubled ? "\"" : "'";
    kq_marked_put(run, out, quote);
    kq_run_spend(run, text.size / 8);
    size_t written = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        const int32_t point = kq_marked_next(text, &end);
        const bool shown = style->json ? point >= ' ' && !(style->ascii && point > '~') : is_printable(point);
        if (shown && point != *quote && point != '\\') continue;
        kq_marked_append(run, out, kq_marked_part(text, written, start));
        print_escape(run, out, point, style->json);
        written = end;
    }
    kq_marked_append(run, out, kq_marked_part(text, written, text.size));
    kq_marked_put(run, out, quote);
}

static void print_at(kq_run *run, kq_marked *out, kq_value value, const kq_print_style *style, int level);

static void break_line(kq_run *run, kq_marked *out, const kq_print_style *style, int level) {
    if (!style->indent) return;
    kq_marked_put(run, out, "\n");
    kq_run_spend(run, (size_t)level / 4);
    while (level--) kq_marked_append(run, out, *style->indent);
}

static void print_pair(kq_run *run, kq_marked *out, const kq_value *pair, const kq_print_style *style, int level) {
    const char *quote = style->json && pair[0].kind != KQ_STRING ? "\"" : "";
    kq_marked_put(run, out, quote);
    print_at(run, out, pair[0], style, level);
    kq_marked_put(run, out, quote);
    kq_marked_append(run, out, style->after_key);
    print_at(run, out, pair[1], style, level);
}

static void print_collection(kq_run *run, kq_marked *out, kq_value value, const kq_print_style *style, int level) {
    const bool is_dict = value.kind == KQ_DICT, is_tuple = value.flavour == KQ_TUPLE && !style->json;
    kq_values *values = is_dict ? kq_value_pairs(run, value, KQ_PLAIN).values : value.values;
    if (is_dict && style->sort_keys) kq_values_sort(run, values, kq_value_items(run, value), false);
    kq_marked_put(run, out, is_dict ? "{" : is_tuple ? "(" : "[");
    for (size_t i = 0; i < values->count; i++) {
        if (i) kq_marked_append(run, out, style->after_item);
        break_line(run, out, style, level + 1);
        if (is_dict) print_pair(run, out, values->items[i].values->items, style, level + 1);
        else print_at(run, out, values->items[i], style, level + 1);
    }
    if (values->count) break_line(run, out, style, level);
    kq_marked_put(run, out, is_dict ? "}" : !is_tuple ? "]" : values->count == 1 ? ",)" : ")");
}

static void print_at(kq_run *run, kq_marked *out, kq_value value, const kq_print_style *style, int level) {
    static const char *const truths[2][2] = {{"False", "True"}, {"false", "true"}};
    kq_run_enter(run);
    if (value.flavour == KQ_VIEW || value.flavour == KQ_GENERATOR)
        kq_run_raise(run, "a lazy sequence is printed without the filter 'list'");
    if (value.kind == KQ_NONE) kq_marked_put(run, out, style->json ? "null" : "None");
    else if (value.kind == KQ_BOOLEAN) kq_marked_put(run, out, truths[style->json][value.integer]);
    else if (value.kind == KQ_INTEGER) kq_marked_print(run, out, "%lld", (long long)value.integer);
    else if (value.kind == KQ_REAL) print_real(run, out, value.real, style->json);
    else if (value.kind == KQ_STRING) print_quoted(run, out, value.text, style);
    else if (value.kind == KQ_LIST || value.kind == KQ_DICT) print_collection(run, out, value, style, level);
    else if (value.kind == KQ_UNDEFINED && !style->json) kq_marked_put(run, out, "Undefined");
    else kq_value_refuse(run, value, "data that can be printed");
    kq_run_leave(run);
}

void kq_value_print(kq_run *run, kq_marked *out, kq_value value, const kq_print_style *style) {
    print_at(run, out, value, style, 0);
}

kq_marked kq_value_repr(kq_run *run, kq_value value) {
    kq_marked out = kq_marked_of("");
    print_at(run, &out, value, &(kq_print_style){.after_item = kq_marked_of(", "), .after_key = kq_marked_of(": ")}, 0);
    return out;
}

kq_marked kq_value_string(kq_run *run, kq_value value) {
    if (value.kind == KQ_STRING) return value.text;
    return value.kind == KQ_UNDEFINED ? kq_marked_of("") : kq_value_repr(run, value);
}

kq_value kq_value_escape(kq_run *run, kq_value value) {
    static const char characters[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.flavour == KQ_MARKUP) return value;
    const kq_marked text = kq_value_string(run, value);
    kq_marked out = kq_marked_of("");
    kq_run_spend(run, text.size);
    for (size_t at = 0; at < text.size; at++) {
        const char *known = memchr(characters, text.data[at], KQ_COUNT(entities));
        kq_marked_append(run, &out,
                         known ? kq_marked_of(entities[known - characters]) : kq_marked_part(text, at, at + 1));
    }
    return (kq_value){KQ_STRING, KQ_MARKUP, .text = out};
}
