/* Progress on standard error: a bar on a terminal, and one line elsewhere. */
#pragma once

#include "keepquant.h"

typedef struct {
    const char *verb, *subject; /* "downloading", "model.gguf" */
    bool started;
    double start_time, drawn_time;
    uint64_t start_bytes;
} progress_bar;

/* The user is a progress_bar, and the unit is bytes. */
kq_progress progress_show;

/* Ends the bar's line, so that a message can follow. */
void progress_end(progress_bar *bar);

/* kq_convert with a bar and a message on failure. */
kq_status convert_with_progress(const char *folder, const char *path, const char *mix);
