/* The packed matmul core, for the TYPE that matmul.h has defined.
 *
 * The right operand is packed into panels, each a register tile wide and laid out depth first. The left operand is
 * read where it lies if its depth is contiguous or the columns are few, and else is packed likewise. */

#define WORD TYPE
#define WORD_DEPTH 1
#include "tiles.h"

/* So few columns use an element of the left operand too seldom to repay its packing, if its steps are this near. */
#define FEW_COLUMNS 64
#define LONGEST_STEP 256

/* Without dot products, bfloat16 operands are rounded and then multiplied as float32, which gives the same products. */
#ifdef ROUNDS_OPERANDS
#define IS_ROUNDED(layout) ((layout)[0] != BFLOAT16)
#else
#define IS_ROUNDED(layout) 0
#endif

ROUTINE void round_run(const TYPE *from, TYPE *to, i64 count) {
    _Pragma("omp simd") for (i64 i = 0; i < count; i++) to[i] = round_bf16((f32)from[i]);
}

INLINE void pack_operand(const void *from, const i64 *layout, const i64 *across, i64 lines, i64 first_depth, i64 depth,
                         const i64 width, TYPE *packed) {
    i64 along[depth], count = (lines + width - 1) / width * width * depth;
    list_offsets(depth_axes(layout), first_depth, depth, along);
    if (is_narrow(layout)) {
        pack_panels_u16(from, across, lines, along, depth, width, narrow_half(packed, count));
        widen_in_place(layout, packed, count);
    } else {
        NAMED(pack_panels)(from, across, lines, along, depth, width, packed);
    }
    if (IS_ROUNDED(layout)) round_run(packed, packed, count);
}

ENTRY void pack(const void *right, const i64 *layout, i64 columns, i64 first_depth, i64 depth, TYPE *packed) {
    i64 across[columns];
    list_offsets(across_axes(layout), 0, columns, across);
    pack_operand(right, layout, across, columns, first_depth, depth, PANEL, packed);
}

/* tile = left * packed_right, which is added to what is there if `accumulate`. The tile has room for whole register
 * tiles. The right operand was packed with `packed_depth`, and is used from `first_column` and depth `skipped` on. */
ENTRY void multiply(const void *left, const i64 *layout, i64 first_row, i64 rows, i64 first_depth, i64 depth,
                     TYPE *packed_left, const TYPE *packed_right, i64 first_column, i64 skipped, i64 packed_depth,
                     TYPE *tile, i64 columns, i64 tile_stride, i64 accumulate) {
    i64 across[rows + TILE_ROWS];
    list_offsets(across_axes(layout), first_row, rows, across);
    struct run runs[depth / SHORTEST_RUN + 2];
    const struct axis inner = innermost(depth_axes(layout));
    const int is_strided = columns <= FEW_COLUMNS && inner.stride > 1 && inner.stride <= LONGEST_STEP &&
                           inner.extent >= SHORTEST_RUN && !is_narrow(layout) && !IS_ROUNDED(layout);
    const int is_in_runs = is_strided || has_runs(depth_axes(layout));
    i64 run_count = is_in_runs ? list_runs(depth_axes(layout), first_depth, depth, runs) : 0;
    if (!run_count) {
        pack_operand(left, layout, across, rows, first_depth, depth, TILE_ROWS, packed_left);
        left = packed_left;
    } else if (is_narrow(layout) || IS_ROUNDED(layout)) { /* convert the rows one after another, and read those */
        TYPE *to = packed_left;
        for (i64 row = 0; row < rows; row++) {
            for (const struct run *run = runs; run < runs + run_count; to += run++->length) {
                const i64 start = across[row] + run->offset;
                if (is_narrow(layout)) widen(layout, (const u16 *)left + start, (f32 *)to, run->length);
                if (IS_ROUNDED(layout)) round_run(is_narrow(layout) ? to : (const TYPE *)left + start, to, run->length);
            }
            across[row] = row * depth;
        }
        left = packed_left, runs[0] = (struct run){0, depth}, run_count = 1;
    }
    multiply_strip(left, across, rows, runs, run_count, is_strided ? inner.stride : 1, depth,
                   at_column(packed_right, first_column, packed_depth) + skipped * PANEL, packed_depth, tile, columns,
                   tile_stride, accumulate > 0);
}
