/* The table of docs/formats.md is the one that the devices' kernel tables give. With --print, this prints it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/tt/tensix/routines.h"
#include "support/test.h"

enum { ROW_BYTES = 160 };

static const char heading[] =
    "| Format | Type id | Weights a block | Bits a weight | Activations | Weights a term | CPU | CUDA and ROCm | "
    "Tenstorrent |\n|---|--:|--:|--:|---|--:|---|---|---|\n";

/* Every tier has the first's table, and both vendors' GPUs have the second's. */
static kq_device *cpu, *gpu;

static bool has_kernel(const kq_device *device, const char *op, const kq_format *format) {
    kq_kernel_info kernel;
    for (size_t i = 0; kq_device_kernel(device, i, &kernel); i++)
        if (kernel.type == &format->type && !strcmp(kernel.op, op)) return true;
    return false;
}

static const char *admitted(const kq_device *device, const kq_format *format) {
    return has_kernel(device, "matmul", format) && has_kernel(device, "embed", format) ? "yes" : "no";
}

static void write_row(const kq_format *format, char row[ROW_BYTES]) {
    static const char *const activations[] = {
        [KQ_FAMILY_WIDE] = "Q8_K", [KQ_FAMILY_NARROW] = "Q8_1", [KQ_FAMILY_FLOAT] = "f32"};
    const kq_type *type = &format->type;
    const bool is_float = format->family == KQ_FAMILY_FLOAT;
    /* A Blackhole's table exists only with a card or the simulator. This is the choice that fills it. */
    const char *blackhole = !is_float && kq_tt_storage_of(format) != KQ_TT_SPLIT ? "yes" : "slow";
    snprintf(row, ROW_BYTES, "| %s | %u | %d | %.2f | %s | %d | %s | %s | %s |\n", type->name, type->id,
             type->block_weights, 8.0 * type->block_bytes / type->block_weights, activations[format->family],
             is_float ? KQ_FLOAT_SPAN : format->term_span, admitted(cpu, format), admitted(gpu, format), blackhole);
}

static void the_page_is_current(void **state) {
    (void)state;
    if (kq_device_open("cuda:fibers0", 0, &gpu) != KQ_OK) skip();
    static char page[1 << 16];
    FILE *file = fopen(TEST_DATA "/../../docs/formats.md", "r");
    assert_non_null(file);
    assert_in_range(fread(page, 1, sizeof page - 1, file), 1, sizeof page - 2);
    fclose(file);

    const char *next = strstr(page, heading);
    assert_non_null(next);
    next += strlen(heading);
    const kq_format *format;
    for (size_t i = 0; (format = kq_format_at(i)); i++) {
        char row[ROW_BYTES];
        write_row(format, row);
        if (strncmp(next, row, strlen(row)) != 0)
            fail_msg("docs/formats.md lacks this row, or has it elsewhere: %s", row);
        next += strlen(row);
    }
    /* The page ends with the fork's formats, which a build may lack. */
    const char *rest = kq_format_named("IQ1_XS") ? "\n" : "| IQ1_XS |";
    assert_memory_equal(next, rest, strlen(rest));
}

static int print_table(void) {
    assert_ok(kq_device_open("cuda:fibers0", 0, &gpu));
    fputs(heading, stdout);
    const kq_format *format;
    for (size_t i = 0; (format = kq_format_at(i)); i++) {
        char row[ROW_BYTES];
        write_row(format, row);
        fputs(row, stdout);
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_page_is_current)};
    assert_ok(kq_device_open("cpu:scalar", 1, &cpu));
    const int status =
        argc > 1 && !strcmp(argv[1], "--print") ? print_table() : cmocka_run_group_tests(tests, NULL, NULL);
    kq_device_close(gpu);
    kq_device_close(cpu);
    return status;
}
