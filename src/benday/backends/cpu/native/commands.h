/* Walks an image's commands, which backends/commands.py describes. Whoever includes it has defined `share_tasks`. */
#include "kernel.h"

enum { KERNEL, REPEAT, BRANCH, SPREAD };

struct address { i64 base, offset; };
struct binding { i64 base; struct address address; i64 step; };
struct header { i64 kind, words; };
struct kernel_command { struct header header; i64 source, tasks, number, operand_count; struct address operands[]; };
struct region_command {
    struct header header;
    i64 count;                /* a loop's iterations, or the words in a branch's first arm */
    struct address condition; /* a branch's truth value, how many iterations a repeat needs, or a spread's workspace */
    i64 binding_count;
    struct binding bindings[];
};

struct walk {
    kernel *const *kernels;
    char **bases;
    i64 base_count;
    struct team *team; /* null for one thread */
    f64 (*now)(void);
    f64 *seconds; /* if set, each kernel adds its time to the element with its number */
};

static int run_commands(const i64 *at, const i64 *end, const struct walk *walk, const struct worker *worker);

static int run_kernel(const struct kernel_command *command, const struct walk *walk, const struct worker *worker) {
    char *operands[command->operand_count + 1];
    for (i64 i = 0; i < command->operand_count; i++)
        operands[i] = walk->bases[command->operands[i].base] + command->operands[i].offset;
    const struct launch launch = {walk->kernels[command->source], operands,
                                  (const i64 *)(command->operands + command->operand_count)};
    if (command->tasks > 1 && walk->team) { /* a kernel that can fail has one task */
        share_tasks(walk->team, launch, command->tasks);
        return 0;
    }
    for (i64 task = 0; task < command->tasks; task++)
        if (launch.function(operands, launch.arguments, task, worker)) {
            worker->fault->kernel = command->number;
            return 1;
        }
    return 0;
}

static void bind(const struct region_command *command, char **bases, i64 iteration) {
    for (const struct binding *each = command->bindings; each < command->bindings + command->binding_count; each++)
        bases[each->base] = bases[each->address.base] + each->address.offset + iteration * each->step;
}

INLINE const i64 *body_of(const struct region_command *command) {
    return (const i64 *)(command->bindings + command->binding_count);
}

/* One iteration of a spread, as a kernel. It has bases of its own, and its workspace is in its thread's scratch. */
static int run_iteration(char *const *outer_walk, const i64 *at, i64 iteration, const struct worker *outer_worker) {
    const struct region_command *command = (const void *)at;
    struct walk walk = *(const struct walk *)outer_walk;
    struct worker worker = *outer_worker;
    char *bases[walk.base_count];
    __builtin_memcpy(bases, walk.bases, sizeof bases);
    bind(command, bases, iteration);
    bases[command->bindings[0].base] = worker.scratch, worker.scratch += command->condition.offset;
    walk.bases = bases, walk.team = 0;
    return run_commands(body_of(command), at + command->header.words, &walk, &worker);
}

static int run_commands(const i64 *at, const i64 *end, const struct walk *walk, const struct worker *worker) {
    char **bases = walk->bases;
    for (const struct header *header; at < end; at += header->words) {
        header = (const void *)at;
        if (header->kind == KERNEL) {
            const struct kernel_command *command = (const void *)at;
            f64 start = walk->seconds ? walk->now() : 0;
            if (run_kernel(command, walk, worker)) return 1;
            if (walk->seconds) walk->seconds[command->number] += walk->now() - start;
            continue;
        }
        const struct region_command *command = (const void *)at;
        if (header->kind == SPREAD && walk->team && !walk->seconds) {
            const struct launch launch = {run_iteration, (char *const *)walk, at};
            share_tasks(walk->team, launch, command->count);
            continue;
        }
        const i64 *body = body_of(command), *body_end = at + header->words;
        i64 iterations = header->kind == BRANCH ? 1 : command->count;
        if (header->kind == BRANCH) {
            if (bases[command->condition.base][command->condition.offset]) body_end = body + command->count;
            else body += command->count;
        } else if (command->condition.base >= 0) {
            i64 needed = *(const i64 *)(bases[command->condition.base] + command->condition.offset);
            iterations = needed < iterations ? needed : iterations;
        }
        for (i64 iteration = 0; iteration < iterations; iteration++) {
            bind(command, bases, iteration);
            if (run_commands(body, body_end, walk, worker)) return 1;
        }
    }
    return 0;
}
