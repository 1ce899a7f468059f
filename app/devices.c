/* `devices`: this machine's devices, and the formats that their kernel tables admit. */
#include <limits.h>
#include <string.h>

#include "commands.h"

enum { MARGIN = 100 }; /* the column past which a list of formats starts a new line */

typedef struct {
    kq_device_info info;
    kq_device *device; /* NULL if it is not available */
} listed_device;

static bool has_kernel(const kq_device *device, const char *op, const kq_type *type) {
    kq_kernel_info kernel;
    for (size_t i = 0; kq_device_kernel(device, i, &kernel); i++)
        if (kernel.type && kernel.type->id == type->id && !strcmp(kernel.op, op)) return true;
    return false;
}

static void print_device(const listed_device *listed) {
    const kq_device_info *info = &listed->info;
    printf("%-11s %s%s\n", info->name, listed->device ? "" : "not available: ", info->description);
    if (!listed->device) return;
    printf("%11s %.0f MiB free of %.0f", "", mebibytes(info->free_bytes), mebibytes(info->total_bytes));
    if (info->threads) printf(", %d thread%s", info->threads, info->threads > 1 ? "s" : "");
    kq_kernel_info kernel;
    for (size_t i = 0; kq_device_kernel(listed->device, i, &kernel); i++)
        if (kernel.inexact) printf("; its %s op is inexact", kernel.op);
    int column = INT_MAX;
    const kq_type *type;
    for (size_t i = 0; (type = kq_type_at(i)); i++) {
        if (!has_kernel(listed->device, "matmul", type)) continue;
        if (column > MARGIN) column = printf("\n%11s", "");
        column += printf(" %s", type->name);
    }
    putchar('\n');
}

static void print_table(const listed_device *devices, size_t count) {
    static const char *const cells[2][2] = {{"no", "embedding only"}, {"products only", "yes"}};
    fputs("| Format | Bits a weight |", stdout);
    for (size_t d = 0; d < count; d++)
        if (devices[d].device) printf(" %s |", devices[d].info.name);
    fputs("\n|---|--:|", stdout);
    for (size_t d = 0; d < count; d++)
        if (devices[d].device) fputs("---|", stdout);
    const kq_type *type;
    for (size_t i = 0; (type = kq_type_at(i)); i++) {
        printf("\n| %s | %.2f |", type->name, 8.0 * type->block_bytes / type->block_weights);
        for (size_t d = 0; d < count; d++) {
            const kq_device *device = devices[d].device;
            if (device) printf(" %s |", cells[has_kernel(device, "matmul", type)][has_kernel(device, "embed", type)]);
        }
    }
    putchar('\n');
}

int devices_command(const options *flags) {
    const size_t count = kq_device_list(NULL, 0);
    kq_device_info *infos = allocate(count, sizeof *infos);
    listed_device *devices = allocate(count, sizeof *devices);
    kq_device_list(infos, count);
    for (size_t i = 0; i < count; i++) {
        listed_device *listed = &devices[i];
        listed->info = infos[i];
        if (listed->info.available && kq_device_open(listed->info.name, 0, &listed->device))
            snprintf(listed->info.description, sizeof listed->info.description, "%s", kq_last_error());
        if (listed->device) listed->info = kq_device_describe(listed->device);
        if (!flags->markdown) print_device(listed);
    }
    if (flags->markdown) print_table(devices, count);
    for (size_t i = 0; i < count; i++) kq_device_close(devices[i].device);
    free(devices);
    free(infos);
    return EXIT_SUCCESS;
}
