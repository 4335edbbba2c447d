/* Decodes a piece of a matrix that is stored in GGUF's blocks. ops/layers/gguf_blocks.py has the same layouts.
 *
 * Only a file of kernels that reads such blocks includes this, and only the types that it calls are compiled.
 * Each type has a function that decodes one run of 16 elements of a block. With PLAIN, it uses no vectors.
 * The macros that extract codes read the `run` and the `i` of the place where they are used. */
#ifndef BENDAY_GGUF_BLOCKS_H
#define BENDAY_GGUF_BLOCKS_H

#define RUN 16
#define ROWS_AHEAD 8 /* for prefetching */

#ifdef PLAIN
#define CODE_LANES 1
#define LANE_NUMBERS 0
#define unsigned_bytes(from) ((i32)*(from))
#define signed_bytes(from) ((i32)(i8)*(from))
#define STORE_SCALED(to, levels, scale, offset) (*(to) = (f32)(levels) * (scale) + (offset))
#else
#include "bytes.h"
#define CODE_LANES 8
#define LANE_NUMBERS ((eight_levels){0, 1, 2, 3, 4, 5, 6, 7})
#define STORE_SCALED(to, levels, scale, offset) \
    (*(eight_floats *)(to) = __builtin_convertvector(levels, eight_floats) * (scale) + (offset))
#endif

/* Over a run, where `i` is the position of the first lane. */
#define EACH_CODE _Pragma("GCC unroll 16") for (int i = 0; i < RUN; i += CODE_LANES)
/* Adding it changes no float, not even the sign of a zero, so the compiler drops the addition. */
#define NO_OFFSET (-0.0f)

INLINE f32 half_at(const u8 *from) {
    const u32 half = from[0] | (u32)from[1] << 8;
#if defined(__F16C__) && !defined(PLAIN)
    f32 wide;
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(half));
    return wide;
#else
    return from_f16(half);
#endif
}

/* The four-bit codes of a block of 32: the first run has the low halves of 16 bytes, and the second the high halves. */
#define NIBBLES(from) (unsigned_bytes((from) + i) >> 4 * (run & 1) & 15)
/* Those codes with their fifth bits, which are the four bytes before them. */
#define FIVE_BITS(from) (NIBBLES((from) + 4) | (word_at(from) >> (LANE_NUMBERS + (i32)run * RUN + i) & 1) << 4)
/* Fields of `bits` bits in a block of 256. Each `width` bytes hold `width` elements in their lowest fields, the next
 * `width` elements in the fields above those, and so on. */
#define FIELDS(from, bits, width) \
    (unsigned_bytes((from) + field_byte(run, bits, width) + i) >> field_shift(run, bits, width) & ((1 << bits) - 1))

INLINE u32 field_byte(u32 run, u32 bits, u32 width) {
    const u32 element = run * RUN, elements_in_width = width * 8 / bits;
    return element / elements_in_width * width + element % width;
}

INLINE i32 field_shift(u32 run, u32 bits, u32 width) { return (i32)(run * RUN / width * bits % 8); }

INLINE i32 word_at(const u8 *from) {
    i32 word;
    __builtin_memcpy(&word, from, sizeof word);
    return word;
}

INLINE void run_of_q8_0(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block);
    EACH_CODE STORE_SCALED(to + i, signed_bytes(block + 2 + run * RUN + i), scale, NO_OFFSET);
}

INLINE void run_of_q4_0(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block);
    EACH_CODE STORE_SCALED(to + i, NIBBLES(block + 2) - 8, scale, NO_OFFSET);
}

INLINE void run_of_q4_1(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block), offset = half_at(block + 2);
    EACH_CODE STORE_SCALED(to + i, NIBBLES(block + 4), scale, offset);
}

INLINE void run_of_q5_0(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block);
    EACH_CODE STORE_SCALED(to + i, FIVE_BITS(block + 2) - 16, scale, NO_OFFSET);
}

INLINE void run_of_q5_1(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block), offset = half_at(block + 2);
    EACH_CODE STORE_SCALED(to + i, FIVE_BITS(block + 4), scale, offset);
}

INLINE void run_of_q2_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block + 80) * (f32)(block[run] & 15);
    const f32 minimum = half_at(block + 82) * (f32)(block[run] >> 4);
    EACH_CODE STORE_SCALED(to + i, FIELDS(block + 16, 2, 32), scale, -minimum);
}

INLINE void run_of_q3_k(const u8 *block, u32 run, f32 *restrict to) {
    const i32 low = block[96 + run % 8] >> 4 * (run / 8) & 15, high = block[104 + run % 4] >> 2 * (run / 4) & 3;
    const f32 scale = half_at(block + 108) * (f32)((low | high << 4) - 32);
    EACH_CODE STORE_SCALED(to + i, (FIELDS(block + 32, 2, 32) | FIELDS(block, 1, 32) << 2) - 4, scale, NO_OFFSET);
}

/* Q4_K and Q5_K have a six-bit scale and minimum for each group of 32. `which` is 0 for the scale, and 1 for the
 * minimum. The last four groups have their low bits in bytes 12 to 15, and their high bits above the first four's. */
INLINE f32 six_bit_factor(const u8 *block, u32 group, u32 which) {
    const i32 shared = block[4 + 4 * which + group % 4];
    const i32 number = group < 4 ? shared & 63 : (block[8 + group] >> 4 * which & 15) | shared >> 6 << 4;
    return half_at(block + 2 * which) * (f32)number;
}

INLINE void run_of_q4_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = six_bit_factor(block, run / 2, 0), minimum = six_bit_factor(block, run / 2, 1);
    EACH_CODE STORE_SCALED(to + i, FIELDS(block + 16, 4, 32), scale, -minimum);
}

INLINE void run_of_q5_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = six_bit_factor(block, run / 2, 0), minimum = six_bit_factor(block, run / 2, 1);
    EACH_CODE STORE_SCALED(to + i, FIELDS(block + 48, 4, 32) | FIELDS(block + 16, 1, 32) << 4, scale, -minimum);
}

INLINE void run_of_q6_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block + 208) * (f32)(i8)block[192 + run];
    EACH_CODE STORE_SCALED(to + i, (FIELDS(block, 4, 64) | FIELDS(block + 128, 2, 32) << 4) - 32, scale, NO_OFFSET);
}

/* A run of the four-bit codes in 16 bytes, which stand for unevenly spaced levels. */
INLINE void nonlinear_run(const u8 *from, u32 run, f32 scale, f32 *restrict to) {
#if defined(PLAIN) || defined(__clang__)
    static const f32 levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    for (int i = 0; i < RUN; i++) to[i] = levels[from[i] >> 4 * (run & 1) & 15] * scale;
#else
    const eight_levels negative = {-127, -104, -83, -65, -49, -35, -22, -10};
    const eight_levels positive = {1, 13, 25, 38, 53, 69, 89, 113};
    EACH_CODE STORE_SCALED(to + i, __builtin_shuffle(negative, positive, NIBBLES(from)), scale, NO_OFFSET);
#endif
}

INLINE void run_of_iq4_nl(const u8 *block, u32 run, f32 *restrict to) {
    nonlinear_run(block + 2, run, half_at(block), to);
}

INLINE void run_of_iq4_xs(const u8 *block, u32 run, f32 *restrict to) {
    const u32 group = run / 2;
    const i32 low = block[4 + group / 2] >> 4 * (group % 2) & 15, high = block[2 + group / 4] >> 2 * (group % 4) & 3;
    nonlinear_run(block + 8 + 16 * group, run, half_at(block) * (f32)((low | high << 4) - 32), to);
}

/* Where the file has a row. With a head size, it interleaves the two halves of each head. */
INLINE i64 stored_row(i64 row, i64 head_size) {
    if (!head_size) return row;
    const i64 in_head = row % head_size, half = head_size / 2;
    return row - in_head + (in_head < half ? 2 * in_head : 2 * (in_head - half) + 1);
}

/* Defines a function that sets to[i * stride + j] = matrix[first_row + i][first + j], where `first` and `length` are
 * multiples of 16. The runs of a whole block are unrolled, which makes all their shifts and offsets constants. */
#define GGUF_DECODER(type, block_runs, block_bytes)                                                                    \
    static __attribute__((noinline, unused)) void decode_gguf_##type(                                                  \
        const u8 *restrict matrix, i64 row_bytes, i64 head_size, i64 first_row, i64 rows, i64 first, i64 length,       \
        f32 *restrict to, i64 stride) {                                                                                \
        const u64 first_run = (u64)first / RUN, end_run = (u64)(first + length) / RUN;                                 \
        for (i64 row = 0; row < rows; row++) {                                                                         \
            const u8 *blocks = matrix + stored_row(first_row + row, head_size) * row_bytes;                            \
            for (u64 run = first_run; run < end_run;) {                                                                \
                const u8 *block = blocks + run / block_runs * block_bytes;                                             \
                f32 *out = to + row * stride + (run - first_run) * RUN;                                                \
                for (int at = 0; at < block_bytes; at += 64) __builtin_prefetch(block + ROWS_AHEAD * row_bytes + at); \
                if (run % block_runs == 0 && run + block_runs <= end_run) {                                            \
                    _Pragma("GCC unroll 16") for (u32 own = 0; own < block_runs; own++)                                \
                        run_of_##type(block, own, out + own * RUN);                                                    \
                    run += block_runs;                                                                                 \
                } else {                                                                                               \
                    run_of_##type(block, (u32)(run++ % block_runs), out);                                              \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
    }

GGUF_DECODER(q8_0, 2, 34)
GGUF_DECODER(q4_0, 2, 18)
GGUF_DECODER(q4_1, 2, 20)
GGUF_DECODER(q5_0, 2, 22)
GGUF_DECODER(q5_1, 2, 24)
GGUF_DECODER(q2_k, 16, 84)
GGUF_DECODER(q3_k, 16, 110)
GGUF_DECODER(q4_k, 16, 144)
GGUF_DECODER(q5_k, 16, 176)
GGUF_DECODER(q6_k, 16, 210)
GGUF_DECODER(iq4_nl, 2, 18)
GGUF_DECODER(iq4_xs, 16, 136)

#endif
