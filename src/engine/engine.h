/* A loaded model and its sequences. */
#pragma once

#include "engine/forecast.h"

struct kq_sequence {
    kq_model *model;
    int slot; /* of each op's memory */
    int length;
    kq_token *tokens; /* [context] */
    bool is_fed;      /* while a step's feeds are checked */
};

/* Where one output's results go. Either may be NULL. */
typedef struct {
    float *logits;
    kq_token *pick;
} kq_destination;

struct kq_model {
    kq_device *device;
    kq_forecast forecast;
    void *memory; /* the one device allocation */
    kq_schedule schedule;
    bool prepared;
    kq_sequence *sequences;
    kq_token *histories;

    /* The batch being gathered. */
    int32_t *ids, *output_tokens;
    kq_run *runs;
    kq_destination *destinations;
    int32_t *picks;
};

/* Fails with KQ_ERROR_NUMERIC, and names the tensor at fault if there is one. It may read every weight. */
kq_status kq_explain_nonfinite_logits(const kq_program *program);
