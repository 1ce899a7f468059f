/* The steps of kq_convert: config.json to a blueprint, the tokenizer to metadata, and checkpoint tensors to rows. */
#pragma once

#include "convert/emit.h"
#include "convert/folder.h"

/* Sets the sizes. The flags that only the tensors can tell are kq_checkpoint_survey's. */
kq_status kq_config_read(const kq_folder *folder, kq_blueprint *model);
/* What the blueprint leaves out: RoPE scaling and the publisher's sampling defaults. */
void kq_config_describe(const kq_folder *folder, const kq_blueprint *model, kq_gguf_writer *writer);
/* What Llama 3.1 divides the angle of each rotated pair by. */
void kq_config_rope_factors(const kq_folder *folder, const kq_blueprint *model, float *factors);

kq_status kq_convert_tokenizer(const kq_folder *folder, int vocabulary, kq_gguf_writer *writer);

typedef struct kq_stored_part kq_stored_part;

typedef struct {
    kq_folder *folder;
    kq_blueprint model;
    const char *prefix; /* of the language model's tensor names */
    kq_part *parts;
    kq_stored_part *origins; /* of each part */
    size_t count;
} kq_checkpoint;

/* Lists the parts and finds each one's tensors. Fails if a tensor is missing or would be left out. */
kq_status kq_checkpoint_survey(kq_checkpoint *checkpoint, const kq_mix *mix);
void kq_checkpoint_free(kq_checkpoint *checkpoint);

/* The source is a kq_checkpoint. */
kq_row_maker kq_checkpoint_rows;
