/* Values as text, byte for byte as Python's str, repr and json.dumps write them. */
#pragma once

#include "chat/jinja/value.h"

typedef struct {
    bool json, ascii, sort_keys;
    const kq_marked *indent;         /* NULL for one line */
    kq_marked after_item, after_key; /* the separators */
} kq_print_style;

void kq_value_print(kq_run *run, kq_marked *out, kq_value value, const kq_print_style *style);
kq_marked kq_value_repr(kq_run *run, kq_value value);
kq_marked kq_value_string(kq_run *run, kq_value value);
/* The string with HTML's special characters escaped, unless it is markup already. */
kq_value kq_value_escape(kq_run *run, kq_value value);

/* Reads a number as Python's float() does, in any locale. */
bool kq_read_real(kq_marked text, double *real);
