/* The queue between the HTTP threads and the one thread that runs the model. They share a lock only to pass counts and
 * pointers, and each job has room for its whole answer, so no client can hold the model up. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "serve/metrics.h"

typedef struct job job;

typedef struct {
    kq_generator *generator;
    int slots, places; /* jobs that may run, and that may exist */
    int context;
    metrics *counts;

    sem_t wake; /* a semaphore, so that a signal handler can post it */
    pthread_mutex_t lock;
    int places_taken;
    job *waiting, **waiting_end;
    job *running;
} job_queue;

/* What a job has made so far. The arrays only grow, and last as long as the job. */
typedef struct {
    const kq_token *tokens;
    const kq_logprob *logprobs;
    int count, cached;
    kq_end end;
    const char *failure;
} job_progress;

/* `queue` has its first five fields set. */
void queue_open(job_queue *queue);
/* After the last job_free. */
void queue_close(job_queue *queue);

/* For the model's thread: admits what fits and runs one batch. With nothing to do it sleeps until `wake`. */
void queue_work(job_queue *queue);

/* Takes a place for a request that is still to be read. NULL if there is none. */
job *job_create(job_queue *queue);
/* What the request points to must last until job_free. Unless `eager`, only the job's end wakes job_wait. It
 * starts nothing if memory has run out. */
bool job_start(job *work, const kq_request *request, bool eager);
/* Returns when there are more than `seen` tokens or the job has ended, or else after a twentieth of a second. */
job_progress job_wait(job *work, int seen);
/* Cancels it if it has not ended. It accepts NULL. */
void job_free(job *work);
