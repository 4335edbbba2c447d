/* Decodes a run of 16 elements of a quantized matrix. ops/layers/quantized.py and gguf_blocks.py define the layouts. */

#include "low_precision.cuh"

typedef pack<f32, 16> decoded_run;

/* Blocks have 1 << shift elements, and a row has `per_row` of them. */
template <int BITS, class Scale>
INLINE decoded_run nbits_run(i64 row, i64 column, i64 shift, i64 per_row, const u8 *codes, const Scale *scales,
                             const u8 *zeros = nullptr) {
    const i64 block = column >> shift, zero_bytes = (per_row * BITS + 7) / 8;
    const f32 scale = widen(scales[row * per_row + block]);
    const i32 zero = !zeros      ? 1 << (BITS - 1)
                     : BITS == 8 ? zeros[row * zero_bytes + block]
                                 : zeros[row * zero_bytes + block / 2] >> 4 * (block & 1) & 15;
    /* The codes of a run are one or two aligned words. */
    const u64 *const words = (const u64 *)(codes + ((row * per_row << shift) + column) * BITS / 8);
    decoded_run run;
    UNROLLED for (int i = 0; i < 16; i++)
        run.at[i] = (f32)((i32)(words[i * BITS / 64] >> i * BITS % 64 & ((1 << BITS) - 1)) - zero) * scale;
    return run;
}

/* What gguf_runs.h asks of a back end. */
#define restrict __restrict__
#define EACH_CODE UNROLLED for (int i = 0; i < 16; i++)
#define LANE_NUMBERS 0
#define unsigned_bytes(from) ((i32)*(from))
#define signed_bytes(from) ((i32)(i8)*(from))
#define STORE_SCALED(to, levels, scale, offset) (*(to) = (f32)(levels) * (scale) + (offset))

INLINE f32 half_at(const u8 *from) { return bits_to_float16(from[0] | (u32)from[1] << 8); }

INLINE void nonlinear_run(const u8 *from, u32 run, f32 scale, f32 *to) {
    /* The levels -127, -104, ..., 113 as bytes, so that they stay in registers. */
    const u64 negative = 0xf6eaddcfbfad9881ull, positive = 0x7159453526190d01ull;
    EACH_CODE {
        const int code = from[i] >> 4 * (run & 1) & 15;
        to[i] = (f32)(i8)((code < 8 ? negative : positive) >> 8 * (code & 7)) * scale;
    }
}

#include "../../codegen/gguf_runs.h"

template <void decode(const u8 *, u32, f32 *), int BLOCK_RUNS, int BLOCK_BYTES>
INLINE decoded_run gguf_run(i64 row, i64 column, i64 row_bytes, i64 head_size, const u8 *matrix) {
    const u32 number = (u32)column / 16;
    decoded_run run;
    decode(matrix + stored_row(row, head_size) * row_bytes + number / BLOCK_RUNS * BLOCK_BYTES, number % BLOCK_RUNS, run.at);
    return run;
}
