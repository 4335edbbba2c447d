/* float16 and bfloat16. NVIDIA's headers take as long to compile as a small kernel, so only those that need them do. */

#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef __half f16;
typedef __nv_bfloat16 bf16;

#define LOW_PRECISION(type, name, widening, rounding, to_bits, from_bits)                  \
    INLINE f32 from_##type(type x) { return widening(x); }                          \
    INLINE type to_##type(f32 x) { return rounding(x); }                            \
    INLINE f32 round_##type(f32 x) { return widening(rounding(x)); }                \
    INLINE u32 bits_from_##name(f32 x) { return to_bits(rounding(x)); }             \
    INLINE f32 bits_to_##name(u32 x) { return widening(from_bits((u16)x)); }        \
    template <> struct format<type> {                                               \
        typedef f32 wide;                                                           \
        static INLINE f32 widened(type x) { return widening(x); }                   \
        static INLINE type rounded(f32 x) { return rounding(x); }                   \
    };

LOW_PRECISION(f16, float16, __half2float, __float2half_rn, __half_as_ushort, __ushort_as_half)
LOW_PRECISION(bf16, bfloat16, __bfloat162float, __float2bfloat16_rn, __bfloat16_as_ushort, __ushort_as_bfloat16)
#define rounded_to_bf16 to_bf16
