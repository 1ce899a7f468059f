/* Mixes: which format each matrix of a model gets. The named ones follow llama-quantize. */
#pragma once

#include "format/format.h"

typedef enum {
    KQ_MIX_EXACT, /* norms, biases and routers, which stay f32 */
    KQ_MIX_PLAIN,
    KQ_MIX_HEAD, /* the output matrix, or the embedding table where it serves as that */
    KQ_MIX_VALUE,
    KQ_MIX_DOWN,
} kq_mix_role;

typedef enum {
    KQ_RAISE_NOTHING,
    KQ_RAISE_SOME_LAYERS, /* values and down projections, in the first and last eighth and every third layer between */
    KQ_RAISE_VALUES,      /* all values, and the first eighth of the down projections */
} kq_mix_rule;

typedef struct {
    const kq_format *base, *raised, *head;
    kq_mix_rule rule;
    int file_type; /* general.file_type; -1 if llama.cpp has no name for the mix */
} kq_mix;

/* A named mix, or else any format for every matrix but the head. Case is ignored, and NULL is the default mix. */
bool kq_mix_named(const char *name, kq_mix *mix);

/* Fails, listing the choices, unless there is a quantizer for every format of the mix. */
kq_status kq_mix_for_quantizing(const char *name, kq_mix *mix);

const kq_format *kq_mix_format(const kq_mix *mix, kq_mix_role role, int layer, int layers, int64_t columns);

/* `wanted` if such rows are whole blocks of it, or else a format with shorter blocks and more bits. */
const kq_format *kq_format_fitting(const kq_format *wanted, int64_t columns);
