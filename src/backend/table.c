#include "backend/table.h"

#include "backend/attention_math.h"

static size_t format_count(void) {
    size_t count = 0;
    while (kq_format_at(count)) count++;
    return count;
}

/* A row for each op, a further one for the byte cache, and for embed and matmul one for each further format. */
size_t kq_table_rows(void) { return KQ_OP_KINDS + 1 + 2 * (format_count() - 1); }

static kq_kernel with_format(kq_kernel row, const kq_format *format) {
    row.format = format;
    return row;
}

static kq_kernel with_byte_cache(kq_kernel row) {
    row.byte_cache = true;
    row.size_step = KQ_MAX(row.size_step, KQ_LEAST_MIX);
    return row;
}

void kq_table_fill(kq_kernel *table, const kq_kernel op_kernels[KQ_OP_KINDS]) {
    for (int op = 0; op < KQ_OP_KINDS; op++) {
        if (op == KQ_OP_EMBED || op == KQ_OP_MATMUL) {
            for (size_t i = 0; kq_format_at(i); i++) *table++ = with_format(op_kernels[op], kq_format_at(i));
        } else {
            *table++ = op_kernels[op];
        }
        if (op == KQ_OP_ATTENTION) *table++ = with_byte_cache(op_kernels[op]);
    }
}
