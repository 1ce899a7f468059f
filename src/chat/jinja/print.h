/* Values as text, byte for byte as Python's str, repr and json.dumps write them. */
#pragma once

#include "chat/jinja/object.h"

typedef struct {
    bool json, ascii, sort_keys;
    const kq_marked *indent;         /* NULL for one line */
    kq_marked after_item, after_key; /* the separators */
} kq_print_style;

void kq_object_print(kq_sandbox *box, kq_marked *out, kq_object value, const kq_print_style *style);
kq_marked kq_object_repr(kq_sandbox *box, kq_object value);
kq_marked kq_object_string(kq_sandbox *box, kq_object value);
/* The string with HTML's special characters escaped, unless it is markup already. */
kq_object kq_object_escape(kq_sandbox *box, kq_object value);

/* Reads a number as Python's float() does, in any locale. */
bool kq_read_real(kq_marked text, double *real);
