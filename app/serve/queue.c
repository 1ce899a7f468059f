#include "serve/queue.h"

#include <string.h>
#include <time.h>

enum { PATIENCE_NANOSECONDS = 50000000, NANOSECONDS = 1000000000 };

struct job {
    job_queue *queue;
    job *next;
    enum { NEW, WAITING, RUNNING, ABANDONED, ENDED } state; /* the model's thread frees an abandoned job */
    kq_request request;
    uint64_t id;
    double created;
    bool eager;
    pthread_cond_t changed;

    kq_token *tokens;
    kq_logprob *logprobs;
    int count, cached, drafted, accepted;
    kq_end end;
    char failure[256];
};

void queue_open(job_queue *queue) {
    if (sem_init(&queue->wake, 0, 0) || pthread_mutex_init(&queue->lock, NULL)) fail("cannot make a lock");
    queue->waiting_end = &queue->waiting;
}

static void destroy(job *work) {
    pthread_cond_destroy(&work->changed);
    free(work->tokens);
    free(work->logprobs);
    free(work);
}

/* ---- With the lock held ---- */

static void unlink_job(job *work) {
    job_queue *queue = work->queue;
    job **link = work->state == WAITING ? &queue->waiting : &queue->running;
    while (*link != work) link = &(*link)->next;
    *link = work->next;
    if (queue->waiting_end == &work->next) queue->waiting_end = link;
    queue->counts->values[work->state == WAITING ? JOBS_WAITING : JOBS_RUNNING]--;
}

static void end_job(job *work, kq_end end) {
    if (end == KQ_END_FAILURE) {
        snprintf(work->failure, sizeof work->failure, "%s", kq_last_error());
        work->queue->counts->values[JOBS_FAILED]++;
    }
    unlink_job(work);
    work->state = ENDED;
    work->end = end;
    work->queue->places_taken--;
    pthread_cond_signal(&work->changed);
}

static void cancel_abandoned(job_queue *queue) {
    for (job *work = queue->running, *next; work; work = next) {
        next = work->next;
        if (work->state != ABANDONED) continue;
        kq_generator_cancel(queue->generator, work->id);
        unlink_job(work);
        destroy(work);
    }
}

static void admit(job_queue *queue) {
    while (queue->waiting && kq_generator_active(queue->generator) < queue->slots) {
        job *work = queue->waiting;
        if (kq_generator_submit(queue->generator, &work->request, &work->id) != KQ_OK) {
            end_job(work, KQ_END_FAILURE);
            continue;
        }
        unlink_job(work);
        work->state = RUNNING;
        work->next = queue->running;
        queue->running = work;
        queue->counts->values[JOBS_RUNNING]++;
    }
}

static void count_event(const job *work, const kq_event *event) {
    metrics *counts = work->queue->counts;
    if (event->count && !work->count) {
        metrics_observe_first_token(counts, seconds_now() - work->created);
        counts->values[PROMPT_TOKENS] += work->request.count;
        counts->values[CACHED_TOKENS] += event->cached;
    }
    counts->values[GENERATED_TOKENS] += event->count;
    counts->values[DRAFTED_TOKENS] += event->drafted - work->drafted;
    counts->values[ACCEPTED_TOKENS] += event->accepted - work->accepted;
}

static void record(const kq_event *event) {
    job *work = event->user;
    count_event(work, event);
    const size_t count = (size_t)event->count, width = 1 + (size_t)work->request.top_logprobs;
    if (count) memcpy(work->tokens + work->count, event->tokens, count * sizeof *work->tokens);
    if (count && work->logprobs)
        memcpy(work->logprobs + width * work->count, event->logprobs, count * width * sizeof *work->logprobs);
    work->count += event->count;
    work->cached = event->cached;
    work->drafted = event->drafted;
    work->accepted = event->accepted;
    if (work->state == ABANDONED) return;
    if (event->end) end_job(work, event->end);
    else if (work->eager) pthread_cond_signal(&work->changed);
}

/* ---- Taking the lock ---- */

void queue_work(job_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    cancel_abandoned(queue);
    admit(queue);
    const bool idle = !queue->running;
    pthread_mutex_unlock(&queue->lock);
    if (idle) {
        sem_wait(&queue->wake);
        return;
    }
    while (!sem_trywait(&queue->wake)) {
    }

    const kq_event *events;
    const int count = kq_generator_step(queue->generator, &events);
    pthread_mutex_lock(&queue->lock);
    for (int i = 0; i < count; i++) record(&events[i]);
    pthread_mutex_unlock(&queue->lock);
}

void queue_close(job_queue *queue) {
    cancel_abandoned(queue);
    pthread_mutex_destroy(&queue->lock);
}

job *job_create(job_queue *queue) {
    job *work = allocate(1, sizeof *work);
    if (!work) return NULL;
    *work = (job){queue, .created = seconds_now(), .changed = PTHREAD_COND_INITIALIZER};

    pthread_mutex_lock(&queue->lock);
    const bool has_place = queue->places_taken < queue->places;
    queue->places_taken += has_place;
    pthread_mutex_unlock(&queue->lock);
    if (has_place) return work;
    destroy(work);
    return NULL;
}

bool job_start(job *work, const kq_request *request, bool eager) {
    job_queue *queue = work->queue;
    const int room = queue->context - request->count + 1;
    const size_t most = (size_t)(request->limit ? MIN(request->limit, room) : room);
    work->request = *request;
    work->request.user = work;
    work->eager = eager;
    work->tokens = allocate(most, sizeof *work->tokens);
    if (request->logprobs)
        work->logprobs = allocate(most * (1 + (size_t)request->top_logprobs), sizeof *work->logprobs);
    if (memory_ran_out()) return false;

    pthread_mutex_lock(&queue->lock);
    work->state = WAITING;
    *queue->waiting_end = work;
    queue->waiting_end = &work->next;
    queue->counts->values[JOBS_WAITING]++;
    pthread_mutex_unlock(&queue->lock);
    sem_post(&queue->wake);
    return true;
}

job_progress job_wait(job *work, int seen) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += (until.tv_nsec + PATIENCE_NANOSECONDS) / NANOSECONDS;
    until.tv_nsec = (until.tv_nsec + PATIENCE_NANOSECONDS) % NANOSECONDS;
    pthread_mutex_t *lock = &work->queue->lock;
    pthread_mutex_lock(lock);
    if (!work->end && (work->count == seen || !work->eager))
        pthread_cond_clockwait(&work->changed, lock, CLOCK_MONOTONIC, &until);
    const job_progress progress = {work->tokens, work->logprobs, work->count, work->cached, work->end, work->failure};
    pthread_mutex_unlock(lock);
    return progress;
}

void job_free(job *work) {
    if (!work) return;
    job_queue *queue = work->queue;
    pthread_mutex_lock(&queue->lock);
    const bool is_running = work->state == RUNNING;
    queue->places_taken -= work->state != ENDED;
    if (work->state == WAITING) unlink_job(work);
    if (is_running) work->state = ABANDONED;
    pthread_mutex_unlock(&queue->lock);
    if (!is_running) destroy(work);
}
