/* A fuzz target is LLVMFuzzerTestOneInput and its seeds. libFuzzer drives it, or mutate.c as a quick, seeded test. */
#pragma once

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/compiler.h"
#include "gguf/writer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef void seed_taker(const void *data, size_t size);
/* Hands over inputs that the parser accepts. */
void give_seeds(seed_taker *take);

/* Inputs that a target took as far as its last property. */
extern size_t accepted_inputs;

__attribute__((noreturn)) void report_broken(const char *property, const char *file, int line);
#define require(property) ((property) ? (void)0 : report_broken(#property, __FILE__, __LINE__))

/* Whether the call succeeded. A refusal must have a message. */
bool accepted(kq_status status);

bool is_utf8(const char *text, size_t size);

/* Returns what precedes the first `separator`, or all, and leaves what follows it. */
kq_string cut(kq_string *rest, char separator);

/* Hands over a seed in which the first byte is `mode`. */
void give_text(seed_taker *take, int mode, const char *text);

/* A tiny model and its tokenizer, in which ids 0 to 255 are those bytes. They stay open. */
const kq_file *tiny_file(void);
const kq_tokenizer *tiny_tokenizer(void);

/* The model is refused, or loads within its forecast and runs, which counts the input as accepted. */
void run_model(const kq_file *file, kq_model_options options);

/* A name of this process's own. The caller removes the file. */
const char *scratch_path(void);

/* A conversation with every kind of message, as the members of a JSON object. */
extern const char sample_conversation[];
