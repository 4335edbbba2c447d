/* What each system has its own form of: starting a thread, letting it sleep, and the clock. */
#include <stddef.h>

#include "kernel.h"

#define STACK_BYTES (4 << 20)

#ifdef _WIN32
/* <windows.h> takes longer to read than the whole runtime, and its macros take many of our names. */
#define IMPORTED __declspec(dllimport)
typedef unsigned long thread_result;
IMPORTED void *CreateThread(void *, size_t, thread_result (*)(void *), void *, unsigned long, unsigned long *);
IMPORTED int CloseHandle(void *);
IMPORTED void AcquireSRWLockExclusive(void **);
IMPORTED void ReleaseSRWLockExclusive(void **);
IMPORTED int SleepConditionVariableSRW(void **, void **, unsigned long, unsigned long);
IMPORTED void WakeAllConditionVariable(void **);
IMPORTED int QueryPerformanceCounter(i64 *);
IMPORTED int QueryPerformanceFrequency(i64 *);
#define ONLY_RESERVE_STACK 0x10000
#define FOR_EVER 0xffffffff

struct monitor { void *lock, *wanted; };

INLINE void init_monitor(struct monitor *m) { *m = (struct monitor){0, 0}; }
INLINE void enter(struct monitor *m) { AcquireSRWLockExclusive(&m->lock); }
INLINE void leave(struct monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
INLINE void sleep_in(struct monitor *m) { SleepConditionVariableSRW(&m->wanted, &m->lock, FOR_EVER, 0); }
INLINE void wake_all(struct monitor *m) { WakeAllConditionVariable(&m->wanted); }

static int start_thread(thread_result (*work)(void *), void *argument) {
    void *thread = CreateThread(0, STACK_BYTES, work, argument, ONLY_RESERVE_STACK, 0);
    return thread && CloseHandle(thread);
}

static f64 now(void) {
    i64 ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (f64)ticks / (f64)per_second;
}

#else
#include <pthread.h>
#include <signal.h>
#include <time.h>

typedef void *thread_result;

struct monitor { pthread_mutex_t lock; pthread_cond_t wanted; };

INLINE void init_monitor(struct monitor *m) { pthread_mutex_init(&m->lock, 0), pthread_cond_init(&m->wanted, 0); }
INLINE void enter(struct monitor *m) { pthread_mutex_lock(&m->lock); }
INLINE void leave(struct monitor *m) { pthread_mutex_unlock(&m->lock); }
INLINE void sleep_in(struct monitor *m) { pthread_cond_wait(&m->wanted, &m->lock); }
INLINE void wake_all(struct monitor *m) { pthread_cond_broadcast(&m->wanted); }

static int start_thread(thread_result (*work)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t all, before; /* it inherits the mask, so signals go to the program's own threads */
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* only the thread that meets it can handle it */
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_t thread;
    const int status = pthread_create(&thread, &attributes, work, argument);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
    return !status;
}

static f64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}
#endif
