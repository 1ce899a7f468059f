/* The kernel table of a back end that has every op, for every format. */
#pragma once

#include "backend/backend.h"

size_t kq_table_rows(void);

/* Copies each op's row into `table`; those of embed and matmul once for each format, and attention's once for
 * each width of cache. */
void kq_table_fill(kq_kernel *table, const kq_kernel op_kernels[KQ_OP_KINDS]);
