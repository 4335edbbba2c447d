/* The product of a few rows, rounded to int8, with a quantized matrix that is read where it lies.
 *
 * Each row is rounded in groups of 32 elements, with a scale for each group. The matrix is read in panels of
 * LANE_COUNT of its rows, which are transposed in registers so that each has one lane. A lane then sums a whole group
 * in integers before it meets any scale, no sum runs across lanes, and a row's result does not depend on the other
 * rows. int8_blocks.h and int8_gguf.h unpack the formats. */
#ifndef BENDAY_INT8_DOTS_H
#define BENDAY_INT8_DOTS_H

#include "lanes.h"

#define GROUP_ELEMENTS 32
#define GROUP_WORDS 8 /* of four codes each */
#define MOST_GROUP_BYTES 34 /* in any format */
/* A panel needs the start of all its rows at once, so the prefetches run a whole panel and this much ahead. */
#define BYTES_BEYOND_PANEL 4096

/* A group of one row: each element is code * scale. ../int8_product.py has its size. */
struct rounded_group {
    u32 codes[GROUP_WORDS];
    f32 scale;
    f32 sum, half_sums[2]; /* of the codes */
};

/* The rows that are multiplied, and where the panel's results are summed. */
struct rounded_rows {
    const struct rounded_group *groups; /* [group][row] */
    i64 count;
    f32 *sums;
    i64 stride; /* between the rows' sums */
    const u8 *later; /* each group prefetches its share of a later panel, in the order of memory */
    int later_bytes;
};

/* The result of an x86 instruction on two vectors. */
#define X86_OP(instruction, a, b)                                           \
    __extension__({                                                         \
        word_lanes result;                                                  \
        __asm__(instruction " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
        result;                                                             \
    })
#define PAIR_SUMS(halves) X86_OP("vpmaddwd", halves, (word_lanes){0} + 0x00010001)

/* Transposes each 4 x 4 square of words. */
INLINE void transpose_squares(word_lanes four[4]) {
#if defined(X86_LANES)
    const word_lanes a = X86_OP("vpunpckldq", four[0], four[1]), b = X86_OP("vpunpckhdq", four[0], four[1]);
    const word_lanes c = X86_OP("vpunpckldq", four[2], four[3]), d = X86_OP("vpunpckhdq", four[2], four[3]);
    four[0] = X86_OP("vpunpcklqdq", a, c), four[1] = X86_OP("vpunpckhqdq", a, c);
    four[2] = X86_OP("vpunpcklqdq", b, d), four[3] = X86_OP("vpunpckhqdq", b, d);
#elif defined(NEON_LANES)
    const uint32x4x2_t a = vzipq_u32((uint32x4_t)four[0], (uint32x4_t)four[2]);
    const uint32x4x2_t b = vzipq_u32((uint32x4_t)four[1], (uint32x4_t)four[3]);
    const uint32x4x2_t low = vzipq_u32(a.val[0], b.val[0]), high = vzipq_u32(a.val[1], b.val[1]);
    four[0] = (word_lanes)low.val[0], four[1] = (word_lanes)low.val[1];
    four[2] = (word_lanes)high.val[0], four[3] = (word_lanes)high.val[1];
#else
    const word_lanes a = four[0], b = four[1], c = four[2], d = four[3];
    FOR_EACH(word, 4) four[word] = (word_lanes){a[word], b[word], c[word], d[word]};
#endif
}

typedef u32 sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

/* Points at `count` rows, and with the remaining lanes at the last of them. A compiler that saw where these pointers go
 * would keep them in vectors, from which each load must extract its own. */
SHARED_ROUTINE void point_at_rows(const u8 **rows, const u8 *first, i64 row_bytes, i64 count) {
    FOR_EACH(lane, LANE_COUNT) rows[lane] = first, first += lane + 1 < count ? row_bytes : 0;
}

/* A vector of 16 bytes from each of as many of those places as it has room for. */
INLINE word_lanes load_pieces(const void *first, const void *second, const void *third, const void *fourth) {
    word_lanes pieces;
#if LANE_COUNT == 16
    __asm__("vbroadcasti32x4 %1, %0" : "=v"(pieces) : "m"(*(const sixteen_bytes *)first));
    __asm__("vinserti32x4 $1, %1, %0, %0" : "+v"(pieces) : "m"(*(const sixteen_bytes *)second));
    __asm__("vinserti32x4 $2, %1, %0, %0" : "+v"(pieces) : "m"(*(const sixteen_bytes *)third));
    __asm__("vinserti32x4 $3, %1, %0, %0" : "+v"(pieces) : "m"(*(const sixteen_bytes *)fourth));
#elif LANE_COUNT == 8
    __asm__("vmovdqu %1, %x0" : "=x"(pieces) : "m"(*(const sixteen_bytes *)first));
    __asm__("vinserti128 $1, %1, %0, %0" : "+x"(pieces) : "m"(*(const sixteen_bytes *)second));
#else
    pieces = (word_lanes)*(const sixteen_bytes *)first;
#endif
    return pieces;
}

/* Sets lane i of four[j] to the j-th word from byte `at` of rows[i]. It reads 16 bytes of each row. */
INLINE void load_transposed(const u8 *const *rows, i64 at, word_lanes four[4]) {
#define PIECE(row) (rows[(row) % LANE_COUNT] + at)
    FOR_EACH(i, 4) four[i] = load_pieces(PIECE(i), PIECE(4 + i), PIECE(8 + i), PIECE(12 + i));
#undef PIECE
    transpose_squares(four);
}

/* The same for `bytes` bytes, a multiple of 16. */
INLINE void load_run_transposed(const u8 *const *rows, i64 at, i64 bytes, word_lanes *words) {
    _Pragma("GCC unroll 1") for (i64 done = 0; done < bytes; done += 16) {
        word_lanes four[4];
        load_transposed(rows, at + done, four);
        FOR_EACH(j, 4) words[done / 4 + j] = four[j];
    }
}

/* The field of `bits` bits at `shift` in each byte. */
INLINE word_lanes byte_fields(word_lanes words, u32 shift, const int bits) {
    return words >> shift & ((1u << bits) - 1) * 0x01010101u;
}

/* Rounds a row of `groups` groups, and writes them `stride` apart. With `evens_first`, each eight elements are in the
 * order 0, 2, 4, 6, 1, 3, 5, 7, as the two halves of four bytes hold them.
 * A group with a NaN or an infinity gets a scale of NaN, which reaches all the row's results. */
SHARED_ROUTINE void round_row_to_int8(const f32 *row, i64 groups, i64 evens_first, void *rounded, i64 stride) {
    struct rounded_group *const to = rounded;
    for (i64 first = 0; first < groups; first += LANE_COUNT) { /* a lane for each group */
        const u8 *starts[LANE_COUNT];
        point_at_rows(starts, (const u8 *)(row + first * GROUP_ELEMENTS), GROUP_ELEMENTS * sizeof(f32), groups - first);
        word_lanes elements[GROUP_ELEMENTS], fields[sizeof *to / 4];
        load_run_transposed(starts, 0, GROUP_ELEMENTS * sizeof(f32), elements);

        /* As integers, magnitudes are in the order of the floats, and NaN is the largest. The least keeps the
         * reciprocal finite. */
        int_lanes largest = (int_lanes)in_all_lanes(0x1p-110f);
        FOR_EACH(i, GROUP_ELEMENTS) largest = larger_lanes(largest, (int_lanes)elements[i] & 0x7fffffff);
        const float_lanes reciprocal = 127.0f / (float_lanes)largest;
        /* Each code has ROUNDER in it. */
        const word_lanes no_sum = (word_lanes){0} - GROUP_ELEMENTS / 2 * bits_of(ROUNDER);
        int_lanes sums[2] = {(int_lanes)no_sum, (int_lanes)no_sum};
        FOR_EACH(word, GROUP_WORDS) {
            const i64 start = evens_first ? word / 2 * 8 + word % 2 : 4 * word, step = evens_first ? 2 : 1;
            word_lanes codes = {0};
            FOR_EACH(byte, 4) {
                const float_lanes element = (float_lanes)elements[start + byte * step];
                const word_lanes code = (word_lanes)multiply_add_lanes(element, reciprocal, in_all_lanes(ROUNDER));
                codes |= (code & 0xff) << 8 * byte, sums[word / 4] += (int_lanes)code;
            }
            fields[word] = codes;
        }
        fields[GROUP_WORDS] = (word_lanes)((float_lanes)largest / 127.0f) | (word_lanes)(largest >= 0x7f800000);
        fields[GROUP_WORDS + 1] = (word_lanes)lanes_as_floats(sums[0] + sums[1]);
        FOR_EACH(half, 2) fields[GROUP_WORDS + 2 + half] = (word_lanes)lanes_as_floats(sums[half]);

        FOR_EACH(square, 3) transpose_squares(fields + 4 * square);
        for (i64 lane = 0; lane < smaller_of(LANE_COUNT, groups - first); lane++) {
            sixteen_bytes *group = (sixteen_bytes *)(to + (first + lane) * stride);
            FOR_EACH(square, 3) group[square] = ((const sixteen_bytes *)(fields + 4 * square + lane % 4))[lane / 4];
        }
    }
}

#if defined(X86_LANES) && LANE_COUNT == 16 && defined(__AVX512VNNI__)
#define VNNI_INSTRUCTION "vpdpbusd"
#define VNNI_DOT(sum, codes, x) __asm__(VNNI_INSTRUCTION " %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(x))
#elif defined(X86_LANES) && LANE_COUNT == 8 && defined(__AVXVNNI__)
#define VNNI_INSTRUCTION "%{vex%} vpdpbusd"
#define VNNI_DOT(sum, codes, x)                                                                                        \
    __asm__(VNNI_INSTRUCTION " %2, %1, %0" : "+x"(sum) : "x"(codes), "x"((word_lanes){0} + x))
#endif

#if defined(X86_LANES) && !defined(VNNI_DOT)
/* Sums in 16 bits, which hold eight pairs of products if the codes have four bits, four if five, and two if six. */
INLINE int_lanes narrow_dots(const int bits, const int count, const word_lanes *codes, const u32 *x) {
    const int run = bits <= 4 ? 8 : 1 << (7 - bits);
    int_lanes total = {0};
    word_lanes pairs = {0};
    FOR_EACH(word, count) {
        const word_lanes products = X86_OP("vpmaddubsw", codes[word], (word_lanes){0} + x[word]);
        if (word % run) pairs = X86_OP("vpaddw", pairs, products);
        else pairs = products;
        if (word % run == run - 1 || word == count - 1) total += (int_lanes)PAIR_SUMS(pairs);
    }
    return total;
}
#endif

/* NEON multiplies signed bytes, so it takes 128 off codes of eight bits. */
#ifdef NEON_LANES
#define CODE_BIAS(bits) ((bits) == 8 ? 128 : 0)
#else
#define CODE_BIAS(bits) 0
#endif

/* In each lane, the exact dot product of 4 or 8 words of unsigned codes of `bits` bits, less CODE_BIAS, with the
 * signed bytes of `x`. */
INLINE int_lanes byte_dots(const int bits, const int count, const word_lanes *codes, const u32 *x) {
    int_lanes sum = {0};
#if defined(VNNI_DOT)
    int_lanes second = {0}; /* two short chains of dependent instructions overlap better than one long one */
    FOR_EACH(word, 4) VNNI_DOT(sum, codes[word], x[word]);
    FOR_EACH(word, count - 4) VNNI_DOT(second, codes[4 + word], x[4 + word]);
    sum += second;
#elif defined(X86_LANES)
    if (bits < 8) return narrow_dots(bits, count, codes, x);
    word_lanes low[GROUP_WORDS], high[GROUP_WORDS]; /* whole bytes would saturate */
    FOR_EACH(word, count) low[word] = byte_fields(codes[word], 0, 4), high[word] = byte_fields(codes[word], 4, 4);
    sum = narrow_dots(4, count, high, x) * 16 + narrow_dots(4, count, low, x);
#elif defined(NEON_LANES)
    FOR_EACH(word, count) {
        const int8x16_t own = (int8x16_t)(codes[word] ^ CODE_BIAS(bits) * 0x01010101u);
        const int8x16_t other = (int8x16_t)vdupq_n_u32(x[word]);
#ifdef __ARM_FEATURE_DOTPROD
        sum = (int_lanes)vdotq_s32((int32x4_t)sum, own, other);
#else
        const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(own), vget_low_s8(other)), vmull_high_s8(own, other));
        sum = (int_lanes)vpadalq_s16((int32x4_t)sum, pairs);
#endif
    }
#else
    /* A byte times a byte fits in 16 bits, and every instruction set multiplies those. */
    typedef i16 pair_lanes __attribute__((vector_size(4 * LANE_COUNT)));
    FOR_EACH(word, count) {
        const pair_lanes own = (pair_lanes)codes[word], other = (pair_lanes)((word_lanes){0} + x[word]);
        const int_lanes evens = (int_lanes)((own & 0xff) * (other << 8 >> 8));
        const int_lanes odds = (int_lanes)((own >> 8 & 0xff) * (other >> 8));
        sum += (evens << 16 >> 16) + (evens >> 16) + (odds << 16 >> 16) + (odds >> 16);
    }
#endif
    return sum;
}

/* What a lane's codes stand for: code * scale + offset. */
struct levels {
    float_lanes scale, offset;
};

INLINE struct levels levels_around(float_lanes scale, f32 zero) { return (struct levels){scale, scale * -zero}; }

/* Returns a row's sums with one more group, given the dot products of its parts. */
INLINE float_lanes with_group(const int parts, float_lanes sums, const int_lanes *dots, const struct levels *levels,
                              const struct rounded_group *x) {
    float_lanes total = levels[0].offset * (parts == 1 ? x->sum : x->half_sums[0]);
    if (parts == 2) total = multiply_add_lanes(levels[1].offset, in_all_lanes(x->half_sums[1]), total);
    FOR_EACH(part, parts) total = multiply_add_lanes(lanes_as_floats(dots[part]), levels[part].scale, total);
    return multiply_add_lanes(total, in_all_lanes(x->scale), sums);
}

/* Adds the products of the next group to each row's sums. With two `parts`, each half of it has levels of its own. */
INLINE void add_group(const int bits, const int parts, const word_lanes codes[GROUP_WORDS], const struct levels *levels,
                      struct rounded_rows *rows) {
    const int words = GROUP_WORDS / parts;
    FOR_EACH(line, (MOST_GROUP_BYTES * LANE_COUNT + 63) / 64)
        if (64 * line < rows->later_bytes) __builtin_prefetch(rows->later + 64 * line, 0, 2);
    rows->later += rows->later_bytes;
    struct levels unbiased[2];
    FOR_EACH(part, parts) {
        unbiased[part] = levels[part];
        if (CODE_BIAS(bits)) unbiased[part].offset += levels[part].scale * (f32)CODE_BIAS(bits);
    }
    f32 *sums = rows->sums;
    const struct rounded_group *x = rows->groups, *const end = x + rows->count;
    do {
        int_lanes dots[2];
        FOR_EACH(part, parts) dots[part] = byte_dots(bits, words, codes + part * words, x->codes + part * words);
        *(float_lanes *)sums = with_group(parts, *(float_lanes *)sums, dots, unbiased, x);
        sums += rows->stride;
    } while (++x < end);
    rows->groups = end;
}

/* Before a task's first panel, this asks for what an earlier panel would have prefetched. */
SHARED_ROUTINE void prefetch_bytes(const void *from, i64 bytes) {
    for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)from + at, 0, 2);
}

/* Returns the rows at their first group, with sums of zero. A panel has `group_bytes` for each group. */
INLINE struct rounded_rows start_panel(const void *groups, i64 count, f32 *sums, i64 stride, const u8 *next_panel,
                                       const int group_bytes) {
    for (i64 row = 0; row < count; row++) *(float_lanes *)(sums + row * stride) = (float_lanes){0};
    return (struct rounded_rows){groups, count, sums, stride, next_panel + BYTES_BEYOND_PANEL, group_bytes};
}

#endif
