/* The matmul core that multiplies in int16 and sums in int32. It has the routines of core.h.
 *
 * One x86 instruction multiplies twice as many int16 as float32. Each row and column of a block of the depth has a
 * scale of its own (int16_rounding.h), so the error is about a tenth of bfloat16's, as long as the large elements of
 * one operand do not all meet small ones of the other. Where they do, the sums come out near the rounding error. Such a
 * register tile is refined with the products of the residuals. */

typedef u32 word __attribute__((may_alias));
typedef i32 integers __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));
typedef u32 words __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));

/* The tiles of tiles.h keep the bits of these integer sums in their vectors of floats. */
#if defined(__AVX512VNNI__)
#define ADD_PRODUCTS(sum, left, right) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right))
#elif defined(__AVXVNNI__) && VECTOR_BYTES == 32
#define ADD_PRODUCTS(sum, left, right) __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right))
#elif defined(__AVX512BW__) || (defined(__AVX2__) && VECTOR_BYTES == 32)
/* A row's two vectors at once. With both products before both sums, AMD's processors are up to a tenth faster. */
#define ADD_ROW(sums, left, right)                                                                                   \
    do {                                                                                                             \
        words first, second = (left);                                                                                \
        __asm__("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"                \
                : "+v"(sums[0]), "+v"(sums[1]), "=&v"(first), "+&v"(second)                                          \
                : "v"(right[0]), "v"(right[1]));                                                                     \
    } while (0)
#elif defined(__SSE2__) && VECTOR_BYTES == 16
typedef short shorts __attribute__((vector_size(16)));
#define ADD_PRODUCTS(sum, left, right)                                                                               \
    sum = (VECTOR)((integers)sum + __builtin_ia32_pmaddwd128((shorts)(left), (shorts)(right)))
#else
#define LOWER_HALVES(x) ((integers)((x) << 16) >> 16)
#define UPPER_HALVES(x) ((integers)(x) >> 16)
#define ADD_PRODUCTS(sum, left, right)                                                                               \
    sum = (VECTOR)((integers)sum + LOWER_HALVES(left) * LOWER_HALVES(right) + UPPER_HALVES(left) * UPPER_HALVES(right))
#endif
#ifndef ADD_ROW
#define ADD_ROW(sums, left, right) EACH_VECTOR ADD_PRODUCTS(sums[v], left, right[v])
#endif
#define ADD_STEP                                                                                                     \
    words right[TILE_VECTORS];                                                                                       \
    EACH_VECTOR right[v] = ((const words *)panel)[v];                                                                \
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) ADD_ROW(sums[r], (words){0} + rows[r][k], right)

#define WORD word
#define WORD_DEPTH 2
/* A panel has its words, its columns' scales, which of those are peaked, and room for its residuals. */
#define STORED_STEPS(depth) (rounded_up(depth, 32) / 2)
#define PANEL_STEPS(depth) (2 * STORED_STEPS(depth) + 2)
#include "tiles.h"

#include "vectors.h"

#include "int16_rounding.h"

/* Rounding adds noise of at most 19,000 to a sum. Where all of a line's sums are below this, that passes bfloat16's. */
#define SMALL_SUM (1 << 23)

/* Few panels ever need their residuals. Until one does, their room says where it came from. */
struct origin {
    struct lines lines;
    i64 layout[];
};

INLINE struct rounded panel_at(const f32 *packed, i64 column, i64 depth) {
    f32 *start = at_column(packed, column, depth), *scales = start + STORED_STEPS(depth) * PANEL;
    return (struct rounded){(word *)start, scales, (i32 *)scales + PANEL, PANEL, PANEL_STEPS(depth) * PANEL, 1, PANEL};
}

INLINE word *residuals_of(const struct rounded *panel) { return (word *)panel->is_peaked + PANEL; }

/* Marks in the first of a panel's `is_peaked`. The checks read only higher bits there. */
enum { HAS_PEAKED_COLUMN = 1, HAS_RESIDUALS = 2 };

/* The right operand must stay unchanged for as long as the packed one is used, or until `complete`. */
ENTRY void pack(const void *right, const i64 *layout, i64 columns, i64 first_depth, i64 depth, f32 *packed) {
    const struct rounded all = panel_at(packed, 0, depth);
    round_lines(&(struct lines){right, layout, 0, columns, first_depth, depth}, rounded_up(columns, PANEL), &all);
    for (i64 column = 0; column < columns; column += PANEL) {
        const struct rounded panel = panel_at(packed, column, depth);
        struct origin *origin = (struct origin *)residuals_of(&panel);
        origin->lines = (struct lines){right, 0, column, least(PANEL, columns - column), first_depth, depth};
        __builtin_memcpy(origin->layout, layout, layout_bytes(layout));
        i32 is_any_peaked = 0;
        for (i64 i = 0; i < PANEL; i++) is_any_peaked |= panel.is_peaked[i];
        panel.is_peaked[0] &= ~(HAS_PEAKED_COLUMN | HAS_RESIDUALS);
        panel.is_peaked[0] |= is_any_peaked & HAS_PEAKED_COLUMN;
    }
}

ROUTINE void complete_panel(const struct rounded *panel) {
    if (panel->is_peaked[0] & HAS_RESIDUALS) return;
    const struct origin *origin = (const struct origin *)residuals_of(panel);
    i64 layout[layout_bytes(origin->layout) / sizeof(i64)];
    __builtin_memcpy(layout, origin->layout, sizeof layout);
    struct lines lines = origin->lines;
    lines.layout = layout;
    find_residuals(&lines, PANEL, panel, residuals_of(panel));
    panel->is_peaked[0] |= HAS_RESIDUALS;
}

/* Finds all residuals now. Products then need nothing but the packed operand, and do not write to it. */
ENTRY void complete(f32 *packed, i64 columns, i64 depth) {
    for (i64 column = 0; column < columns; column += PANEL) {
        const struct rounded panel = panel_at(packed, column, depth);
        complete_panel(&panel);
    }
}

/* One register tile of integer sums. It is a function of its own, so that the compiler keeps those in registers. */
ROUTINE void multiply_words(const word *left, const struct rounded *form, i64 steps, const word *panel, f32 *sums) {
    const word *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + r * form->line_stride;
    multiply_tile(rows, &(struct run){0, steps}, 1, form->step_stride, panel, sums, PANEL, 0, TILE_VECTORS);
}

INLINE void add_scaled(const f32 *sums, const f32 *row_scales, const f32 *column_scales, const f32 factor, f32 *tile,
                       i64 tile_stride, const int accumulate) {
    const int vectors = TILE_VECTORS;
    VECTOR by_column[TILE_VECTORS];
    EACH_VECTOR by_column[v] = ((const VECTOR *)column_scales)[v] * factor;
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        const f32 by_row = row_scales[r];
        EACH_VECTOR {
            const VECTOR exact = __builtin_convertvector(((const integers *)(sums + r * PANEL))[v], VECTOR);
            VECTOR *to = (VECTOR *)(tile + r * tile_stride) + v;
            *to = accumulate ? exact * by_column[v] * by_row + *to : exact * by_column[v] * by_row;
        }
    }
}

/* Whether a peaked row or column of a tile has only small sums. `peaked_rows` has a bit for each row. */
INLINE int has_lost_digits(const f32 *sums, u32 peaked_rows, const i32 *peaked_columns) {
    const int vectors = TILE_VECTORS;
    words found = {0}, of_columns[TILE_VECTORS] = {{0}};
    EACH_SUM {
        const words is_large = (words)(((const words *)(sums + r * PANEL))[v] + SMALL_SUM >= 2 * SMALL_SUM);
        found |= is_large & 1u << r, of_columns[v] |= is_large;
    }
    EACH_VECTOR found |= ((const words *)peaked_columns)[v] & ~of_columns[v] & 1u << TILE_ROWS;
    const u32 bits = bits_of_any_lane(found);
    return bits >> TILE_ROWS || peaked_rows & ~bits;
}

INLINE int has_nonzero(const f32 *scales, i64 count) {
    int found = 0;
    for (i64 i = 0; i < count; i++) found |= scales[i] != 0;
    return found;
}

/* A register tile's rows of the left operand, and the part of the right operand that they meet. */
struct row_of_tiles {
    struct lines lines;
    struct rounded left;
    word *residuals;
    int has_residuals;
    u32 peaked_rows; /* a bit for each */
    i64 skipped_words, tile_stride;
};

/* Adds the products of each side's words with the other's residuals to a register tile. */
ROUTINE void refine(struct row_of_tiles *row, const f32 *packed, i64 packed_depth, f32 *tile) {
    const struct rounded *left = &row->left, panel = panel_at(packed, 0, packed_depth);
    if (!has_nonzero(left->scales, TILE_ROWS) || !has_nonzero(panel.scales, PANEL)) return;
    if (!row->has_residuals) find_residuals(&row->lines, TILE_ROWS, left, row->residuals);
    row->has_residuals = 1;
    complete_panel(&panel);
    for (int turn = 0; turn < 2; turn++) {
        const word *right = (turn ? panel.words : residuals_of(&panel)) + row->skipped_words;
        f32 sums[TILE_ROWS * PANEL];
        multiply_words(turn ? row->residuals : left->words, left, words_in(row->lines.depth), right, sums);
        add_scaled(sums, left->scales, panel.scales, 1.0f / RESIDUAL_UNITS, tile, row->tile_stride, 1);
    }
}

INLINE void multiply_row(struct row_of_tiles *row, const f32 *packed, i64 packed_depth, f32 *tile, i64 columns,
                          int accumulate) {
    const struct rounded left = row->left;
    const i64 steps = words_in(row->lines.depth), stride = row->tile_stride;
    for (const f32 *end = tile + columns; tile < end; tile += PANEL, packed = at_column(packed, PANEL, packed_depth)) {
        const struct rounded panel = panel_at(packed, 0, packed_depth);
        f32 sums[TILE_ROWS * PANEL] __attribute__((aligned(64)));
        multiply_words(left.words, &left, steps, panel.words + row->skipped_words, sums);
        const int is_peaked = row->peaked_rows || panel.is_peaked[0] & HAS_PEAKED_COLUMN;
        if (accumulate) add_scaled(sums, left.scales, panel.scales, 1, tile, stride, 1);
        else add_scaled(sums, left.scales, panel.scales, 1, tile, stride, 0);
        if (is_peaked && has_lost_digits(sums, row->peaked_rows, panel.is_peaked))
            refine(row, packed, packed_depth, tile);
    }
}

ENTRY void multiply(const void *left, const i64 *layout, i64 first_row, i64 rows, i64 first_depth, i64 depth,
                    f32 *packed_left, const f32 *packed_right, i64 first_column, i64 skipped, i64 packed_depth,
                    f32 *tile, i64 columns, i64 tile_stride, i64 accumulate) {
    const i64 padded = rounded_up(rounded_up(rows, TILE_ROWS), VECTOR_LANES);
    f32 scales[padded];
    i32 is_peaked[padded];
    struct rounded strip = {(word *)packed_left, scales, is_peaked, padded, 0, 1, padded};
    if (is_read_along(layout)) strip.line_stride = STORED_STEPS(depth), strip.step_stride = 1;
    round_lines(&(struct lines){left, layout, first_row, rows, first_depth, depth}, padded, &strip);

    const f32 *right = at_column(packed_right, first_column, packed_depth);
    for (i64 first = 0; first < rows; first += TILE_ROWS) {
        const i64 count = least(TILE_ROWS, rows - first);
        const struct lines lines = {left, layout, first_row + first, count, first_depth, depth};
        struct row_of_tiles row = {lines, strip, .skipped_words = skipped / 2 * PANEL, .tile_stride = tile_stride};
        row.left.words += first * strip.line_stride, row.left.scales += first;
        row.residuals = row.left.words + padded * STORED_STEPS(depth);
        for (int r = 0; r < TILE_ROWS; r++) row.peaked_rows |= is_peaked[first + r] & 1u << r;
        multiply_row(&row, right, packed_depth, tile + first * tile_stride, columns, accumulate > 0);
    }
}
