/* The thread pool. Each thread has a share of a job's items, takes them from the front, and then steals from the back
 * of the others' shares. A waiting thread spins for about the gap between two jobs of a step, and then sleeps. */
#include "backend/pool.h"

#include "base/clock.h"
#include "base/compiler.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { APART = 2 * KQ_LINE }; /* between words that different threads write: processors fetch lines in pairs */
enum { THREAD_BYTES = KQ_SCRATCH_BYTES + KQ_STAGING_BYTES };

/* How long a waiting thread spins before it offers its core to others, and before it sleeps. */
static const double eager_seconds = 20e-6, awake_seconds = 300e-6;

/* A counter that threads wait on. */
typedef struct {
    _Alignas(APART) atomic_uint count;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} event;

typedef struct {
    const char *next;
    size_t left;
} stream;

typedef struct {
    _Alignas(APART) _Atomic uint64_t unclaimed; /* first << 32 | end */
    const char *_Atomic expected;               /* by kq_pool_expect */
    atomic_size_t expected_size;
    _Alignas(APART) kq_pool *pool;
    pthread_t thread;
    const char *fetching; /* where `ahead` started */
    stream ahead;
} member;

struct kq_pool {
    event posted, finished; /* jobs; items */
    /* Read only while holding a claim, which keeps the job from ending. */
    _Alignas(APART) kq_task *task;
    const void *job;
    int threads;
    char *scratch;
    atomic_bool closing;
    int started;
    member members[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void advance(event *e, unsigned steps) {
    atomic_fetch_add(&e->count, steps);
    if (!atomic_load(&e->sleepers)) return;
    pthread_mutex_lock(&e->lock);
    pthread_mutex_unlock(&e->lock);
    pthread_cond_broadcast(&e->changed);
}

/* Returns the count once it is no longer `seen`. Fetching meanwhile keeps the memory busy between jobs. */
static unsigned await_change(event *e, unsigned seen, stream *ahead) {
    unsigned count;
    for (; ahead->left >= KQ_LINE; ahead->next += KQ_LINE, ahead->left -= KQ_LINE) {
        if ((count = atomic_load_explicit(&e->count, memory_order_acquire)) != seen) return count;
        __builtin_prefetch(ahead->next, 0, 2);
    }
    for (double start = 0, waited = 0; waited < awake_seconds;) {
        for (int spin = 0; spin < 64; spin++) {
            if ((count = atomic_load_explicit(&e->count, memory_order_acquire)) != seen) return count;
            relax();
        }
        if (waited > eager_seconds) sched_yield();
        if (start == 0) start = kq_seconds_now();
        waited = kq_seconds_now() - start;
    }
    pthread_mutex_lock(&e->lock);
    atomic_fetch_add(&e->sleepers, 1);
    while ((count = atomic_load(&e->count)) == seen) pthread_cond_wait(&e->changed, &e->lock);
    atomic_fetch_sub(&e->sleepers, 1);
    pthread_mutex_unlock(&e->lock);
    return count;
}

/* An item of this share, or -1. */
static int claim(member *owner, bool from_front) {
    uint64_t range = atomic_load_explicit(&owner->unclaimed, memory_order_relaxed);
    for (;;) {
        const int first = (int)(range >> 32), end = (int)(uint32_t)range;
        if (first == end) return -1;
        if (atomic_compare_exchange_weak(&owner->unclaimed, &range, from_front ? range + (1ull << 32) : range - 1))
            return from_front ? first : end - 1;
    }
}

static void look_ahead(member *self) {
    const char *expected = atomic_load_explicit(&self->expected, memory_order_relaxed);
    if (expected == self->fetching) return;
    self->fetching = expected;
    self->ahead = (stream){expected, atomic_load_explicit(&self->expected_size, memory_order_relaxed)};
}

static void take_part(kq_pool *pool, int self) {
    void *scratch = pool->scratch + (size_t)self * THREAD_BYTES;
    unsigned done = 0;
    for (int i = 0, owner = self; i < pool->threads; i++, owner = owner + 1 < pool->threads ? owner + 1 : 0)
        for (int item; (item = claim(&pool->members[owner], owner == self)) >= 0; done++)
            pool->task(pool->job, item, scratch);
    look_ahead(pool->members + self);
    if (done) advance(&pool->finished, done);
}

static void *serve(void *argument) {
    member *self = argument;
    kq_pool *pool = self->pool;
    fesetenv(FE_DFL_ENV); /* a thread inherits flush-to-zero from its maker */
    for (unsigned seen = 0;;) {
        seen = await_change(&pool->posted, seen, &self->ahead);
        if (atomic_load(&pool->closing)) return NULL;
        take_part(pool, (int)(self - pool->members));
    }
}

int kq_pool_stretch(const kq_pool *pool, int items, int thread) {
    return (int)KQ_DIVIDE_UP((int64_t)items * thread, pool->threads);
}

void kq_pool_expect(kq_pool *pool, int thread, const void *data, size_t size) {
    atomic_store_explicit(&pool->members[thread].expected_size, size, memory_order_relaxed);
    atomic_store_explicit(&pool->members[thread].expected, data, memory_order_relaxed);
}

void kq_pool_run(kq_pool *pool, kq_task *task, const void *job, int items) {
    if (items <= 1 || pool->threads == 1) {
        for (int item = 0; item < items; item++) task(job, item, pool->scratch);
        return;
    }
    unsigned finished = atomic_load_explicit(&pool->finished.count, memory_order_relaxed);
    const unsigned goal = finished + (unsigned)items;
    pool->task = task;
    pool->job = job;
    uint64_t first = 0;
    for (int i = 0; i < pool->threads; i++) {
        const uint64_t end = (uint64_t)kq_pool_stretch(pool, items, i + 1);
        atomic_store_explicit(&pool->members[i].unclaimed, first << 32 | end, memory_order_release);
        first = end;
    }
    advance(&pool->posted, 1);
    take_part(pool, 0);
    while (finished != goal) finished = await_change(&pool->finished, finished, &pool->members[0].ahead);
}

/* Workers block every signal, which leaves the program's own threads to take them. */
static int start_workers(kq_pool *pool) {
    sigset_t all, callers;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV); /* faults go to the thread that caused them */
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int error = 0;
    while (pool->started < pool->threads && !error) {
        member *worker = &pool->members[pool->started];
        worker->pool = pool;
        error = pthread_create(&worker->thread, NULL, serve, worker);
        pool->started += !error;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return error;
}

kq_status kq_pool_create(int threads, kq_pool **made) {
    const size_t size = sizeof(kq_pool) + (size_t)threads * sizeof(member);
    kq_pool *pool = aligned_alloc(APART, size + (size_t)threads * THREAD_BYTES);
    if (!pool) return kq_out_of_memory();
    memset(pool, 0, size);
    pool->posted = pool->finished = (event){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pool->scratch = (char *)pool + size;
    pool->threads = threads;
    pool->started = 1;
    const int error = start_workers(pool);
    if (error) {
        kq_pool_free(pool);
        return kq_fail(KQ_ERROR_DEVICE, "cannot start %d threads: %s", threads, strerror(error));
    }
    *made = pool;
    return KQ_OK;
}

void kq_pool_free(kq_pool *pool) {
    atomic_store(&pool->closing, true);
    advance(&pool->posted, 1);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    free(pool);
}
