/* The packed matmul core, included once per element type with TYPE and NAMED(name) defined.
 *
 * The right operand is packed into panels, each a register tile wide and laid out depth first. The left operand is
 * read where it lies if its depth is contiguous, and packed likewise if not. Each element of the result is summed in
 * order of depth by one thread, so it does not depend on how the result is split. */

#define LANES ((i64)(VECTOR_BYTES / sizeof(TYPE)))
#define PANEL (LANES * TILE_VECTORS)

typedef TYPE NAMED(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(TYPE)), may_alias));
typedef TYPE NAMED(four) __attribute__((vector_size(4 * sizeof(TYPE)), aligned(sizeof(TYPE)), may_alias));
#define VECTOR NAMED(vector)
#define FOUR NAMED(four)

/* out[k * width + i] = from[across[i] + along[k]], for four lines i and the four k that follow along[0]. */
INLINE void NAMED(transpose_four)(const TYPE *from, const i64 *across, TYPE *out, i64 width) {
    FOUR a = *(const FOUR *)(from + across[0]), b = *(const FOUR *)(from + across[1]);
    FOUR c = *(const FOUR *)(from + across[2]), d = *(const FOUR *)(from + across[3]);
    FOUR ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    FOUR cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(FOUR *)out = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    *(FOUR *)(out + width) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    *(FOUR *)(out + 2 * width) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(FOUR *)(out + 3 * width) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
}

/* Packs `lines` rows or columns into panels of `width`, and pads the last panel with zeros. */
INLINE void NAMED(pack_panels)(const TYPE *from, const i64 *across, i64 lines, const i64 *along, i64 depth,
                               const i64 width, TYPE *restrict packed) {
    i64 straight = 0; /* the leading panels whose lines are neighbours in memory */
    while (straight + width <= lines && is_run(across + straight, width)) straight += width;
    for (i64 k = 0; k < depth && straight; k++) {
        const TYPE *ahead = from + along[k + PREFETCH_DEPTH < depth ? k + PREFETCH_DEPTH : k];
        for (i64 line = 0; line < straight; line += width) {
            __builtin_prefetch(ahead + across[line]);
            __builtin_memcpy(packed + line * depth + k * width, from + along[k] + across[line], width * sizeof(TYPE));
        }
    }
    for (i64 line = straight; line < lines; line += width) {
        TYPE *panel = packed + line * depth;
        i64 count = lines - line < width ? lines - line : width, k = 0;
        if (count == width && width % 4 == 0)
            for (; k + 4 <= depth && is_run(along + k, 4); k += 4)
                for (i64 i = 0; i < width; i += 4)
                    NAMED(transpose_four)(from + along[k], across + line + i, panel + k * width + i, width);
        for (; k < depth; k++)
            for (i64 i = 0; i < width; i++) panel[k * width + i] = i < count ? from[along[k] + across[line + i]] : 0;
    }
}

static void NAMED(pack)(const TYPE *right, const i64 *layout, i64 columns, i64 first_depth, i64 depth, TYPE *packed) {
    i64 across[columns], along[depth];
    list_offsets(across_axes(layout), 0, columns, across);
    list_offsets(depth_axes(layout), first_depth, depth, along);
    NAMED(pack_panels)(right, across, columns, along, depth, PANEL, packed);
}

/* A row of register tiles. Row r's elements are rows[r][run.offset + k * step] for each run and each k in it. */
INLINE void NAMED(multiply_rows)(const TYPE *const *rows, const struct run *runs, i64 run_count, const i64 step,
                                 const TYPE *panel, TYPE *tile, i64 columns, i64 tile_stride, int accumulate) {
    for (const TYPE *end = tile + columns; tile < end; tile += PANEL) {
        VECTOR sums[TILE_ROWS][TILE_VECTORS];
        EACH_SUM sums[r][v] = accumulate ? ((VECTOR *)(tile + r * tile_stride))[v] : (VECTOR){0};
        const struct run *run = runs;
        do {
            i64 k = run->offset;
            const i64 stop = k + run->length * step;
            do {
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
                                                               const struct run *runs, i64 run_count, const TYPE *panel,
                                                               TYPE *tile, i64 columns, i64 tile_stride, int accumulate) {
    const TYPE *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + across[r];
    NAMED(multiply_rows)(rows, runs, run_count, 1, panel, tile, columns, tile_stride, accumulate);
}

static __attribute__((noinline)) void NAMED(multiply_packed)(const TYPE *left, i64 depth, const TYPE *panel, TYPE *tile,
                                                             i64 columns, i64 tile_stride, int accumulate) {
    const TYPE *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + r;
    NAMED(multiply_rows)(rows, &(struct run){0, depth}, 1, TILE_ROWS, panel, tile, columns, tile_stride, accumulate);
}

/* tile = left * packed_right, added to what is there unless this is the first block of the depth. The tile has room
 * for whole register tiles. */
static void NAMED(multiply)(const TYPE *left, const i64 *layout, i64 first_row, i64 rows, i64 first_depth, i64 depth,
                            TYPE *packed_left, const TYPE *packed_right, TYPE *tile, i64 columns, i64 tile_stride) {
    i64 across[rows + TILE_ROWS];
    list_offsets(across_axes(layout), first_row, rows, across);
    for (i64 r = 0; r < TILE_ROWS; r++) across[rows + r] = across[0]; /* rows past the end, whose results nothing reads */
    struct run runs[depth / SHORTEST_RUN + 2];
    i64 run_count = list_runs(depth_axes(layout), first_depth, depth, runs);
    if (!run_count) {
        i64 along[depth];
        list_offsets(depth_axes(layout), first_depth, depth, along);
        NAMED(pack_panels)(left, across, rows, along, depth, TILE_ROWS, packed_left);
    }
    for (i64 row = 0; row < rows; row += TILE_ROWS, tile += TILE_ROWS * tile_stride)
        if (run_count)
            NAMED(multiply_in_place)(left, across + row, runs, run_count, packed_right, tile, columns, tile_stride,
                                     first_depth > 0);
        else
            NAMED(multiply_packed)(packed_left + row * depth, depth, packed_right, tile, columns, tile_stride,
                                   first_depth > 0);
}

#undef LANES
#undef PANEL
#undef VECTOR
#undef FOUR
