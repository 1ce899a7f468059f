/* What the syntax does to values: arithmetic, attributes, items and slices. */
#pragma once

#include "chat/jinja/object.h"

kq_object kq_operate(kq_sandbox *box, kq_object left, kq_marked symbol, kq_object right);
/* As in Jinja, a.b prefers a method and a['b'] an item, and each falls back to the other. */
kq_object kq_attribute_of(kq_sandbox *box, kq_object subject, kq_object name);
kq_object kq_item_of(kq_sandbox *box, kq_object subject, kq_object key);
kq_object kq_slice_of(kq_sandbox *box, kq_object subject, kq_object start, kq_object stop, kq_object step);
