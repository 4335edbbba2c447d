/* Runs a step: walks its table of entries and shares each kernel's tasks among the threads.
 *
 * One OpenMP region spans the step. The leading thread offers a kernel's tasks and takes them like any other, then
 * waits only for tasks that were taken. So a thread that the system has put aside delays nothing unless it holds one.
 * runtime/table.py writes the table, and describes its entries. */
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "kernel.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#define SPINS_BEFORE_YIELDING 20000 /* a yield can give the core away for a whole time slice */

enum { KERNEL, REPEAT, BRANCH };

struct place { i64 base, offset; };
struct binding { i64 base; struct place place; i64 step; };
struct header { i64 kind, words; };
struct kernel_entry { struct header header; i64 function, tasks, number, operand_count; struct place operands[]; };
struct region_entry {
    struct header header;
    i64 count;          /* a repeat's iterations, or the words in a branch's first arm */
    struct place condition; /* a branch's truth value, or how many iterations a repeat needs */
    i64 binding_count;
    struct binding bindings[];
};

/* Points a base at the row of a caller's array that belongs to this step, or to this value of a counter. */
struct cursor { i64 base; char *rows; i64 row_bytes, period; const i64 *counter; i64 counter_start; };

/* One call. runtime/executable.py declares it again for ctypes. */
struct call {
    const i64 *commands;
    i64 words;
    kernel *const *kernels;
    char **bases;
    i64 threads;
    char *scratch;
    i64 scratch_bytes; /* of each thread */
    f64 *seconds;      /* if set, each kernel adds its time to the element with its number */
    i64 flush_denormals;
    i64 steps;
    const struct cursor *cursors;
    i64 cursor_count;
    _Atomic i64 stop; /* another thread sets it to end the call after this step */
    i64 completed;
    f64 working_seconds, waiting_seconds; /* inside the OpenMP region, and at its two ends */
    struct fault fault;
};

/* One thread's share of a kernel's tasks. Its counters only grow: those from `taken` up to `offered` are on offer. */
struct share {
    _Alignas(64) _Atomic i64 taken;
    _Atomic i64 offered;
    i64 shift; /* from a counter's value to the task's number */
    kernel *function;
    char *const *operands;
    const i64 *arguments;
};

struct team {
    i64 size;
    struct share *shares;
    _Atomic int dismissed;
    _Alignas(64) _Atomic i64 unfinished;
};

INLINE void pause_briefly(int *spins) {
    if (++*spins > SPINS_BEFORE_YIELDING) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Does tasks until none is on offer, and returns whether there were any. A thread begins with its own share, so that
 * from kernel to kernel and step to step it meets the same part of each tensor, which is then in its cache. */
static int take_tasks(struct team *team, i64 thread, const struct worker *worker) {
    i64 done = 0;
    for (i64 turn = 0; turn < team->size; turn++) {
        struct share *share = team->shares + (thread + turn) % team->size;
        for (i64 task = share->taken; task < share->offered; task = share->taken)
            if (atomic_compare_exchange_weak(&share->taken, &task, task + 1)) {
                share->function(share->operands, share->arguments, task + share->shift, worker);
                done++;
            }
    }
    if (done) team->unfinished -= done;
    return done > 0;
}

static int run_kernel(const struct kernel_entry *entry, const struct call *call, struct team *team, const struct worker *worker) {
    char **bases = call->bases, *operands[entry->operand_count + 1];
    for (i64 i = 0; i < entry->operand_count; i++) operands[i] = bases[entry->operands[i].base] + entry->operands[i].offset;
    kernel *function = call->kernels[entry->function];
    const i64 *arguments = (const i64 *)(entry->operands + entry->operand_count);
    if (entry->tasks == 1 || !team) { /* a kernel that can fail has one task */
        worker->fault->kernel = entry->number;
        for (i64 task = 0; task < entry->tasks; task++)
            if (function(operands, arguments, task, worker)) return 1;
        return 0;
    }
    team->unfinished = entry->tasks;
    for (i64 thread = team->size - 1, end = entry->tasks; thread >= 0; thread--) {
        struct share *share = team->shares + thread;
        i64 first = (entry->tasks * thread + team->size - 1) / team->size, offered = share->offered;
        share->function = function, share->operands = operands, share->arguments = arguments;
        share->shift = first - offered;
        share->offered = offered + end - first;
        end = first;
    }
    take_tasks(team, 0, worker);
    for (int spins = 0; team->unfinished;) pause_briefly(&spins);
    return 0;
}

static void bind(const struct region_entry *entry, char **bases, i64 iteration) {
    for (const struct binding *each = entry->bindings; each < entry->bindings + entry->binding_count; each++)
        bases[each->base] = bases[each->place.base] + each->place.offset + iteration * each->step;
}

static f64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int run_entries(const i64 *at, const i64 *end, struct call *call, struct team *team, const struct worker *worker) {
    char **bases = call->bases;
    for (const struct header *header; at < end; at += header->words) {
        header = (const void *)at;
        if (header->kind == KERNEL) {
            const struct kernel_entry *entry = (const void *)at;
            f64 start = call->seconds ? now() : 0;
            if (run_kernel(entry, call, team, worker)) return 1;
            if (call->seconds) call->seconds[entry->number] += now() - start;
            continue;
        }
        const struct region_entry *entry = (const void *)at;
        const i64 *body = (const i64 *)(entry->bindings + entry->binding_count), *body_end = at + header->words;
        i64 iterations = header->kind == REPEAT ? entry->count : 1;
        if (header->kind == BRANCH) {
            if (bases[entry->condition.base][entry->condition.offset]) body_end = body + entry->count;
            else body += entry->count;
        } else if (entry->condition.base >= 0) {
            i64 needed = *(const i64 *)(bases[entry->condition.base] + entry->condition.offset);
            iterations = needed < iterations ? needed : iterations;
        }
        for (i64 iteration = 0; iteration < iterations; iteration++) {
            bind(entry, bases, iteration);
            if (run_entries(body, body_end, call, team, worker)) return 1;
        }
    }
    return 0;
}

extern const struct core benday_core;

/* Denormal floats can cost a hundred cycles each, and the moments of idle weights decay into them. Training treats
 * them as zero, on every thread alike, and then puts the thread's mode back. */
#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
INLINE u64 float_mode(void) { return __builtin_ia32_stmxcsr(); }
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

static int work(struct call *call, struct team *team, i64 thread) {
    struct worker worker = {&benday_core, call->scratch + thread * call->scratch_bytes, &call->fault};
    if (thread) {
        for (int spins = 0; !team->dismissed; pause_briefly(&spins))
            if (take_tasks(team, thread, &worker)) spins = 0;
        return 0;
    }
    int status = 0;
    for (call->completed = 0; call->completed < call->steps && !call->stop; call->completed++) {
        for (const struct cursor *each = call->cursors; each < call->cursors + call->cursor_count; each++) {
            i64 step = each->counter ? *each->counter - each->counter_start : call->completed;
            call->bases[each->base] = each->rows + step / each->period * each->row_bytes;
        }
        if ((status = run_entries(call->commands, call->commands + call->words, call, team, &worker))) break;
    }
    if (team) team->dismissed = 1;
    return status;
}

static int run_on_thread(struct call *call, struct team *team, i64 thread) {
    u64 mode = float_mode();
    set_float_mode(call->flush_denormals ? mode | FLUSH_DENORMALS : mode);
    int status = work(call, team, thread);
    set_float_mode(mode);
    return status;
}

/* Returns nonzero, with the fault filled in, if a check failed. */
int benday_run(struct call *call) {
#ifdef _OPENMP
    if (call->threads > 1) {
        struct share shares[call->threads];
        __builtin_memset(shares, 0, sizeof shares);
        struct team team = {.size = call->threads, .shares = shares};
        int status = 0;
        f64 opened = now();
#pragma omp parallel num_threads((int)call->threads)
        if (omp_get_thread_num() == 0) {
            f64 start = now();
            status = run_on_thread(call, &team, 0);
            call->working_seconds = now() - start;
        } else {
            run_on_thread(call, &team, omp_get_thread_num());
        }
        call->waiting_seconds = now() - opened - call->working_seconds;
        return status;
    }
#endif
    return run_on_thread(call, 0, 0);
}
