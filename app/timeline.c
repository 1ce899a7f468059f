#include "timeline.h"

#include <string.h>

typedef struct {
    const char *shape, *bound;
    int count;
    double seconds, floor;
} group;

static void add_op(group *sum, const kq_op_time *op, ceiling limit) {
    const double reading = limit.bytes_per_second > 0 ? (double)op->bytes / limit.bytes_per_second : 0;
    const double computing = limit.ops_per_second > 0 ? (double)op->operations / limit.ops_per_second : 0;
    sum->bound = reading > computing ? "bandwidth" : computing > 0 ? "arithmetic" : "-";
    sum->count++;
    sum->seconds += op->seconds;
    sum->floor += MAX(reading, computing);
}

static int compare_gaps(const void *first, const void *second) {
    const group *a = first, *b = second;
    return (a->seconds - a->floor < b->seconds - b->floor) - (a->seconds - a->floor > b->seconds - b->floor);
}

static void print_group(const group *row, double step_seconds) {
    const double gap = row->seconds - row->floor;
    printf("| %5d | %9.1f | %10.1f | %10.1f | %10.1f | %5.1f%% | %-10s | %s |\n", row->count,
           1e6 * row->seconds / row->count, 1e6 * row->seconds, 1e6 * row->floor, 1e6 * gap, 100 * gap / step_seconds,
           row->bound, row->shape);
}

static void print_table(const char *test, const group *groups, int count, group total) {
    printf("\n%s, in microseconds:\n\n| %5s | %9s | %10s | %10s | %10s | %6s | %-10s | op |\n", test, "ops", "each",
           "all", "floor", "gap", "share", "bound by");
    puts("|--:|--:|--:|--:|--:|--:|---|---|");
    for (int i = 0; i < count; i++) print_group(&groups[i], total.seconds);
    total.bound = "";
    print_group(&total, total.seconds);
}

void report_timeline(timeline step, json_t *results) {
    group *groups = allocate((size_t)step.count, sizeof *groups), total = {"the step"};
    int count = 0;
    for (const kq_op_time *op = step.ops; op < step.ops + step.count; op++) {
        int at = 0;
        while (at < count && strcmp(groups[at].shape, op->shape) != 0) at++;
        if (at == count) groups[count++].shape = op->shape;
        add_op(&groups[at], op, step.limit);
        add_op(&total, op, step.limit);
    }
    qsort(groups, (size_t)count, sizeof *groups, compare_gaps);
    if (!results) print_table(step.test, groups, count, total);
    for (const group *row = groups; results && row < groups + count; row++)
        json_array_append_new(results,
                              json_pack("{ss ss si sf sf ss}", "test", step.test, "op", row->shape, "count", row->count,
                                        "seconds", row->seconds, "floor_seconds", row->floor, "bound", row->bound));
    free(groups);
}
