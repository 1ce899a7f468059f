/* Finding an op's row in a device's kernel table. This is the only test of what a device can run. */
#pragma once

#include "backend/backend.h"

const char *kq_op_name(kq_op_kind op);

/* The first row that has the op, format and cache of `wanted`, and takes this size (see kq_kernel); NULL if none does.
 */
const kq_kernel *kq_find_row(const kq_device *device, const kq_kernel *wanted, int size);

/* The same for an op and a format, which is NULL for an op without one. */
const kq_kernel *kq_find_kernel(const kq_device *device, kq_op_kind op, const kq_format *format, int size);
/* The row of an op that has no weights. */
const kq_kernel *kq_find_op_kernel(const kq_device *device, const kq_op *op);
