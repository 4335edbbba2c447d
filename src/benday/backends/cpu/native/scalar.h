/* Scalar functions for generated kernels. The f32 ones have no branches or calls, so loops over them vectorise.
 * Their polynomials are minimax fits, and tests/backends/test_scalar_functions.py bounds their errors. */
#ifndef BENDAY_SCALAR_H
#define BENDAY_SCALAR_H

#include "low_precision.h"

#include "../../codegen/integers.h"

/* Kernels are built with contraction off, so a value never depends on what was fused with it. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FMA(a, b, c) LIBRARY(fmaf)(a, b, c)
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

#define ROUNDER 12582912.0f /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */

/* e^x / 2^power, where power is the integer that brings the result nearest to 1. */
INLINE f32 exp_fraction(f32 x, i32 *power) {
    f32 shifted = FMA(x, 1.44269504f, ROUNDER), whole = shifted - ROUNDER;
    f32 r = FMA(whole, 2.12194440e-4f, FMA(whole, -0.693359375f, x));
    f32 p = FMA(FMA(1.381314256e-03f, r, 8.369419269e-03f), r, 4.166845685e-02f);
    p = FMA(FMA(p, r, 1.666651479e-01f), r, 4.999999305e-01f);
    *power = (i32)(bits_of(shifted) - bits_of(ROUNDER));
    return FMA(FMA(p, r, 1.0f), r, 1.0f);
}

INLINE f32 exp_f32(f32 x) {
    i32 power;
    f32 fraction = exp_fraction(x, &power);
    /* Two factors, because 2^power alone may be out of range when the result is not. */
    u32 half = (u32)(power >> 1), rest = (u32)power - half;
    f32 result = fraction * float_of((half + 127) << 23) * float_of((rest + 127) << 23);
    return choose(x < -104.0f, 0.0f, choose(x > 89.0f, __builtin_inff(), result));
}

/* For |x| < 87. */
INLINE f32 exp_moderate(f32 x) {
    i32 power;
    f32 fraction = exp_fraction(x, &power);
    return fraction * float_of(((u32)power + 127) << 23);
}

/* For x <= 0, where a result too small for a normal float32 may be zero. */
INLINE f32 exp_of_negative_f32(f32 x) { return choose(x < -87.0f, 0.0f, exp_moderate(x)); }
INLINE f64 exp_of_negative_f64(f64 x) { return LIBRARY(exp)(x); }

/* The standard normal distribution's density, and its integral to within 3e-7, as GELU needs them. */
INLINE f32 normal_pdf_f32(f32 x) { return 0.398942280f * exp_of_negative_f32(-0.5f * (x * x)); }
INLINE f64 normal_pdf_f64(f64 x) { return 0.3989422804014327 * LIBRARY(exp)(-0.5 * x * x); }
INLINE f64 normal_cdf_f64(f64 x) { return 0.5 * LIBRARY(erfc)(-0.7071067811865476 * x); }

/* The coefficients are those of formula 26.2.17 in Abramowitz and Stegun's handbook. */
INLINE f32 normal_cdf_f32(f32 x) {
    f32 t = 1.0f / FMA(0.2316419f, LIBRARY(fabsf)(x), 1.0f);
    f32 p = FMA(FMA(FMA(FMA(1.330274429f, t, -1.821255978f), t, 1.781477937f), t, -0.356563782f), t, 0.319381530f);
    f32 tail = normal_pdf_f32(x) * (p * t);
    return choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE f32 log_f32(f32 x) {
    i32 tiny = x < 1.17549435e-38f;
    u32 bits = bits_of(choose(tiny, x * 8388608.0f, x)) - 0x3f3504f3; /* so the mantissa lies around 1 */
    f32 power = (f32)(((i32)bits >> 23) - (-tiny & 23));
    f32 mantissa = float_of((bits & 0x007fffff) + 0x3f3504f3);
    f32 s = (mantissa - 1.0f) / (mantissa + 1.0f), z = s * s;
    f32 p = FMA(FMA(2.987460318e-01f, z, 3.997744319e-01f), z, 6.666677710e-01f);
    f32 result = FMA(power, 0.693359375f, FMA(s, 2.0f, FMA(s * z, p, power * -2.12194440e-4f)));
    result = choose(x < __builtin_inff(), result, x);
    return choose(x == 0.0f, -__builtin_inff(), choose(x < 0.0f, __builtin_nanf(""), result));
}

INLINE f32 tanh_f32(f32 x) {
    f32 a = LIBRARY(fabsf)(x), z = x * x;
    f32 p = FMA(FMA(-5.905856733e-03f, z, 2.080537450e-02f), z, -5.378668054e-02f);
    p = FMA(FMA(p, z, 1.333195821e-01f), z, -3.333329927e-01f);
    f32 far = 1.0f - 2.0f / (exp_moderate(choose(a > 10.0f, 20.0f, a + a)) + 1.0f);
    return LIBRARY(copysignf)(choose(a < 0.6f, FMA(a * z, p, a), far), x);
}

INLINE f32 expm1_f32(f32 x) {
    f32 t = tanh_f32(0.5f * x);
    return choose(LIBRARY(fabsf)(x) < 0.7f, (t + t) / (1.0f - t), exp_f32(x) - 1.0f);
}

/* The quotient undoes the rounding of 1 + x. */
INLINE f32 log1p_f32(f32 x) {
    f32 u = 1.0f + x;
    return choose(u == 1.0f, x, log_f32(u) * choose(x < 1e30f, x / (u - 1.0f), 1.0f));
}

INLINE f32 erf_f32(f32 x) {
    f32 a = LIBRARY(fabsf)(x), z = x * x;
    f32 p = FMA(FMA(-6.549596043e-04f, z, 5.087439850e-03f), z, -2.682210860e-02f);
    p = FMA(FMA(FMA(p, z, 1.128314284e-01f), z, -3.761260382e-01f), z, 1.128379164e+00f);
    f32 b = choose(a > 4.0f, 4.0f, a); /* q fits log(erfc(b)) / b */
    f32 q = FMA(FMA(FMA(-2.247402096e-05f, b, 2.426592970e-04f), b, -8.416309845e-04f), b, -8.115610848e-04f);
    q = FMA(FMA(FMA(FMA(q, b, 1.979265093e-02f), b, -1.030008323e-01f), b, -6.365834325e-01f), b, -1.128381061e+00f);
    return LIBRARY(copysignf)(choose(a < 0.8f, a * p, 1.0f - exp_moderate(b * q)), x);
}

#define FROM_LIBRARY_F64(name) \
    INLINE f64 name##_f64(f64 x) { return LIBRARY(name)(x); }
#define FROM_LIBRARY(name) \
    FROM_LIBRARY_F64(name) INLINE f32 name##_f32(f32 x) { return LIBRARY(name##f)(x); }

FROM_LIBRARY_F64(exp)
FROM_LIBRARY_F64(log)
FROM_LIBRARY_F64(expm1)
FROM_LIBRARY_F64(log1p)
FROM_LIBRARY_F64(tanh)
FROM_LIBRARY_F64(erf)
FROM_LIBRARY(sqrt)
FROM_LIBRARY(fabs)
FROM_LIBRARY(floor)
FROM_LIBRARY(sin)
FROM_LIBRARY(cos)
FROM_LIBRARY(tan)
FROM_LIBRARY(asin)
FROM_LIBRARY(acos)
FROM_LIBRARY(atan)
FROM_LIBRARY(sinh)
FROM_LIBRARY(cosh)
FROM_LIBRARY(asinh)
FROM_LIBRARY(acosh)
FROM_LIBRARY(atanh)
FROM_LIBRARY(rint)

INLINE f32 fmod_f32(f32 x, f32 y) { return LIBRARY(fmodf)(x, y); }
INLINE f64 fmod_f64(f64 x, f64 y) { return LIBRARY(fmod)(x, y); }

#define bits_from_float16 to_f16
#define bits_to_float16 from_f16
#define bits_from_bfloat16 to_bf16
#define bits_to_bfloat16 from_bf16
#define bits_from_float32 bits_of
#define bits_to_float32 float_of
INLINE u64 bits_from_float64(f64 x) { return (union { f64 number; u64 bits; }){.number = x}.bits; }
INLINE f64 bits_to_float64(u64 x) { return (union { f64 number; u64 bits; }){.bits = x}.number; }

INLINE f32 pow_f32(f32 x, f32 y) { return LIBRARY(powf)(x, y); }
INLINE f64 pow_f64(f64 x, f64 y) { return LIBRARY(pow)(x, y); }

/* `reciprocal` is 2^63 / divisor, rounded up. Dividing by a number that is not a constant takes dozens of cycles. */
INLINE i64 quotient(i64 dividend, i64 divisor, u64 reciprocal) {
    (void)divisor, (void)reciprocal;
#ifdef __SIZEOF_INT128__
    return (i64)(__extension__(unsigned __int128)((u64)dividend << 1) * reciprocal >> 64);
#else
    return dividend / divisor;
#endif
}

#endif
