/* A generator on a tiny model, and what its answers must be. */
#pragma once

#include "keepquant.h"

#define HYBRID "qwen35 --layers 2 --attention-interval 2"
#define DENSE "qwen3 --layers 1"

enum { MOST_ANSWERED = 128, TEST_TOP = 3, TEST_CONTEXT = 400 };

typedef struct {
    kq_token tokens[MOST_ANSWERED];
    kq_logprob logprobs[MOST_ANSWERED][1 + TEST_TOP];
    int count, steps;
    kq_event last;
} answer;

typedef struct {
    kq_file *file;
    kq_device *device;
    kq_model *model, *plain; /* the generator's, and one that is only ever fed token by token from the start */
    kq_generator *generator;
} workbench;

/* `arguments` are as for synthetic_file. A NULL device is the CPU. */
workbench open_workbench(const char *arguments, kq_device *device, kq_model_options options);
void close_workbench(workbench *bench);

/* A greedy request with logprobs. */
kq_request request_of(const kq_token *tokens, int count, int limit);
/* The same for 4 tokens, with the first `boundary_count` of these boundaries: 20, 70, 131, 160 and 190. */
kq_request with_boundaries(const kq_token *tokens, int count, int boundary_count);
/* Fills and returns TEST_CONTEXT tokens: the test tokens, but others from `same` on. */
const kq_token *edited(kq_token *tokens, int same);

uint64_t submit(const workbench *bench, kq_request request, answer *output);
void step(const workbench *bench);
void finish(const workbench *bench);

/* The answer from kq_model_step and kq_sample alone. */
answer plain_answer(const workbench *bench, kq_request request);
/* Checks an answer's tokens, and the bits of its logprobs, against the plain one. */
void check_answer(const workbench *bench, kq_request request, const answer *output);
/* Submits, finishes and checks. */
answer ask(const workbench *bench, kq_request request);
