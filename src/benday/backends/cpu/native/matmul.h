/* The matmul core for this target: its register tile, and the reading of layouts.
 * It is for float32, for float64 if DOUBLES is defined, or for bfloat16 operands and float32 sums if ROUNDS_OPERANDS
 * is, or for int16 operands with scales if INTEGERS is. With PLAIN, it uses no vectors. */
#include "scalar.h"

/* The tile's rows divide 24 and its columns 32 (../product.py), and its sums fill most of the registers. */
#if defined(PLAIN)
#define VECTOR_BYTES sizeof(TYPE)
#define TILE_ROWS 4
#define TILE_VECTORS 4
#elif defined(__AVX512F__) || (defined(ROUNDS_OPERANDS) && defined(TILE_DOTS)) /* a test's emulation of AMX */
#define VECTOR_BYTES 64
#define TILE_ROWS 8
#define TILE_VECTORS 2
#elif defined(__AVX2__) || (defined(__AVX__) && !defined(INTEGERS))
#define VECTOR_BYTES 32
#define TILE_ROWS 6
#define TILE_VECTORS 2
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define TILE_ROWS 6
#define TILE_VECTORS 4
#else
#define VECTOR_BYTES 16
#define TILE_ROWS 4
#define TILE_VECTORS 2
#endif

#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)
#define EACH_SUM UNROLLED for (int r = 0; r < TILE_ROWS; r++) EACH_VECTOR
#define ROUTINE static __attribute__((noinline, unused))
#define ENTRY static __attribute__((unused)) /* a core or an export may need only some */
#define PREFETCH_DEPTH 8
#define SHORTEST_RUN 8 /* a left operand with shorter contiguous runs is packed */

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a < b)){__VA_ARGS__})
#endif

struct axes {
    i64 count;
    const struct axis { i64 extent, stride; } *each;
};

struct run {
    i64 offset, length;
};

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 rounded_up(i64 count, i64 multiple) { return (count + multiple - 1) / multiple * multiple; }

INLINE struct axes across_axes(const i64 *layout) { return (struct axes){layout[1], (const void *)(layout + 3)}; }

INLINE struct axes depth_axes(const i64 *layout) {
    return (struct axes){layout[2], (const void *)(layout + 3 + 2 * layout[1])};
}

INLINE i64 layout_bytes(const i64 *layout) { return (3 + 2 * (layout[1] + layout[2])) * (i64)sizeof(i64); }

/* The run of the innermost axis that begins at `position`, cut to at most `most` elements. */
INLINE struct run run_at(struct axes axes, i64 position, i64 most) {
    if (axes.count == 1) return (struct run){position * axes.each[0].stride, most};
    i64 inner = axes.each[axes.count - 1].extent, left = inner - position % inner, offset = 0;
    for (i64 axis = axes.count - 1; axis >= 0; position /= axes.each[axis--].extent)
        offset += position % axes.each[axis].extent * axes.each[axis].stride;
    return (struct run){offset, left < most ? left : most};
}

static void list_offsets(struct axes axes, i64 first, i64 count, i64 *offsets) {
    i64 stride = axes.each[axes.count - 1].stride;
    for (i64 done = 0; done < count;) {
        struct run run = run_at(axes, first + done, count - done);
        for (i64 i = 0; i < run.length; i++) offsets[done + i] = run.offset + i * stride;
        done += run.length;
    }
}

INLINE struct axis innermost(struct axes axes) { return axes.each[axes.count - 1]; }

/* Whether they are contiguous, and long enough to be read in place. */
INLINE int has_runs(struct axes axes) { return innermost(axes).stride == 1 && innermost(axes).extent >= SHORTEST_RUN; }

/* The runs that make up a stretch of the axes. */
static i64 list_runs(struct axes axes, i64 first, i64 count, struct run *runs) {
    i64 found = 0;
    for (i64 done = 0; done < count; done += runs[found++].length)
        runs[found] = run_at(axes, first + done, count - done);
    return found;
}

/* A stretch of an operand's axes: its contiguous runs or, if it has none that are long enough, its offsets. */
struct stretch { i64 length, run_count; struct run *runs; i64 *offsets; };

INLINE struct stretch stretch_of(struct axes axes, i64 first, i64 length, struct run *runs, i64 *offsets) {
    const i64 run_count = has_runs(axes) ? list_runs(axes, first, length, runs) : 0;
    if (!run_count) list_offsets(axes, first, length, offsets);
    return (struct stretch){length, run_count, runs, offsets};
}

INLINE int is_run(const i64 *offsets, i64 count) {
    i64 differences = 0;
    for (i64 i = 1; i < count; i++) differences |= offsets[i] - offsets[0] - i;
    return !differences;
}

INLINE int is_narrow(const i64 *layout) { return layout[0] != AS_COMPUTED; }

INLINE f32 element_at(const i64 format, const void *from, i64 at) {
    if (format == AS_COMPUTED) return ((const f32 *)from)[at];
    return format == BFLOAT16 ? from_bf16(((const u16 *)from)[at]) : from_f16(((const u16 *)from)[at]);
}

static void widen(const i64 *layout, const u16 *restrict from, f32 *restrict to, i64 count) {
    i64 done = 0;
    if (layout[0] == BFLOAT16) {
        _Pragma("omp simd") for (i64 i = 0; i < count; i++) to[i] = from_bf16(from[i]);
        return;
    }
#if defined(__F16C__) && !defined(PLAIN)
    typedef short halves __attribute__((vector_size(16), aligned(2), may_alias));
    typedef f32 singles __attribute__((vector_size(32), aligned(4), may_alias));
    /* Compilers name this instruction's builtin differently, and <immintrin.h> takes longer to read than all this. */
    for (singles wide; done + 8 <= count; done += 8) {
        __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(*(const halves *)(from + done)));
        *(singles *)(to + done) = wide;
    }
#endif
    _Pragma("omp simd") for (i64 i = done; i < count; i++) to[i] = from_f16(from[i]);
}

/* 16-bit elements are packed into the second half of their panels, then widened from the front. */
INLINE u16 *narrow_half(void *panels, i64 count) { return (u16 *)panels + count; }

ENTRY void widen_in_place(const i64 *layout, void *panels, i64 count) {
    u16 chunk[512];
    for (i64 done = 0, length; done < count; done += length) {
        length = count - done < 512 ? count - done : 512;
        __builtin_memcpy(chunk, narrow_half(panels, count) + done, length * sizeof(u16));
        widen(layout, chunk, (f32 *)panels + done, length);
    }
}

#define TYPE u16
#define NAMED(name) name##_u16
#include "panels.h"
#undef TYPE
#undef NAMED

#ifdef DOUBLES
#define TYPE f64
#define NAMED(name) name##_f64
#else
#define TYPE f32
#define NAMED(name) name##_f32
#endif
#ifdef INTEGERS
#include "int16.h"
#elif defined(ROUNDS_OPERANDS) && !defined(PLAIN) && /* a test may bring an instruction of its own */ \
    (defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || defined(ADD_DOTS))
#include "dots.h"
#else
#include "panels.h"
#include "core.h"
#endif
