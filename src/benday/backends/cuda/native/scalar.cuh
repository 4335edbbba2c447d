/* The scalar functions that ops name. Those of floats are CUDA's own, at full accuracy. */

#include "../../codegen/integers.h"

#define OF_ONE(name)                                       \
    INLINE f32 name##_f32(f32 x) { return name##f(x); } \
    INLINE f64 name##_f64(f64 x) { return name(x); }
#define OF_TWO(name)                                                 \
    INLINE f32 name##_f32(f32 x, f32 y) { return name##f(x, y); } \
    INLINE f64 name##_f64(f64 x, f64 y) { return name(x, y); }

OF_ONE(exp) OF_ONE(log) OF_ONE(expm1) OF_ONE(log1p) OF_ONE(tanh) OF_ONE(erf) OF_ONE(sqrt) OF_ONE(fabs) OF_ONE(floor)
OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos) OF_ONE(atan) OF_ONE(sinh) OF_ONE(cosh) OF_ONE(asinh)
OF_ONE(acosh) OF_ONE(atanh) OF_ONE(rint) OF_TWO(fmod) OF_TWO(pow)

INLINE f32 normal_pdf_f32(f32 x) { return 0.398942280f * expf(-0.5f * (x * x)); }
INLINE f64 normal_pdf_f64(f64 x) { return 0.3989422804014327 * exp(-0.5 * x * x); }
INLINE f32 normal_cdf_f32(f32 x) { return 0.5f + 0.5f * erff(0.707106781f * x); }
INLINE f64 normal_cdf_f64(f64 x) { return 0.5 + 0.5 * erf(0.7071067811865476 * x); }

INLINE u32 bits_from_float32(f32 x) { return __float_as_uint(x); }
INLINE f32 bits_to_float32(u32 x) { return __uint_as_float(x); }
INLINE u64 bits_from_float64(f64 x) { return __double_as_longlong(x); }
INLINE f64 bits_to_float64(u64 x) { return __longlong_as_double(x); }

/* As the printer spells them. NVRTC does not have them all. */
#define __builtin_inff() bits_to_float32(0x7f800000u)
#define __builtin_nanf(payload) bits_to_float32(0x7fc00000u)
#define __builtin_inf() ((f64)__builtin_inff())
#define __builtin_nan(payload) ((f64)__builtin_nanf(payload))

/* Kernels are built with contraction off, so that a value never depends on what was fused with it. */
INLINE f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
INLINE f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

/* `reciprocal` is 2^63 / divisor, rounded up. */
INLINE i64 quotient(i64 dividend, i64 divisor, u64 reciprocal) { return __umul64hi((u64)dividend << 1, reciprocal); }
