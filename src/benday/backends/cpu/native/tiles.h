/* The register tiles of the matmul core. Their sums are of TYPE, and a step along the depth takes a WORD from each row
 * and column. Each element of the result is summed in order of depth by one thread, so it does not depend on how the
 * result is split. */

#define VECTOR_LANES ((i64)(VECTOR_BYTES / sizeof(TYPE)))
#define PANEL (VECTOR_LANES * TILE_VECTORS)

#ifdef PLAIN
typedef TYPE NAMED(vector);
#else
typedef TYPE NAMED(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(TYPE)), may_alias));
#endif
#define VECTOR NAMED(vector)

#ifndef ADD_STEP
#define ADD_STEP                                                                                                     \
    VECTOR right[TILE_VECTORS];                                                                                      \
    EACH_VECTOR right[v] = ((const VECTOR *)panel)[v];                                                               \
    EACH_SUM sums[r][v] += rows[r][k] * right[v]
#endif
#ifndef TURN_SUMS /* between the order in memory and that in which ADD_STEP has them, either way */
#define TURN_SUMS
#endif

/* One register tile, `vectors` wide. Row r's words are rows[r][run.offset + k * step] for each run and each k in it.
 * Returns the end of what it read of the panel. */
INLINE const WORD *multiply_tile(const WORD *const *rows, const struct run *runs, i64 run_count, const i64 step,
                                 const WORD *panel, TYPE *tile, i64 tile_stride, int accumulate, const int vectors) {
    VECTOR sums[TILE_ROWS][TILE_VECTORS];
    EACH_SUM sums[r][v] = accumulate ? ((VECTOR *)(tile + r * tile_stride))[v] : (VECTOR){0};
    TURN_SUMS;
    const struct run *run = runs;
    do {
        i64 k = run->offset;
        const i64 stop = k + run->length * step;
        do {
#ifndef PLAIN
            __asm__("" : "+r"(k)); /* or gcc turns the one index into pointers that take two more instructions */
#endif
            ADD_STEP;
            panel += PANEL;
        } while ((k += step) != stop);
    } while (++run != runs + run_count);
    TURN_SUMS;
    EACH_SUM((VECTOR *)(tile + r * tile_stride))[v] = sums[r][v];
    return panel;
}

/* A row of register tiles, of which the last may be half as wide. */
INLINE void multiply_rows(const WORD *const *rows, const struct run *runs, i64 run_count, const i64 step,
                          const WORD *panel, i64 gap, TYPE *tile, i64 columns, i64 tile_stride, int accumulate) {
    const TYPE *end = tile + columns;
    for (const int vectors = TILE_VECTORS; end - tile > PANEL / 2; tile += PANEL) {
        if (__builtin_constant_p(step) && step == 1) { /* each tile fetches a piece of the rows that may come next */
            i64 ahead = TILE_ROWS * (rows[1] - rows[0]) + runs->offset + 2 * (columns - (end - tile));
            EACH_SUM __builtin_prefetch(rows[r] + ahead + v * 2 * VECTOR_LANES, 0, 2);
        }
        panel = multiply_tile(rows, runs, run_count, step, panel, tile, tile_stride, accumulate, vectors) + gap;
    }
    if (tile < end) multiply_tile(rows, runs, run_count, step, panel, tile, tile_stride, accumulate, TILE_VECTORS / 2);
}

/* Each form is a function of its own, because compilers keep the sums in registers only when little else is live. */
ROUTINE void multiply_in_place(const WORD *left, const i64 *across, const struct run *runs, i64 run_count,
                               const WORD *panel, i64 gap, TYPE *tile, i64 columns, i64 tile_stride, int accumulate) {
    const WORD *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + across[r];
    multiply_rows(rows, runs, run_count, 1, panel, gap, tile, columns, tile_stride, accumulate);
}

ROUTINE void multiply_strided(const WORD *left, const i64 *across, const struct run *runs, i64 run_count, i64 step,
                              const WORD *panel, i64 gap, TYPE *tile, i64 columns, i64 tile_stride, int accumulate) {
    const WORD *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + across[r];
    multiply_rows(rows, runs, run_count, step, panel, gap, tile, columns, tile_stride, accumulate);
}

ROUTINE void multiply_packed(const WORD *left, i64 depth, const WORD *panel, i64 gap, TYPE *tile, i64 columns,
                             i64 tile_stride, int accumulate) {
    const WORD *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + r;
    multiply_rows(rows, &(struct run){0, depth}, 1, TILE_ROWS, panel, gap, tile, columns, tile_stride, accumulate);
}

/* The left operand is in panels if it has no runs. `across` has room for a register tile's rows past the last. */
INLINE void multiply_strip(const WORD *left, i64 *across, i64 rows, const struct run *runs, i64 run_count, i64 step,
                           i64 depth, const WORD *right, i64 packed_depth, TYPE *tile, i64 columns, i64 stride,
                           int accumulate) {
    const i64 gap = (packed_depth - depth) * PANEL;
    for (i64 r = 0; r < TILE_ROWS; r++) across[rows + r] = across[0]; /* nothing reads their results */
    for (i64 row = 0; row < rows; row += TILE_ROWS, tile += TILE_ROWS * stride)
        if (!run_count)
            multiply_packed(left + row * depth, depth, right, gap, tile, columns, stride, accumulate);
        else if (step == 1)
            multiply_in_place(left, across + row, runs, run_count, right, gap, tile, columns, stride, accumulate);
        else
            multiply_strided(left, across + row, runs, run_count, step, right, gap, tile, columns, stride, accumulate);
}

INLINE i64 words_in(i64 depth) { return (depth + WORD_DEPTH - 1) / WORD_DEPTH; }

#ifndef PANEL_STEPS /* the words that a packed operand takes for each column */
#define PANEL_STEPS(depth) words_in(depth)
#endif

/* The panel of a packed operand that begins with a column. */
INLINE TYPE *at_column(const TYPE *packed, i64 column, i64 depth) {
    return (TYPE *)((WORD *)packed + column * PANEL_STEPS(depth));
}
