/* `bench --kernels`: one matrix product at a time, by format, shape and token count. */
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "bench_support.h"
#include "buffer.h"
#include "ceiling.h"
#include "commands.h"
#include "progress.h"

enum { SLOTS = 8 };

typedef struct {
    const kq_type *type;
    kq_matrix_shape shape;
    int tokens;
} product;

/* Moves past one item of a comma list, and its comma; NULL after the last. */
static const char *next_item(const char *item) {
    const char *comma = strchr(item, ',');
    return comma ? comma + 1 : NULL;
}

static const kq_type *read_type(const char *item) {
    const size_t length = strcspn(item, ",");
    const kq_type *type;
    for (size_t i = 0; (type = kq_type_at(i)); i++)
        if (strlen(type->name) == length && !strncasecmp(type->name, item, length)) return type;
    fail_usage("there is no format '%.*s'; `keepquant devices` lists them", (int)length, item);
}

static bool is_listed(const kq_type *type, const char *types) {
    bool listed = false;
    for (const char *item = types; item; item = next_item(item)) listed |= read_type(item) == type;
    return listed;
}

static kq_matrix_shape read_shape(const char *item) {
    long sizes[3] = {0};
    size_t count = 0;
    bool valid = true;
    char *end = NULL;
    for (; count < COUNT(sizes) && (!end || *end == 'x'); count++) {
        sizes[count] = strtol(end ? end + 1 : item, &end, 10);
        valid = valid && sizes[count] > 0 && sizes[count] <= INT_MAX;
    }
    if (!valid || count < 2 || (*end && *end != ','))
        fail_usage("--shape takes ROWSxCOLUMNS or ROWSxCOLUMNSxEXPERTS, not '%s'", item);
    return (kq_matrix_shape){.rows = sizes[0], .columns = sizes[1], .experts = (int)sizes[2], .max_slots = SLOTS};
}

/* Adds an object to `results`, or prints a row if that is NULL. */
static void time_product(kq_device *device, product timed, ceiling limit, json_t *results) {
    const int tokens = timed.tokens;
    const kq_matrix_shape *shape = &timed.shape;
    double seconds;
    check(kq_matrix_time(device, shape, tokens, &seconds));
    progress_clear();

    /* Of a stack, the tokens read the expected number of distinct experts. */
    const int slots = MIN(SLOTS, shape->experts);
    const double matrices = slots ? shape->experts * (1 - pow(1 - (double)slots / shape->experts, tokens)) : 1;
    const double weights = (double)shape->rows * (double)shape->columns;
    const double bytes = matrices * weights / timed.type->block_weights * timed.type->block_bytes / seconds;
    const double ops = 2 * weights * tokens * MAX(slots, 1) / seconds;
    if (results) {
        json_array_append_new(results,
                              json_pack("{ss sI sI si si si sf sf sf sf sf}", "type", timed.type->name, "rows",
                                        (json_int_t)shape->rows, "columns", (json_int_t)shape->columns, "experts",
                                        shape->experts, "slots", slots, "tokens", tokens, "seconds", seconds,
                                        "bytes_per_second", bytes, "ops_per_second", ops, "ceiling_bytes_per_second",
                                        limit.bytes_per_second, "ceiling_ops_per_second", limit.ops_per_second));
        return;
    }
    printf("| %-8s | %6" PRId64 " | %7" PRId64 " | %7d | %6d | %10.1f | %8.1f | %8.3f |", timed.type->name, shape->rows,
           shape->columns, shape->experts, tokens, seconds * 1e6, bytes / 1e9, ops / 1e12);
    print_share(limit, bytes, ops);
}

/* An array of the products that the flags ask for. */
static buffer list_products(const options *flags) {
    const integer_list counts = list_or(flags->token_counts, (integer_list){(int[]){1, 8, 512}, 3});
    buffer products = {0};
    for (const char *item = flags->shapes ? flags->shapes : "17408x5120,512x2048x256"; item; item = next_item(item)) {
        product each = {.shape = read_shape(item)};
        for (size_t i = 0; (each.type = kq_type_at(i)); i++) {
            /* Unasked, a format whose blocks do not divide the row is left out. Asked for, it is an error. */
            if (flags->types ? !is_listed(each.type, flags->types) : each.shape.columns % each.type->block_weights != 0)
                continue;
            each.shape.type = each.type->id;
            for (int c = 0; c < counts.count; c++) {
                each.tokens = counts.items[c];
                buffer_append(&products, (const char *)&each, sizeof each);
            }
        }
    }
    return products;
}

int bench_kernels_command(const options *flags) {
    const buffer products = list_products(flags);
    json_t *results = wants_json(flags) ? json_array() : NULL;
    kq_device *device;
    check(kq_device_open(flags->device, flags->threads, &device));
    const ceiling limit = measure_ceiling(device);

    if (!results)
        puts("| format   |   rows | columns | experts | tokens |         us |     GB/s |    TOP/s |   share of ceiling "
             "|\n"
             "|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    progress_begin("timing products");
    for (size_t i = 0, count = products.size / sizeof(product); i < count; i++) {
        progress_update(i, count);
        time_product(device, ((const product *)products.data)[i], limit, results);
    }
    free(products.data);
    if (results) print_json(results, JSON_INDENT(2));
    kq_device_close(device);
    return EXIT_SUCCESS;
}
