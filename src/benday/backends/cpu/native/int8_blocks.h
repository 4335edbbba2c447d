/* Multiplies rounded rows (int8_dots.h) by a matrix of codes, scales and zero points, as ops/layers/quantized.py defines
 * them. The matrix's rows are the result's columns, and their length is a multiple of 32. */
#include "int8_dots.h"

struct block_matrix {
    i64 rows, length;
    i64 shift, per_row; /* a block has 1 << shift elements, at least 16 */
    i64 scale_format;
};

/* Transposes a panel's rows of a table into `words`, which has room for them rounded up to 16 bytes. */
SHARED_ROUTINE void transpose_table(const u8 *table, i64 table_rows, i64 row_bytes, i64 first, i64 count, word_lanes *words) {
    const u8 *rows[LANE_COUNT];
    point_at_rows(rows, table + first * row_bytes, row_bytes, count);
    /* The last piece of a row runs on into the next row, but must not leave the table. */
    const int is_near_end = (table_rows - first - count) * row_bytes < 16;
    const i64 in_place = (row_bytes + (is_near_end ? 0 : 15)) / 16 * 16;
    load_run_transposed(rows, 0, in_place, words);
    if (in_place < row_bytes) {
        u8 ends[LANE_COUNT][16] = {{0}};
        for (int lane = 0; lane < LANE_COUNT; lane++) {
            for (i64 at = in_place; at < row_bytes; at++) ends[lane][at - in_place] = rows[lane][at];
            rows[lane] = ends[lane];
        }
        load_run_transposed(rows, 0, 16, words + in_place / 4);
    }
}

/* The levels of one block, from the transposed tables. Without zero points, the middle code is zero. */
INLINE struct levels block_levels(const int bits, i64 format, const word_lanes *scales, const word_lanes *zeros, u64 block) {
    float_lanes scale;
    if (format == AS_COMPUTED) scale = (float_lanes)scales[block];
    else if (format == BFLOAT16) scale = (float_lanes)(scales[block / 2] >> (u32)(block % 2 * 16) << 16);
    else scale = low_halves_as_floats(scales[block / 2] >> (u32)(block % 2 * 16));
    if (!zeros) return levels_around(scale, 1 << (bits - 1));
    const word_lanes zero = zeros[block * bits / 32] >> (u32)(block * bits % 32) & ((1u << bits) - 1);
    return (struct levels){scale, lanes_as_floats(-(int_lanes)zero) * scale};
}

/* tile[row][column] = rounded[row] . matrix[first + column]. The tile's rows have room for whole panels, and `tables`
 * for a panel's scales and zero points. Rows were rounded with their evens first if the codes have four bits. */
INLINE void multiply_by_blocks(const int bits, const int parts, const u8 *codes, const u8 *scales, const u8 *zeros,
                               struct block_matrix matrix, word_lanes *tables, i64 first, i64 columns, const void *rounded,
                               i64 count, f32 *tile, i64 stride) {
    const int group_bytes = GROUP_ELEMENTS * bits / 8;
    const i64 code_bytes = (matrix.per_row << matrix.shift) * bits / 8, zero_bytes = (matrix.per_row * bits + 7) / 8;
    const i64 scale_bytes = matrix.per_row * (matrix.scale_format == AS_COMPUTED ? 4 : 2);
    word_lanes *const zero_words = zeros ? tables + (scale_bytes + 15) / 16 * 4 : 0;
    const i64 groups = matrix.length / GROUP_ELEMENTS;
    const i64 scale_step = scale_bytes * LANE_COUNT / groups, zero_step = zero_bytes * LANE_COUNT / groups;
    for (i64 column = 0; column < columns; column += LANE_COUNT) {
        const i64 top = first + column, height = smaller_of(LANE_COUNT, columns - column);
        transpose_table(scales, matrix.rows, scale_bytes, top, height, tables);
        if (zeros) transpose_table(zeros, matrix.rows, zero_bytes, top, height, zero_words);
        const u8 *panel[LANE_COUNT];
        point_at_rows(panel, codes + top * code_bytes, code_bytes, height);
        const u8 *next_panel = codes + (top + LANE_COUNT) * code_bytes;
        const u8 *later_scales = scales + (top + 2 * LANE_COUNT) * scale_bytes;
        const u8 *later_zeros = zeros ? zeros + (top + 2 * LANE_COUNT) * zero_bytes : later_scales;

        struct rounded_rows rows = start_panel(rounded, count, tile + column, stride, next_panel, group_bytes * LANE_COUNT);
        for (i64 group = 0; group < groups; group++) {
            __builtin_prefetch(later_scales + group * scale_step, 0, 2);
            __builtin_prefetch(later_zeros + group * zero_step, 0, 2);
            word_lanes packed[4], unpacked[GROUP_WORDS];
            if (bits == 8) {
                FOR_EACH(half, 2) load_transposed(panel, group * group_bytes + 16 * half, unpacked + 4 * half);
            } else {
                load_transposed(panel, group * group_bytes, packed);
                FOR_EACH(word, GROUP_WORDS) unpacked[word] = byte_fields(packed[word / 2], word % 2 * 4, 4);
            }
            const u64 block = (u64)group * GROUP_ELEMENTS >> matrix.shift;
            struct levels levels[2];
            FOR_EACH(part, parts) levels[part] = block_levels(bits, matrix.scale_format, tables, zero_words, block + part);
            add_group(bits, parts, unpacked, levels, &rows);
        }
    }
}

/* A group of 32 has two parts if the blocks have 16 elements. */
#define BLOCK_PRODUCT(bits, parts)                                                                                     \
    SHARED_ROUTINE void multiply_int8_blocks_##bits##_##parts(                                                         \
        const u8 *codes, const void *scales, const u8 *zeros, const i64 *matrix, void *tables, i64 first, i64 columns, \
        const void *rounded, i64 count, f32 *tile, i64 stride) {                                                       \
        const struct block_matrix described = {matrix[0], matrix[1], matrix[2], matrix[3], matrix[4]};                 \
        multiply_by_blocks(bits, parts, codes, scales, zeros, described, tables, first, columns, rounded, count, tile, \
                           stride);                                                                                    \
    }

BLOCK_PRODUCT(4, 1)
BLOCK_PRODUCT(4, 2)
BLOCK_PRODUCT(8, 1)
BLOCK_PRODUCT(8, 2)
