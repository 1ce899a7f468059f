/* A trial is one problem: the reference solves it once, and each of its checks puts it to the device in other batches.
 * A token's result does not depend on its batch, so a large batch just repeats the tokens of a small pool. */
#pragma once

#include "selftest/rig.h"

/* How much work a device can do in a few seconds. */
typedef enum { KQ_SIMULATOR = -1, KQ_EMULATOR, KQ_PROCESSOR, KQ_ACCELERATOR, KQ_NO_DEVICE } kq_device_class;

kq_device_class kq_classify_device(const kq_device *device);

/* One call of kq_selftest. */
typedef struct {
    kq_device *device, *reference;
    kq_device_class device_class;
    const char *filter;
    kq_selftest_report *report;
    void *user;
    int checks, failures;
    kq_status status; /* after an error of the device or the host, no further check runs */
} kq_suite;

enum { KQ_TRIAL_TOKENS = 512, KQ_TRIAL_SLOTS = 8, KQ_CHECK_NAME = 192 };

typedef struct kq_trial {
    kq_suite *suite;
    kq_rig rig;
    char subject[KQ_CHECK_NAME / 4], detail[KQ_CHECK_NAME / 2]; /* a check is named "subject/its batches, detail" */
    const int *lengths; /* for ops with memory: the sequences that the pool splits into, ending with 0 */
    int max_tokens;     /* in a batch, at most KQ_TRIAL_TOKENS */
    float tolerance;    /* 0, or the error that an element may have, over the largest in its row */
    /* If set, it follows each check of a batch, and may set `failure`. */
    kq_status (*check_further)(struct kq_trial *trial, int tokens, const int *sources);
    int next_token;
    uint32_t *expected[KQ_RIG_OPERANDS]; /* for each output port: [pool token][row][width] */
    bool solved;
    bool unchecked[KQ_TRIAL_TOKENS]; /* tokens of this step that are not their sequence's, so have no expected result */
    char failure[384];
} kq_trial;

/* A list of sizes or counts ends with 0. */
#define KQ_SIZES(...) ((const int[]){__VA_ARGS__, 0})
int kq_sizes_sum(const int *list);
int kq_sizes_max(const int *list);

/* Whether an op of this size would be bound to this row of the table. */
bool kq_kernel_takes(const kq_device *device, const kq_kernel *kernel, int size);

bool kq_suite_wants(const kq_suite *suite, const char *check);
/* `failure` is NULL if the check passed. Any status but KQ_OK fails it, and stops the suite. */
void kq_suite_record(kq_suite *suite, const char *check, kq_status status, const char *failure);

__attribute__((format(printf, 6, 7))) void kq_trial_begin(kq_trial *trial, kq_suite *suite, const kq_kernel *kernel,
                                                          int pool_tokens, int max_tokens, const char *detail, ...);
void kq_trial_end(kq_trial *trial);

/* One check: a batch of these tokens of the pool. */
void kq_check_batch(kq_trial *trial, const char *label, int tokens, const int *sources);
/* One check for each count: a batch of the pool's next tokens. */
void kq_check_counts(kq_trial *trial, const int *counts);
/* One check: all sequences to their ends, `slots` at a time, in runs whose lengths cycle through `chunks`. A slot
 * whose sequence has ended takes the next one. With `drafts`, runs end in tentative tokens. */
void kq_check_sequences(kq_trial *trial, const char *label, int slots, const int *chunks, bool drafts);

/* Each checks one row of the kernel table. */
typedef void kq_kernel_checks(kq_suite *suite, const kq_kernel *kernel);
kq_kernel_checks kq_check_embed, kq_check_matmul, kq_check_attention, kq_check_delta, kq_check_route, kq_check_combine,
    kq_check_pick;
