/* keepquant-synth: GGUF models with real shapes and formats, and random weights. */
#pragma once

#include "convert/emit.h"

typedef struct {
    const char *name;
    kq_blueprint model;
} synth_preset;

/* By index from 0; NULL past the last. */
const synth_preset *synth_preset_at(size_t index);

/* Lists the model's tensors with the formats of a mix. `head` may name another format for the output matrix. */
kq_status synth_parts(const kq_blueprint *model, const char *mix_name, const char *head, kq_mix *mix, kq_part **parts,
                      size_t *count);

kq_status synth_put_vocabulary(const kq_blueprint *model, kq_gguf_writer *writer);

typedef struct {
    kq_blueprint model;
    uint64_t seed;
} synth_source;

/* The source is a synth_source. */
kq_row_maker synth_rows;
