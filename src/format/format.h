/* Tensor formats as the rest of the program sees them: their traits, and plain host functions over file blocks.
 *
 * A quantized block is 1 to 8 groups of 32 weights. Weight = (d * scale) * (code - offset) - dmin * min, where d and
 * dmin are floats and the rest are integers. Kernels include format/codecs.h, which the build makes
 * from format/list.h. */
#pragma once

#include "format/codebooks.h"
#include "keepquant.h"

enum { KQ_GROUP = 32, KQ_WIDE_BLOCK = 256, KQ_FLOAT_SPAN = 64 };

typedef enum {
    KQ_FAMILY_WIDE,   /* blocks of 256 with integer scales inside; activations are Q8_K */
    KQ_FAMILY_NARROW, /* plain codes with a float scale for each term; activations are Q8_1 */
    KQ_FAMILY_FLOAT,  /* activations stay f32 */
} kq_family;

typedef struct {
    kq_type type;
    kq_family family;
    kq_element element; /* of a float format */

    /* A block splits, bit for bit, into a head and groups that all decode alike (see format/codec.h). */
    int head_bytes, words, aux_bits;

    int term_span;            /* weights that share a float term: 256, 32 or 16 */
    int scale_span;           /* wide formats: weights that share an integer scale and min: 16 or 32 */
    int offset, max_code;     /* codes run from 0 to max_code */
    int min_scale, max_scale; /* wide formats */
    bool has_min;

    int codebook_first, codebook_entries; /* words of kq_codebooks */
} kq_format;

/* NULL if this build has no such weight format. */
const kq_format *kq_format_find(uint32_t id);
const kq_format *kq_format_named(const char *name); /* in any case */
const kq_format *kq_format_of_element(kq_element element);
/* By index from 0; NULL past the last. */
const kq_format *kq_format_at(size_t index);

/* The name and block size of any GGUF type, also of those that are no weight format here; NULL if it is unknown. */
const kq_type *kq_type_find(uint32_t id);
/* What to tell a user whose file has a type that kq_format_find lacks. */
const char *kq_type_remedy(uint32_t id);

static inline size_t kq_row_bytes(const kq_format *format, int64_t columns) {
    return (size_t)(columns / format->type.block_weights) * (size_t)format->type.block_bytes;
}

/* 32 weights as integers. Each half of 16 has its own scale, min and factors, which may repeat. */
typedef struct {
    int16_t value[KQ_GROUP]; /* code - offset */
    int32_t scale[2], min[2];
    float d[2], dmin[2];
} kq_plain_group;

/* Group `index` of a row of quantized blocks. */
void kq_unpack_group(const kq_format *format, const void *row, int64_t index, kq_plain_group *group);

/* Any whole number of blocks to floats, as ggml's dequantize_row functions give them. */
void kq_decode_row(const kq_format *format, const void *blocks, int64_t weights, float *floats);

/* Fills blocks with random codes, and with factors that give the weights about this root mean square. */
void kq_random_blocks(const kq_format *format, void *blocks, int64_t weights, float rms, uint64_t *random_state);

/* Sets every float factor of one quantized block as near to d and dmin as the format can hold them. */
void kq_set_factors(const kq_format *format, void *block, float d, float dmin);
