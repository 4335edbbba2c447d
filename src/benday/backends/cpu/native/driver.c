/* Runs an image for Python, once or for a series of steps. It is built after core.c, in one file. */
#include "mapped.c"
#include "team.c"

#include "commands.h"

/* Points a base at the row of a caller's array that belongs to this step, or to this value of a counter. */
struct cursor { i64 base; char *rows; i64 row_bytes, period; const i64 *counter; i64 counter_start; };

/* ../executable.py declares it again for ctypes. */
struct run_settings {
    const i64 *commands;
    i64 words;
    kernel *const *kernels;
    char **bases;
    i64 base_count;
    const struct core_f64 *core_f64;
    const struct core_f32 *core_bf16, *core_i16;
    sgemm_function *sgemm;
    struct pool *pool; /* null for one thread */
    char *scratch;
    i64 scratch_stride;
    f64 *seconds;
    i64 flush_denormals;
    i64 steps;
    const struct cursor *cursors;
    i64 cursor_count;
    _Atomic i64 stop; /* another thread sets it to end the run after this step */
    i64 completed;
    struct fault fault;
};

/* Returns nonzero, with the fault filled in, if a check failed. */
EXPORTED int benday_run(struct run_settings *run) {
    const struct worker worker = {&benday_core_f32, run->core_f64, run->core_bf16, run->core_i16,
                                  run->scratch, &run->fault, run->sgemm};
    struct team *team = run->pool ? &run->pool->team : 0;
    const struct walk walk = {run->kernels, run->bases, run->base_count, team, now, run->seconds};
    const u64 mode = float_mode();
    set_float_mode(run->flush_denormals ? mode | FLUSH_DENORMALS : mode);
    if (team) wake(run->pool, worker, run->scratch_stride);
    int status = 0;
    for (run->completed = 0; run->completed < run->steps && !run->stop; run->completed++) {
        for (const struct cursor *each = run->cursors; each < run->cursors + run->cursor_count; each++) {
            i64 step = each->counter ? *each->counter - each->counter_start : run->completed;
            run->bases[each->base] = each->rows + step / each->period * each->row_bytes;
        }
        if ((status = run_commands(run->commands, run->commands + run->words, &walk, &worker))) break;
    }
    if (team) team->is_running = 0;
    set_float_mode(mode);
    return status;
}
