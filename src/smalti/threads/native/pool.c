/* The caller works through the grid itself and offers seats to helpers, so it never waits for one that has not
 * started. The pool serves one grid at a time: a caller that finds it taken works alone. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

enum { SCRATCH_ALIGNMENT = 4096, SPIN_NANOSECONDS = 100000, SHARES_PER_THREAD = 4 };
enum { SHORT_RUN_NANOSECONDS = 2000000, RUN_GROWTH = 4, POLL_NANOSECONDS = 100000000 };

#ifdef CLOCK_MONOTONIC_COARSE
#define QUICK_CLOCK CLOCK_MONOTONIC_COARSE
#else
#define QUICK_CLOCK CLOCK_MONOTONIC
#endif

static const char NO_MEMORY[] = "there is not enough memory for a block's tiles";

typedef struct {
    Task *task;
    void **arguments;
    const int64_t *grid;
    int64_t blocks, shares;
    size_t scratch_bytes;
    uint64_t float_mode;
    _Atomic int64_t next;
    _Atomic(const char *) failure;
} Job;

typedef struct {
    pthread_mutex_t lock; /* only for sleeping */
    pthread_cond_t offered, finished;
    atomic_bool taken;
    atomic_int seats;   /* on offer */
    atomic_int working; /* seats that are on offer or in use */
    int helpers;
    Job *job;
} Pool;

#define EMPTY_POOL \
    {.lock = PTHREAD_MUTEX_INITIALIZER, .offered = PTHREAD_COND_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER}

static Pool pool = EMPTY_POOL;
static pthread_key_t scratch_key;
static _Thread_local size_t scratch_size;

_Atomic int thread_limit = 1;
bool (*is_interrupted)(void);

/* Helpers round and flush as the caller does, so a result does not depend on which thread ran a block. */
static uint64_t get_float_mode(void) {
    uint64_t mode = 0;
#if defined(__x86_64__)
    __asm__ volatile("stmxcsr %0" : "+m"(mode));
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
#endif
    return mode;
}

static void set_float_mode(__attribute__((unused)) uint64_t mode) {
#if defined(__x86_64__)
    __asm__ volatile("ldmxcsr %0" : : "m"(mode));
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
#endif
}

/* This thread's memory for tiles, which it keeps from call to call. */
static char *scratch(size_t bytes) {
    char *memory = pthread_getspecific(scratch_key);
    if (memory && scratch_size >= bytes) return memory;
    free(memory);
    scratch_size = (bytes / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
    memory = aligned_alloc(SCRATCH_ALIGNMENT, scratch_size);
    pthread_setspecific(scratch_key, memory);
    return memory;
}

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void stop_job(Job *job, const char *failure) {
    const char *none = NULL;
    if (failure) atomic_compare_exchange_strong(&job->failure, &none, failure);
}

/* Runs of blocks are taken in order, and get shorter toward the end so that the threads finish together. They start at
 * one block and grow only while they are quick, so that the job can be stopped soon. The caller's thread `polls`. */
static void work(Job *job, bool polls) {
    int64_t longest = 1, now = nanoseconds(QUICK_CLOCK), polled = now, first = atomic_load(&job->next);
    while (first < job->blocks && !atomic_load(&job->failure)) {
        int64_t share = (job->blocks - first - 1) / job->shares + 1, count = share < longest ? share : longest;
        char *memory = scratch(job->scratch_bytes); /* a signal's handler may have run another kernel */
        if (!memory) return stop_job(job, polls ? NO_MEMORY : NULL);
        if (!atomic_compare_exchange_weak(&job->next, &first, first + count)) continue;
        stop_job(job, job->task(job->arguments, job->grid, first, first + count, memory));
        int64_t start = now;
        now = nanoseconds(QUICK_CLOCK);
        longest = now - start < SHORT_RUN_NANOSECONDS ? count * RUN_GROWTH : (count + 1) / 2;
        if (polls && now - polled >= POLL_NANOSECONDS) {
            if (is_interrupted && is_interrupted()) stop_job(job, "it was interrupted");
            polled = now;
        }
        first = atomic_load(&job->next);
    }
}

/* Calls tend to come in bursts, so poll for a moment before going to sleep. */
static void wait_until(bool (*ready)(void), pthread_cond_t *signal) {
    for (int64_t deadline = nanoseconds(CLOCK_MONOTONIC) + SPIN_NANOSECONDS; nanoseconds(CLOCK_MONOTONIC) < deadline;) {
        if (ready()) return;
        sched_yield();
    }
    pthread_mutex_lock(&pool.lock);
    while (!ready()) pthread_cond_wait(signal, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
}

static void wake(pthread_cond_t *signal, int count) {
    pthread_mutex_lock(&pool.lock);
    while (count--) pthread_cond_signal(signal);
    pthread_mutex_unlock(&pool.lock);
}

static bool take_seat(void) {
    for (int seats = atomic_load(&pool.seats); seats;)
        if (atomic_compare_exchange_weak(&pool.seats, &seats, seats - 1)) return true;
    return false;
}

static bool all_left(void) { return !atomic_load(&pool.working); }

static void *help(__attribute__((unused)) void *nothing) {
    for (;;) {
        wait_until(take_seat, &pool.offered);
        set_float_mode(pool.job->float_mode);
        work(pool.job, false);
        if (atomic_fetch_sub(&pool.working, 1) == 1) wake(&pool.finished, 1);
    }
    return NULL;
}

/* How many helpers there are, up to `wanted`. They take no signals, which are the main thread's to handle. */
static int hire(int wanted) {
    if (pool.helpers >= wanted) return wanted;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t helper; pool.helpers < wanted && !pthread_create(&helper, NULL, help, NULL); pool.helpers++)
        pthread_detach(helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool.helpers;
}

const char *spread(Task *task, void **arguments, const int64_t grid[3], size_t scratch_bytes) {
    int64_t blocks, limit = thread_limit;
    if (__builtin_mul_overflow(grid[0], grid[1], &blocks) || __builtin_mul_overflow(blocks, grid[2], &blocks))
        return "the grid has more than 2**63 blocks";
    if (blocks < 2) {
        char *memory = scratch(scratch_bytes);
        return memory ? task(arguments, grid, 0, blocks, memory) : NO_MEMORY;
    }
    Job job = {task, arguments, grid, blocks, 1, scratch_bytes, get_float_mode(), 0, NULL};
    if (limit < 2 || atomic_exchange(&pool.taken, true)) return work(&job, true), atomic_load(&job.failure);

    int seats = hire((int)(blocks < limit ? blocks : limit) - 1);
    job.shares = SHARES_PER_THREAD * (seats + 1);
    pool.job = &job;
    atomic_store(&pool.working, seats);
    atomic_store(&pool.seats, seats);
    wake(&pool.offered, seats);
    work(&job, true);
    atomic_fetch_sub(&pool.working, atomic_exchange(&pool.seats, 0));
    wait_until(all_left, &pool.finished);
    atomic_store(&pool.taken, false);
    return atomic_load(&job.failure);
}

/* A forked child has only the thread that forked, so it starts again with no helpers. */
static void forget_helpers(void) { pool = (Pool)EMPTY_POOL; }

static void prepare_once(void) {
    pthread_key_create(&scratch_key, free);
    pthread_atfork(NULL, NULL, forget_helpers);
}

void prepare_pool(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_once);
}
