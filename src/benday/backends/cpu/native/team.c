/* Our own threads, which share a kernel's tasks.
 *
 * The leading thread offers the tasks and takes them like any other, then waits only for those that were taken. So a
 * thread that is asleep, or that the system has put aside, delays nothing unless it holds a task. A helper touches
 * nothing but its team until it has taken one, which is why a run can begin and end without meeting its helpers. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernel.h"

#define STACK_BYTES (4 << 20)

/* Denormal floats can cost a hundred cycles each, and the moments of idle weights decay into them. Training treats
 * them as zero, on every thread alike. */
#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
INLINE u64 float_mode(void) { u32 mode; __asm__ volatile("stmxcsr %0" : "=m"(mode)); return mode; }
INLINE void set_float_mode(u64 mode) { __asm__ volatile("ldmxcsr %0" : : "m"((u32){(u32)mode}) : "memory"); }
#elif defined(__aarch64__)
#define FLUSH_DENORMALS (1 << 24)
INLINE u64 float_mode(void) { u64 mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
INLINE void set_float_mode(u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#define FLUSH_DENORMALS 0
INLINE u64 float_mode(void) { return 0; }
INLINE void set_float_mode(u64 mode) {}
#endif

struct launch {
    kernel *function;
    char *const *operands;
    const i64 *arguments;
};

/* One thread's share of a kernel's tasks. Its counters only grow: those from `taken` up to `offered` are on offer. */
struct share {
    _Alignas(64) _Atomic i64 taken;
    _Atomic i64 offered;
    i64 shift; /* from a counter's value to the task's number */
    struct launch launch;
    struct team *team;
};

struct team {
    i64 size;
    i64 patience; /* spins before a thread yields, which can give its core away for a whole time slice */
    pthread_mutex_t lock;
    pthread_cond_t wanted;
    _Atomic int is_running, sleepers;
    /* The leader's, for this run. Each helper has the next `scratch_stride` bytes of its scratch memory. */
    struct worker worker;
    i64 scratch_stride;
    u64 float_mode;
    _Alignas(64) _Atomic i64 unfinished;
    struct share shares[];
};

INLINE void pause_briefly(const struct team *team, i64 spins) {
    if (spins > team->patience) sched_yield();
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Does tasks until none is on offer, and returns whether there were any. A thread begins with its own share, so that
 * from kernel to kernel and step to step it meets the same part of each tensor, which is then in its cache. */
static int take_tasks(struct team *team, i64 thread) {
    struct worker worker;
    i64 done = 0;
    for (i64 turn = 0; turn < team->size; turn++) {
        struct share *share = team->shares + (thread + turn) % team->size;
        for (i64 task = share->taken; task < share->offered; task = share->taken)
            if (atomic_compare_exchange_weak(&share->taken, &task, task + 1)) {
                if (!done++) { /* the run cannot end before this thread has reported */
                    worker = team->worker, worker.scratch += thread * team->scratch_stride;
                    if (thread) set_float_mode(team->float_mode);
                }
                share->launch.function(share->launch.operands, share->launch.arguments, task + share->shift, &worker);
            }
    }
    if (done) team->unfinished -= done;
    return done > 0;
}

static void share_tasks(struct team *team, struct launch launch, i64 tasks) {
    team->unfinished = tasks;
    for (i64 thread = team->size - 1, end = tasks; thread >= 0; thread--) {
        struct share *share = team->shares + thread;
        i64 first = (tasks * thread + team->size - 1) / team->size, offered = share->offered;
        share->launch = launch, share->shift = first - offered;
        share->offered = offered + end - first;
        end = first;
    }
    take_tasks(team, 0);
    for (i64 spins = 0; team->unfinished; spins++) pause_briefly(team, spins);
}

/* A helper stays awake for a moment after a run, since the next step usually follows at once. */
static void *help(void *own_share) {
    struct share *share = own_share;
    struct team *team = share->team;
    for (;;) {
        for (i64 spins = 0; team->is_running || spins < team->patience; pause_briefly(team, spins++))
            if (take_tasks(team, share - team->shares)) spins = 0;
        pthread_mutex_lock(&team->lock);
        for (team->sleepers++; !team->is_running;) pthread_cond_wait(&team->wanted, &team->lock);
        team->sleepers--;
        pthread_mutex_unlock(&team->lock);
    }
    return 0;
}

static void wake(struct team *team, struct worker worker, i64 scratch_stride) {
    team->worker = worker, team->scratch_stride = scratch_stride, team->float_mode = float_mode();
    team->is_running = 1;
    if (team->sleepers) {
        pthread_mutex_lock(&team->lock);
        pthread_cond_broadcast(&team->wanted);
        pthread_mutex_unlock(&team->lock);
    }
}

/* It lasts as long as the process. If the system refuses a thread, the others take that one's share. */
struct team *benday_team(i64 size, i64 patience) {
    const size_t bytes = sizeof(struct team) + size * sizeof(struct share);
    struct team *team = aligned_alloc(64, bytes);
    if (!team) return 0;
    __builtin_memset(team, 0, bytes);
    team->size = size, team->patience = patience;
    pthread_mutex_init(&team->lock, 0);
    pthread_cond_init(&team->wanted, 0);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t all, before; /* helpers inherit the mask, so signals go to the program's own threads */
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* only the thread that meets it can handle it */
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (i64 thread = 1; thread < size; thread++) {
        pthread_t helper;
        team->shares[thread].team = team;
        if (pthread_create(&helper, &attributes, help, team->shares + thread)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
    return team;
}
