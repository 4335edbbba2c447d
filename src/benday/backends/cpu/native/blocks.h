/* Decodes a piece of a matrix that is stored in blocks, as ops/layers/quantized.py defines them. */

struct blocks { i64 bits, shift, per_row, scale_format; }; /* a block has 1 << shift elements, at least 16 */

#ifndef PLAIN
#include "bytes.h"
typedef i32 eight_nibbles __attribute__((aligned(1), may_alias));
#endif

INLINE void decode_row(const i64 bits, const u8 *codes, const void *scales, const u8 *zeros, struct blocks form,
                       i64 row, i64 first, i64 end, f32 *restrict to) {
    const i64 zero_bytes = (form.per_row * bits + 7) / 8;
    codes += (row * form.per_row << form.shift) * bits / 8;
    for (i64 k = first, block = first >> form.shift; k < end; block++) {
        const f32 scale = element_at(form.scale_format, scales, row * form.per_row + block);
        const i32 zero = !zeros     ? 1 << (bits - 1)
                         : bits == 8 ? zeros[row * zero_bytes + block]
                                     : zeros[row * zero_bytes + (block >> 1)] >> 4 * (block & 1) & 15;
        for (const i64 stop = least(end, (block + 1) << form.shift); k < stop;)
#ifdef PLAIN
            to[k - first] = (f32)((bits == 8 ? codes[k] : codes[k >> 1] >> 4 * (k & 1) & 15) - zero) * scale, k++;
#else
            UNROLLED for (int half = 0; half < 2; half++, k += 8) {
                const eight_levels shifts = {0, 4, 8, 12, 16, 20, 24, 28};
                const eight_levels levels =
                    bits == 8 ? unsigned_bytes(codes + k)
                              : ((eight_levels){0} + *(const eight_nibbles *)(codes + (k >> 1))) >> shifts & 15;
                *(eight_floats *)(to + k - first) = __builtin_convertvector(levels - zero, eight_floats) * scale;
            }
#endif
    }
}

/* to[i * stride + j] = matrix[first_row + i][first + j], where `first` and `length` are multiples of 16. */
static void decode(const u8 *codes, const void *scales, const u8 *zeros, const i64 *described, i64 first_row, i64 rows,
                   i64 first, i64 length, f32 *to, i64 stride) {
    const struct blocks form = {described[0], described[1], described[2], described[3]};
    const i64 row_bytes = (form.per_row << form.shift) * form.bits / 8;
    for (i64 row = first_row; row < first_row + rows; row++, to += stride) {
        for (i64 at = first * form.bits / 8; at < (first + length) * form.bits / 8; at += 64)
            __builtin_prefetch(codes + (row + PREFETCH_DEPTH) * row_bytes + at);
        if (form.bits == 4) decode_row(4, codes, scales, zeros, form, row, first, first + length, to);
        else decode_row(8, codes, scales, zeros, form, row, first, first + length, to);
    }
}
