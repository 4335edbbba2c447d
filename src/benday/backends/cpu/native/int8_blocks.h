/* Multiplies rounded rows (int8_dots.h) by a matrix of codes, scales and zero points, as ops/layers/quantized.py
 * defines them. The matrix's rows are the result's columns, and their length is a multiple of 32. */
#include "int8_dots.h"

struct block_matrix {
    i64 rows, length;
    i64 shift, per_row; /* a block has 1 << shift elements, at least 16 */
    i64 scale_format;
};

/* Transposes a panel's rows of a table into `words`, which has room for them rounded up to 16 bytes. */
SHARED_ROUTINE void transpose_table(const u8 *table, i64 table_rows, i64 row_bytes, i64 first, i64 count,
                                    word_lanes *words) {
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

/* A panel begins by reading all its scales and zero points, so those are fetched early, and then into the nearest
 * cache. */
#define TABLE_ROWS_AHEAD 64

INLINE void prefetch_table(const u8 *in_panel, i64 row_bytes) {
    __builtin_prefetch(in_panel + TABLE_ROWS_AHEAD * row_bytes, 0, 2);
    __builtin_prefetch(in_panel + LANE_COUNT * row_bytes, 0, 3);
}

/* From the start of a panel's row to the cache line that its lane reads after byte `at`, perhaps in the next panel.
 * That line moves on from the second-level cache to the nearest, or all lanes would miss it at once. */
INLINE i64 next_line_of(i64 at, i64 row_bytes) {
    return at + 64 + (at + 64 < row_bytes ? 0 : (LANE_COUNT - 1) * row_bytes);
}

/* The levels of one block, from the transposed tables. Without zero points, the middle code is zero. */
INLINE struct levels block_levels(const int bits, i64 format, const word_lanes *scales, const word_lanes *zeros,
                                  u64 block) {
    float_lanes scale;
    if (format == AS_COMPUTED) scale = (float_lanes)scales[block];
    else if (format == BFLOAT16) scale = (float_lanes)(scales[block / 2] >> (u32)(block % 2 * 16) << 16);
    else scale = low_halves_as_floats(scales[block / 2] >> (u32)(block % 2 * 16));
    if (!zeros) return levels_around(scale, 1 << (bits - 1));
    const word_lanes zero = zeros[block * bits / 32] >> (u32)(block * bits % 32) & ((1u << bits) - 1);
    return (struct levels){scale, lanes_as_floats(-(int_lanes)zero) * scale};
}

#ifdef X86_LANES
#define GROUPS_IN_VECTOR (LANE_COUNT / 4) /* of four-bit codes */

typedef word_lanes unaligned_words __attribute__((aligned(1)));

/* In each four lanes, the sums of a's two pairs and then those of b's. Each addend must fit in 16 bits. */
INLINE word_lanes neighbours_added(word_lanes a, word_lanes b) {
    const word_lanes halves = X86_OP("vpackssdw", a, b);
    return PAIR_SUMS(halves);
}

/* The dot products of a single row's next GROUPS_IN_VECTOR groups with the panel's four-bit codes from byte `at` on.
 * With no other row to share a transposition of the codes, it is cheaper to multiply them as they lie and to transpose
 * the sums, which are the same integers. Those of up to 16 products fit in 16 bits. */
INLINE void dots_of_one_row(const u8 *const *panel, i64 at, i64 row_bytes, struct rounded_rows *rows,
                            word_lanes dots[GROUPS_IN_VECTOR]) {
    const i64 next_line = next_line_of(at, row_bytes);
    const struct rounded_group *x = rows->groups;
    const word_lanes fronts =
        load_pieces(x[0].codes, x[1].codes, x[2 % GROUPS_IN_VECTOR].codes, x[3 % GROUPS_IN_VECTOR].codes);
    const word_lanes backs = load_pieces(x[0].codes + 4, x[1].codes + 4, x[2 % GROUPS_IN_VECTOR].codes + 4,
                                         x[3 % GROUPS_IN_VECTOR].codes + 4);
    const word_lanes evens = X86_OP("vshufps $0x88,", fronts, backs), odds = X86_OP("vshufps $0xdd,", fronts, backs);
    word_lanes fours[GROUPS_IN_VECTOR]; /* each is [group][four of the panel's rows] */
    FOR_EACH(four, GROUPS_IN_VECTOR) {
        word_lanes sums[4]; /* each is [group][four partial sums] */
        FOR_EACH(i, 4) {
            /* One prefetch at a time: a burst of them would wait for the core's few slots for misses. */
            if (i * sizeof(word_lanes) % 64 == 0) __builtin_prefetch(rows->later, 0, 2), rows->later += 64;
            __builtin_prefetch(panel[4 * four + i] + next_line, 0, 3);
            const word_lanes packed = *(const unaligned_words *)(panel[4 * four + i] + at);
            const word_lanes low = byte_fields(packed, 0, 4), high = byte_fields(packed, 4, 4);
#if defined(VNNI_DOT)
            word_lanes sum = {0};
            __asm__(VNNI_INSTRUCTION " %2, %1, %0" : "+v"(sum) : "v"(low), "v"(evens));
            __asm__(VNNI_INSTRUCTION " %2, %1, %0" : "+v"(sum) : "v"(high), "v"(odds));
            sums[i] = sum;
#else
            const word_lanes of_evens = X86_OP("vpmaddubsw", low, evens), of_odds = X86_OP("vpmaddubsw", high, odds);
            const word_lanes pairs = X86_OP("vpaddw", of_evens, of_odds);
            sums[i] = PAIR_SUMS(pairs);
#endif
        }
        fours[four] = neighbours_added(neighbours_added(sums[0], sums[1]), neighbours_added(sums[2], sums[3]));
    }
#if LANE_COUNT == 16
    const word_lanes a = X86_OP("vshufi32x4 $0x44,", fours[0], fours[1]),
                     b = X86_OP("vshufi32x4 $0xee,", fours[0], fours[1]);
    const word_lanes c = X86_OP("vshufi32x4 $0x44,", fours[2], fours[3]),
                     d = X86_OP("vshufi32x4 $0xee,", fours[2], fours[3]);
    dots[0] = X86_OP("vshufi32x4 $0x88,", a, c), dots[1] = X86_OP("vshufi32x4 $0xdd,", a, c);
    dots[2] = X86_OP("vshufi32x4 $0x88,", b, d), dots[3] = X86_OP("vshufi32x4 $0xdd,", b, d);
#else
    dots[0] = X86_OP("vperm2i128 $0x20,", fours[0], fours[1]),
    dots[1] = X86_OP("vperm2i128 $0x31,", fours[0], fours[1]);
#endif
}
#endif

/* tile[row][column] = rounded[row] . matrix[first + column]. The tile's rows have room for whole panels, and `tables`
 * for a panel's scales and zero points. Rows were rounded with their evens first if the codes have four bits.
 * `is_first` says that the columns before these were not just multiplied, so that nothing has been prefetched. */
INLINE void multiply_by_blocks(const int bits, const int parts, const u8 *codes, const u8 *scales, const u8 *zeros,
                               struct block_matrix matrix, word_lanes *tables, i64 is_first, i64 first, i64 columns,
                               const void *rounded, i64 count, f32 *tile, i64 stride) {
    const int group_bytes = GROUP_ELEMENTS * bits / 8;
    const i64 code_bytes = (matrix.per_row << matrix.shift) * bits / 8, zero_bytes = (matrix.per_row * bits + 7) / 8;
    const i64 scale_bytes = matrix.per_row * (matrix.scale_format == AS_COMPUTED ? 4 : 2);
    word_lanes *const zero_words = zeros ? tables + (scale_bytes + 15) / 16 * 4 : 0;
    const i64 groups = matrix.length / GROUP_ELEMENTS;
    const i64 scale_step = scale_bytes * LANE_COUNT / groups, zero_step = zero_bytes * LANE_COUNT / groups;
    if (is_first) {
        prefetch_bytes(scales + first * scale_bytes, TABLE_ROWS_AHEAD * scale_bytes);
        if (zeros) prefetch_bytes(zeros + first * zero_bytes, TABLE_ROWS_AHEAD * zero_bytes);
        prefetch_bytes(codes + first * code_bytes, LANE_COUNT * code_bytes + BYTES_BEYOND_PANEL);
    }
    for (i64 column = 0; column < columns; column += LANE_COUNT) {
        const i64 top = first + column, height = smaller_of(LANE_COUNT, columns - column);
        transpose_table(scales, matrix.rows, scale_bytes, top, height, tables);
        if (zeros) transpose_table(zeros, matrix.rows, zero_bytes, top, height, zero_words);
        const u8 *panel[LANE_COUNT];
        point_at_rows(panel, codes + top * code_bytes, code_bytes, height);
        const u8 *next_panel = codes + (top + LANE_COUNT) * code_bytes;
        const u8 *own_scales = scales + top * scale_bytes, *own_zeros = zeros ? zeros + top * zero_bytes : own_scales;

        struct rounded_rows rows =
            start_panel(rounded, count, tile + column, stride, next_panel, group_bytes * LANE_COUNT);
        i64 group = 0;
#ifdef X86_LANES
        if (bits == 4 && parts == 1 && count == 1) {
            float_lanes sums = {0};
            for (; group + GROUPS_IN_VECTOR <= groups; group += GROUPS_IN_VECTOR) {
                word_lanes dots[GROUPS_IN_VECTOR];
                dots_of_one_row(panel, group * group_bytes, code_bytes, &rows, dots);
                prefetch_table(own_zeros + group * zero_step, zero_bytes);
                FOR_EACH(next, GROUPS_IN_VECTOR) {
                    prefetch_table(own_scales + (group + next) * scale_step, scale_bytes);
                    const u64 block = (u64)(group + next) * GROUP_ELEMENTS >> matrix.shift;
                    const struct levels levels = block_levels(bits, matrix.scale_format, tables, zero_words, block);
                    const int_lanes own = (int_lanes)dots[next];
                    sums = with_group(1, sums, &own, &levels, rows.groups++);
                }
            }
            *(float_lanes *)rows.sums = sums;
        }
#endif
        for (; group < groups; group++) {
            prefetch_table(own_scales + group * scale_step, scale_bytes);
            prefetch_table(own_zeros + group * zero_step, zero_bytes);
            word_lanes packed[4], unpacked[GROUP_WORDS];
            if (bits == 8) {
                FOR_EACH(half, 2) load_transposed(panel, group * group_bytes + 16 * half, unpacked + 4 * half);
            } else {
                load_transposed(panel, group * group_bytes, packed);
                FOR_EACH(word, GROUP_WORDS) unpacked[word] = byte_fields(packed[word / 2], word % 2 * 4, 4);
            }
            const u64 block = (u64)group * GROUP_ELEMENTS >> matrix.shift;
            struct levels levels[2];
            FOR_EACH(part, parts)
                levels[part] = block_levels(bits, matrix.scale_format, tables, zero_words, block + part);
            add_group(bits, parts, unpacked, levels, &rows);
        }
    }
}

/* A group of 32 has two parts if the blocks have 16 elements. */
#define BLOCK_PRODUCT(bits, parts)                                                                                     \
    SHARED_ROUTINE void multiply_int8_blocks_##bits##_##parts(                                                         \
        const u8 *codes, const void *scales, const u8 *zeros, const i64 *matrix, void *tables, i64 is_first,           \
        i64 first, i64 columns, const void *rounded, i64 count, f32 *tile, i64 stride) {                               \
        const struct block_matrix described = {matrix[0], matrix[1], matrix[2], matrix[3], matrix[4]};                 \
        multiply_by_blocks(bits, parts, codes, scales, zeros, described, tables, is_first, first, columns, rounded,    \
                           count, tile, stride);                                                                       \
    }

BLOCK_PRODUCT(4, 1)
BLOCK_PRODUCT(4, 2)
BLOCK_PRODUCT(8, 1)
BLOCK_PRODUCT(8, 2)
