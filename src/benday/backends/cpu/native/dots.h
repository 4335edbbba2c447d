/* The matmul core for a processor with dot products of bfloat16. It has the routines of core.h.
 *
 * A word holds the neighbours along the depth that one instruction takes, and zeros past the end. Operands of other
 * formats are rounded while they are packed. */

#ifdef __aarch64__
typedef u64 word __attribute__((aligned(2), may_alias));
typedef u64 words __attribute__((vector_size(16), aligned(2), may_alias));
/* BFMMLA multiplies two rows by two columns, so a vector of sums is a square of four. */
#define EACH_SQUARE UNROLLED for (int r = 0; r < TILE_ROWS; r += 2) EACH_VECTOR
#define ADD_SQUARE(sum, left, right) __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(left), "w"(right))
#define ADD_STEP                                                                                                     \
    EACH_SQUARE {                                                                                                    \
        const words left = {rows[r][k], rows[r + 1][k]};                                                             \
        ADD_SQUARE(sums[r][v], left, ((const words *)panel)[2 * v]);                                                 \
        ADD_SQUARE(sums[r + 1][v], left, ((const words *)panel)[2 * v + 1]);                                         \
    }
#define TURN_SUMS                                                                                                    \
    EACH_SQUARE {                                                                                                    \
        const VECTOR upper = sums[r][v], lower = sums[r + 1][v];                                                     \
        sums[r][v] = SHUFFLE(upper, lower, 0, 1, 4, 5), sums[r + 1][v] = SHUFFLE(upper, lower, 2, 3, 6, 7);          \
    }
#else
typedef u32 word __attribute__((aligned(2), may_alias));
typedef u32 words __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));
#ifndef ADD_DOTS
#define ADD_DOTS(sum, left, right) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right))
#endif
#define ADD_STEP                                                                                                     \
    words right[TILE_VECTORS];                                                                                       \
    EACH_VECTOR right[v] = ((const words *)panel)[v];                                                                \
    EACH_SUM ADD_DOTS(sums[r][v], (words){0} + rows[r][k], right[v])
#endif

#define WORD word
#define WORD_DEPTH ((i64)(sizeof(word) / sizeof(bf16)))
#define TURNED_DEPTH 256 /* so much of a panel's lines is rounded at a time, and then transposed from the cache */
#include "tiles.h"

#pragma push_macro("TYPE")
#pragma push_macro("NAMED")
#undef TYPE
#undef NAMED
#define TYPE word
#define NAMED(name) name##_words
#include "panels.h"
#pragma pop_macro("NAMED")
#pragma pop_macro("TYPE")

#if defined(TILE_DOTS) || (defined(__linux__) && (defined(__AMX_BF16__) || defined(__AMXBF16__)))
#define HAS_AMX
#include "amx.h"
#endif

INLINE void round_singles(const f32 *restrict from, bf16 *restrict to, i64 count) {
    i64 done = 0;
#ifdef __AVX512BF16__
    typedef bf16 rounded __attribute__((vector_size(32), aligned(2), may_alias));
    for (rounded narrow; done + 16 <= count; done += 16) {
        __asm__("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(*(const VECTOR *)(from + done)));
        *(rounded *)(to + done) = narrow;
    }
#endif
    _Pragma("omp simd") for (i64 i = done; i < count; i++) to[i] = (bf16)to_bf16(from[i]);
}

INLINE bf16 rounded_at(const void *from, i64 format, i64 at) {
    if (format == BFLOAT16) return ((const bf16 *)from)[at];
    return (bf16)to_bf16(format == FLOAT16 ? from_f16(((const f16 *)from)[at]) : ((const f32 *)from)[at]);
}

/* Lays the stretch that begins at `start` end to end in bfloat16, with zeros up to `padded`. */
ROUTINE void line_up(const void *from, i64 format, i64 start, const struct stretch *s, bf16 *restrict to, i64 padded) {
    for (i64 i = s->length; i < padded; i++) to[i] = 0;
    if (!s->run_count)
        for (i64 i = 0; i < s->length; i++) to[i] = rounded_at(from, format, start + s->offsets[i]);
    for (const struct run *run = s->runs; run < s->runs + s->run_count; to += run++->length) {
        const i64 at = start + run->offset;
        if (format == BFLOAT16) __builtin_memcpy(to, (const bf16 *)from + at, run->length * sizeof(bf16));
        else if (format == AS_COMPUTED) round_singles((const f32 *)from + at, to, run->length);
        else for (i64 i = 0; i < run->length; i++) to[i] = rounded_at(from, FLOAT16, at + i);
    }
}

ROUTINE void fetch(const void *from, i64 format, i64 start, const struct stretch *s) {
    const i64 bytes = format == AS_COMPUTED ? sizeof(f32) : sizeof(bf16);
    for (const struct run *run = s->runs; run < s->runs + s->run_count; run++)
        for (i64 at = 0; at < run->length * bytes; at += 64)
            __builtin_prefetch((const char *)from + (start + run->offset) * bytes + at, 0, 2);
}

/* For lines that are neighbours in memory: a word's steps are woven together. */
INLINE void weave(const void *from, const i64 *layout, const struct stretch *across, i64 first_depth, i64 depth,
                  const i64 width, word *restrict packed) {
    const i64 padded = (across->length + width - 1) / width * width, steps = words_in(depth), format = layout[0];
    const int is_ready = format == BFLOAT16 && across->run_count == 1 && padded == across->length;
    i64 along[depth];
    bf16 lined_up[WORD_DEPTH][padded];
    list_offsets(depth_axes(layout), first_depth, depth, along);
    for (i64 step = 0; step < steps; step++) {
        const bf16 *parts[WORD_DEPTH];
        for (i64 part = 0, k = step * WORD_DEPTH; part < WORD_DEPTH; part++, k++) {
            parts[part] = lined_up[part];
            if (k + 2 * PREFETCH_DEPTH < depth) fetch(from, format, along[k + 2 * PREFETCH_DEPTH], across);
            if (k >= depth) __builtin_memset(lined_up[part], 0, padded * sizeof(bf16));
            else if (is_ready) parts[part] = (const bf16 *)from + along[k] + across->runs->offset;
            else line_up(from, format, along[k], across, lined_up[part], padded);
        }
        for (i64 line = 0; line < padded; line += width)
            _Pragma("omp simd") for (i64 i = 0; i < width; i++) {
                word whole = 0;
                UNROLLED for (int part = 0; part < WORD_DEPTH; part++)
                    whole |= (word)parts[part][line + i] << 16 * part;
                packed[line * steps + step * width + i] = whole;
            }
    }
}

/* For any others: each line is laid end to end, and then its words are transposed. */
INLINE void turn(const void *from, const i64 *layout, i64 columns, i64 first_depth, i64 depth, word *packed) {
    enum { STEPS = TURNED_DEPTH / WORD_DEPTH };
    i64 across[columns], offsets[TURNED_DEPTH], starts[PANEL], places[STEPS];
    struct run runs[TURNED_DEPTH / SHORTEST_RUN + 2];
    word lined_up[PANEL * STEPS];
    list_offsets(across_axes(layout), 0, columns, across);
    for (i64 i = 0; i < PANEL; i++) starts[i] = i * STEPS;
    for (i64 i = 0; i < STEPS; i++) places[i] = i;
    for (i64 column = 0; column < columns; column += PANEL)
        for (i64 done = 0; done < depth; done += TURNED_DEPTH) {
            const i64 lines = least(PANEL, columns - column), steps = words_in(least(TURNED_DEPTH, depth - done));
            const struct stretch along =
                stretch_of(depth_axes(layout), first_depth + done, least(TURNED_DEPTH, depth - done), runs, offsets);
            for (i64 i = 0, next = column + PANEL; i < lines; i++, next++) {
                if (next < columns) fetch(from, layout[0], across[next], &along);
                bf16 *to = (bf16 *)(lined_up + starts[i]);
                line_up(from, layout[0], across[column + i], &along, to, steps * WORD_DEPTH);
            }
            word *panel = packed + column * words_in(depth) + done / WORD_DEPTH * PANEL;
            pack_panels_words(lined_up, starts, lines, places, steps, PANEL, panel);
        }
}

ENTRY void pack(const void *right, const i64 *layout, i64 columns, i64 first_depth, i64 depth, f32 *packed) {
    if (has_runs(depth_axes(layout)) && !has_runs(across_axes(layout))) {
        turn(right, layout, columns, first_depth, depth, (word *)packed);
        return;
    }
    i64 offsets[columns];
    struct run runs[columns / SHORTEST_RUN + 2];
    const struct stretch across = stretch_of(across_axes(layout), 0, columns, runs, offsets);
    weave(right, layout, &across, first_depth, depth, PANEL, (word *)packed);
}

/* Whether all rows and runs begin and end on words. If so, they are then counted in words. */
INLINE int count_in_words(i64 *across, i64 rows, struct run *runs, i64 run_count) {
    i64 bits = 0;
    for (i64 row = 0; row < rows; row++) bits |= across[row];
    for (i64 i = 0; i < run_count; i++) bits |= runs[i].offset | runs[i].length;
    if (bits % WORD_DEPTH) return 0;
    for (i64 row = 0; row < rows; row++) across[row] /= WORD_DEPTH;
    for (i64 i = 0; i < run_count; i++) runs[i].offset /= WORD_DEPTH, runs[i].length /= WORD_DEPTH;
    return 1;
}

ENTRY void multiply(const void *left, const i64 *layout, i64 first_row, i64 rows, i64 first_depth, i64 depth,
                     f32 *packed_left, const f32 *packed_right, i64 first_column, i64 skipped, i64 packed_depth,
                     f32 *tile, i64 columns, i64 tile_stride, i64 accumulate) {
    i64 steps = words_in(depth);
#ifdef HAS_AMX
    const int is_for_tiles = steps >= AMX_STEPS && has_tiles();
#else
    const int is_for_tiles = 0;
#endif
    i64 across[rows + TILE_ROWS];
    struct run runs[most(rows, depth) / SHORTEST_RUN + 2];
    i64 run_count = has_runs(depth_axes(layout)) ? list_runs(depth_axes(layout), first_depth, depth, runs) : 0;
    list_offsets(across_axes(layout), first_row, rows, across);
    if (!run_count) {
        const struct stretch lines = stretch_of(across_axes(layout), first_row, rows, runs, across);
        weave(left, layout, &lines, first_depth, depth, TILE_ROWS, (word *)packed_left);
        left = packed_left;
    } else if (layout[0] != BFLOAT16 || (is_for_tiles && (run_count > 1 || across_axes(layout).count > 1)) ||
               !count_in_words(across, rows, runs, run_count)) {
        const struct stretch along = {depth, run_count, runs, 0};
        for (i64 row = 0; row < rows; row++) {
            bf16 *to = (bf16 *)((word *)packed_left + row * steps);
            line_up(left, layout[0], across[row], &along, to, steps * WORD_DEPTH);
            across[row] = row * steps;
        }
        left = packed_left, runs[0] = (struct run){0, steps}, run_count = 1;
    }
    const word *right = (const word *)at_column(packed_right, first_column, packed_depth) + words_in(skipped) * PANEL;
#ifdef HAS_AMX
    if (is_for_tiles) { /* they take whole runs of AMX_STEPS, and the vector registers take the rest */
        const i64 taken = steps / AMX_STEPS * AMX_STEPS;
        if (!run_count) {
            unweave((word *)packed_left, rows, steps);
            for (i64 row = 0; row < rows; row++) across[row] = row * steps;
            runs[0] = (struct run){0, steps}, run_count = 1;
        }
        const i64 row_stride = rows > 1 ? across[1] - across[0] : 0;
        multiply_on_tiles((const word *)left + across[0] + runs->offset, row_stride, rows, taken, right,
                          words_in(packed_depth), tile, columns, tile_stride, accumulate > 0);
        if (taken == steps) return;
        runs[0] = (struct run){runs->offset + taken, steps - taken};
        right += taken * PANEL, steps -= taken, accumulate = 1;
    }
#endif
    multiply_strip(left, across, rows, runs, run_count, 1, steps, right, words_in(packed_depth), tile, columns,
                   tile_stride, accumulate > 0);
}
