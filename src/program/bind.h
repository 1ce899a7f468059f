/* Finding an op's row in a device's kernel table. This is the only test of what a device can run. */
#pragma once

#include "backend/backend.h"

const char *kq_op_name(kq_op_kind op);

/* The first row that takes this op, format (NULL for an op without one) and size (see kq_kernel); NULL if none does. */
const kq_kernel *kq_find_kernel(const kq_device *device, kq_op_kind op, const kq_format *format, int size);
