/* The packed matmul core, for the TYPE that core.c has defined.
 *
 * The right operand is packed into panels, each a register tile wide and laid out depth first. The left operand is
 * read where it lies if its depth is contiguous, and packed likewise if not. Each element of the result is summed in
 * order of depth by one thread, so it does not depend on how the result is split. */

#define VECTOR_LANES ((i64)(VECTOR_BYTES / sizeof(TYPE)))
#define PANEL (VECTOR_LANES * TILE_VECTORS)

typedef TYPE NAMED(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(TYPE)), may_alias));
#define VECTOR NAMED(vector)

static void NAMED(pack)(const void *right, const i64 *layout, i64 columns, i64 first_depth, i64 depth, TYPE *packed) {
    i64 across[columns], along[depth];
    list_offsets(across_axes(layout), 0, columns, across);
    list_offsets(depth_axes(layout), first_depth, depth, along);
    if (is_narrow(layout)) {
        i64 count = (columns + PANEL - 1) / PANEL * PANEL * depth;
        pack_panels_u16(right, across, columns, along, depth, PANEL, narrow_half(packed, count));
        widen_in_place(layout, packed, count);
    } else {
        NAMED(pack_panels)(right, across, columns, along, depth, PANEL, packed);
    }
}

/* A row of register tiles. Row r's elements are rows[r][run.offset + k * step] for each run and each k in it. */
INLINE void NAMED(multiply_rows)(const TYPE *const *rows, const struct run *runs, i64 run_count, const i64 step,
                                 const TYPE *panel, i64 gap, TYPE *tile, i64 columns, i64 tile_stride,
                                 int accumulate) {
    for (const TYPE *end = tile + columns; tile < end; tile += PANEL, panel += gap) {
        VECTOR sums[TILE_ROWS][TILE_VECTORS];
        EACH_SUM sums[r][v] = accumulate ? ((VECTOR *)(tile + r * tile_stride))[v] : (VECTOR){0};
        const struct run *run = runs;
        if (step == 1) { /* each register tile fetches a piece of the rows that probably come next */
            i64 ahead = TILE_ROWS * (rows[1] - rows[0]) + runs->offset + 2 * (columns - (end - tile));
            EACH_SUM __builtin_prefetch(rows[r] + ahead + v * 2 * VECTOR_LANES, 0, 2);
        }
        do {
            i64 k = run->offset;
            const i64 stop = k + run->length * step;
            do {
                __asm__("" : "+r"(k)); /* or gcc turns the one index into pointers that take two more instructions */
                VECTOR right[TILE_VECTORS];
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) right[v] = ((const VECTOR *)panel)[v];
                EACH_SUM sums[r][v] += rows[r][k] * right[v];
                panel += PANEL;
            } while ((k += step) != stop);
        } while (++run != runs + run_count);
        EACH_SUM((VECTOR *)(tile + r * tile_stride))[v] = sums[r][v];
    }
}

/* Each form is a function of its own, because compilers keep the sums in registers only when little else is live. */
static __attribute__((noinline)) void NAMED(multiply_in_place)(const TYPE *left, const i64 *across,
                                                               const struct run *runs, i64 run_count,
                                                               const TYPE *panel, i64 gap, TYPE *tile, i64 columns,
                                                               i64 tile_stride, int accumulate) {
    const TYPE *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + across[r];
    NAMED(multiply_rows)(rows, runs, run_count, 1, panel, gap, tile, columns, tile_stride, accumulate);
}

static __attribute__((noinline)) void NAMED(multiply_packed)(const TYPE *left, i64 depth, const TYPE *panel, i64 gap,
                                                             TYPE *tile, i64 columns, i64 tile_stride, int accumulate) {
    const TYPE *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + r;
    NAMED(multiply_rows)(rows, &(struct run){0, depth}, 1, TILE_ROWS, panel, gap, tile, columns, tile_stride,
                         accumulate);
}

/* tile = left * packed_right, which is added to what is there if `accumulate`. The right operand was packed with
 * `packed_depth`, which may be more than is used. The tile has room for whole register tiles. */
static void NAMED(multiply)(const void *left, const i64 *layout, i64 first_row, i64 rows, i64 first_depth, i64 depth,
                            TYPE *packed_left, const TYPE *packed_right, i64 packed_depth, TYPE *tile, i64 columns,
                            i64 tile_stride, i64 accumulate) {
    i64 gap = (packed_depth - depth) * PANEL, across[rows + TILE_ROWS];
    list_offsets(across_axes(layout), first_row, rows, across);
    for (i64 r = 0; r < TILE_ROWS; r++) across[rows + r] = across[0]; /* rows past the end, whose results nothing reads */
    struct run runs[depth / SHORTEST_RUN + 2];
    i64 run_count = list_runs(depth_axes(layout), first_depth, depth, runs);
    if (!run_count) {
        i64 along[depth], count = (rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS * depth;
        list_offsets(depth_axes(layout), first_depth, depth, along);
        if (is_narrow(layout)) {
            pack_panels_u16(left, across, rows, along, depth, TILE_ROWS, narrow_half(packed_left, count));
            widen_in_place(layout, packed_left, count);
        } else {
            NAMED(pack_panels)(left, across, rows, along, depth, TILE_ROWS, packed_left);
        }
    } else if (is_narrow(layout)) { /* widen the rows one after another, and read those in place */
        f32 *to = (f32 *)packed_left;
        for (i64 row = 0; row < rows; row++) {
            for (const struct run *run = runs; run < runs + run_count; to += run++->length)
                widen(layout, (const u16 *)left + across[row] + run->offset, to, run->length);
            across[row] = row * depth;
        }
        for (i64 r = 0; r < TILE_ROWS; r++) across[rows + r] = 0;
        left = packed_left, runs[0] = (struct run){0, depth}, run_count = 1;
    }
    for (i64 row = 0; row < rows; row += TILE_ROWS, tile += TILE_ROWS * tile_stride)
        if (run_count)
            NAMED(multiply_in_place)(left, across + row, runs, run_count, packed_right, gap, tile, columns,
                                     tile_stride, accumulate > 0);
        else
            NAMED(multiply_packed)(packed_left + row * depth, depth, packed_right, gap, tile, columns,
                                   tile_stride, accumulate > 0);
}
