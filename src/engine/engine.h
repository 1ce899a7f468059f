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
    kq_schedule schedules[KQ_STAGES];
    int prepared; /* how many of them */
    kq_sequence *sequences;
    kq_token *histories;

    /* The batch being gathered. */
    int32_t *ids, *output_tokens;
    kq_run *runs;
    kq_destination *destinations;
    int32_t *picks;
};

static inline const kq_limits *kq_limits_of(const kq_model *model) { return &model->forecast.plan.limits; }
static inline const kq_stage *kq_stage_of(const kq_model *model, kq_stage_id id) {
    return &model->forecast.program.stages[id];
}

/* Copies one slot to another, in each op of this kind. */
kq_status kq_copy_slot(kq_model *model, kq_op_kind kind, int to, int from);

kq_status kq_check_tokens(const kq_model *model, const kq_token *tokens, int count);
kq_status kq_check_feeds(const kq_model *model, const kq_feed *feeds, int count);

/* A batch in the model's own arrays. */
static inline kq_batch kq_empty_batch(const kq_model *model) {
    return (kq_batch){.ids = model->ids, .runs = model->runs, .output_tokens = model->output_tokens};
}
/* Adds a run of tokens, with an output for each of the last `outputs`. It sets the run's `first`. */
void kq_add_run(kq_model *model, kq_batch *batch, kq_run run, const kq_token *tokens, int outputs);
/* The same at the end of a sequence, which gains all but the tentative tokens. */
void kq_extend(kq_sequence *sequence, kq_batch *batch, const kq_token *tokens, int count, int outputs, int tentative);
/* Runs a stage from its op `first` on, and reads the picks of any outputs into model->picks. */
kq_status kq_run_stage(kq_model *model, kq_stage_id id, int first, const kq_batch *batch);
/* Reads rows of a value, from row `first` on. */
kq_status kq_read_rows(kq_model *model, const kq_value *value, int first, int count, void *host);

/* Fails with KQ_ERROR_NUMERIC, and names the tensor at fault if there is one. It may read every weight. */
kq_status kq_explain_nonfinite_logits(const kq_program *program);
