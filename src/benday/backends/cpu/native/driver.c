/* Runs an image: walks its commands, which backends/commands.py describes. */
#include <time.h>

#include "mapped.c"
#include "team.c"

enum { KERNEL, REPEAT, BRANCH };

struct address { i64 base, offset; };
struct binding { i64 base; struct address address; i64 step; };
struct header { i64 kind, words; };
struct kernel_command { struct header header; i64 source, tasks, number, operand_count; struct address operands[]; };
struct region_command {
    struct header header;
    i64 count;                /* a repeat's iterations, or the words in a branch's first arm */
    struct address condition; /* a branch's truth value, or how many iterations a repeat needs */
    i64 binding_count;
    struct binding bindings[];
};

/* Points a base at the row of a caller's array that belongs to this step, or to this value of a counter. */
struct cursor { i64 base; char *rows; i64 row_bytes, period; const i64 *counter; i64 counter_start; };

/* ../executable.py declares it again for ctypes. */
struct run_settings {
    const i64 *commands;
    i64 words;
    kernel *const *kernels;
    char **bases;
    const struct core_f64 *core_f64;
    struct team *team; /* null for one thread */
    char *scratch;
    i64 scratch_stride;
    f64 *seconds; /* if set, each kernel adds its time to the element with its number */
    i64 flush_denormals;
    i64 steps;
    const struct cursor *cursors;
    i64 cursor_count;
    _Atomic i64 stop; /* another thread sets it to end the run after this step */
    i64 completed;
    struct fault fault;
};

static int run_kernel(const struct kernel_command *command, const struct run_settings *run,
                      const struct worker *worker) {
    char *operands[command->operand_count + 1];
    for (i64 i = 0; i < command->operand_count; i++)
        operands[i] = run->bases[command->operands[i].base] + command->operands[i].offset;
    const i64 *arguments = (const i64 *)(command->operands + command->operand_count);
    kernel *function = run->kernels[command->source];
    if (command->tasks > 1 && run->team) { /* a kernel that can fail has one task */
        share_tasks(run->team, (struct launch){function, operands, arguments}, command->tasks);
        return 0;
    }
    worker->fault->kernel = command->number;
    for (i64 task = 0; task < command->tasks; task++)
        if (function(operands, arguments, task, worker)) return 1;
    return 0;
}

static void bind(const struct region_command *command, char **bases, i64 iteration) {
    for (const struct binding *each = command->bindings; each < command->bindings + command->binding_count; each++)
        bases[each->base] = bases[each->address.base] + each->address.offset + iteration * each->step;
}

static f64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int run_commands(const i64 *at, const i64 *end, const struct run_settings *run, const struct worker *worker) {
    char **bases = run->bases;
    for (const struct header *header; at < end; at += header->words) {
        header = (const void *)at;
        if (header->kind == KERNEL) {
            const struct kernel_command *command = (const void *)at;
            f64 start = run->seconds ? now() : 0;
            if (run_kernel(command, run, worker)) return 1;
            if (run->seconds) run->seconds[command->number] += now() - start;
            continue;
        }
        const struct region_command *command = (const void *)at;
        const i64 *body = (const i64 *)(command->bindings + command->binding_count), *body_end = at + header->words;
        i64 iterations = header->kind == REPEAT ? command->count : 1;
        if (header->kind == BRANCH) {
            if (bases[command->condition.base][command->condition.offset]) body_end = body + command->count;
            else body += command->count;
        } else if (command->condition.base >= 0) {
            i64 needed = *(const i64 *)(bases[command->condition.base] + command->condition.offset);
            iterations = needed < iterations ? needed : iterations;
        }
        for (i64 iteration = 0; iteration < iterations; iteration++) {
            bind(command, bases, iteration);
            if (run_commands(body, body_end, run, worker)) return 1;
        }
    }
    return 0;
}

extern const struct core_f32 benday_core_f32;

/* Returns nonzero, with the fault filled in, if a check failed. */
int benday_run(struct run_settings *run) {
    const struct worker worker = {&benday_core_f32, run->core_f64, run->scratch, &run->fault};
    const u64 mode = float_mode();
    set_float_mode(run->flush_denormals ? mode | FLUSH_DENORMALS : mode);
    if (run->team) wake(run->team, worker, run->scratch_stride);
    int status = 0;
    for (run->completed = 0; run->completed < run->steps && !run->stop; run->completed++) {
        for (const struct cursor *each = run->cursors; each < run->cursors + run->cursor_count; each++) {
            i64 step = each->counter ? *each->counter - each->counter_start : run->completed;
            run->bases[each->base] = each->rows + step / each->period * each->row_bytes;
        }
        if ((status = run_commands(run->commands, run->commands + run->words, run, &worker))) break;
    }
    if (run->team) run->team->is_running = 0;
    set_float_mode(mode);
    return status;
}
