/* The line on standard error that shows how long work is going. Only a terminal gets it, and it leaves no trace. */
#pragma once

#include "keepquant.h"

/* Names the work that the next updates are about, and starts its clock. */
__attribute__((format(printf, 1, 2))) void progress_begin(const char *format, ...);

/* Draws the line, or erases it once all is done. A total of 0 is one that is not known. */
void progress_update(uint64_t done, uint64_t total);

/* Erases the line, so that a message or a result can follow. The next update draws it again. */
void progress_clear(void);

/* progress_update, for the library to call. */
kq_progress progress_callback;

/* A file in the making. Its name and size get a lasting line, in a log too. */
typedef struct {
    const char *verb, *name; /* "downloading", "model.gguf" */
    bool announced;
} file_progress;

/* The user is a file_progress, and the unit is bytes. */
kq_progress progress_of_file;
