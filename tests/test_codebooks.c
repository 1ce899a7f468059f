/* The codebooks against the digests of the published tables, and the three formats that stock ggml lacks against a
 * decoder written here from their description. */
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "format/activation.h"
#include "support/devices.h"
#include "support/digest.h"
#include "support/products.h"
#include "support/test.h"

static int8_t grid[KQ_MAX_CODEBOOK_ENTRIES * 8];

static const uint32_t *codebook(const kq_format *format) {
    return (const uint32_t *)&kq_host_codebooks + format->codebook_first;
}

/* Fills `grid` with a table of eight weights an entry, in ggml's form. */
static void check_octets(const char *name, const int8_t levels[3], uint64_t digest) {
    const kq_format *format = kq_format_named(name);
    for (int i = 0; i < 8 * format->codebook_entries; i++) {
        const uint32_t rank = codebook(format)[i / 8] >> (i % 4 * 8 + i % 8 / 4 * 4) & 15;
        assert_in_range(rank, 0, 2);
        grid[i] = levels[rank % 3];
    }
    assert_int_equal(fnv1a(grid, (size_t)8 * format->codebook_entries), digest);
}

static void check_quartets(const char *name, int unit, uint64_t digest) {
    const kq_format *format = kq_format_named(name);
    for (int i = 0; i < 4 * format->codebook_entries; i++)
        grid[i] = (int8_t)(((int)(codebook(format)[i / 4] >> i % 4 * 8 & 255) - format->offset) * unit);
    assert_int_equal(fnv1a(grid, (size_t)4 * format->codebook_entries), digest);
}

static void check_levels(const char *name, uint64_t digest) {
    const kq_format *format = kq_format_named(name);
    uint8_t block[18] = {0};
    for (int i = 0; i < 16; i++) block[format->head_bytes + i] = (uint8_t)i;
    kq_plain_group group;
    kq_unpack_group(format, block, 0, &group);
    for (int i = 0; i < 16; i++) grid[i] = (int8_t)group.value[i];
    assert_int_equal(fnv1a(grid, 16), digest);
}

static const int8_t iq1_levels[] = {-1, 0, 1}, iq2_levels[] = {8, 25, 43};

static void stock_tables_have_ggmls_digests(void **state) {
    (void)state;
    check_octets("IQ2_XXS", iq2_levels, 0xbb4ee025b5ac6e8e);
    check_octets("IQ2_XS", iq2_levels, 0xc9b1ee61e79909bd);
    check_octets("IQ2_S", iq2_levels, 0x123edd38a3b62b90);
    check_octets("IQ1_S", iq1_levels, 0x6703ed863501ae2e);
    check_octets("IQ1_M", iq1_levels, 0x6703ed863501ae2e);
    check_quartets("IQ3_XXS", 2, 0xdfa5dc83d6a155d5);
    check_quartets("IQ3_S", 1, 0xfa37020c25b44829);
    check_levels("IQ4_NL", 0x055d06d2d8fa0f75);
    check_levels("MXFP4", 0x3f0e3c08af1e5eb5);
}

/* We compute what ggml keeps as the table ksigns_iq2xs. */
static void the_eighth_sign_has_ggmls_digest(void **state) {
    (void)state;
    uint8_t signs[128] = {0}, block[66] = {0};
    for (size_t stored = 0; stored < sizeof signs; stored++) {
        block[6] = (uint8_t)stored;
        kq_plain_group group;
        kq_unpack_group(kq_format_named("IQ2_XXS"), block, 0, &group);
        for (int i = 0; i < 8; i++) signs[stored] |= (group.value[i] < 0) << i;
    }
    assert_int_equal(fnv1a(signs, sizeof signs), 0xf19ba8f8c3292ba5);
}

/* ---- The fork's formats ---- */

enum { BLOCKS = 8, COLUMNS = 256 * BLOCKS, ROWS = 64 };

typedef struct {
    const char *name;
    uint64_t digest;
    size_t block_bytes;
    int high_bits;  /* of an index, in byte 34 + b */
    int nibbles_at; /* 0 if the scale and sign are the top of byte 34 + b */
} fork_format;

/* Sub-block b: its 32 grid values, its scale, and the sign of its shift by an eighth. */
static void read_sub_block(const fork_format *fork, const uint8_t *block, size_t b, int8_t values[32], int *scale,
                           int *sign) {
    const int nibble = fork->nibbles_at ? block[fork->nibbles_at + b / 2] >> b % 2 * 4 & 15 : block[34 + b] >> 4;
    *scale = 2 * (nibble & 7) + 1;
    *sign = nibble & 8 ? -1 : 1;
    for (size_t g = 0; g < 4; g++) {
        const size_t high = fork->high_bits ? block[34 + b] >> g * fork->high_bits & ((1 << fork->high_bits) - 1) : 0;
        memcpy(values + 8 * g, grid + 8 * (block[2 + 4 * b + g] + 256 * high), 8);
    }
}

/* Decodes a block, and returns its term of the dot with `x`. */
static float read_block(const fork_format *fork, const uint8_t *block, const float *x, float *weights) {
    const float d = kq_from_f16(block[0] | block[1] << 8);
    kq_activation_block activations;
    kq_quantize_wide(x, &activations);
    int32_t whole = 0, eighths = 0;
    for (size_t b = 0; b < 8; b++) {
        int8_t values[32];
        int scale, sign;
        read_sub_block(fork, block, b, values, &scale, &sign);
        for (size_t j = 0; j < 32; j++) {
            weights[32 * b + j] = d * (float)scale * ((float)values[j] + (float)sign / 8);
            whole += scale * values[j] * activations.code[32 * b + j];
            eighths += scale * sign * activations.code[32 * b + j];
        }
    }
    return d * activations.d * ((float)whole + (float)eighths / 8);
}

static void fork_formats_follow_their_description(void **state) {
    (void)state;
    static const fork_format forks[] = {{"IQ1_XS", 0x06572f3a86c77edf, 46, 2, 42},
                                        {"IQ1_XXS", 0xa4b8c81564a7685c, 42, 1, 0},
                                        {"IQ1_XXXS", 0x24421301ff77509c, 38, 0, 34}};
    if (!kq_format_named(forks->name)) skip();
    for (const fork_format *fork = forks; fork < forks + KQ_COUNT(forks); fork++) {
        check_octets(fork->name, iq1_levels, fork->digest);
        const kq_format *format = kq_format_named(fork->name);
        assert_int_equal(format->type.id, 64 + (fork - forks));
        assert_int_equal(format->type.block_bytes, fork->block_bytes);
        uint8_t *blocks = random_blocks(format, (int64_t)ROWS * COLUMNS, 1);
        float *x = random_floats(COLUMNS, 2), dots[ROWS] = {0};
        for (size_t i = 0; i < (size_t)ROWS * BLOCKS; i++) {
            float expected[256], got[256];
            dots[i / BLOCKS] += read_block(fork, blocks + i * fork->block_bytes, x + i % BLOCKS * 256, expected);
            kq_decode_row(format, blocks + i * fork->block_bytes, 256, got);
            check_same_bits(got, expected, 256, fork->name, "decoded");
        }
        for (kq_device *const *device = test_devices(); *device; device++) {
            float *got = multiply(*device, format, COLUMNS, ROWS, blocks, 1, x);
            check_same_bits(got, dots, ROWS, fork->name, kq_device_describe(*device).name);
            free(got);
        }
        free(blocks);
        free(x);
    }
}

static void a_build_without_the_forks_tables_says_where_they_are(void **state) {
    (void)state;
    if (kq_format_named("IQ1_XXXS")) skip();
    const uint8_t block[38] = {0};
    kq_matrix *matrix;
    assert_fails(kq_matrix_create(reference_device(), &(kq_matrix_shape){66, 256, 1}, block, sizeof block, &matrix),
                 KQ_ERROR_UNSUPPORTED, "IQ1_XXXS: this build lacks its codebook");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stock_tables_have_ggmls_digests),
        cmocka_unit_test(the_eighth_sign_has_ggmls_digest),
        cmocka_unit_test(fork_formats_follow_their_description),
        cmocka_unit_test(a_build_without_the_forks_tables_says_where_they_are),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
