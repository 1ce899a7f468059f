/* What the syntax does to values: arithmetic, attributes, items and slices. */
#pragma once

#include "chat/jinja/value.h"

kq_value kq_operate(kq_run *run, kq_value left, kq_marked symbol, kq_value right);
/* As in Jinja, a.b prefers a method and a['b'] an item, and each falls back to the other. */
kq_value kq_attribute_of(kq_run *run, kq_value subject, kq_value name);
kq_value kq_item_of(kq_run *run, kq_value subject, kq_value key);
kq_value kq_slice_of(kq_run *run, kq_value subject, kq_value start, kq_value stop, kq_value step);
