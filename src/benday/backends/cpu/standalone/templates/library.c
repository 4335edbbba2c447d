/* The functions of {{ name }}.h, and the commands that each of them runs. */
#include "{{ name }}.h"

#include <math.h>
#include <string.h>

{% include "hints.h" %}
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The state and the constants are little-endian."
#endif

{{ pasted("kernel.h") }}
{{ pasted("denormals.h", given=["kernel.h"]) }}
#define THREADS {{ library.threads }}
#if defined(_OPENMP) && THREADS > 1
#include <omp.h>
{{ pasted("sharing.h", given=["denormals.h"]) }}
#else
#define share_tasks(team, launch, tasks) ((void)(launch))
#endif

{{ pasted("commands.h", given=["kernel.h"]) }}
{% for symbol in constants %}
extern const unsigned char {{ symbol }}[][{{ row_bytes }}];
{% endfor %}
{% for core, (type, _) in cores.items() %}
extern const struct core_{{ type }} {{ name }}_core_{{ core }};
{% endfor %}

/* Its parts copy an array of the caller's in, do the work, or copy an array out. */
struct program {
    const i64 *words;
    const i32 *starts;
    int part_count;
    kernel *const *kernels;
    const char *const *bases; /* the last points at the part's array */
    int base_count;
    i64 scratch, scratch_stride;
    int flushes_denormals, is_shared;
    const struct check { i32 number, code; } *checks;
};
{% for function, program in programs.items() %}

extern kernel *const {{ name }}_{{ function }}_kernels[];
static const i64 {{ function }}_words[] = {
{{ (program.words or [0]) | map("word") | wrapped }}
};
static const i32 {{ function }}_starts[] = {
{{ program.starts | wrapped }}
};
static const char *const {{ function }}_bases[] = {
{% for base in program.bases %}
    {{ base }},
{% endfor %}
};
static const struct check {{ function }}_checks[] = {
{% for number, failure in program.executable.failures.items() if not failure.is_non_finite %}
    { {{- number }}, {{ NAME }}_BAD_DATA + {{ checks.index(failure.general) -}} },
{% endfor %}
    {-1, {{ NAME }}_NOT_FINITE},
};
static const struct program {{ function }}_program = {
    {{ function }}_words, {{ function }}_starts, {{ program.parts | length }}, {{ name }}_{{ function }}_kernels, {{ function }}_bases, {{ program.bases | length }},
    {{ program.executable.packed_bytes }}, {{ program.executable.scratch_stride }}, {{ program.executable.flushes_denormals | int }}, {{ program.executable.is_shared | int }}, {{ function }}_checks,
};
{% endfor %}

static int run_parts(const struct program *program, const void *const *arrays, const struct walk *walk,
                     const struct worker *worker) {
    for (int part = 0; part < program->part_count; part++) {
        const i64 *first = program->words + program->starts[part], *end = program->words + program->starts[part + 1];
        walk->bases[program->base_count - 1] = (char *)arrays[part];
        if (arrays[part] && run_commands(first, end, walk, worker)) {
            const struct check *check = program->checks;
            while (check->number >= 0 && check->number != worker->fault->kernel) check++;
            return check->code;
        }
    }
    return 0;
}

#if defined(_OPENMP) && THREADS > 1
/* OpenMP lends the threads for the whole call, and they share each kernel without it. */
static int run_together(const struct program *program, const void *const *arrays, struct walk *walk,
                        const struct worker *worker) {
    struct share shares[THREADS];
    struct team team = {.size = THREADS, .patience = THREADS > omp_get_num_procs() ? 20 : 20000, .shares = shares};
    int code = 0;
    memset(shares, 0, sizeof shares);
    begin_run(walk->team = &team, *worker, program->scratch_stride);
#pragma omp parallel num_threads(THREADS)
    if (omp_get_thread_num() == 0) {
        code = run_parts(program, arrays, walk, worker);
        team.is_running = 0;
    } else {
        const u64 mode = float_mode();
        for (i64 spins = 0; team.is_running; pause_briefly(&team, spins++))
            if (take_tasks(&team, omp_get_thread_num())) spins = 0;
        set_float_mode(mode);
    }
    walk->team = 0;
    return code;
}
#else
#define run_together run_parts
#endif

static int run(const struct program *program, const void *state, char *arena, const void *const *arrays) {
    char *bases[program->base_count];
    memcpy(bases, program->bases, sizeof bases);
    bases[0] = arena, bases[1] = (char *)state + {{ library.state_start }};
    struct fault fault = {0, 0, 0};
    const struct worker worker = {
{% for core in cores %}
        .core_{{ core }} = &{{ name }}_core_{{ core }},
{% endfor %}
        .scratch = arena + program->scratch,
        .fault = &fault,
    };
    struct walk walk = {.kernels = program->kernels, .bases = bases, .base_count = program->base_count};
    const u64 mode = float_mode();
    set_float_mode(program->flushes_denormals ? mode | FLUSH_DENORMALS : mode);
    const int code = program->is_shared ? run_together(program, arrays, &walk, &worker)
                                        : run_parts(program, arrays, &walk, &worker);
    set_float_mode(mode);
    return code;
}

static int check_arguments(const void *state, const void *arena, const void *batch) {
    static const char signature[] = {{ library.signature | literal }};
    if (!state || !arena || !batch || ((uintptr_t)state | (uintptr_t)arena) % {{ NAME }}_ALIGNMENT)
        return {{ NAME }}_BAD_ARGUMENT;
    return memcmp(state, signature, sizeof signature - 1) ? {{ NAME }}_BAD_STATE : 0;
}

/* An infinite input can leave the loss finite and still make a gradient NaN. Such a number has a full exponent. */
#define DEFINE_IS_FINITE(name, type, exponent)                                                                       \
    INLINE int name##_is_finite(const void *array, i64 count) {                                                      \
        type found = 0, bits;                                                                                        \
        _Pragma("omp simd reduction(| : found) private(bits)") for (i64 i = 0; i < count; i++) {                     \
            memcpy(&bits, (const char *)array + i * sizeof bits, sizeof bits);                                       \
            found |= (type)((bits & exponent) == exponent);                                                          \
        }                                                                                                            \
        return !found;                                                                                               \
    }
DEFINE_IS_FINITE(float16, u16, 0x7c00)
DEFINE_IS_FINITE(bfloat16, u16, 0x7f80)
DEFINE_IS_FINITE(float32, u32, 0x7f800000)
DEFINE_IS_FINITE(float64, u64, 0x7ff0000000000000)

static i64 steps_in(const void *state) {
    i64 steps;
    memcpy(&steps, (const char *)state + {{ steps_at }}, sizeof steps);
    return steps;
}

{% macro begin(function) %}
    int code = check_arguments(state, arena, batch);
    if (code) return code;
{% for feed, place in programs[function].executable.inputs if feed.source == "batch" and place.size %}
    if (!batch->{{ members[feed.name] }}) return {{ NAME }}_BAD_ARGUMENT;
{% if function == "step" and place.dtype is floating and feed.name not in library.unchecked %}
    if (!{{ place.dtype.name }}_is_finite(batch->{{ members[feed.name] }}, {{ place.size // place.dtype.itemsize }})) return {{ NAME }}_NOT_FINITE;
{% endif %}
{% endfor %}
{% endmacro %}
{% macro call(function) %}
run(&{{ function }}_program, state, arena, (const void *const[]){ {{- programs[function].parts | join(", ", "pointer") -}} })
{%- endmacro %}
int {{ name }}_step(void *state, void *arena, const struct {{ name }}_batch *batch, float learning_rate, float *loss) {
{{ begin("step") }}
    if (!(learning_rate >= 0 && isfinite(learning_rate))) return {{ NAME }}_BAD_ARGUMENT;
    const i64 before = steps_in(state);
    const f64 rate = learning_rate, step = (f64)before;
    const f64 coefficients[] = {
{% for each in library.coefficients %}
        {{ each }},
{% endfor %}
    };
    (void)step;
    code = {{ call("step") }};
    return code ? code : steps_in(state) == before ? {{ NAME }}_SKIPPED : 0;
}

int {{ name }}_evaluate(const void *state, void *arena, const struct {{ name }}_batch *batch, float *loss) {
{{ begin("evaluate") }}
    return {{ call("evaluate") }};
}
{% if library.outputs %}

int {{ name }}_predict(const void *state, void *arena, const struct {{ name }}_batch *batch,
    const struct {{ name }}_outputs *outputs) {
{{ begin("predict") }}
    if (!outputs) return {{ NAME }}_BAD_ARGUMENT;
    return {{ call("predict") }};
}
{% endif %}

const char *{{ name }}_error(int code) {
    switch (code) {
    case 0: return "There was no error.";
    case {{ NAME }}_BAD_ARGUMENT:
        return "A pointer is null, a block is not aligned to {{ NAME }}_ALIGNMENT, or the learning rate is not a number "
               "of 0 or more.";
    case {{ NAME }}_BAD_STATE: return "The state is not this library's. Begin with the bytes of {{ name }}.state.";
    case {{ NAME }}_NOT_FINITE:
        return "An input, the loss or a gradient is NaN or infinite, so no weight changed. Check the batch, or lower "
               "the learning rate.";
    case {{ NAME }}_SKIPPED: return "The step overflowed under loss scaling, and was skipped. Go on with the next.";
{% for text in checks %}
    case {{ NAME }}_BAD_DATA + {{ loop.index0 }}: return {{ text | literal }};
{% endfor %}
    default: return "This code is not one of the library's.";
    }
}
