/* Multiplies rounded rows (int8_dots.h) by a matrix in GGUF's blocks, whose layouts ops/layers/gguf_blocks.py has.
 *
 * Each type has a function that adds the products of one block, which begins at byte `at` of each of the panel's rows.
 * None reads past the end of its block. Only the types that a file of kernels calls are compiled. */
#include "gguf_blocks.h"
#include "int8_dots.h"

#define ADD_BLOCK(type) INLINE void add_block_of_##type(const u8 *const *panel, i64 at, struct rounded_rows *rows)
/* Over the eight groups in a block of 256. */
#define EACH_GROUP _Pragma("GCC unroll 1") for (u32 group = 0; group < 8; group++)

/* The field of `bits` bits that begins at bit `first` of the transposed words. */
INLINE int_lanes field_at(const word_lanes *words, u32 first, const int bits) {
    return (int_lanes)(words[first / 32] >> first % 32 & ((1u << bits) - 1));
}

INLINE float_lanes half_in(const word_lanes *words, u32 byte) {
    return low_halves_as_floats(words[byte / 4] >> byte % 4 * 8);
}

/* 32 codes in 16 bytes: first all the low halves, and then the high ones. */
INLINE void load_nibbles(const u8 *const *panel, i64 at, word_lanes codes[GROUP_WORDS]) {
    word_lanes packed[4];
    load_transposed(panel, at, packed);
    FOR_EACH(word, GROUP_WORDS) codes[word] = byte_fields(packed[word % 4], word / 4 * 4, 4);
}

/* Bit i of `bits` is the fifth bit of code i. The product moves each of four bits into a byte of its own. */
INLINE void add_fifth_bits(word_lanes bits, word_lanes codes[GROUP_WORDS]) {
    FOR_EACH(word, GROUP_WORDS) codes[word] |= (bits >> 4 * word & 15) * 0x02040810 & 0x10101010;
}

/* Replaces each code of four bits with 128 more than the level that it stands for in IQ4_NL and IQ4_XS. */
INLINE void look_up_levels(word_lanes codes[GROUP_WORDS]) {
#define NONLINEAR_LEVELS 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241
    static const _Alignas(64) u8 levels[64] = {NONLINEAR_LEVELS, NONLINEAR_LEVELS, NONLINEAR_LEVELS, NONLINEAR_LEVELS};
    FOR_EACH(word, GROUP_WORDS) {
        word_lanes found = {0};
#if defined(X86_LANES)
        __asm__("vpshufb %2, %1, %0" : "=v"(found) : "v"(*(const word_lanes *)levels), "v"(codes[word]));
#elif defined(NEON_LANES)
        found = (word_lanes)vqtbl1q_u8(vld1q_u8(levels), (uint8x16_t)codes[word]);
#else
        for (int byte = 0; byte < 4 * LANE_COUNT; byte++)
            ((u8 *)&found)[byte] = levels[((const u8 *)(codes + word))[byte]];
#endif
        codes[word] = found;
    }
}

ADD_BLOCK(q8_0) {
    word_lanes head[4], codes[GROUP_WORDS];
    load_transposed(panel, at, head);
    FOR_EACH(half, 2) load_transposed(panel, at + 2 + 16 * half, codes + 4 * half);
    FOR_EACH(word, GROUP_WORDS) codes[word] ^= 0x80808080;
    const struct levels levels = levels_around(half_in(head, 0), 128);
    add_group(8, 1, codes, &levels, rows);
}

ADD_BLOCK(q4_0) {
    word_lanes head[4], codes[GROUP_WORDS];
    load_transposed(panel, at, head);
    load_nibbles(panel, at + 2, codes);
    const struct levels levels = levels_around(half_in(head, 0), 8);
    add_group(4, 1, codes, &levels, rows);
}

ADD_BLOCK(q4_1) {
    word_lanes head[4], codes[GROUP_WORDS];
    load_transposed(panel, at, head);
    load_nibbles(panel, at + 4, codes);
    const struct levels levels = {half_in(head, 0), half_in(head, 2)};
    add_group(4, 1, codes, &levels, rows);
}

ADD_BLOCK(q5_0) {
    word_lanes head[4], codes[GROUP_WORDS];
    load_transposed(panel, at, head);
    load_nibbles(panel, at + 6, codes);
    add_fifth_bits(head[0] >> 16 | head[1] << 16, codes);
    const struct levels levels = levels_around(half_in(head, 0), 16);
    add_group(5, 1, codes, &levels, rows);
}

ADD_BLOCK(q5_1) {
    word_lanes head[4], codes[GROUP_WORDS];
    load_transposed(panel, at, head);
    load_nibbles(panel, at + 8, codes);
    add_fifth_bits(head[1], codes);
    const struct levels levels = {half_in(head, 0), half_in(head, 2)};
    add_group(5, 1, codes, &levels, rows);
}

ADD_BLOCK(iq4_nl) {
    word_lanes head[4], codes[GROUP_WORDS];
    load_transposed(panel, at, head);
    load_nibbles(panel, at + 2, codes);
    look_up_levels(codes);
    const struct levels levels = levels_around(half_in(head, 0), 128);
    add_group(8, 1, codes, &levels, rows);
}

ADD_BLOCK(iq4_xs) {
    word_lanes head[4];
    load_transposed(panel, at, head);
    const float_lanes factor = half_in(head, 0);
    EACH_GROUP {
        word_lanes codes[GROUP_WORDS];
        load_nibbles(panel, at + 8 + 16 * group, codes);
        look_up_levels(codes);
        const int_lanes scale = field_at(head, 32 + 4 * group, 4) | field_at(head, 16 + 2 * group, 2) << 4;
        const struct levels levels = levels_around(factor * lanes_as_floats(scale - 32), 128);
        add_group(8, 1, codes, &levels, rows);
    }
}

/* One word of a group's fields of `bits` bits, as FIELDS in gguf_blocks.h has them for runs of `width` bytes. */
INLINE word_lanes group_fields(const word_lanes *words, u32 group, int word, const int bits, const int width) {
    return byte_fields(words[field_byte(2 * group, bits, width) / 4 + word], field_shift(2 * group, bits, width), bits);
}

ADD_BLOCK(q2_k) {
    word_lanes block[20], tail[4];
    load_run_transposed(panel, at, 80, block);
    load_transposed(panel, at + 68, tail);
    const float_lanes scale_factor = half_in(tail, 12), offset_factor = -half_in(tail, 14);
    EACH_GROUP {
        word_lanes codes[GROUP_WORDS];
        FOR_EACH(word, GROUP_WORDS) codes[word] = group_fields(block + 4, group, word, 2, 32);
        struct levels levels[2];
        FOR_EACH(half, 2) {
            levels[half].scale = scale_factor * lanes_as_floats(field_at(block, 16 * group + 8 * half, 4));
            levels[half].offset = offset_factor * lanes_as_floats(field_at(block, 16 * group + 8 * half + 4, 4));
        }
        add_group(2, 2, codes, levels, rows);
    }
}

ADD_BLOCK(q3_k) {
    word_lanes block[24], tail[4]; /* which has the 12 bytes of scales from its third byte on */
    load_run_transposed(panel, at, 96, block);
    load_transposed(panel, at + 94, tail);
    const float_lanes factor = half_in(tail, 14);
    EACH_GROUP {
        word_lanes codes[GROUP_WORDS];
        FOR_EACH(word, GROUP_WORDS)
            codes[word] = group_fields(block + 8, group, word, 2, 32) | group_fields(block, group, word, 1, 32) << 2;
        struct levels levels[2];
        FOR_EACH(half, 2) {
            const u32 run = 2 * group + half;
            const int_lanes low = field_at(tail, 8 * (2 + run % 8) + 4 * (run / 8), 4);
            const int_lanes high = field_at(tail, 8 * (10 + run % 4) + 2 * (run / 4), 2);
            levels[half] = levels_around(factor * lanes_as_floats((low | high << 4) - 32), 4);
        }
        add_group(3, 2, codes, levels, rows);
    }
}

/* A six-bit scale (`which` is 0) or minimum (1) of Q4_K and Q5_K. See six_bit_factor in gguf_blocks.h. */
INLINE float_lanes six_bit_lanes(const word_lanes *block, u32 group, const int which) {
    const int_lanes shared = field_at(block + 1 + which, 8 * (group % 4), 8);
    if (group < 4) return lanes_as_floats(shared & 63);
    return lanes_as_floats(field_at(block + 3, 8 * (group % 4) + 4 * which, 4) | shared >> 6 << 4);
}

INLINE void add_block_with_six_bit_scales(const int bits, const u8 *const *panel, i64 at, struct rounded_rows *rows) {
    const int before_nibbles = bits == 5 ? 12 : 4; /* in words */
    word_lanes block[44];
    load_run_transposed(panel, at, 4 * before_nibbles + 128, block);
    const float_lanes scale_factor = half_in(block, 0), offset_factor = -half_in(block, 2);
    EACH_GROUP {
        word_lanes codes[GROUP_WORDS];
        FOR_EACH(word, GROUP_WORDS) {
            codes[word] = group_fields(block + before_nibbles, group, word, 4, 32);
            if (bits == 5) codes[word] |= group_fields(block + 4, group, word, 1, 32) << 4;
        }
        const struct levels levels = {scale_factor * six_bit_lanes(block, group, 0),
                                      offset_factor * six_bit_lanes(block, group, 1)};
        add_group(bits, 1, codes, &levels, rows);
    }
}

ADD_BLOCK(q4_k) { add_block_with_six_bit_scales(4, panel, at, rows); }
ADD_BLOCK(q5_k) { add_block_with_six_bit_scales(5, panel, at, rows); }

ADD_BLOCK(q6_k) {
    word_lanes block[52], tail[4];
    load_run_transposed(panel, at, 208, block);
    load_transposed(panel, at + 194, tail);
    const float_lanes factor = half_in(tail, 14);
    EACH_GROUP {
        word_lanes codes[GROUP_WORDS];
        FOR_EACH(word, GROUP_WORDS)
            codes[word] = group_fields(block, group, word, 4, 64) | group_fields(block + 32, group, word, 2, 32) << 4;
        struct levels levels[2];
        FOR_EACH(half, 2) {
            const int_lanes scale = (field_at(block + 48, 16 * group + 8 * half, 8) ^ 128) - 128;
            levels[half] = levels_around(factor * lanes_as_floats(scale), 32);
        }
        add_group(6, 2, codes, levels, rows);
    }
}

/* As point_at_rows, for a matrix whose file may interleave the halves of each head. */
SHARED_ROUTINE void point_at_stored_rows(const u8 **rows, const u8 *matrix, i64 row_bytes, i64 head_size, i64 first,
                                         i64 count) {
    if (!head_size) point_at_rows(rows, matrix + first * row_bytes, row_bytes, count);
    else for (int lane = 0; lane < LANE_COUNT; lane++)
        rows[lane] = matrix + stored_row(first + smaller_of(lane, count - 1), head_size) * row_bytes;
}

/* Defines a function that sets tile[row][column] = rounded[row] . matrix[first + column]. The tile's rows have room for
 * whole panels. An interleaved panel's rows lie all over their head, so the prefetches run a head ahead.
 * `is_first` says that nothing has been prefetched yet. */
#define GGUF_PRODUCT(type, block_groups, block_bytes)                                                                  \
    SHARED_ROUTINE void multiply_int8_gguf_##type(const u8 *matrix, i64 row_bytes, i64 head_size, i64 is_first,        \
                                                  i64 first, i64 columns, const void *rounded, i64 count, f32 *tile,   \
                                                  i64 stride) {                                                        \
        const i64 rows_ahead = head_size > LANE_COUNT ? head_size : LANE_COUNT;                                        \
        if (is_first && !head_size)                                                                                    \
            prefetch_bytes(matrix + first * row_bytes, LANE_COUNT * row_bytes + BYTES_BEYOND_PANEL);                   \
        for (i64 column = 0; column < columns; column += LANE_COUNT) {                                                 \
            const u8 *panel[LANE_COUNT], *next_panel = matrix + (first + column + rows_ahead) * row_bytes;             \
            point_at_stored_rows(panel, matrix, row_bytes, head_size, first + column, columns - column);               \
            struct rounded_rows rows = start_panel(rounded, count, tile + column, stride, next_panel,                  \
                                                   block_bytes * LANE_COUNT / block_groups);                           \
            for (i64 at = 0; at < row_bytes; at += block_bytes) add_block_of_##type(panel, at, &rows);                 \
        }                                                                                                              \
    }

GGUF_PRODUCT(q8_0, 1, 34)
GGUF_PRODUCT(q4_0, 1, 18)
GGUF_PRODUCT(q4_1, 1, 20)
GGUF_PRODUCT(q5_0, 1, 22)
GGUF_PRODUCT(q5_1, 1, 24)
GGUF_PRODUCT(q2_k, 8, 84)
GGUF_PRODUCT(q3_k, 8, 110)
GGUF_PRODUCT(q4_k, 8, 144)
GGUF_PRODUCT(q5_k, 8, 176)
GGUF_PRODUCT(q6_k, 8, 210)
GGUF_PRODUCT(iq4_nl, 1, 18)
GGUF_PRODUCT(iq4_xs, 8, 136)
