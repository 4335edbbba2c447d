/* Decodes a piece of a matrix that is stored in GGUF's blocks.
 *
 * Only a file of kernels that reads such blocks includes this, and only the types that it calls are compiled.
 * With PLAIN, it uses no vectors. */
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

/* A run of the four-bit codes in 16 bytes, which stand for unevenly spaced levels. */
INLINE void nonlinear_run(const u8 *from, u32 run, f32 scale, f32 *restrict to) {
#if defined(PLAIN) || defined(__clang__)
    static const f32 levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    for (int i = 0; i < RUN; i++) to[i] = levels[from[i] >> 4 * (run & 1) & 15] * scale;
#else
    const eight_levels negative = {-127, -104, -83, -65, -49, -35, -22, -10};
    const eight_levels positive = {1, 13, 25, 38, 53, 69, 89, 113};
    EACH_CODE STORE_SCALED(to + i, __builtin_shuffle(negative, positive,
                                                     unsigned_bytes(from + i) >> 4 * (run & 1) & 15), scale, -0.0f);
#endif
}

#include "../../codegen/gguf_runs.h"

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
