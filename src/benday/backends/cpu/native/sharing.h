/* How a team of threads shares a kernel's tasks, whoever started them.
 *
 * The leading thread offers the tasks and takes them like any other, then waits only for those that were taken. So a
 * thread that is asleep, or that the system has put aside, delays nothing unless it holds a task. A helper touches
 * nothing but its team until it has taken one, which is why a run can begin and end without meeting its helpers. */
#include <stdatomic.h>

#include "denormals.h"

#ifdef _WIN32
__declspec(dllimport) int SwitchToThread(void);
#define yield_core SwitchToThread
#else
#include <sched.h>
#define yield_core sched_yield
#endif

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
    struct share *shares;
    _Atomic int is_running;
    /* The leader's, for this run. Each helper has the next `scratch_stride` bytes of its scratch memory. */
    struct worker worker;
    i64 scratch_stride;
    u64 float_mode;
    _Alignas(64) _Atomic i64 unfinished;
};

INLINE void pause_briefly(const struct team *team, i64 spins) {
    if (spins > team->patience) yield_core();
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does not pause a core that runs one thread */
#endif
}

/* Does tasks until none is on offer, and returns whether there were any. A thread begins with its own share, so that
 * from kernel to kernel and step to step it meets the same part of each tensor, which is then in its cache. */
static int take_tasks(struct team *team, i64 thread) {
    struct worker worker;
    int has_worked = 0;
    /* An idle thread reads one line of the cache, and not each share's. None waits while another looks for work. */
    for (i64 turn = 0; turn < team->size && team->unfinished; turn++) {
        struct share *share = team->shares + (thread + turn) % team->size;
        i64 done = 0;
        for (i64 task = share->taken; task < share->offered; task = share->taken)
            if (atomic_compare_exchange_weak(&share->taken, &task, task + 1)) {
                if (!done++) { /* the run cannot end before this thread has reported */
                    worker = team->worker, worker.scratch += thread * team->scratch_stride;
                    if (thread) set_float_mode(team->float_mode);
                }
                share->launch.function(share->launch.operands, share->launch.arguments, task + share->shift, &worker);
            }
        if (done) team->unfinished -= done;
        has_worked |= done > 0;
    }
    return has_worked;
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

INLINE void begin_run(struct team *team, struct worker worker, i64 scratch_stride) {
    team->worker = worker, team->scratch_stride = scratch_stride, team->float_mode = float_mode();
    team->is_running = 1;
}
