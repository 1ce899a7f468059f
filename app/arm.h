/* An arm is one way of running a model: a file on a device, with its --expand and --cache-bits. Every failure here
 * exits. */
#pragma once

#include "input.h"

typedef struct {
    options flags;
    const char *path;
    char *fetched_path; /* the same, if it came from -hf */
    kq_file *file;
    kq_tokenizer *tokenizer; /* from the first arm_tokenize on */
    kq_device *device;       /* from arm_open_device on */

    /* From arm_load on: */
    kq_model *model;
    const kq_model_info *info;
    kq_sequence *sequence; /* the first */

    kq_generator *generator; /* from arm_load_generator on */
} arm;

typedef struct {
    kq_token *ids; /* the caller frees them */
    int count;
} tokens;

/* Finds or fetches the file, and reads its header. */
arm arm_open(const options *flags);
/* The arm that --against and --against-model describe; its `file` is NULL if neither was given. */
arm arm_open_other(const arm *first);
void arm_close(arm *opened);

void arm_open_device(arm *opened);
/* Without -c, the context is `wanted` tokens if they fit, and else a usual one. It fails below `needed`. */
void arm_load(arm *opened, int needed, int64_t wanted);
/* The options that a generator's model is loaded with. */
kq_model_options generator_options(const options *flags);
/* arm_load with those options, and then the generator. Only with a tokenizer does it know where a text ends. */
void arm_load_generator(arm *opened, int needed, int64_t wanted);

/* One step of the generator's only request. NULL while its prompt is being read, which it shows as progress. */
const kq_event *arm_step(const arm *opened, int prompt_length);

/* With the tokens that the model wants around a text. */
tokens arm_tokenize(arm *opened, const char *data, size_t size);
/* The text of read_input. */
tokens arm_read_tokens(arm *opened);

/* These fail unless the loaded model has every one of the tokens, or a vocabulary of the other arm's size. */
void arm_check_tokens(const arm *opened, tokens input);
void arm_check_vocabulary(const arm *opened, int other_size);

/* Appends tokens to the first sequence. The rest is as in kq_feed. */
void arm_feed(arm *opened, const kq_token *ids, int count, int outputs, float *logits, kq_token *picks);
