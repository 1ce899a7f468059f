#include "backend/table.h"

#include "backend/attention_math.h"

static size_t copies(int op) {
    if (op == KQ_OP_ATTENTION) return 2;
    size_t formats = 0;
    while (kq_format_at(formats)) formats++;
    return op == KQ_OP_EMBED || op == KQ_OP_MATMUL ? formats : 1;
}

size_t kq_table_rows(void) {
    size_t rows = 0;
    for (int op = 0; op < KQ_OP_KINDS; op++) rows += copies(op);
    return rows;
}

void kq_table_fill(kq_kernel *table, const kq_kernel op_kernels[KQ_OP_KINDS]) {
    for (int op = 0; op < KQ_OP_KINDS; op++)
        for (size_t i = 0, count = copies(op); i < count; i++, table++) {
            *table = op_kernels[op];
            if (op != KQ_OP_ATTENTION && count > 1) table->format = kq_format_at(i);
            if (op == KQ_OP_ATTENTION && i)
                table->byte_cache = true, table->size_step = KQ_MAX(table->size_step, KQ_LEAST_MIX);
        }
}
