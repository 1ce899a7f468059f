/* One arm's answers to the battery, and their file. docs/commands.md gives the layout. Every failure here exits. */
#pragma once

#include "arm.h"

enum { BATTERY_PROMPTS = 16, BATTERY_STEPS = 16 };

typedef struct {
    tokens prompt;
    kq_token picks[BATTERY_STEPS];
    float *logits; /* [BATTERY_STEPS][vocabulary]: what each pick was made from */
} answer;

typedef struct {
    int vocabulary;
    answer answers[BATTERY_PROMPTS];
} record;

record record_read(const char *path);
void record_write(const record *answered, const char *path, const char *model_path);
void record_free(record *answered);
