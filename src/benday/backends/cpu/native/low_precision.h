/* float16 and bfloat16, held as their bits. The conversions have no branches, so loops over them vectorise, and they
 * never make a float32 denormal, so they work when those are flushed. */
#ifndef BENDAY_LOW_PRECISION_H
#define BENDAY_LOW_PRECISION_H

#include "kernel.h"

typedef u16 f16;
typedef u16 bf16;

INLINE u32 bits_of(f32 x) { return ((union { f32 from; u32 to; }){x}).to; }
INLINE f32 float_of(u32 x) { return ((union { u32 from; f32 to; }){x}).to; }

/* Conditionals that the compiler cannot turn back into branches. */
INLINE u32 choose_bits(i32 condition, u32 yes, u32 no) { return (yes & -(u32)condition) | (no & ~-(u32)condition); }
INLINE f32 choose(i32 condition, f32 yes, f32 no) {
    return float_of(choose_bits(condition, bits_of(yes), bits_of(no)));
}

#define REBIAS (112u << 23) /* between the exponents of float16 and float32 */

INLINE f32 from_f16(u32 half) {
    i32 size = (i32)(half & 0x7fff);
    u32 normal = ((u32)size << 13) + choose_bits(size >= 0x7c00, 2 * REBIAS, REBIAS);
    return float_of(choose_bits(size < 0x400, bits_of((f32)size * 0x1p-24f), normal) | (half & 0x8000) << 16);
}

INLINE u32 to_f16(f32 x) {
    i32 size = (i32)(bits_of(x) & 0x7fffffff);
    u32 normal = ((u32)size - REBIAS + 0xfff + ((u32)size >> 13 & 1)) >> 13;
    u32 tiny = bits_of(float_of((u32)size) + 0.5f) - bits_of(0.5f); /* the addition rounds to multiples of 2^-24 */
    u32 huge = choose_bits(size > 0x7f800000, 0x7e00, 0x7c00);
    return choose_bits(size < 0x38800000, tiny, choose_bits(size < 0x47800000, normal, huge)) |
           (bits_of(x) >> 16 & 0x8000);
}

/* from_f16(to_f16(x)), without leaving float32: adding 2^13 times the magnitude's power of two drops the low bits. */
INLINE f32 round_f16(f32 x) {
    f32 size = LIBRARY(fabsf)(x);
    f32 shift = choose(size < 0x1p-14f, 0.5f, float_of((bits_of(size) & 0x7f800000) + (13u << 23)));
    return LIBRARY(copysignf)(choose(size >= 65520.0f, __builtin_inff(), size + shift - shift), x);
}

INLINE f32 from_bf16(u32 half) { return float_of(half << 16); }
/* A NaN has all its bits set, since rounding could carry out of it. */
INLINE u32 nearest_bf16(f32 x) { return (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) | -(u32)(x != x); }
INLINE u32 to_bf16(f32 x) { return nearest_bf16(x) >> 16; }
INLINE f32 round_bf16(f32 x) { return float_of(nearest_bf16(x) & 0xffff0000u); }
INLINE u32 rounded_to_bf16(f32 x) { return bits_of(x) >> 16; } /* for a number that is rounded already */

#endif
